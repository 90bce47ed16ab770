"""A keyed model behind a real server on loopback."""

import signal

import numpy as np
import pytest
from mixed import assert_close, crowd, fit

import streamblr
from streamblr.results.keyed import KeyedSnapshot


@pytest.mark.parametrize(("formula", "options"), [("y ~ x + (x | user) + shop", {}), ("y ~ x + user", {"ridge": 2})])
def test_new_levels_survive_a_kill_bit_for_bit(serve, tmp_path, formula, options):
    frame, path = crowd(900, 600)[["y", "x", "user", "shop"]], tmp_path / "m.blr"
    # With this limit the plain category turns keyed while it is served.
    fit(frame[:100], formula, max_coefficients=200, **options).save(path)
    expected, rows = streamblr.load(path), frame[100:].to_dict("records")
    for start, every in (0, "1000"), (400, "0.01"):
        server = serve(path, "--checkpoint-every", every)
        for first in range(start, start + 400, 20):
            assert server.update(rows[first : first + 20], str(first))[0] == 200
            expected.update_many(rows[first : first + 20])
        assert server.update(rows[:20], "0")[1]["repeated"]
        assert server.update([rows[0] | {"user": "new"}, rows[1] | {"x": "bad"}])[0] == 422
        asked = [rows[0], rows[0] | {"user": "stranger"}]
        answers = server.call("/predict", {"rows": asked})[1]["predictions"]
        assert_close([answer["se"] for answer in answers], expected.predict(asked).se, 1e-12)
        server.stop(signal.SIGKILL)
        assert streamblr.load(path).summary().to_arrow().equals(expected.summary().to_arrow())
    assert isinstance(expected.snapshot(), KeyedSnapshot)


def test_every_route_answers_at_a_hundred_thousand_levels(serve, tmp_path):
    random, user = np.random.default_rng(0), np.arange(200_000) // 2
    x = random.normal(size=len(user))
    model = fit({"user": user, "x": x, "y": x + np.sin(user) + random.normal(size=len(user))}, "y ~ x + (1 | user)")
    model.save(tmp_path / "m.blr")
    server, row = serve(tmp_path / "m.blr"), {"user": 100_000, "x": 1.0, "y": 3.0}
    assert server.update([row])[0] == 200
    model.update(row)
    for route in "/health", "/metrics", "/openapi.json", "/docs":
        assert server.call(route)[0] == 200
    summary = server.summary()
    assert "cov" not in summary
    assert (summary["names"][-1], summary["mean"]) == ("user=100000", model.mean.tolist())
    assert summary["components"]["user"]["sd"] == model.components["user"].sd.tolist()
    assert_close(server.call("/sample", {"rows": [row], "n": 3, "seed": 1})[1]["draws"], model.sample(3, 1, [row]))
    assert server.call("/sample", {"n": 1_000})[0] == 413
    server.stop(signal.SIGTERM)
    assert streamblr.load(server.path).n_rows == model.n_rows
