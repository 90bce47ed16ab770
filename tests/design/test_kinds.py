import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from support import assert_same, fitted, houses, write

import streamblr
from streamblr import DataError, Model
from streamblr.design import events
from streamblr.design.columns import Kind
from streamblr.design.settings import Settings
from streamblr.io.arrow import is_table

close = np.testing.assert_allclose


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1.5"], Kind.NUMBER),
        (["12", "1e3"], Kind.NUMBER),
        (["12", 3], Kind.NUMBER),
        (["12", "007"], Kind.CATEGORY),
        (["250", "250.0", "V10"], Kind.CATEGORY),
        (["20240131"], Kind.CATEGORY),
        (["2024-01-31", "2024-02-01T10:00+01:00"], Kind.TIME),
        (["2024-01-31", "2024-13-45"], Kind.CATEGORY),
    ],
)
def test_text_in_dicts(values, kind):
    rows = [{"x": value, "y": float(i)} for i, value in enumerate(values)]
    model = Model("y")
    model.update_many(rows)
    assert model.design.columns["x"].kind is kind
    assert_same(model, streamblr.fit(rows, target="y"))


def test_a_first_event_with_a_number_as_text_then_floats():
    model = Model("y", ridge=0)
    for x in "1.5", 2.5, "70", 4:
        model.update({"x": x}, 2 * float(x))
    close(model.mean, [0, 2], atol=1e-9)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())])
def test_text_converts_to_the_models_kind(kind):
    model = fitted(houses(), "price", ["area"])
    expected = model.predict({"area": 70.0}).mean
    close(model.predict({"area": "70"}).mean, expected)
    close(model.predict(pa.table({"area": pa.array(["70", None, ""], kind)})).mean, [expected, np.nan, np.nan])
    with pytest.raises(DataError, match="row 2, column 'area': 'big' is not a number"):
        model.predict(pa.table({"area": pa.array(["70", "big"], kind)}))
    with pytest.raises(DataError, match=r"rows\[1\]: 'area' .* 'big'"):
        model.predict([{"area": 1}, {"area": "big"}])


def test_iso_text_is_a_time_by_every_route(tmp_path):
    at = pd.date_range("2024-01-01", periods=200, freq="7h")
    frame = pd.DataFrame({"t": at, "y": np.sin(np.arange(200))})
    text = frame.assign(t=[moment.isoformat() for moment in at])
    by_event = Model("y", ridge=0)
    by_event.update_many(text.to_dict("records"))
    stream = pa.table(text).to_reader(7)
    sources = [text, stream, write(tmp_path / "t.parquet", text, row_group_size=30), pl.from_pandas(text).lazy()]
    for model in by_event, *(streamblr.fit(source, target="y", ridge=0) for source in sources):
        assert_same(model, fitted(frame, ridge=0), rtol=1e-7)
    assert fitted(text.astype({"t": "category"})).design.columns["t"].kind is Kind.CATEGORY


@pytest.mark.parametrize("codes", [[10001, 94110, 60601], [0.5, 1.5, 2.5]])
def test_a_pandas_categorical_stays_one_in_parquet(tmp_path, codes):
    frame = pd.DataFrame({"zip": pd.Categorical(codes * 10), "y": np.arange(30.0)})
    frame.to_parquet(tmp_path / "a.parquet")
    model = streamblr.fit(tmp_path, target="y")
    assert len(model.names) == 4
    assert_same(model, fitted(frame))


def test_a_fraction_never_becomes_a_level_unasked():
    model, asked = Model("y"), Model("y", categorical="x")
    for each in model, asked:
        each.update({"x": "12"}, 1.0)
        each.update({"x": 13.0}, 2.0)
        each.update_table({"x": [14.0], "y": [1.0]})
    asked.update({"x": 1.5}, 1.0)
    with pytest.raises(DataError, match=r"'x' is the number 1\.5.*`categorical=`"):
        model.update({"x": 1.5}, 1.0)
    with pytest.raises(DataError, match=r"row 2: 'x' is the number 1\.5.*`categorical=`"):
        model.update_table({"x": [1.0, 1.5], "y": [1.0, 2.0]})
    assert (model.n_rows, asked.n_rows) == (3, 4)


