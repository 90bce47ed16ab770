"""Swaps, replicas, monitoring and stalled clients. One server takes each test's model through PUT /model."""

import http.client
import itertools
import os
import shutil
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest
from scipy import stats
from support import ROOT, STATED, assert_identical, wait_for

import streamblr
from streamblr.checkpoint import container
from streamblr.server.monitor import Monitor

ROW = {"x": 1.0, "y": 2.0}


def with_rows(count):
    model = streamblr.Model("y", ["x"], **STATED)
    model.update_many({"x": i % 3, "y": i % 5} for i in range(count))
    return model


def as_bytes(model):
    return b"".join(container.encode(model.to_checkpoint()))


def rows_of(server):
    return server.metrics()["rows"]


@pytest.fixture(scope="module")
def server(serve, tmp_path_factory):
    with_rows(1).save(path := tmp_path_factory.mktemp("operating") / "m.blr")
    return serve(path, "--checkpoint-every", "0.1", "--max-model-bytes", "1000000")


def test_a_bad_upload_changes_nothing(server):
    before, good = server.summary(), as_bytes(with_rows(7))
    for data in b"", b"x,y\n1,2\n", good[:-1], good[:99] + bytes([good[99] ^ 1]) + good[100:]:
        status, answer = server.put(data)
        assert (status, answer["detail"].startswith("The upload")) == (422, True)
    assert server.put(good, {"Origin": "http://page.example"})[0] == 403
    assert "--max-model-bytes" in server.put(b"", {"Content-Length": "1000001"})[1]["detail"]
    assert server.put(iter([bytes(1_000_001)]))[0] == 413
    assert server.summary() == before == streamblr.load(server.path).summary().to_dict()


def test_a_released_checkpoint_with_other_columns_is_served_and_described(server):
    model = streamblr.load(path := ROOT / "tests/data/version-1-groups.blr")
    assert server.put(path.read_bytes()) == (200, {"rows": model.n_rows})
    assert server.summary() == model.summary().to_dict()
    body = server.call("/openapi.json")[1]["paths"]["/update"]["post"]["requestBody"]["content"]["application/json"]
    assert list(body["schema"]["properties"]["rows"]["items"]["properties"]) == list(model.columns)
    assert server.call("/update", body["example"])[0] == 200


def test_a_backup_rolls_back_and_every_row_merges_once(server):
    server.put(as_bytes(with_rows(10)))
    server.update([ROW], "first")
    backup = streamblr.load(server.path)
    server.update([ROW] * 2, "second")
    later = streamblr.load(server.path)
    assert server.put(as_bytes(backup)) == (200, {"rows": 11})
    assert server.update([ROW] * 2, "second")[1]["repeated"]
    server.update([ROW] * 4)
    for other, rows in (backup, 15), (later, 17):
        other.merge(streamblr.load(server.path))
        assert other.n_rows == rows


def test_the_metrics_score_each_row_before_it_is_learned(server):
    random, model = np.random.default_rng(0), streamblr.Model(["y", "z"], ["x"], by="g", weight="w", **STATED)
    draws = enumerate(random.normal(size=(120, 3)).tolist())
    rows = [{"x": x, "y": x + e / 2, "z": f / 4, "g": f"`g={i % 7}`\n!", "w": 1 + i % 3} for i, (x, e, f) in draws]
    model.update_many(rows[:5])
    server.put(as_bytes(model))
    errors = []
    for start in range(5, 120, 23):
        for row in (some := rows[start : start + 23]):
            found = model.predict(row)
            errors.append(([row["y"], row["z"]] - found.mean) / np.sqrt(found.se_mean**2 + 0.25 / row["w"]))
        model.update_many(some)
        assert server.update([*some, rows[0] | {"w": 0, "y": 1e9}])[0] == 200
    assert server.update([rows[0] | {"y": 1e9}, {}])[0] == 422
    metrics = server.metrics()
    for target, own in zip("yz", np.transpose(errors), strict=True):
        assert metrics[f"recent_coverage {target}"] == np.mean(np.abs(own) <= stats.norm.ppf(0.975))
        assert metrics[f"recent_error_sds {target}"] == pytest.approx(np.sqrt(np.mean(own**2)))
        assert metrics[f"noise_sd {target}"] == pytest.approx(0.5)
    assert [metrics[name] for name in ("checked_rows_total", "unseen_levels_total g", "surprises_total")] == [115, 8, 0]
    assert_identical(streamblr.load(server.path), model)
    server.update([rows[0] | {"y": 1e9, "note": "private"}] * 9)
    assert server.metrics()["surprises_total"] == 9
    line = next(line for line in server.process.stderr if "surprising" in line)
    assert line.endswith('"w": 1, "g": "\\u0060g=0\\u0060\\n!"}\n') and "private" not in line


def test_a_mixed_model_is_scored_too():
    draws = enumerate(np.random.default_rng(0).normal(size=(220, 2)).tolist())
    rows = [{"x": x, "y": x + e + i % 9, "user": i % 9} for i, (x, e) in draws]
    model = streamblr.Model(formula="y ~ x + (1 | user)")
    model.update_many(rows[:200])
    found, monitor = model.predict(rows[200:]), Monitor(model)
    monitor.record(model, monitor.check(model, rows[200:]))
    errors = ([row["y"] for row in rows[200:]] - found.mean) / found.se
    assert dict(monitor.scores())["y"].error_sds == pytest.approx(np.sqrt(np.mean(errors**2)))


