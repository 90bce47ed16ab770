"""Object storage against a moto server, and Dask on a cluster of processes, both on loopback."""

import os
import pickle
import signal

import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from storage import SECRET
from support import assert_identical, assert_same, fitted, numbers, run, start, wait_for

import streamblr
from streamblr import CheckpointError, DataError, UsageError
from streamblr.checkpoint import Writer
from streamblr.integrations.dask import connected
from streamblr.io.filesystem import atomic_write


def test_a_bucket_fits_like_a_folder_with_few_requests(storage, bucket, tmp_path):
    uri, put, filesystem = bucket
    put("data/k=1/a.parquet", numbers(1_000_000), row_group_size=100_000, use_dictionary=False)
    put("data/k=2/b.csv", numbers(100_000, 1))
    put("data/k=2/c.parquet", numbers(100, 2))
    put("data/_temporary/d.parquet", numbers(100, 3))
    fs.copy_files(f"{uri[5:]}/data", str(tmp_path), source_filesystem=filesystem)
    storage.requests.clear()
    model = streamblr.fit(f"{uri}/data", target="y", checkpoint=f"{uri}/data/m.blr")
    assert sum(request == ("GET", f"/{uri[5:]}/data/k%3D1/a.parquet") for request in storage.requests) in range(3, 9)
    assert_identical(model, streamblr.fit(tmp_path, target="y"))
    assert_identical(streamblr.load(f"{uri}/data/m.blr"), model)
    storage.requests.clear()
    assert "3 files had been read before" in run("fit", f"{uri}/data/", "--checkpoint", f"{uri}/data/m.blr").stderr
    assert not [path for method, path in storage.requests if method == "GET" and path.endswith((".parquet", ".csv"))]
    assert streamblr.fit(f"{uri}/data/*/[bc].*", target="y").n_rows == 100_100
    run("predict", f"{uri}/data/m.blr", f"{uri}/data/k=2/c.parquet", "--output", f"{uri}/out.parquet")
    assert pq.read_metadata(f"{uri[5:]}/out.parquet", filesystem=filesystem).num_rows == 100


def test_passing_faults_are_retried_and_an_overwrite_is_noticed(storage, bucket, tmp_path):
    uri, put, _ = bucket
    put("a.parquet", numbers(100), compression="none")
    storage.failures = 5
    assert_same(streamblr.fit(uri, target="y", checkpoint=tmp_path / "m.blr"), fitted(numbers(100)))
    assert storage.failures == 0
    put("a.parquet", numbers(100, 1), compression="none")
    with pytest.raises(DataError, match="has changed"):
        streamblr.fit(uri, checkpoint=tmp_path / "m.blr")
    with pytest.raises(DataError, match="nothing"):
        streamblr.fit(f"{uri}/nothing", target="y")


def test_a_refusal_is_not_retried(storage, bucket, monkeypatch):
    uri, put, _ = bucket
    put("a.parquet", numbers(100))
    monkeypatch.setattr(storage, "refused", lambda method, path, _: method == "GET" and path.endswith(".parquet"))
    storage.requests.clear()
    with pytest.raises(DataError, match=r"a\.parquet.*may be read"):
        streamblr.fit(uri, target="y")
    assert storage.requests.count(("GET", f"/{uri[5:]}/a.parquet")) == 1


def test_an_object_too_large_to_copy_is_never_left_short(storage, bucket, monkeypatch):
    uri, _, filesystem = bucket

    def write(data):
        with atomic_write(f"{uri}/out") as stream:
            stream.write(data)

    def objects():
        infos = filesystem.get_file_info(fs.FileSelector(uri[5:]))
        return {info.base_name: filesystem.open_input_file(info.path).read() for info in infos}

    write(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(f"{uri}/out") as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert objects() == {"out": b"old"}
    monkeypatch.setattr("streamblr.io.filesystem._MOST_BYTES_COPIED", 10)
    monkeypatch.setattr(storage, "refused", lambda method, path, request: b"x-amz-copy-source" in request)
    write(b"large" * 100)
    assert objects() == {"out": b"large" * 100}
    monkeypatch.setattr(storage, "refused", lambda method, path, _: method == "GET" and path.endswith(".tmp"))
    with pytest.raises(OSError):
        write(b"later" * 100)
    assert objects() in ({}, {"out": b"large" * 100})


def test_a_remote_checkpoint_is_not_replaced_under_a_rival(bucket):
    uri, _, filesystem = bucket
    mine, theirs = fitted(numbers(10)), fitted(numbers(20))
    theirs.save(f"{uri}/theirs.blr")
    with Writer(f"{uri}/m.blr") as writer:
        writer.save(mine.to_checkpoint())
        writer.save(mine.to_checkpoint())
        assert "Another process" in run("tune", f"{uri}/m.blr", code=1).stderr
        filesystem.move(f"{uri[5:]}/theirs.blr", f"{uri[5:]}/m.blr")
        with pytest.raises(CheckpointError, match="Another writer has replaced"):
            writer.save(mine.to_checkpoint())
    assert streamblr.load(f"{uri}/m.blr").n_rows == 20
    assert [info.base_name for info in filesystem.get_file_info(fs.FileSelector(uri[5:]))] == ["m.blr"]


def test_credentials_reach_no_task_checkpoint_or_message(bucket, tmp_path):
    uri, put, _ = bucket
    put("a.parquet", numbers(900_000), row_group_size=100_000)
    put("b.parquet", numbers(10))
    with connected("local", 1) as client:
        tasks, submit = [], client.submit
        client.submit = lambda *task, **how: tasks.append(pickle.dumps(task)) or submit(*task, **how)
        model = streamblr.fit(uri, target="y", checkpoint=tmp_path / "m.blr", client=client)
    assert_identical(model, streamblr.fit(uri, target="y"))
    assert len(tasks) > 3
    assert not any(SECRET.encode() in task or len(task) > 5000 for task in tasks)
    assert SECRET not in repr(streamblr.load(tmp_path / "m.blr").ledger)
    with pytest.raises(UsageError, match="environment") as refusal:
        streamblr.fit(uri.replace("//", f"//dummy:{SECRET}@"), target="y")
    assert SECRET not in str(refusal.value)


def test_a_cluster_changes_no_bit_even_when_a_worker_or_the_driver_is_killed(large, tmp_path):
    folder, expected = large
    with connected("local", 2) as client:
        workers = list(client.run(os.getpid).values())

        def kill_a_worker(rows, *_):
            if rows > 500_000 and len(workers) == 2:
                os.kill(workers.pop(), signal.SIGKILL)

        assert_identical(streamblr.fit(folder, target="y", client=client, on_progress=kill_a_worker), expected)
        assert len(workers) == 1
        path = tmp_path / "m.blr"
        arguments = "fit", folder, "--target", "y", "--checkpoint", path, "--checkpoint-every", 0, "--scheduler"
        driver = start(*arguments, client.scheduler.address)
        wait_for(path.exists)
        driver.kill()
        driver.communicate()
        assert streamblr.load(path).n_rows < expected.n_rows
    run(*arguments, "local")
    assert_identical(streamblr.load(path), expected)
