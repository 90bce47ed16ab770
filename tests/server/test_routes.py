import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import streamblr

ROW = {"x": 1.0, "city": "a", "y": 2.0}


def rows(count, seed=0):
    random = np.random.default_rng(seed)
    return [{"x": x, "city": "abc"[i % 3], "y": x + e} for i, (x, e) in enumerate(random.normal(size=(count, 2)))]


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    path = tmp_path_factory.mktemp("routes") / "m.blr"
    streamblr.Model("y").save(path)
    server = serve(path, "--max-body-bytes", "20000", "--max-rows", "50", "--max-new-levels", "3")
    assert server.call("/predict", {"rows": [{"x": 1.0}]})[1]["predictions"][0]["se"] is None
    assert server.summary()["rows"] == 0
    assert server.update(rows(40)) == (200, {"accepted": 40, "repeated": False})
    return server


def test_answers_are_those_of_the_checkpoint_with_its_journal(server):
    model, at = streamblr.load(server.path), [{"x": 0.5, "city": "b"}, {"x": 2, "city": "new"}]
    assert model.n_rows == 40
    assert server.summary() == model.summary().to_dict()
    for asked in at, at[:1], at[1:]:
        answer, found = server.call("/predict", {"rows": asked, "level": 0.8})[1], model.predict(asked)
        got = [[one[name] for one in answer["predictions"]] for name in ("prediction", "se", "lower", "upper")]
        np.testing.assert_allclose(got, [found.mean, found.se, *found.interval(0.8)], rtol=1e-12)
    assert server.call("/sample", {"rows": at, "n": 3, "seed": 1})[1]["draws"] == model.sample(3, 1, at).tolist()
    coefficients = {"draws": model.sample(2, 1).tolist(), "names": model.names, "scale": "y"}
    assert server.call("/sample", {"n": 2, "seed": 1}) == (200, coefficients)


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/update", b"{", 400, "JSON"),
        ("/update", b"\xff", 400, "UTF-8"),
        ("/update", b'{"rows": [{"\\ud800": 1}]}', 400, "UTF-8"),
        ("/update", b'{"rows": ' + b"[" * 4500 + b"]" * 4500 + b"}", 400, "nests"),
        ("/update", b'{"rows": ' + b"[" * 20 + b"]" * 20 + b"}", 400, "nests"),
        ("/update", b'{"rows": [{"x": ' + b"9" * 5000 + b"}]}", 400, "JSON"),
        ("/update", b"[]", 422, "object"),
        ("/update", {}, 422, "rows"),
        ("/update", {"rows": []}, 422, "at least one"),
        ("/update", {"rows": [ROW, 3]}, 422, "rows[1]"),
        ("/update", {"rows": [ROW, ROW | {"x": "one"}]}, 422, "rows[1]: 'x'"),
        ("/update", {"rows": [ROW | {"y": float("nan")}]}, 422, "'y'"),
        ("/update", {"rows": [ROW | {"x": 10**400}]}, 422, "'x'"),
        ("/update", {"rows": [ROW | {"city": {"a": 1}}]}, 422, "'city'"),
        ("/update", {"rows": [ROW | {"city": str(i)} for i in range(4)]}, 422, "new levels"),
        ("/update", {"rows": [ROW] * 51}, 413, "--max-rows"),
        ("/update", b" " * 20001, 413, "--max-body-bytes"),
        ("/update", [b" " * 10000, b" " * 10001], 413, "--max-body-bytes"),
        ("/predict", {"rows": [{"x": 1}]}, 422, "'city'"),
        ("/predict", {"rows": [[1]]}, 422, "dict"),
        ("/predict", {"rows": [ROW | {"x": None}]}, 422, "'x'"),
        ("/predict", {"rows": [ROW], "level": 1}, 422, "level"),
        ("/predict", {"rows": [ROW], "levle": 0.5}, 422, "levle"),
        ("/sample", {"n": 10**9}, 422, "10000"),
        ("/sample", {"seed": -1}, 422, "seed"),
        ("/sample", {"group": "a"}, 422, "group"),
        ("/summary", {}, 405, "Not Allowed"),
        ("/nothing", {}, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_input_is_named_and_changes_nothing(server, path, body, status, cause):
    before = server.summary()
    got, answer = server.call(path, body)
    assert (got, cause in answer["detail"]) == (status, True), answer
    assert server.summary() == before


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "text/plain"}, 415),
        ({"Origin": "http://page.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "page.example", "Origin": "http://page.example"}, 403),
        ({"Idempotency-Key": "k" * 256}, 400),
    ],
)
def test_headers_that_are_refused(server, headers, status):
    assert server.call("/update", {"rows": [ROW]}, headers)[0] == status


