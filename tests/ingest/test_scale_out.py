"""Object storage against a moto server, and Dask on a cluster of processes, both on loopback."""

import os
import pickle
import re
import select
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import urllib.request
from contextlib import suppress

import pyarrow.parquet as pq
import pytest
from pyarrow import csv, fs
from support import assert_identical, assert_same, fitted, numbers, run, start, wait_for

import streamblr
from streamblr import CheckpointError, DataError, UsageError
from streamblr.checkpoint import Writer
from streamblr.integrations.dask import connected
from streamblr.io.filesystem import atomic_write

SECRET = "a-dummy-secret-for-tests"


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes to and from moto, to record the requests and to fail some."""

    def handle(self):
        server = self.server
        with socket.create_connection(("127.0.0.1", server.moto_port)) as moto, suppress(ConnectionError):
            while data := (sender := select.select([self.request, moto], [], [])[0][0]).recv(1 << 20):
                if line := re.match(rb"([A-Z]+) (/\S*) HTTP/1.1\r\n", data):
                    server.requests.append((line[1].decode(), line[2].decode()))
                    if server.refused(line[1].decode(), line[2].decode(), data.lower()):
                        self.request.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                        return
                    if server.failures and line[1] == b"GET" and line[2].endswith(b".parquet"):
                        server.failures -= 1
                        self.request.sendall(b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n")
                        return
                (self.request if sender is moto else moto).sendall(data)


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def storage():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    relay = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay)
    relay.daemon_threads = True
    relay.moto_port, relay.requests, relay.failures = port, [], 0
    relay.refused = lambda method, path, request: False
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        environment = {"EC2_METADATA_DISABLED": "true", "ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": SECRET}
        environment |= {"REGION": "us-east-1", "ENDPOINT_URL": f"http://127.0.0.1:{relay.server_address[1]}"}
        for name, value in (environment | {"CONFIG_FILE": os.devnull, "SHARED_CREDENTIALS_FILE": os.devnull}).items():
            patch.setenv(f"AWS_{name}", value)
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        moto = subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], **quiet)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            wait_for(lambda: answers(port))
            yield relay
        finally:
            moto.kill()
            moto.wait()
            relay.shutdown()


@pytest.fixture
def bucket(storage, request):
    name = request.node.name.replace("_", "-")[:50].strip("-")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"http://127.0.0.1:{storage.moto_port}/{name}", method="PUT")).close()
    filesystem = fs.FileSystem.from_uri(f"s3://{name}")[0]

    def put(key, table, **options):
        with filesystem.open_output_stream(f"{name}/{key}") as stream:
            (csv.write_csv if key.endswith(".csv") else pq.write_table)(table, stream, **options)

    return f"s3://{name}", put, filesystem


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