@pytest.mark.skipif(sys.platform == "win32", reason="limits the open files")
def test_a_replica_follows_and_outlasts_stalled_clients(serve, server, tmp_path):
    import resource

    def few_descriptors():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    server.put(as_bytes(with_rows(10)))
    (link := tmp_path / "link.blr").symlink_to(server.path)
    replica = serve(link, "--read-only", "--client-timeout", "1", preexec_fn=few_descriptors)
    assert replica.update([ROW])[0] == replica.put(as_bytes(with_rows(1)))[0] == 403
    server.update([ROW])
    wait_for(lambda: rows_of(replica) == 11)
    link.unlink()
    link.write_bytes(as_bytes(with_rows(20))[:-9])
    wait_for(lambda: replica.metrics()["load_failures_total"])
    assert rows_of(replica) == 11
    link.write_bytes(as_bytes(with_rows(20)))
    wait_for(lambda: rows_of(replica) == 20)

    request = (
        b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9\r\n\r\n{"
    )
    with ExitStack() as stack:
        clients = []
        for sent in [b"", request[:30], request] * 100:
            clients.append(stack.enter_context(socket.create_connection(("127.0.0.1", replica.port), timeout=30)))
            with suppress(ConnectionError):
                clients[-1].sendall(sent)
        assert replica.call("/health")[0] == 200
        for client in clients:
            with suppress(ConnectionError):
                assert client.recv(1) == b""
    assert replica.metrics()["refusals_total timeout"] > 0
    assert replica.stop(signal.SIGTERM) == 0
    assert os.listdir(tmp_path) == ["link.blr"]


@pytest.mark.parametrize("put_in_place", [os.replace, shutil.copyfile])
def test_a_file_in_the_checkpoints_place_is_kept_and_so_are_the_rows(server, tmp_path, put_in_place):
    server.put(as_bytes(with_rows(10)))
    server.update([ROW], key := str(tmp_path))
    (tmp_path / "new.blr").write_bytes(new := as_bytes(with_rows(50)))
    wait_for(lambda: server.metrics()["journal_rows"] == 0)
    put_in_place(tmp_path / "new.blr", server.path)
    acknowledged = 11
    while (status := server.update([ROW])[0]) == 200:
        acknowledged += 1
    wait_for(lambda: rows_of(server) == 50)
    assert (status, server.path.read_bytes(), streamblr.load(server.path).n_rows) == (503, new, 50)
    (aside,) = server.path.parent.glob("m.replaced-*.blr")
    assert streamblr.load(aside).n_rows == acknowledged
    aside.unlink()
    assert server.put(new)[0] == 200
    assert server.update([ROW], key)[1]["repeated"] and not server.update([ROW])[1]["repeated"]
    assert streamblr.load(server.path).n_rows == 51


def test_a_kill_among_swaps_leaves_one_model_with_all_its_rows(serve, server):
    """Model k starts with k million rows' weight, and each update weighs 1."""

    def model(number):
        model = streamblr.Model("y", [], weight="w", prior_precision=1.0, noise_precision=1.0)
        model.update({"y": 0.0, "w": 1e6 * number - 1})
        return as_bytes(model)

    def until_killed(act):
        with suppress(OSError, http.client.HTTPException):
            for number in itertools.count(2):
                act(number)

    swaps, updates = [1], []  # for each acknowledged update, the last swap that had been answered when it was sent

    def swap(number):
        assert server.put(model(number))[0] == 200
        swaps.append(number)

    def update(_):
        before = swaps[-1]
        assert server.update([{"y": 0.0, "w": 1}])[0] == server.call("/predict", {"rows": [{}]})[0] == 200
        updates.append(before)

    server.put(model(1))
    server.update([{"y": 0.0, "w": 0}], "kept")
    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(until_killed, act) for act in (swap, update, update, update)]
        try:
            wait_for(lambda: len(swaps) > 10 or any(client.done() for client in clients))
        finally:
            server.stop(signal.SIGKILL)
    assert [client.result() for client in clients] == [None] * 4
    assert server.log.count("surprising") <= 4
    again = serve(server.path)
    assert again.update([{"y": 0.0, "w": 0}], "kept")[1]["repeated"]
    found = streamblr.load(server.path)
    number, learned = divmod(round(1 / found.cov[0, 0]), 10**6)
    assert number in (swaps[-1], swaps[-1] + 1) and learned == found.n_rows - 1
    assert updates.count(number) <= learned <= updates.count(number) + updates.count(number - 1) + 3

    server.path.with_name("new.blr").write_bytes(new := as_bytes(with_rows(50)))
    server.path.with_name("new.blr").replace(server.path)
    assert again.stop(signal.SIGTERM) == 0
    assert (server.path.read_bytes(), streamblr.load(server.path).n_rows) == (new, 50)
    assert [streamblr.load(path).n_rows for path in server.path.parent.glob("m.replaced-*")] == [found.n_rows]
