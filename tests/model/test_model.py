import copy
import datetime as dt
import multiprocessing
import threading
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from oracles import by_chunks
from support import STATED, assert_identical, assert_same, fitted, houses, numbers

import streamblr
from streamblr import DataError, Model, SequentialPosterior, UsageError

close = np.testing.assert_allclose
CENTS = [Decimal("0.35"), Decimal("-7.01")]
DECIMALS = pa.decimal32(5, 2), pa.decimal128(30, 2), pa.decimal256(50, 9)
NEW_YEAR = dt.datetime(2024, 1, 1, 0, 0, 0, 123000)
FEATURES = ["area", "city", "floor"]


def column_values(array):
    """What a model reads from a column: with one row and a flat intercept, the mean is the target."""
    return [fitted(pa.table({"y": array.slice(i, 1)}), features=[]).mean[0] for i in range(len(array))]


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        *[(pa.array([0, 1, 100], kind), [0, 1, 100]) for kind in ("int8", "uint8", "int16", "uint32", "int64")],
        (pa.array([2**63 + 2**12], pa.uint64()), [2.0**63 + 2**12]),
        (pa.array(np.array([0.5, -2], "f2")), [0.5, -2]),
        (pa.array([0.1], pa.float32()), [float(np.float32(0.1))]),
        (pa.array([False] * 8 + [True]), [0] * 8 + [1]),
        *[(pa.array(CENTS, kind), [0.35, -7.01]) for kind in DECIMALS],
        *[(pa.array([dt.datetime(1969, 12, 31, 23, 59, 58)], pa.timestamp(unit)), [-2]) for unit in ("s", "ns")],
        *[(pa.array([NEW_YEAR], pa.timestamp(unit)), [1704067200.123]) for unit in ("ms", "us", "ns")],
        *[(pa.array([dt.date(1970, 1, 3)], kind), [172800]) for kind in (pa.date32(), pa.date64())],
        (pa.array([dt.timedelta(minutes=1.5)], pa.duration("ms")), [90]),
        (pa.array([dt.time(1, 0)], pa.time32("s")), [3600]),
        (pa.array([1.5, 2.5]).dictionary_encode(), [1.5, 2.5]),
    ],
)  # fmt: skip
def test_every_numeric_type_reads_exactly(array, expected):
    assert column_values(array) == expected


def test_fixed_size_lists_are_vectors():
    table = numbers(50)
    X = np.column_stack([table[f"x{i}"] for i in range(3)])
    rows = [[9, 9, 9], None, [1, None, 2], *X.tolist()]
    listed = pa.table({"v": pa.array(rows, pa.list_(pa.float64(), 3)), "y": [0, 0, 0, *table["y"].to_pylist()]})
    model = fitted(listed.slice(1), **STATED)
    assert (model.names, model.n_skipped) == (["intercept", "v[0]", "v[1]", "v[2]"], 2)
    close(model.mean, by_chunks(SequentialPosterior(3, **STATED), X, table["y"].to_numpy()).mean)
    close(model.predict({"v": X[0]}).mean, model.predict(listed).mean[3])


@pytest.mark.parametrize("share", [0.03, 0.6])
@pytest.mark.parametrize("features", [["area", "floor"], FEATURES])
def test_rows_with_a_null_or_nan_are_skipped_and_counted(share, features):
    frame = houses(3000)
    holes = {name: np.random.default_rng(i).random(3000) < share / 2 for i, name in enumerate(["area", "price"])}
    holes["area"][0] = True
    table = pa.table(frame).set_column(0, "area", pa.array(frame.area, mask=holes["area"]))
    table = table.set_column(4, "price", pa.array(np.where(holes["price"], np.nan, frame.price)))
    model = fitted(table, "price", features)
    gone = holes["area"] | holes["price"]
    assert_same(model, fitted(frame[~gone], "price", features))
    assert (model.n_skipped, model.missing) == (gone.sum(), {name: rows.sum() for name, rows in holes.items()})
    assert (np.isnan(model.predict(table).mean) == holes["area"]).all()


