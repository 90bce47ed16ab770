"""A filtered model is the model of the rows that pandas keeps, by every route."""

import json
import pickle
import signal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support import assert_identical, assert_same, fitted, houses, run, shown, write

import streamblr
from streamblr.checks.verify import verify
from streamblr.errors import DataError, UsageError

WHERE = 'price > 0 and city != "Alta" and 2 <= month <= 9 and sold >= "2024-02-15"'
FORMULA = "log(price) ~ area + city"


def sales(rows=600):
    frame = houses(rows).assign(sold=pd.date_range("2024-01-01", periods=rows, freq="13h"))
    frame["month"] = frame.sold.dt.month
    frame.loc[::7, "price"] = 0.0
    frame.loc[::14, "area"] = np.inf
    frame.loc[7::14, "area"] = np.nan
    return frame


FRAME = sales()
KEPT = FRAME.query(WHERE)


def by_route(route, folder):
    model = streamblr.Model(formula=FORMULA, where=WHERE, ridge=1)
    match route:
        case "pandas":
            model.update_table(FRAME)
        case "polars":
            model.update_table(pl.from_pandas(FRAME))
        case "update_many":
            model.update_many(FRAME.to_dict("records"))
        case "update":
            for row in FRAME.assign(sold=FRAME.sold.astype(str)).to_dict("records"):
                model.update(row, y=row.pop("price"))
        case "parquet":
            write(folder / "a.parquet", FRAME, row_group_size=50)
        case "csv":
            FRAME.assign(month=FRAME.month.map("{:02}".format)).to_csv(folder / "a.csv", index=False)
        case "jsonl":
            FRAME.to_json(folder / "a.jsonl", orient="records", lines=True, date_format="iso", double_precision=15)
    return streamblr.fit(folder, formula=FORMULA, where=WHERE, ridge=1) if any(folder.iterdir()) else model


@pytest.mark.parametrize("route", ["pandas", "polars", "update_many", "update", "parquet", "csv", "jsonl"])
def test_every_route_keeps_the_rows_that_pandas_keeps(route, tmp_path):
    model = by_route(route, tmp_path)
    assert_same(model, fitted(KEPT, None, formula=FORMULA, ridge=1))
    assert (model.n_filtered, model.n_skipped) == (len(FRAME) - len(KEPT), 0)
    assert "city=Alta" not in model.names
    assert np.isfinite(model.predict({"area": 50.0, "city": "Oslo"}).mean)
    assert np.isfinite(model.predict(KEPT[["area", "city"]]).mean).all()


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "price ~ area", "by": "city", "weight": "w"},
        {"formula": "price + w ~ area + C(month)", "half_life": 50},
        {"formula": "price ~ area", "half_life": "30d", "time": "sold"},
        {"formula": "price ~ area + (1 | floor)"},
        {"target": "price"},
    ],
    ids=["groups", "targets and forgetting", "timed forgetting", "a bar", "every other column"],
)
def test_it_works_with_the_other_settings(options, tmp_path):
    path = write(tmp_path / "a.parquet", FRAME, row_group_size=40)
    model = streamblr.fit(path, where=WHERE, checkpoint=tmp_path / "m.blr", **options)
    events, plain_events = streamblr.Model(where=WHERE, **options), streamblr.Model(**options)
    events.update_many(FRAME.to_dict("records"))
    plain_events.update_many(KEPT.to_dict("records"))
    for one, expected in (
        (streamblr.load(tmp_path / "m.blr"), streamblr.fit(KEPT.reset_index(drop=True), **options)),
        (pickle.loads(pickle.dumps(events)), plain_events),
    ):
        assert (one.n_rows, one.n_filtered) == (len(KEPT), len(FRAME) - len(KEPT))
        np.testing.assert_allclose(one.predict(KEPT).mean, expected.predict(KEPT).mean, rtol=1e-7)
    assert verify(model, path).ok


