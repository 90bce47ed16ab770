"""Thousands of wide groups are held packed, and their rows are summarised late. Neither may show in a result."""

import threading

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import assert_same, fitted, write

import streamblr
from streamblr.checks.verify import verify
from streamblr.linalg import thresholds

close = np.testing.assert_allclose


def table(rows, groups, seed=0):
    random = np.random.default_rng(seed)
    key, level, x = random.integers(0, groups, rows), random.integers(0, 50, rows), random.normal(size=rows)
    y = x + np.sin(key) + np.cos(level) + random.normal(size=rows)
    return pd.DataFrame({"key": key, "c": [f"c{i}" for i in level], "x": x, "y": y})


def packing(monkeypatch):
    """The sizes at which 20 groups count as thousands."""
    monkeypatch.setattr(thresholds, "UNPACKED_CELLS", 1 << 15)
    monkeypatch.setattr(thresholds, "SLICE_CELLS", 1 << 14)


@pytest.mark.parametrize("options", [{}, {"ridge": 1.0}, {"half_life": 50}])
def test_packed_groups_equal_square_ones_through_tables_events_and_a_checkpoint(options, monkeypatch, tmp_path):
    frame = table(3000, 20)
    frame.loc[2005, "c"], frame.loc[2010, "key"] = "late", 77

    def learned():
        model = fitted(frame[:2000], "y", ["c", "x"], by="key", **options)
        model.update_many(frame[2000:2020].to_dict("records"))
        model.save(tmp_path / "m.blr")
        model = streamblr.load(tmp_path / "m.blr")
        model.update_table(frame[2020:])
        return model

    square = learned()
    expected, coefficients = square.predict(frame), square.summary().to_pandas()
    assert "cov" in pq.read_schema(tmp_path / "m.blr").names
    packing(monkeypatch)
    packed = learned()
    assert "cov" not in pq.read_schema(tmp_path / "m.blr").names
    summary = packed.summary()
    close(packed.predict(frame)[:2], expected[:2], rtol=1e-6, atol=1e-8)
    assert verify(packed, frame).ok
    before = packed.groups[3].cov
    packed.update_table(frame)
    pd.testing.assert_frame_equal(summary.to_pandas(), coefficients, rtol=1e-6)
    close(summary.to_dict()["groups"]["3"]["cov"], before, atol=1e-10)


def test_stopping_and_threads_change_no_bit(monkeypatch, tmp_path):
    packing(monkeypatch)
    monkeypatch.setattr("streamblr.ingest.reading.SMALL_FILE", 0)
    monkeypatch.setattr("streamblr.io.parquet._UNIT_ROWS", 1)
    for i in range(2):
        write(tmp_path / f"data/{i}.parquet", table(3000, 20, i), row_group_size=700)
    arguments = {"target": "y", "by": "key", "checkpoint_every": 1e-9}
    straight = streamblr.fit(tmp_path / "data", target="y", by="key", threads=1)
    stop = threading.Event()
    first = streamblr.fit(
        tmp_path / "data",
        checkpoint=tmp_path / "m.blr",
        stop=stop,
        on_progress=lambda rows, *_: rows > 3500 and stop.set(),
        **arguments,
    )
    assert first.ledger.unfinished is not None
    resumed = streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr", threads=2, **arguments)
    assert resumed.summary().to_arrow() == straight.summary().to_arrow()
    halves = [streamblr.fit(tmp_path / f"data/{i}.parquet", target="y", by="key") for i in range(2)]
    halves[0].merge(halves[1])
    assert_same(halves[0].groups[5], straight.groups[5], rtol=1e-6)