def test_empty_and_all_null_chunks_are_carried_past(tmp_path):
    frame = houses()
    nulls = pa.table({name: pa.nulls(3) for name in frame})
    model = Model("price", FEATURES)
    assert model.predict({"area": 1, "city": "Oslo", "floor": 1}).se == np.inf
    assert np.isinf(model.predict(frame[FEATURES]).se).all()
    model.save(tmp_path / "m.blr")
    model = streamblr.load(tmp_path / "m.blr")
    for table in nulls, frame[:0], frame[:200], nulls, frame[200:]:
        model.update_table(table)
    assert_same(model, fitted(frame, "price", FEATURES))
    assert model.n_skipped == 6


def test_pandas_polars_duckdb_and_permuted_columns_agree():
    frame = houses()
    expected = fitted(pa.table(frame), "price")
    assert expected.settings.options()["features"] == ["area", "city", "floor", "w"]
    for convert in lambda f: f.set_index(f.index * 7 % 401), pl.from_pandas, duckdb.from_df:
        assert_same(fitted(convert(frame), "price"), expected)
        assert_same(streamblr.fit(convert(frame), target="price"), expected)
        close(expected.predict(convert(frame)).se, expected.predict(frame).se)
    model = fitted(frame[:100], "price")
    model.update_table(frame[100:].iloc[:, ::-1].rename(columns=str.upper))
    assert_same(model, expected)
    assert pl.DataFrame(model.summary()).columns == ["name", "mean", "se", "lower", "upper"]


def test_a_stream_is_not_collected():
    peaks = []

    def batches():
        for seed in range(60):
            peaks.append(pa.total_allocated_bytes())
            yield from numbers(50_000, seed).cast(pa.schema(dict.fromkeys(numbers(1).column_names, "f4"))).to_batches()

    schema = pa.schema(dict.fromkeys(numbers(1).column_names, "f4"))
    assert fitted(pa.RecordBatchReader.from_batches(schema, batches())).n_rows == 3_000_000
    assert max(peaks) - peaks[0] < 3_000_000 * 16 / 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.drop(columns="area"), "no column 'area'"),
        (lambda f: f.assign(area="big"), "'area': 'big' is not a number"),
        (lambda f: f.assign(area=f.area.where(f.index != 70_000, np.inf)), "row 70,001: 'area' is inf"),
        (lambda f: f.assign(w=f.w.where(f.index != 5, -1)), "row 6: 'w' is negative"),
        (lambda f: f.assign(area=pd.Timestamp(0)), "'area' has the type timestamp"),
        (lambda f: f.assign(city=[[1]] * len(f)), "'city' has the type list"),
    ],
)
def test_a_bad_table_is_named_and_changes_nothing(change, message):
    model, twin = (fitted(houses(), "price", FEATURES, weight="w") for _ in range(2))
    with pytest.raises(DataError, match=message):
        model.update_table(change(houses(80_000)))
    assert_identical(model, twin)


@pytest.mark.parametrize("options", [STATED, {"ridge": 0}, STATED | {"half_life": 30}, STATED | {"weight": "w"}])
def test_events_equal_the_table(options):
    frame = houses(700).sort_values("city")
    model = Model("price", FEATURES, **options)
    for i, row in enumerate(frame.to_dict("records")):
        model.update(row) if i % 2 else model.update(row, row.pop("price"))
    expected = fitted(frame, "price", FEATURES, **options)
    assert_same(model, expected)
    close(model.predict(row)[:3], [values[-1] for values in expected.predict(frame)[:3]])