def test_a_filtered_event_changes_only_the_count():
    model = streamblr.Model("price", where='kind == "sale" and price > 0')
    model.update({"kind": "view", "page": "/"})
    model.update_many([{"kind": "view", "price": "free", "area": "?"}, {"kind": "sale", "area": 1.0, "price": 2.0}])
    assert model.names == ["intercept", "kind=sale", "area"]
    before = model.mean.copy()
    model.update({"kind": "sale", "area": 2.0, "price": -1.0})
    model.update({"kind": "sale", "area": 2.0, "price": 5.0}, y=-1.0)
    with pytest.raises(DataError, match=r"rows\[1\]: 'kind' is missing, so `where=` cannot decide"):
        model.update_many([{"kind": "view"}, {"area": 1.0, "price": 1.0}])
    assert (model.n_rows, model.n_filtered) == (1, 4)
    np.testing.assert_array_equal(model.mean, before)


def test_an_error_names_the_row_in_the_file(tmp_path):
    frame = pd.DataFrame({"t": np.arange(100), "x": 1.0, "y": np.where(np.arange(100) % 41 == 0, np.inf, 1.0)})
    with pytest.raises(DataError, match="row 83: 'y' is inf"):
        streamblr.fit(
            write(tmp_path / "a.parquet", frame, row_group_size=10), formula="y ~ x", where="t > 55 or t == 5"
        )


@pytest.mark.parametrize(
    ("values", "where", "count"),
    [
        (pa.array([0.1, 0.2, 0.3], pa.float32()), "v <= 0.1 or v == 0.3", 2),
        (pa.array([2**60, 2**60 + 1, 2**60 + 2]), f"v == {2**60 + 1}", 1),
        (pa.array(["01", "1.0", " 1", "true", "A1"]), "v == 1", 4),
        (pa.array([1, 2, 3]), "v in ('01', 'A1')", 1),
        (pa.array(["e\u0301", "\u00e9 ", "e"]), "v == '\u00e9'", 2),
        (pa.array([True, False, True]), "v", 2),
        (pa.array([True, False, True]), "v == False", 1),
        (pa.array(pd.date_range("2024-02-29 23:30", periods=3, freq="h", tz="Asia/Tokyo")), "v >= '2024-03-01'", 2),
        (
            pa.array(pd.date_range("2024-03-01 08:30", periods=3, freq="h", tz="Asia/Tokyo")),
            "v < '2024-03-01T00:00Z'",
            1,
        ),
        (pa.array(["2024-02-29T23:30-05:00", "2024-03-01T00:30+09:00"]), "v >= '2024-03-01' and hour(v) == 0", 1),
        (pa.array(["2024-02", "2024-03", "2024-11"]), "v >= '2024-03'", 2),
        (pa.array(pd.to_timedelta(["1h", "2h"])), "v > '1:30:00' and v > 5400", 1),
        (pa.array([1.0, np.inf, -np.inf]), "v > 0", 2),
    ],
)
def test_values_compare_alike_in_tables_files_and_events(values, where, count, tmp_path):
    table = pa.table({"v": values, "y": np.arange(len(values), dtype=float)})
    events = streamblr.Model("y", [], where=where)
    for row in table.to_pylist():
        events.update(row | ({"v": np.float32(row["v"])} if values.type == pa.float32() else {}))
    file = streamblr.fit(write(tmp_path / "a.parquet", table, row_group_size=1), formula="y ~ 1", where=where)
    for model in fitted(table, "y", [], where=where), file, events:
        assert (model.n_rows, model.n_filtered) == (count, len(values) - count)


def test_two_columns_of_text_compare_as_levels():
    frame = pd.DataFrame({"a": ["x", "01", "y", None], "b": ["x", "1", "x", "x"], "y": 1.0})
    model = fitted(frame, "y", [], where="a == b")
    assert (model.n_rows, model.n_filtered, model.missing) == (2, 1, {"a": 1})