def test_text_with_a_fraction_shows_that_integer_levels_were_numbers():
    design = events.design_for(Settings.of("y"), {"x": "12", "y": 1})
    with pytest.raises(DataError, match="`categorical=`"):
        events.require_no_measurement(design, 0, ("1.5",), [("12",)])
    for new, known in ("13", ["12"]), ("12.0", ["12"]), ("1.5", ["12", "V10"]), ("1.5", []):
        events.require_no_measurement(design, 0, (new,), [(level,) for level in known])


@pytest.mark.parametrize(
    ("key", "values", "kind"),
    [
        ("month", ["11", "12"], Kind.CATEGORY),
        ("month", ["01", "11"], Kind.CATEGORY),
        ("month", ["11", "9"], Kind.NUMBER),
        ("size", ["11", "12"], Kind.NUMBER),
        ("size", ["NULL", "1e3", "0.5"], Kind.NUMBER),
        ("discount", ["5%25", "10%25"], Kind.NUMBER),
        ("code", ["100", "007"], Kind.CATEGORY),
        ("day", ["2024-01-31", "2024-02-01T10%3A00%3A00Z"], Kind.TIME),
    ],
)
def test_folders_are_judged_together(tmp_path, key, values, kind):
    for i, value in enumerate(values):
        write(tmp_path / str(i) / f"{key}={value}" / "a.parquet", {"y": [i, i + 1.0]})
    model = streamblr.fit(tmp_path, target="y")
    assert model.design.columns[key].kind is kind
    assert model.n_skipped == 2 * values.count("NULL")


def test_other_forms_of_a_table(tmp_path):
    frame = houses()
    dataset = ds.dataset(write(tmp_path / "a.parquet", frame, row_group_size=70))
    forms = [
        frame.to_dict("list"),
        frame.to_dict("series"),
        frame.to_dict("records"),
        {name: column.to_numpy() for name, column in frame.items()},
        pl.from_pandas(frame).to_dict(),
        pl.scan_parquet(tmp_path / "a.parquet").with_columns(pl.col("city").cast(pl.Categorical)),
        dataset,
        dataset.scanner(),
    ]
    for form in forms:
        assert is_table(form)
        assert_same(streamblr.fit(form, target="price"), fitted(frame, "price"))
    assert not any(map(is_table, [{}, [], {"v": [1, 2], "y": 3}, {"city": "Oslo"}, ["a.csv"], "a.csv", [forms[0]]]))
    with pytest.raises(DataError, match="'y' has 1 values, and 'x' 2"):
        fitted({"x": [1, 2], "y": [1]})
    with pytest.raises(DataError, match="Polars query failed"):
        fitted(pl.LazyFrame({"y": ["a"]}).cast(pl.Float64))


def test_every_null_in_a_list_of_dicts_is_missing():
    rows = [{"x": x, "y": 1.0} for x in (None, np.nan, pd.NA, 1, 2.5, "3")]
    assert streamblr.fit([*rows, {"y": 2.0}], target="y", allow_missing=True).missing == {"x": 4}


def test_vectors_in_a_dict_of_columns():
    X = np.random.default_rng(0).normal(size=(20, 2))
    for v in X, X.tolist():
        close(fitted({"v": v, "y": X @ [2, 3]}, ridge=0).mean, [0, 2, 3], atol=1e-9)


def test_a_null_stays_null_among_differing_dictionaries_of_views():
    entries = [["a", None], [None, "b"]]
    parts = [pa.DictionaryArray.from_arrays([0, 1], pa.array(own, pa.string_view())) for own in entries]
    model = fitted(pa.table({"g": pa.chunked_array(parts), "y": [1.0, 2, 3, 4]}))
    assert (model.names, model.missing) == (["intercept", "g=a", "g=b"], {"g": 2})
