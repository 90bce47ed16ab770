"""`Model.metadata`, and the embedding guide's consumers as real processes that are killed."""

import copy
import json
import pickle
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from support import ROOT, assert_same, fitted, numbers, shown, wait_for, write

import streamblr


def test_it_goes_wherever_the_model_goes(tmp_path):
    model, path = fitted(numbers(20)), tmp_path / "m.blr"
    model.metadata |= (expected := {"offset": 2**70, "nested": {"$array": [1, None, "\udc80é"]}})
    for twin in copy.copy(model), pickle.loads(pickle.dumps(model)):
        assert twin.metadata == expected
        twin.metadata["nested"].clear()
    model.save(path)
    model = streamblr.fit(source := write(tmp_path / "a.parquet", numbers(20, 1)), checkpoint=path)
    model.tune(ridge=1.0)
    model.remove([source])
    model.save(path)
    assert shown(path)["metadata"] == expected

    other = fitted(numbers(20, 2), ridge=1.0)
    other.metadata = {"offset": 1, "theirs": True}
    model.merge(other)
    assert model.metadata == expected | {"theirs": True}


def test_what_is_not_json_is_refused_and_changes_nothing(tmp_path):
    model, path = fitted(numbers(20)), tmp_path / "m.blr"
    model.save(path)
    before, circle = path.read_bytes(), []
    circle.append(circle)
    for value in np.int64(3), float("nan"), {1: 2}, (1, 2), b"x", circle, "x" * 70_000:
        with pytest.raises(streamblr.UsageError, match="metadata"):
            model.update_many(numbers(1).to_pylist(), metadata={"a": value})
        model.metadata = {"a": value}
        with pytest.raises(streamblr.UsageError, match="metadata"):
            model.save(path)
    model.metadata = {}
    with pytest.raises(streamblr.DataError):
        model.update_many([{"y": 1}], metadata={"offset": 1})
    assert (model.n_rows, model.metadata, path.read_bytes()) == (20, {}, before)


def test_a_saving_thread_sees_rows_and_offset_together(tmp_path):
    model, path, table, done = streamblr.Model("y"), tmp_path / "m.blr", numbers(2), threading.Event()

    def consume():
        while not done.is_set():
            model.update_many(table.to_pylist(), metadata={"offset": model.n_rows + 2})
            model.update_table(table, metadata={"offset": model.n_rows + 2})

    (consumer := threading.Thread(target=consume)).start()
    try:
        wait_for(lambda: model.n_rows)
        for _ in range(10):
            model.save(path)
            assert (saved := streamblr.load(path)).metadata["offset"] == saved.n_rows
    finally:
        done.set()
        consumer.join()


def test_the_guides_workers_count_each_message_once_through_kills(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/guide-embedding.md").read_text()
    scripts = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", guide, re.DOTALL))
    exec(scripts["merger"], merger := {})
    table = numbers(3_100)
    fitted(table[:100]).save("start.blr")
    bodies = [json.dumps(row) for row in table[100:].to_pylist()]
    bodies[500:500] = ["{broken", '{"y": "oops"}']
    with closing(sqlite3.connect("queue.db")) as queue, queue:
        queue.execute("CREATE TABLE messages (id INTEGER PRIMARY KEY, part, body)")
        queue.executemany("INSERT INTO messages (part, body) VALUES (? % 2, ?)", enumerate(bodies))

    def offset(partition):
        path = tmp_path / f"worker-{partition}.blr"
        return streamblr.load(path).metadata["offset"] if path.exists() else 0

    def start(partition):
        return subprocess.Popen([sys.executable, "-c", f"{scripts['consumer']}\nconsume({partition})"])

    published = []
    for _ in range(2):
        alive = {start(partition): (partition, offset(partition)) for partition in (0, 1)}

        def kill_those_that_saved(alive=alive):
            for worker, (partition, before) in list(alive.items()):
                if offset(partition) > before or worker.poll() is not None:
                    worker.kill()
                    worker.wait()
                    del alive[worker]
            return not alive

        wait_for(kill_those_that_saved)
        published.append(merger["publish"]().n_rows)
    assert 100 < published[0] < table.num_rows
    exec(scripts["consumer"], consumer := {})
    for partition in 0, 1:
        consumer["consume"](partition)
    assert_same(merger["publish"](), fitted(table))
