"""What a filter passes over unread is what it would have left out anyway."""

import logging
import tempfile
import threading
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STATED, assert_identical, assert_same, fitted, houses, write

import streamblr
from streamblr.checks.verify import verify
from streamblr.errors import DataError
from streamblr.io import parquet

NUMBERS = ["0", "1", "-999", "0.1", "2", "'01'"]
TIMES = ["'2024-03-01'", "'2024-03-01 01:00'", "'2024-03-01T00:00+02:00'", "'2024-03-04'", "'2024-03'"]
MOMENTS = [datetime(2024, 3, 1, tzinfo=UTC) + timedelta(hours=hours) for hours in (-80, -2, -1, 0, 1, 72, 200)]
WORDS = ["NO", " NO", "NO ", "SE", "01", "1", "+1", "true", "True", "UK", "U\u212a", "\u00e9", "e\u0301", "", "-999"]
# A type, its values, and the constants to compare them with.
COLUMNS = [
    (pa.int64(), [-999, 0, 1, 2, 2**60], [*NUMBERS, str(2**60 + 1)]),
    (pa.uint32(), [0, 1, 2, 2**32 - 1], NUMBERS),
    (pa.float64(), [-999.0, -0.0, 0.1, 1.0, 2.0, np.inf, np.nan], NUMBERS),
    (pa.float32(), [-999.0, 0.0, 0.1, 1.0, np.nan], NUMBERS),
    (pa.decimal128(5, 1), [Decimal(text) for text in ("-999", "0", "0.1", "2")], NUMBERS),
    (pa.bool_(), [False, True], ["True", "0", "'false'"]),
    (pa.date32(), [date(2024, 2, 29), date(2024, 3, 1), date(2024, 3, 4)], TIMES),
    (pa.timestamp("s"), MOMENTS, TIMES),
    (pa.timestamp("ns", "UTC"), MOMENTS, TIMES),
    (pa.timestamp("us", "America/New_York"), MOMENTS, TIMES),
    (pa.string(), ["2024-02-29", "2024-03-01", "2024-03-01T00:00", "2024-03-04"], TIMES),
    (pa.string(), WORDS, ["'NO'", "'SE'", "'UK'", "'\u00e9'", "1", "''"]),
]


@st.composite
def filtered_tables(draw):
    kind, values, constants = draw(st.sampled_from(COLUMNS))
    relations = ["==", "!=", "in", "not in"] + ([] if values is WORDS else ["<", "<=", ">", ">="])
    single = st.builds("v {} ({})".format, st.sampled_from(relations), st.sampled_from(constants))
    tests = single | single | st.sampled_from(["v is None", "v is not None", "i < 4", "i > 7"])
    where = st.recursive(
        tests,
        lambda inner: (
            inner.map("not ({})".format)
            | st.builds("({}) {} ({})".format, inner, st.sampled_from(["and", "or"]), inner)
        ),
        max_leaves=3,
    )
    # Every pair of values is a row group, so each bound meets each constant.
    pairs = [value for a in [*values, None] for b in [*values, None] for value in (a, b)]
    y = np.random.default_rng(0).normal(size=len(pairs))
    return pa.table({"v": pa.array(pairs, kind), "i": np.arange(len(pairs)), "y": y}), draw(where)


@settings(max_examples=150)
@given(filtered_tables(), st.sampled_from([None, "-999,SE"]))
def test_skipping_row_groups_equals_not_skipping(case, missing_values):
    table, where = case
    options = {"target": "y", "features": [], "where": where, "missing_values": missing_values, **STATED}
    expected = fitted(table, **options)
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = streamblr.fit(
                write(Path(folder, "a.parquet"), table, row_group_size=2), allow_missing=True, **options
            )
        except DataError as error:
            assert "leaves no row" in str(error)
            assert expected.n_rows == 0
            return
    assert_same(model, expected)
    assert model.n_filtered + model.n_skipped == expected.n_filtered + expected.n_skipped
    if not pa.types.is_floating(table["v"].type):  # statistics hide NaN
        assert model.n_filtered == expected.n_filtered


def damage(path, groups):
    """Overwrite the pages of some row groups, and leave the footer whole."""
    data, footer = bytearray(path.read_bytes()), pq.read_metadata(path)
    for group in map(footer.row_group, groups):
        for column in map(group.column, range(footer.num_columns)):
            start = column.dictionary_page_offset or column.data_page_offset
            data[start : start + column.total_compressed_size] = b"\xff" * column.total_compressed_size
    path.write_bytes(data)


@pytest.mark.parametrize(
    "where",
    [
        "i < 100 or i >= 300",
        "not (1 <= x < 3)",
        "day < '2024-04-10' or day >= '2024-10-27'",
        "country in ('DK', 'SE')",
        "country != 'FI' and country != 'NO'",
    ],
)
def test_row_groups_that_cannot_match_are_not_decoded(where, tmp_path):
    frame = houses().assign(i=np.arange(400), x=np.arange(400) / 100, day=pd.date_range("2024-01-01", periods=400))
    frame["country"] = np.repeat(["DK", "FI", "NO", "SE"], 100)
    damage(path := write(tmp_path / "a.parquet", frame, row_group_size=100), [1, 2])
    model = streamblr.fit(path, formula="price ~ area", where=where)
    assert_same(model, fitted(frame.query(where), "price", ["area"]))
    assert model.n_filtered == model.evaluate(path).filtered == 200
    assert verify(model, path).ok


