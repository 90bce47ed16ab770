import http.client
import itertools
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from support import assert_same, fitted, wait_for

import streamblr


def request(i):
    """Two rows that no other request has."""
    return [{"x": float(np.sin(i + half)), "y": float(np.cos(3 * i + half)), "g": i % 300} for half in (0, 0.5)]


def new(tmp_path, by=None):
    model = streamblr.Model("y", ["x"], by=by, prior_precision=1.0, noise_precision=1.0)
    model.save(tmp_path / "m.blr")
    return model, tmp_path / "m.blr"


def load_until_killed(server, numbers, acknowledged):
    """Returns the requests whose fate the clients cannot know."""

    def client():
        while True:
            i = next(numbers)
            try:
                assert server.update(request(i), str(i))[0] == 200
            except (OSError, http.client.HTTPException):
                return i
            acknowledged.append(i)

    with ThreadPoolExecutor(16) as pool:
        clients, goal = [pool.submit(client) for _ in range(16)], len(acknowledged) + 600
        try:
            while (count := len(acknowledged)) < goal and not any(one.done() for one in clients):
                assert streamblr.load(server.path).n_rows >= 2 * count  # a reader, against folds and trims
        finally:
            server.stop(signal.SIGKILL)
        return [one.result() for one in clients]


def test_every_acknowledged_row_is_there_once_after_kills(serve, tmp_path):
    expected, path = new(tmp_path)
    numbers, acknowledged, unknown = itertools.count(), [], []
    for every in "0.02", "1000":
        unknown += load_until_killed(serve(path, "--checkpoint-every", every), numbers, acknowledged)
        assert 2 * len(acknowledged) <= streamblr.load(path).n_rows <= 2 * len(acknowledged + unknown)
    server = serve(path)
    assert all(server.update(request(i), str(i))[0] == 200 for i in unknown)
    assert all(server.update(request(i), str(i))[1]["repeated"] for i in acknowledged[::20])
    assert server.update(request(1), "0")[0] == 409
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda _: server.update(request(-1), "racing")[1], range(16)))
    assert sum(not answer["repeated"] for answer in answers) == 1
    assert server.stop(signal.SIGTERM) == 0
    expected.update_many(row for i in [-1, *acknowledged, *unknown] for row in request(i))
    model = streamblr.load(shutil.copy(path, tmp_path / "alone.blr"))
    assert model.n_rows == expected.n_rows
    np.testing.assert_allclose(model.mean, expected.mean, atol=1e-12)
    np.testing.assert_allclose(model.cov, expected.cov, atol=1e-15)


def test_folds_take_raw_rows_off_the_disk(serve, tmp_path):
    expected, path = new(tmp_path, by="g")  # it gets enough groups for a child process to fold and summarise it
    server = serve(path, "--checkpoint-every", "0", "--max-new-levels", "2000")

    def on_disk(text):
        return any(text in file.read_bytes() for file in tmp_path.iterdir())

    rows = [row | {"note": "private", "g": i} for i in range(1001) for row in request(i)]
    rows.append({"x": 0.123456789, "y": 1, "g": 0})
    assert server.update(rows, "key")[0] == 200
    assert not on_disk(b"private")
    wait_for(lambda: "streamblr_checkpoints_total 1" in server.call("/metrics")[1])
    assert not on_disk(b"0.123456789")
    assert server.update(rows, "key")[1]["repeated"]
    expected.update_many(rows)
    assert server.summary() == expected.summary().to_dict()
    assert server.update(request(0))[0] == 200  # and a fold is under way when the server dies
    server.stop(signal.SIGKILL)
    assert "Error" not in server.log
    expected.update_many(request(0))
    assert streamblr.load(path).summary().to_dict() == expected.summary().to_dict()


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_rows_that_the_disk_refuses_are_not_learned(serve, tmp_path):
    import resource

    _, path = new(tmp_path)
    server, usual = serve(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert server.update(request(0), "0")[0] == 200
    before = server.summary()
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, usual[1]))
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda i: server.update(request(i), str(i))[0], range(1, 9))) == {503}
    assert server.summary() == before == streamblr.load(path).summary().to_dict()
    assert server.call("/predict", {"rows": request(1)})[0] == 200
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, usual)
    wait_for(lambda: server.update(request(1), "1") == (200, {"accepted": 2, "repeated": False}))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1, usual[1]))
    assert server.stop(signal.SIGTERM) == 1
    assert streamblr.load(path).n_rows == 4


def test_a_backup_of_a_crashed_server_merges_with_its_later_self_and_the_window_slides(serve, tmp_path):
    path, options = tmp_path / "m.blr", {"window": "3d", "time": "t", "ridge": 1}
    streamblr.Model("y", ["x"], **options).save(path)
    rows = [{"x": i % 5, "y": i % 7, "t": f"2024-01-{1 + i // 4:02}"} for i in range(24)]
    for some, name in (rows[:14], "early.blr"), (rows[14:], "late.blr"):
        server = serve(path)
        for row in some:
            assert server.update([row])[0] == 200
        streamblr.load(path).save(tmp_path / name)
        server.process.kill()
        server.process.wait()
    model = streamblr.load(tmp_path / "early.blr")
    model.merge(streamblr.load(tmp_path / "late.blr"))
    assert_same(model, fitted(pa.Table.from_pylist(rows[12:]), "y", ["x"], ridge=1))