def test_the_filter_is_remembered_and_merging_needs_the_same(tmp_path):
    first, second = (write(tmp_path / f"{i}.parquet", FRAME[i::2]) for i in range(2))
    checkpoint = tmp_path / "m.blr"
    half = streamblr.fit(first, formula=FORMULA, where=WHERE, checkpoint=checkpoint)
    with pytest.raises(UsageError, match=r"`where=` 'price > 1' contradicts"):
        streamblr.fit(second, where="price > 1", checkpoint=checkpoint)
    whole = streamblr.fit(second, checkpoint=checkpoint)
    assert_identical(whole, streamblr.fit(second, where=WHERE.replace(" > ", ">"), checkpoint=checkpoint))
    with pytest.raises(UsageError, match="differ in `where=`"):
        half.merge(fitted(KEPT, None, formula=FORMULA))
    half.merge(streamblr.fit(second, formula=FORMULA, where=" and ".join(reversed(WHERE.split(" and ")))))
    assert_same(half, whole)
    assert half.n_filtered == whole.n_filtered == len(FRAME) - len(KEPT)


def test_a_filter_that_leaves_no_row_saves_nothing(tmp_path):
    path, checkpoint = write(tmp_path / "a.parquet", houses()), tmp_path / "m.blr"
    with pytest.raises(DataError, match="leaves no row: 400 rows fail it"):
        streamblr.fit(path, target="price", where="city == 'oslo'", checkpoint=checkpoint)
    assert not checkpoint.exists()


@pytest.mark.parametrize("progressive", [False, True])
def test_evaluate_replaces_the_filter(progressive, tmp_path):
    frame = FRAME.query("price > 0").assign(split=lambda rows: np.where(rows.floor > 3, "a", "b"))
    path = write(tmp_path / "a.parquet", frame, row_group_size=50)
    model = streamblr.fit(path, formula=FORMULA, where="month <= 9")
    plain = fitted(frame.query("month <= 9"), None, formula=FORMULA)
    options = {"by": "city", "progressive": progressive, "warm": progressive}
    for where, source in (None, path), ("month > 9", path), ("split == 'b'", frame.drop(columns="month")):
        chosen = frame.query(where or "month <= 9")
        found, expected = model.evaluate(source, where=where, **options), plain.evaluate(chosen, **options)
        assert (found.rows, found.filtered, list(found.by)) == (
            len(chosen),
            len(frame) - len(chosen),
            list(expected.by),
        )
        assert found.rmse == pytest.approx(expected.rmse)
    assert model.evaluate(path, where="True").rows == len(frame)
    with pytest.raises(DataError, match="leaves no row"):
        model.evaluate(path, where="month > 12")


def test_the_commands(tmp_path):
    checkpoint, text, filtered = tmp_path / "m.blr", FRAME.to_csv(index=False).encode(), len(FRAME) - len(KEPT)
    done = run("fit", "-", "--formula", FORMULA, "--where", WHERE, "--checkpoint", checkpoint, stdin=text)
    assert f"filtered out {filtered} rows" in done.stderr
    assert f"{len(KEPT)} used, {filtered} filtered out" in done.stdout
    assert WHERE in done.stdout
    assert shown(checkpoint).items() >= {"where": WHERE, "filtered": filtered, "skipped": 0}.items()
    scores = run("evaluate", checkpoint, "-", "--where", "price > 0 and floor == 3", "--json", stdin=text)
    assert json.loads(scores.stdout)["rows"] == sum((FRAME.price > 0) & (FRAME.floor == 3))
    run("report", checkpoint, write(tmp_path / "a.parquet", FRAME, row_group_size=20), "--output", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert f"Left out by the filter: {filtered}." in page
    assert f"Rows scored: {len(KEPT)}." in page


def test_the_server_replays_its_journal_through_the_filter(tmp_path, serve):
    where = 'kind == "sale" and (vip or price > 0)'
    model = fitted(houses().assign(kind="sale", vip=False), "price", ["area"], where=where)
    model.save(tmp_path / "m.blr")
    server = serve(tmp_path / "m.blr", "--checkpoint-every", "1000")
    rows = [{"kind": "view", "area": "private"}, {"kind": "sale", "area": 3.0, "price": 2.0}]
    assert server.update(rows)[0] == 200
    assert server.update([{"area": 3.0, "price": 2.0}])[0] == 422
    model.update_many(rows)
    assert server.summary()["filtered"] == 1
    server.stop(signal.SIGKILL)
    assert not any(b"private" in path.read_bytes() for path in tmp_path.iterdir())
    replayed = streamblr.load(tmp_path / "m.blr")
    assert_same(replayed, model)
    assert replayed.n_filtered == 1
