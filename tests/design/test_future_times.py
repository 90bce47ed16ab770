"""A time that would erase a fading model is refused by row, and legitimate times are not."""

import signal
import time
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from pyarrow import csv
from support import assert_same, write

import streamblr
from streamblr.checks.verify import verify

NOW = datetime.now(UTC).replace(tzinfo=None, microsecond=0)
FAR = NOW + timedelta(days=35 * 365)
FADING = [{"half_life": "7d"}, {"window": "90d"}]
FORMS = [{"formula": "y ~ x"}, {"formula": "y ~ x", "by": "k"}, {"formula": "y ~ x + (1 | k)"}]


def rows_at(times):
    return [{"y": i * 0.7 % 3, "x": float(i % 5), "k": "ab"[i % 2], "t": t} for i, t in enumerate(times)]


def days_from(start, count=20):
    return [start + timedelta(days=day) for day in range(count)]


@pytest.mark.parametrize("fading", FADING)
@pytest.mark.parametrize("form", FORMS)
def test_every_route_refuses_by_row_and_changes_nothing(tmp_path, fading, form):
    past = days_from(datetime(2024, 1, 1))
    seconds = [moment.replace(tzinfo=UTC).timestamp() for moment in past]
    for good, wrong in (past, datetime(9999, 12, 31)), (past, FAR), (seconds, seconds[0] * 1_000):
        rows, options = rows_at([*good[:3], wrong, *good[3:]]), {"time": "t", **fading, **form}
        csv.write_csv(table := pa.Table.from_pylist(rows), tmp_path / "a.csv")
        for source, where in (tmp_path / "a.csv", "line 5"), (write(tmp_path / "a.parquet", table), "row 4"):
            with pytest.raises(streamblr.DataError, match=f"{where}: 't' is .*allow_future=True"):
                streamblr.fit(source, checkpoint=tmp_path / "m.blr", **options)
        assert not (tmp_path / "m.blr").exists()
        model = streamblr.Model(**options)
        with pytest.raises(streamblr.DataError, match=r"rows\[3\]: 't'"):
            model.update_many(rows)
        model.update_table(rows_at(good))
        before = model.summary().to_dict()
        for learn, data in (model.update, rows[3]), (model.update_table, table), (model.update_table, table[3:4]):
            with pytest.raises(streamblr.DataError, match="future"):
                learn(data)
        assert model.summary().to_dict() == before


@pytest.mark.parametrize("fading", FADING)
@pytest.mark.parametrize(
    "batches",
    [
        [days_from(datetime(year, 1, 1), 3) for year in (2019, 2003, 2024)] + [days_from(NOW, 3)],
        [days_from(FAR + timedelta(days=365 * years), 3) for years in (10, 0, 40)],
        [days_from(NOW - timedelta(days=10), 1_000)[::-50]],
        [[0.0, 5.0, 1e6], [5e9, 7e12]],
        [[1.7e12, 1.8e12], [1.7e15]],
    ],
    ids=["backfill and outage", "simulation", "history into forecast", "counter", "milliseconds"],
)
def test_legitimate_times_pass(fading, batches):
    by_table, by_event = (streamblr.Model("y", ["x"], time="t", **fading) for _ in range(2))
    for times in batches:
        by_table.update_table(rows_at(times))
        for row in rows_at(sorted(times)):
            by_event.update(row)
    assert min(by_table.n_rows, by_event.n_rows) > 0


def test_the_way_out_and_a_clock_that_is_set_back(tmp_path, monkeypatch):
    rows, options = rows_at([*days_from(NOW - timedelta(days=30)), FAR]), {"time": "t", "half_life": "7d"}
    source, path = write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), tmp_path / "m.blr"
    streamblr.fit(rows[:3], checkpoint=path, target="y", features="x", **options)
    assert streamblr.fit(source, checkpoint=path, allow_future=True).n_rows == 24
    assert streamblr.load(path).settings.allow_future

    with monkeypatch.context() as later:
        later.setattr(time, "time", FAR.timestamp)
        model = streamblr.fit(source, target="y", features="x", **options)
    assert verify(model, source).problems == []
    replayed = streamblr.Model("y", "x", **options)
    replayed.replay(rows)
    assert replayed.n_rows == 21


@pytest.mark.parametrize("fading", FADING)
def test_skipping_leaves_out_the_row_for_good(tmp_path, fading):
    rows, options = rows_at([*days_from(datetime(2024, 1, 1)), FAR]), {"formula": "y ~ x", "time": "t", **fading}
    source, clean = write(tmp_path / "a.parquet", pa.Table.from_pylist(rows)), streamblr.fit(rows[:-1], **options)
    for data in rows, source:
        model = streamblr.fit(data, skip_bad_rows=True, **options)
        assert_same(model, clean)
        assert model.n_bad == 1
    assert verify(model, source).ok


def test_the_server_refuses_it_and_keeps_the_metadata(tmp_path, serve):
    model = streamblr.Model("y", "x", half_life="7d", time="t")
    model.update_table(rows_at(days_from(datetime(2024, 1, 1))), metadata={"offset": 7})
    model.save(path := tmp_path / "m.blr")
    server = serve(path)
    status, answer = server.update(rows_at(["2024-02-01", "9999-12-31"]))
    assert status == 422
    assert "rows[1]: 't' is 9999-12-31" in str(answer)
    assert server.update(rows_at(["2024-02-01"]))[0] == 200
    server.stop(signal.SIGTERM)
    assert (streamblr.load(path).n_rows, streamblr.load(path).metadata) == (21, {"offset": 7})
