"""Requests a second through `streamblr serve`, beside an empty FastAPI route under the same uvicorn settings.

Then the latency of /predict on 50,000 keys: idle, while checkpoints are written, and while /summary is made.

Run: python benchmarks/service.py [--only rates|latency] [--seconds 3] [--rounds 3] [--keys 50000] [--folder DIR]

The load comes from one thread on raw sockets, which costs far less for each request than the server does.
"""

import argparse
import http.client
import itertools
import json
import os
import re
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamblr

CONNECTIONS = 64
PACE = 0.002
FEATURES = [f"x{i}" for i in range(8)]
EMPTY = """
import sys, fastapi, uvicorn
from streamblr.server.serving import UVICORN

app = fastapi.FastAPI()

@app.get("/empty")
async def empty():
    return {}

uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), **UVICORN)
"""


@contextmanager
def running(*arguments: str) -> Iterator[int]:
    """A server that takes its port as the last argument."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([sys.executable, *arguments, str(port)], stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        probe.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
                        probe.recv(1)
                        break
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def posts(path: str, rows: list[dict[str, float]], keyed: bool = False) -> Callable[[], bytes]:
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n".encode()
    bodies = [json.dumps({"rows": [row]}).encode() for row in rows]
    tails = itertools.cycle([b"Content-Length: %d\r\n\r\n%s" % (len(body), body) for body in bodies])
    keys = (b"Idempotency-Key: %d\r\n" % i for i in itertools.count()) if keyed else itertools.repeat(b"")
    return lambda: head + next(keys) + next(tails)


def rate(port: int, request: Callable[[], bytes], seconds: float) -> float:
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        connections = [stack.enter_context(socket.create_connection(("127.0.0.1", port))) for _ in range(CONNECTIONS)]
        answered, start = 0, time.perf_counter()
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ, bytearray())
            connection.sendall(request())
        while (elapsed := time.perf_counter() - start) < seconds:
            for key, _ in selector.select(1):
                key.data.extend(key.fileobj.recv(65536))
                if key.data.endswith(b"}"):
                    assert key.data.startswith(b"HTTP/1.1 200"), key.data
                    answered += 1
                    key.data.clear()
                    key.fileobj.sendall(request())
        return answered / elapsed


def fetch(port: int, path: str) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200
        return response.read()


def checkpoints(port: int) -> float:
    return float(re.search(rb"^streamblr_checkpoints_total (.*)", fetch(port, "/metrics"), re.MULTILINE)[1])


def exchange(connection: socket.socket, request: bytes) -> float:
    """The seconds until the whole answer has come."""
    start, answer = time.perf_counter(), b""
    connection.sendall(request)
    while not answer.endswith(b"}"):
        answer += (piece := connection.recv(65536))
        assert piece
    assert answer.startswith(b"HTTP/1.1 200"), answer
    return time.perf_counter() - start


def latencies(port: int, predict: Callable[[], bytes], go_on: Callable[[socket.socket], bool]) -> list[float]:
    """One request every 2 ms. One that is late also counts for those that would have queued behind it."""
    seconds = []
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while go_on(connection):
            for _ in range(100):
                took = exchange(connection, predict())
                seconds.extend(np.arange(took, 0, -PACE))
                time.sleep(max(0, PACE - took))
    return seconds


def model_of_keys(keys: int) -> tuple[streamblr.Model, list[dict[str, float]]]:
    """Five coefficients under the default prior. Each key has had eight rows of a table, and then an event."""
    random, features, key = np.random.default_rng(0), FEATURES[:4], np.arange(9 * keys) % keys
    X = random.normal(size=(len(features), len(key)))
    y = X.sum(axis=0) + random.normal(size=keys)[key] + random.normal(size=len(key))
    table = pa.table({"key": key, "y": y} | dict(zip(features, X, strict=True)))
    model, events = streamblr.Model("y", features, by="key"), table.slice(0, keys).to_pylist()
    model.update_table(table.slice(keys))
    for event in events:
        model.update(event)
    return model, events


def report_latency(options: argparse.Namespace) -> None:
    model, rows = model_of_keys(options.keys)
    predict, update = posts("/predict", rows), posts("/update", rows)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))) / "m.blr"
        model.save(path)
        del model
        start = time.perf_counter()
        port = stack.enter_context(running("-m", "streamblr", "serve", str(path), "--checkpoint-every", "0", "--port"))
        print(f"{options.keys:,} keys, {path.stat().st_size >> 20} MiB, started in {time.perf_counter() - start:.1f} s")
        end = time.perf_counter() + options.seconds * options.rounds
        found = {"idle": latencies(port, predict, lambda _: time.perf_counter() < end)}
        summary = stack.enter_context(ThreadPoolExecutor(1)).submit(fetch, port, "/summary")
        found["during /summary"] = latencies(port, predict, lambda _: not summary.done())
        summary.result()

        def keep_folding(connection: socket.socket) -> bool:
            exchange(connection, update())
            return checkpoints(port) < options.rounds

        found[f"during {options.rounds} checkpoints"] = latencies(port, predict, keep_folding)
    print(f"{'/predict, in ms':<22}{'median':>9}{'p99':>9}{'longest':>9}   p99 over idle")
    for name, seconds in found.items():
        median, p99, longest = np.percentile(seconds, [50, 99, 100]) * 1000
        print(
            f"{name:<22}{median:>9.2f}{p99:>9.2f}{longest:>9.1f}{p99 / np.percentile(found['idle'], 99) / 1000:>9.2f}"
        )


def report_rates(options: argparse.Namespace) -> None:
    values = np.random.default_rng(0).normal(size=(1000, len(FEATURES) + 1)).tolist()
    rows = [dict(zip([*FEATURES, "y"], row, strict=True)) for row in values]
    model = streamblr.Model("y", FEATURES)
    model.update_many(rows)
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=options.folder))) / "m.blr"
        model.save(path)
        bare = stack.enter_context(running("-c", EMPTY))
        served = stack.enter_context(running("-m", "streamblr", "serve", str(path), "--port"))
        cases = {
            "empty FastAPI route": (bare, lambda: b"GET /empty HTTP/1.1\r\nHost: localhost\r\n\r\n"),
            "/predict": (served, posts("/predict", rows)),
            "/update": (served, posts("/update", rows)),
            "/update with a key": (served, posts("/update", rows, keyed=True)),
        }
        rounds = [[rate(*case, options.seconds) for case in cases.values()] for _ in range(options.rounds)]
    medians = [statistics.median(rates) for rates in zip(*rounds, strict=True)]
    print(f"{CONNECTIONS} connections, one row of {len(FEATURES)} features, median of {options.rounds} rounds")
    for name, median in zip(cases, medians, strict=True):
        print(f"{name:<22}{median:>9,.0f} requests/s{median / medians[0]:>7.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rates", "latency"])
    parser.add_argument("--seconds", type=float, default=3.0, help="for each route in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keys", type=int, default=50_000)
    parser.add_argument("--folder", default=".", help="where the journal goes: choose a real disk")
    options = parser.parse_args()
    for name, report in ("rates", report_rates), ("latency", report_latency):
        if options.only in (None, name):
            report(options)
    if hasattr(os, "getloadavg"):
        print(f"Load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