def test_events_take_times_in_any_spelling():
    moments = pd.date_range("2024-03-30", periods=50, freq="97min", tz="Europe/Oslo")
    frame = pd.DataFrame({"at": moments, "wait": pd.to_timedelta(np.arange(50) ** 2, "s"), "y": np.sin(np.arange(50))})
    model = Model(formula="y ~ at + wait + hour(at)", ridge=0)
    for i, (at, wait, y) in enumerate(frame.itertuples(index=False)):
        spellings = [at.to_pydatetime(), at.isoformat(), at.tz_convert("UTC"), at.tz_convert("Asia/Tokyo")]
        model.update({"at": spellings[i % 4], "wait": wait if i % 2 == 0 else wait.total_seconds()}, y)
    assert_same(model, fitted(frame, None, formula="y ~ at + wait + hour(at)", ridge=0), rtol=1e-7)
    for naive in {"at": "2024-04-01 09:00", "wait": 1}, frame.assign(at=frame["at"].dt.tz_localize(None)):
        with pytest.raises(DataError, match="no time zone"):
            model.predict(naive)


GOOD = {"area": 70.0, "city": "Molde", "floor": 2, "price": 30.0}


@pytest.mark.parametrize(
    "bad",
    [{"area": None}, {"area": np.nan}, {"area": "big"}, {"area": 10**400}, {"area": [1, 2]}, {"price": np.inf},
     {"price": "high"}, {"city": None}, {"city": np.nan}, {"city": {}}, {"city": "x" * 2000}, {"city": "\ud800"}],
)  # fmt: skip
@pytest.mark.parametrize("city", ["Oslo", "Molde"])
def test_a_bad_event_raises_and_changes_nothing(bad, city):
    model, twin = (fitted(houses(), "price", FEATURES) for _ in range(2))
    with pytest.raises(DataError, match=next(iter(bad))):
        model.update(GOOD | {"city": city} | bad)
    with pytest.raises(DataError, match=r"rows\[1\]"):
        model.update_many([GOOD, GOOD | bad])
    model.update(GOOD | {"city": "Alta"})
    twin.update(GOOD | {"city": "Alta"})
    assert_identical(model, twin)


def test_threads_share_a_model():
    frame = houses(2000)
    model = Model("price", FEATURES, categorical="floor", **STATED)

    def work(part):
        for i in range(0, len(part), 10):
            model.update_table(part[i : i + 5])
            for row in part[i + 5 : i + 10].to_dict("records"):
                assert model.predict(row).se > 0.5
                model.update(row)

    threads = [threading.Thread(target=work, args=(frame[i::4],)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(model, fitted(frame, "price", FEATURES, categorical="floor", **STATED))


def test_models_survive_deepcopy_and_another_process():
    model = fitted(houses(), None, formula="log(price) ~ area + city:floor")
    model.update(GOOD)
    twin = copy.deepcopy(model)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        returned = pool.apply(copy.copy, (model,))
    for each in model, twin, returned:
        each.update(GOOD)
    assert model.n_rows == 402
    assert_identical(twin, model)
    assert_identical(returned, model)


def test_tune_swaps_the_prior_without_the_data():
    frame = houses()
    model = fitted(frame, "price", FEATURES, **STATED)
    for prior in {"ridge": 0}, {"ard": True}, {}, {"prior_cov": {"area": 1e-6, "city=Oslo": 2, "city": 1}}:
        model.tune(**prior)
        assert_same(model, fitted(frame, "price", FEATURES, **prior))
    with pytest.raises(UsageError, match="'aera'"):
        model.tune(prior_cov={"aera": 1})
    assert model.strengths[1] == pytest.approx(model.noise_sd**2 * 1e6)


def test_several_targets_and_notebook_table():
    frame = houses().rename(columns={"area": "<b>area</b>"})
    model = fitted(frame, ["price", "w"], ["<b>area</b>", "city"])
    model.update({"<b>area</b>": 1.0, "city": "Molde"}, [2.0, 3.0])
    one = fitted(frame, "w", ["<b>area</b>", "city"])
    one.update({"<b>area</b>": 1.0, "city": "Molde"}, 3.0)
    close(model.mean[:, 1], one.mean, atol=1e-9)
    close(model.predict(frame).se[:, 1], one.predict(frame).se)
    assert np.shape(model.summary().to_dict()["cov"]) == (2, 7, 7)
    assert "<td>&lt;b&gt;area&lt;/b&gt;</td>" in model._repr_html_()
