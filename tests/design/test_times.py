from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fitted, run

import streamblr
from streamblr import DataError, Model
from streamblr.design.times import wall_clock, wall_clocks

close = np.testing.assert_allclose
HOURS = {"formula": "y ~ hour(t)", "ridge": 0}


def hourly(zone):
    at = pd.Series(pd.date_range("2024-01-01", periods=500, freq="1031min", tz=zone))
    return pd.DataFrame({"t": at, "y": at.dt.hour})


@pytest.mark.parametrize("zone", ["Europe/Berlin", "Europe/London", "Asia/Kolkata", "UTC", "-03:30", None])
def test_the_same_local_hours_by_every_route(tmp_path, zone):
    frame = hourly(zone)
    rows = [{"t": t.isoformat(), "y": y} for t, y in zip(frame.t, frame.y, strict=True)]
    objects = [row | {"t": datetime.fromisoformat(row["t"])} for row in rows]
    frame.loc[3, "t"] = None
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "b.csv", index=False, date_format="%d %b %Y %H:%M %z")
    pd.DataFrame(rows).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    models = [streamblr.fit(source, **HOURS) for source in [*tmp_path.iterdir(), pd.DataFrame(rows), objects]]
    for some in rows, objects, frame.dropna().to_dict("records"):
        models.append(Model(**HOURS))
        models[-1].update_many(some)
    for model in models:
        close(model.mean, [0, 1], atol=1e-9)
        close(model.predict(frame.dropna()).mean, frame.dropna().y, atol=1e-9)


def test_a_named_zone_tells_every_time():
    model = fitted(hourly("America/New_York"), None, **HOURS)
    noon = datetime(2040, 7, 1, 12, tzinfo=ZoneInfo("America/New_York"))
    for t in noon, noon.astimezone(UTC), "2040-07-01T16:00:00Z", "2040-07-01T18:00+02:00":
        close([model.predict({"t": t}).mean, *model.predict(pa.table({"t": [t]})).mean], 12)
    for naive in "2040-07-01T12:00", datetime(2040, 7, 1):
        for data in {"t": naive}, pa.table({"t": [naive]}):
            with pytest.raises(DataError, match=r"no time zone.*America/New_York"):
                model.predict(data)
    with pytest.raises(DataError, match="no time zone"):
        model.predict(pa.table({"t": ["2040-07-01T12:00Z", "2040-07-01T12:00"]}))
    day = date(2040, 7, 1)
    close([model.predict({"t": day}).mean, *model.predict(pa.table({"t": [day]})).mean], 0, atol=1e-9)


@pytest.mark.parametrize(("zone", "hours"), [("UTC", [10, 12, 12]), (None, [12, 12, 12])])
def test_utc_and_no_zone_both_take_naive_times(zone, hours):
    model = fitted(hourly(zone), None, **HOURS)
    texts = ["2024-07-01T12:00+02:00", "2024-07-01T12:00", "2024-07-01T12:00Z"]
    close(model.predict([{"t": t} for t in texts]).mean, hours)
    close(model.predict(pa.table({"t": texts})).mean, hours)


def test_a_kept_time_from_text_is_a_timestamp(tmp_path):
    (frame := hourly("Europe/Berlin")).to_csv(tmp_path / "a.csv", index=False)
    streamblr.fit(tmp_path / "a.csv", checkpoint=tmp_path / "m.blr", **HOURS)
    run("predict", tmp_path / "m.blr", tmp_path / "a.csv", "--keep", "t", "-o", tmp_path / "p.parquet")
    assert (pq.read_table(tmp_path / "p.parquet").to_pandas().t == frame.t).all()


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from(["Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "Africa/Casablanca", "Pacific/Apia"]),
    st.lists(st.integers(-(10**10), 10**11), max_size=5),
    st.integers(1900, 2100),
)
def test_offsets_are_those_of_zoneinfo(zone, anywhere, year):
    hours = datetime(year, 3, 1, tzinfo=UTC).timestamp() + 3600 * np.arange(1000)
    instants = np.concatenate([anywhere, hours, hours - 1])
    expected = [at + datetime.fromtimestamp(at, ZoneInfo(zone)).utcoffset().total_seconds() for at in instants]
    assert wall_clocks(instants, zone, "UTC").tolist() == expected
    assert wall_clock(instants[0], zone, timedelta()) == expected[0]