def test_the_routes_are_described_and_counted(server):
    assert server.call("/docs", headers={"Origin": f"http://127.0.0.1:{server.port}"})[0] == 200
    paths = server.call("/openapi.json")[1]["paths"]
    assert set(paths) == {"/update", "/model", "/predict", "/sample", "/summary", "/health", "/metrics"}
    assert all("rows" in json.dumps(paths[path]["post"]["requestBody"]) for path in ("/update", "/predict", "/sample"))
    for path, types in ("/update", ["number", "string", "number"]), ("/predict", ["number", "string"]):
        body = paths[path]["post"]["requestBody"]["content"]["application/json"]
        columns = body["schema"]["properties"]["rows"]["items"]["properties"]
        assert {name: column["type"] for name, column in columns.items()} == dict(zip(ROW, types, strict=False))
    assert server.call("/predict", body["example"])[0] == 200
    before = server.metrics()
    assert (before["rows"], before["requests_total /update 200"]) == (40, 1)
    assert server.update([ROW | {"x": "one"}])[0] == 422
    assert server.metrics()["refusals_total invalid"] == before["refusals_total invalid"] + 1


def test_refusals_to_start(server, tmp_path):
    streamblr.Model("y").save(other := tmp_path / "m.blr")
    for arguments, cause in [
        ([other, "--port", server.port], "in use"),
        ([other, "--host", "0.0.0.0"], "token"),
        ([server.path, "--port", 0], "Another process"),
        (["s3://bucket/m.blr"], "local disk"),
    ]:
        command = [sys.executable, "-m", "streamblr", "serve", *map(str, arguments)]
        env = os.environ | {"STREAMBLR_TOKEN": ""}
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, env=env)
        assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr


def test_a_token_and_a_model_with_every_option(serve, tmp_path):
    model = streamblr.Model(formula="log(y) + z ~ x + city", by="shop", weight="w", time="t", half_life="1h")
    model.save(path := tmp_path / "m.blr")
    server, headers = serve(path, env={"STREAMBLR_TOKEN": "sesame"}), {"Authorization": "Bearer sesame"}
    assert server.call("/health")[0] == 200
    assert server.put(path.read_bytes())[0] == 401
    assert ["city" in str(server.call("/openapi.json", headers=given)[1]) for given in ({}, headers)] == [False, True]
    assert server.call("/summary")[0] == server.call("/metrics", headers={"Authorization": "Bearer s"})[0] == 401
    more = [{"y": 1.0 + i, "z": i % 5, "shop": i % 2, "W": 1 + i % 4, "t": f"2025-01-01T10:{i:02}"} for i in range(60)]
    data = [row | extra for row, extra in zip(rows(60), more, strict=True)]
    assert server.call("/update", {"rows": data}, headers | {"Host": "model.example"})[0] == 200
    model.update_many(data)
    answer = server.call("/predict", {"rows": data[:1]}, headers)[1]
    assert answer["scale"] == ["log(y)", "z"]
    assert answer["predictions"][0]["prediction"] == model.predict(data[0]).mean.tolist()
    assert server.call("/predict", {"rows": [data[0] | {"shop": 9}]}, headers)[0] == 200
    assert server.call("/sample", {"group": 1, "seed": 0}, headers)[1]["draws"] == model.groups[1].sample(1, 0).tolist()
    assert server.call("/sample", {"rows": data, "n": 10_000}, headers)[0] == 413
    assert streamblr.load(path).summary().to_dict() == model.summary().to_dict()
    assert server.stop(signal.SIGINT) == 0
    assert streamblr.load(path).summary().to_dict() == model.summary().to_dict()


def test_a_fault_of_the_server_is_logged_and_not_shown_to_the_caller(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import streamblr\nstreamblr.Model.summary = lambda _: 1 / 0\n")
    streamblr.Model("y").save(path := tmp_path / "m.blr")
    server = serve(path, env={"PYTHONPATH": str(tmp_path)})
    assert server.call("/summary") == (500, {"detail": "The server failed, and its log says why."})
    assert "/summary failed with ZeroDivisionError" in server.process.stderr.readline()
    assert server.update([ROW])[0] == 200
    assert 'route="/summary",status="500"} 1' in server.call("/metrics")[1]
    assert server.stop(signal.SIGTERM) == 0


def test_a_bandit_draws_before_its_first_row(serve, tmp_path):
    streamblr.Model("reward", [], by="arm").save(path := tmp_path / "m.blr")
    server, arms = serve(path), [{"arm": "a"}, {"arm": "b"}]
    for reward in 0, 0, 1e6, 0:
        status, answer = server.call("/sample", {"rows": arms, "n": 200, "seed": 0})
        assert status == 200 and 20 < sum(a > b for a, b in answer["draws"]) < 180
        assert server.update([{"arm": "a", "reward": reward}])[0] == 200
