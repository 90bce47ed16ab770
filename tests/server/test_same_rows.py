"""The same rows give the same model and the same predictions by every route, HTTP included."""

import csv
import json
import signal
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import STATED, assert_same

import streamblr

LEVELS = [
    ["Oslo", "Tromsø", "a, b", 'a "b"', "e\u0301"],
    ["250", "250.0", "250.00", "V10"],
    ["01", "02", "11"],
    ["1.0", "2.0", "-3.0"],
    [1, 2, 10**17 + 1],
    [0.5, 2.0, 1e-7, 1e22],
    [True, False],
    ["2024-01-02", "2024-01-03"],
]
NUMBERS = [lambda value: value, lambda value: round(10 * value), lambda value: value > 0]
OPTIONS = STATED | {"formula": "y ~ x + C(c) + C(c):z + hour(t)"}


def rows_of(levels, number, seed):
    random, start = np.random.default_rng(seed), datetime(2024, 3, 30, tzinfo=ZoneInfo("Europe/Berlin"))
    return [
        {"x": number(x), "z": z, "c": levels[random.integers(len(levels))], "t": start + timedelta(hours=7 * i), "y": y}
        for i, (x, z, y) in enumerate(random.normal(size=(24, 3)).tolist())
    ]


def as_json(rows):
    return [row | {"t": row["t"].isoformat()} for row in rows]


def files_of(rows, folder):
    pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
    feather.write_feather(pa.Table.from_pylist(rows), folder / "a.arrow")
    pd.DataFrame(rows).to_csv(folder / "a.csv", index=False, quoting=csv.QUOTE_NONNUMERIC)
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in as_json(rows)))
    return sorted(folder.glob("a.*"))


def models_of(rows, files):
    yield from (streamblr.fit(path, **OPTIONS) for path in files)
    for table in pd.DataFrame(rows), {name: [row[name] for row in rows] for name in rows[0]}:
        yield streamblr.fit(table, **OPTIONS)
    one_by_one, at_once = streamblr.Model(**OPTIONS), streamblr.Model(**OPTIONS)
    for row in rows:
        one_by_one.update(row)
    at_once.update_many(as_json(rows))
    yield from (one_by_one, at_once)


@settings(max_examples=25)
@given(st.sampled_from(LEVELS), st.sampled_from(NUMBERS), st.integers(0, 1000), st.just(False))
@example(LEVELS[1], NUMBERS[0], 0, True)
@example(LEVELS[5], NUMBERS[0], 1, True)
def test_every_route_agrees(serve, tmp_path_factory, levels, number, seed, over_http):
    rows, folder = rows_of(levels, number, seed), tmp_path_factory.mktemp("routes")
    files = files_of(rows, folder)
    first, *others = models_of(rows, files)
    assert len(first.names) == 3 + 2 * len({row["c"] for row in rows})
    expected = first.predict(rows)
    for model in others:
        assert_same(model, first)
        for found in model.predict(pd.DataFrame(rows)), model.predict(as_json(rows)):
            np.testing.assert_allclose(found[:2], expected[:2], atol=1e-9)
        np.testing.assert_allclose([model.predict(row).mean for row in rows], expected.mean, atol=1e-9)
    for path in files:
        scores = others[-1].evaluate(path)
        assert not scores.unseen
        np.testing.assert_allclose(scores.rmse, np.sqrt(np.mean((expected.mean - [row["y"] for row in rows]) ** 2)))
    if over_http:
        streamblr.Model(**OPTIONS).save(folder / "m.blr")
        server = serve(folder / "m.blr")
        assert all(server.update([row])[0] == 200 for row in as_json(rows))
        answers = server.call("/predict", {"rows": as_json(rows)})[1]["predictions"]
        np.testing.assert_allclose([answer["prediction"] for answer in answers], expected.mean, atol=1e-9)
        server.stop(signal.SIGKILL)
        assert_same(streamblr.load(folder / "m.blr"), first)
