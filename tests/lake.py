"""A folder of tables that change between runs, and the fit that they should give."""

import gzip
import json
import lzma

import numpy as np
import pandas as pd
from support import assert_same, fitted

import streamblr


def day(number, rows=40):
    random = np.random.default_rng(number)
    frame = pd.DataFrame({"x": random.normal(size=rows), "g": random.choice([*"abc", f"only{number % 7}"], rows)})
    return frame.assign(y=2 * frame.x + (frame.g == "a") + random.normal(size=rows))


def encoded(name, frame, header=True):
    if ".parquet" in name:
        return frame.to_parquet(index=False)
    if ".jsonl" in name:
        text = "".join(f"{json.dumps(row)}\n" for row in frame.to_dict("records")).encode()
    else:
        text = frame.to_csv(index=False, header=header).encode()
    return (
        gzip.compress(text, mtime=0) if name.endswith(".gz") else lzma.compress(text) if name.endswith(".xz") else text
    )


def save(path, *frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(path.name, pd.concat(frames)))
    return path


def append(path, frame):
    with path.open("ab") as file:
        file.write(encoded(path.name, frame, header=False))


def fit(folder, **options):
    return streamblr.fit(folder, checkpoint=folder.parent / "m.blr", **{"formula": "y ~ x + g"} | options)


def saved(folder):
    return (folder.parent / "m.blr").read_bytes()


def assert_holds(model, *frames, rtol=1e-7, **options):
    """The model is the fit on just these rows."""
    assert_same(model, fitted(pd.concat(frames), None, **{"formula": "y ~ x + g"} | options), rtol)