@pytest.mark.parametrize("giant", [False, True])
def test_a_resumed_fit_has_the_same_bits(giant, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_UNIT_ROWS", 100_000)
    monkeypatch.setattr(parquet, "_GIANT_ROWS", 50_000 if giant else 10**9)
    random, i = np.random.default_rng(0), np.arange(900_000)
    table = {"i": i, "x": random.normal(size=len(i)), "y": random.normal(size=len(i))}
    path = write(tmp_path / "a.parquet", table, row_group_size=60_000)
    options = {"formula": "y ~ x", "where": "(i < 130000 or 250000 < i < 290000 or i > 600000) and x > -1"}
    whole, stop, ticks = streamblr.fit(path, **options), threading.Event(), []

    def stop_soon(*_):
        ticks.append(None)
        if len(ticks) == 5:
            stop.set()

    assert streamblr.fit(path, checkpoint=tmp_path / "m.blr", stop=stop, on_progress=stop_soon, **options).n_rows == 0
    assert_identical(streamblr.fit(path, checkpoint=tmp_path / "m.blr", threads=1), whole)
    assert whole.n_rows + whole.n_filtered == len(i)
    assert whole.n_rows == len(pd.DataFrame(table).query(options["where"]))


def lake(folder):
    frame = houses().assign(month=np.repeat([1, 2, 10, 11], 100))
    for (month, city), rows in frame.groupby(["month", "city"]):
        write(folder / f"month={month:02}/city={city}/a.parquet", rows[["area", "price"]].reset_index(drop=True))
    return frame


def test_folders_that_cannot_match_are_not_opened(tmp_path, caplog):
    frame, where = lake(tmp_path), "month >= 2 and city != 'Alta' and area > 50"
    for path in *tmp_path.glob("month=01/*/*"), *tmp_path.glob("*/city=Alta/*"):
        path.write_bytes(b"PAR1 damaged")
    with caplog.at_level(logging.INFO, "streamblr"):
        model = streamblr.fit(tmp_path, formula="price ~ area + month", where=where)
    assert "passed over 7 files" in caplog.text
    assert model.names == ["intercept", "area", "month=02", "month=10", "month=11"]
    np.testing.assert_allclose(model.mean, fitted(frame.query(where), None, formula="price ~ area + C(month)").mean)
    assert len(model.ledger.paths) == 9
    assert verify(model, tmp_path).ok
    assert model.evaluate(tmp_path).rows == model.n_rows
    assert model.evaluate(tmp_path, where="month == 10 and city == 'Oslo'").rows == sum(frame.city[200:300] == "Oslo")
    with pytest.raises(DataError, match="16 files lie in folders that cannot match"):
        streamblr.fit(tmp_path, target="price", where="month > 12")


@pytest.mark.parametrize(
    ("folders", "where", "date_format", "kept"),
    [
        (["2024-3-1", "2024-3-2", "2024-02-29"], "k == '2024-03-01'", None, 1),
        (["20240301", "20240302", "20240229"], "k >= '2024-03-01'", "%Y%m%d", 2),
        (["01-03-2024", "03-01-2024"], "k == '2024-03-01'", "%d-%m-%Y", 1),
        (["1e3", "2e3", "1000.0"], "k == 1000", None, 2),
        (["A7", "12", "012", "B"], "k in ('A7', 12)", None, 3),
        (["1", "2", "__HIVE_DEFAULT_PARTITION__"], "not k == 1", None, 1),
        (["1", "2", "__HIVE_DEFAULT_PARTITION__"], "k is None or k % 2 == 0", None, 2),
        (["1", "2"], "k == 1 or y > 0", None, 2),
    ],
)
def test_a_folder_is_judged_as_it_would_be_read(folders, where, date_format, kept, tmp_path):
    for i, folder in enumerate(folders):
        write(tmp_path / f"k={folder}/a.parquet", {"y": [1.0 + i]})
    model = streamblr.fit(tmp_path, formula="y ~ 1", where=where, date_format=date_format)
    assert model.n_rows == len(model.ledger.paths) == kept


def test_a_unit_travels_to_a_cluster(tmp_path):
    distributed = pytest.importorskip("distributed")
    random = np.random.default_rng(0)
    table = {"i": np.arange(400_000), "x": random.normal(size=400_000), "y": random.normal(size=400_000)}
    path = write(tmp_path / "a.parquet", table, row_group_size=50_000)
    options = {"formula": "y ~ x", "where": "i > 120000 and x > 0"}
    with distributed.Client(n_workers=1, threads_per_worker=1, dashboard_address=None, host="127.0.0.1") as client:
        assert_identical(streamblr.fit(path, client=client, **options), streamblr.fit(path, **options))
