"""Sample tables, and the command as a real process."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import streamblr

ROOT = Path(__file__).parents[1]
FLIGHTS = ROOT / "data/flights"
COMMAND = [sys.executable, "-m", "streamblr"]
STATED = {"prior_precision": 2.0, "noise_precision": 4.0}


def houses(rows=400, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": random.uniform(30, 200, rows),
            "city": random.choice(["Oslo", "Bergen", "Tromsø", "Alta"], rows, p=[0.4, 0.3, 0.2, 0.1]),
            "floor": random.integers(1, 12, rows),
            "w": random.uniform(0.5, 3, rows),
        }
    )
    effect = frame.city.map({"Oslo": 3.0, "Bergen": 1.0, "Tromsø": -1.0, "Alta": -2.5})
    frame["price"] = 20 + 0.05 * frame.area + 0.2 * frame.floor + effect + random.normal(size=rows)
    return frame


def numbers(rows, seed=0, features=3):
    random = np.random.default_rng(seed)
    X = random.normal(size=(features, rows))
    return pa.table({f"x{i}": x for i, x in enumerate(X)} | {"y": 1 + X.sum(axis=0) + random.normal(size=rows)})


def write(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table), path, **options)
    return path


def fitted(table, target="y", features=None, **options):
    model = streamblr.Model(target, features, **options)
    model.update_table(table)
    return model


def assert_same(a, b, rtol=1e-9):
    assert (a.names, a.n_rows) == (b.names, b.n_rows)
    np.testing.assert_allclose(a.mean, b.mean, rtol=rtol, atol=rtol * np.abs(b.mean).max() / 100)
    np.testing.assert_allclose(a.cov, b.cov, rtol=rtol, atol=rtol * np.abs(b.cov).max())


def assert_identical(a, b):
    assert a.summary().to_dict() == b.summary().to_dict()


def run(*arguments, code=0, stdin=b"", **options):
    """The finished command, with its output as text. It never shows a traceback."""
    result = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, input=stdin, timeout=120, **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == code, result.stderr
    return result


def start(*arguments):
    return subprocess.Popen(
        [*COMMAND, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def shown(checkpoint):
    return json.loads(run("show", checkpoint, "--json").stdout)


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
