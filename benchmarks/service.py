"""Requests a second through `streamblr serve`, beside an empty FastAPI route under the same uvicorn settings.

Run: python benchmarks/service.py [--seconds 3] [--rounds 3] [--folder DIR]

The load comes from one thread on raw sockets, which costs far less for each request than the server does.
"""

import argparse
import itertools
import json
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

import streamblr

CONNECTIONS = 64
FEATURES = [f"x{i}" for i in range(8)]
EMPTY = """
import sys, fastapi, uvicorn
from streamblr.server import UVICORN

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each route in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", default=".", help="where the journal goes: choose a real disk")
    options = parser.parse_args()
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


if __name__ == "__main__":
    main()
