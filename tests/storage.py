"""Object storage for tests: a moto server on loopback, behind a relay."""

import itertools
import os
import re
import select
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
from support import wait_for

SECRET = "a-dummy-secret-for-tests"
_NUMBERS = itertools.count()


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
def bucket(storage):
    name = f"bucket-{next(_NUMBERS)}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"http://127.0.0.1:{storage.moto_port}/{name}", method="PUT")).close()
    filesystem = fs.FileSystem.from_uri(f"s3://{name}")[0]

    def put(key, table, **options):
        with filesystem.open_output_stream(f"{name}/{key}") as stream:
            (csv.write_csv if key.endswith(".csv") else pq.write_table)(table, stream, **options)

    return f"s3://{name}", put, filesystem
