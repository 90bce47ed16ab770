"""`fit --watch` on a pipe that stays open."""

import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pyarrow as pa
import pytest
from support import COMMAND, assert_same, fitted, numbers, wait_for

import streamblr


def has_rows(path, rows):
    wait_for(lambda: path.exists() and streamblr.load(path).n_rows == rows, 30)


@pytest.fixture
def following(tmp_path, monkeypatch):
    monkeypatch.setattr("streamblr.io.arrivals.GATHERING_SECONDS", 0.01)

    @contextmanager
    def follow(**options):
        os.mkfifo(fifo := tmp_path / "fifo")
        path, stop = tmp_path / "m.blr", threading.Event()
        options = {"target": "y", "checkpoint_every": 0, "watch": True} | options
        with ThreadPoolExecutor(1) as pool:
            run = pool.submit(streamblr.fit, fifo, checkpoint=path, stop=stop, **options)
            try:
                with open(fifo, "wb", buffering=0) as pipe:
                    yield SimpleNamespace(pipe=pipe, send=pipe.write, path=path, run=run, stop=stop)
            finally:
                fifo.unlink()

    return follow


def test_sigterm_saves_the_lines_that_arrived_and_not_half_of_one(tmp_path):
    command = [*COMMAND, "fit", "-", "--target", "y", "--watch", "--checkpoint", path := tmp_path / "m.blr"]
    with subprocess.Popen([*command, "--checkpoint-every", "0.2"], stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"y,x\n1,2\n")
        has_rows(path, 1)
        process.stdin.write(b"2,5\n4,6\n7,1")
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert_same(streamblr.load(path), fitted({"y": [1, 2, 4], "x": [2, 5, 6]}))


@pytest.mark.parametrize("form", ["csv", "jsonl", "arrow"])
def test_a_trickle_and_a_flood_equal_the_table_and_the_checkpoint_stays_flat(following, form):
    table, sizes = numbers(12_000), []
    with following() as it:
        if form == "arrow":
            send = (writer := pa.ipc.new_stream(it.pipe, table.schema)).write_table
        else:
            it.send(b"" if form == "jsonl" else b"x0,x1,x2,y\r\n")
            line = json.dumps if form == "jsonl" else lambda row: ",".join(map(repr, row.values()))

            def send(rows):
                it.send("".join(f"{line(row)}\r\n" for row in rows.to_pylist()).encode())

        ends = [1, 2, 150, 11_996, 11_997, 11_998, 11_999, 12_000]
        for start, end in zip([0, *ends], ends, strict=False):
            send(table[start:end])
            has_rows(it.path, end)
            sizes.append(it.path.stat().st_size)
        if form == "arrow":
            writer.close()
    assert_same(it.run.result(), fitted(table))
    assert max(sizes) < 1.05 * sizes[2]
    assert not streamblr.load(it.path).ledger.entries


def test_later_lines_correct_the_kinds_and_conventions_of_the_first(following, tmp_path, caplog):
    first, later = b"y;x;day;k\n1;2;01/02/2024;\n", [b"2;3;13/02/2024;7\n", b"4;1,5;14/02/2024;A\n5;6;15/02/2024;B\n"]
    with following() as it:
        it.send(first)
        wait_for(lambda: "Waiting for more rows" in caplog.text, 30)
        it.send(later[0])
        has_rows(it.path, 1)
        it.send(later[1])
    (tmp_path / "a.csv").write_bytes(first + b"".join(later))
    assert_same(it.run.result(), streamblr.fit(tmp_path / "a.csv", target="y"))
    assert it.run.result().n_skipped == 1


@pytest.mark.parametrize("bad", [b"1,2", b"1,oops,2e8", b'1,"2,2e8', b"1,\xff,2e8", b"1,2,2e11"])
@pytest.mark.parametrize("skip", [False, True])
def test_a_bad_line_is_reported_while_the_pipe_is_open(following, caplog, bad, skip):
    with following(features="x", half_life="7d", time="t", skip_bad_rows=skip) as it:
        it.send(b"y,x,t\n1,2,2e8\n2,5,2e8\n3,3,2e8\n" + bad + b"\n4,1,2e8\n")
        if skip:
            has_rows(it.path, 4)
            assert "line 5" in caplog.text
        else:
            with pytest.raises(streamblr.DataError, match=r"line 5\b.*skip_bad_rows=True"):
                it.run.result(30)
    model = streamblr.load(it.path)
    assert (model.n_rows, model.n_bad) == (3 + skip, skip)


def test_a_pipe_that_is_not_watched_says_so(following, caplog, monkeypatch):
    monkeypatch.setattr("streamblr.ingest._LONG_PIPE_SECONDS", 0.05)
    for every in 1, None:
        caplog.clear()
        with following(watch=False, checkpoint_every=every) as it:
            it.send(b"y,x\n1,2\n")
            wait_for(lambda: "needs `watch=True`" in caplog.text, 30)
        assert it.run.result().n_rows == 1
