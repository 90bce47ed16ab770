"""A window holds the batch fit on the rows that remain."""

import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lake import assert_holds, day, save
from support import assert_identical, assert_same, fitted, run, shown

import streamblr
from streamblr import DataError, UsageError
from streamblr.checks.verify import verify
from streamblr.summaries.window import Window

START = pd.Timestamp("2024-01-01")
WINDOW = {"formula": "y ~ x + g", "window": "5d", "time": "t"}


def dated(number, rows=12):
    return day(number, rows).assign(t=START + pd.Timedelta(days=number))


def last_days(frame, days=5):
    return frame[frame.t > frame.t.max() - pd.Timedelta(days=days)]


@given(st.integers(1, 4_000), st.integers(-40_000, 40_000), st.integers(0, 4_100))
def test_steps_are_exact_for_dates(days, latest, age):
    window = Window.parse(f"{days}d")
    assert (window.steps_of((latest - age) * 86_400.0) >= window.first_step(latest * 86_400.0)) == (age < days)


@given(st.integers(1, 10**8), st.integers(0, 2 * 10**9), st.floats(0, 2))
def test_no_row_leaves_early_and_none_stays_a_step_too_long(seconds, latest, share):
    window, age = Window(seconds), round(share * seconds)
    stays = window.steps_of(float(latest - age)) >= window.first_step(float(latest))
    assert (stays or age >= seconds) and (not stays or age < seconds + window.step)


@pytest.mark.parametrize(
    "options", [{}, {"by": "g", "formula": "y ~ x", "ridge": 1}, {"half_life": "2d"}, {"formula": "y ~ x + (1 | g)"}]
)
@pytest.mark.parametrize("route", ["files", "shuffled file", "events", "tables", "merge"])
def test_every_route_gives_the_fit_on_the_last_days(tmp_path, options, route):
    frames, options = list(map(dated, range(12))), WINDOW | options | ({"ridge": 1} if route == "events" else {})
    every, model = pd.concat(frames), streamblr.Model(**options)
    if route == "files":
        for i, frame in enumerate(frames):
            save(tmp_path / f"data/{i}.{'csv' if i % 2 else 'parquet'}", frame)
            model = streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr", **options)
        assert verify(model, tmp_path / "data").ok
    elif route == "shuffled file":
        model = streamblr.fit(save(tmp_path / "all.parquet", every.sample(frac=1, random_state=0)), **options)
    elif route == "events":
        for row in pd.concat([*frames[:9], *frames[:8:-1], frames[0]]).to_dict("records"):
            model.update(row)
    elif route == "tables":
        for some in frames[:3], frames[3:10], frames[11:], frames[10:11], frames[:1]:
            model.update_table(pd.concat(some))
    else:
        model.update_table(every[::2])
        model.merge(fitted(every[1::2], None, **options))
    plain = {name: value for name, value in options.items() if name != "window"} | {
        "time": options.get("half_life") and "t"
    }
    whole = fitted(last_days(every), None, **plain)
    for key in whole.groups if "by" in options else [None]:
        assert_same(*(one.groups[key] if key else one for one in (model, whole)), 1e-5)


def test_the_window_moves_back_when_a_file_from_the_future_leaves(tmp_path):
    paths = [save(tmp_path / f"{i}.parquet", dated(i)) for i in (*range(8), 30)]
    model = streamblr.fit(paths, **WINDOW)
    assert model.n_rows == 12
    paths[0].unlink()
    other = copy.copy(model)
    model.remove(paths[-1])
    assert_holds(model, *map(dated, range(3, 8)))
    paths[4].unlink()
    with pytest.raises(DataError, match=r"4\.parquet' to be read again"):
        other.remove(paths[-1])
    assert_holds(other, dated(30))


def test_files_that_have_left_the_window_may_be_deleted_and_the_latest_restated(tmp_path):
    def fit(**options):
        return streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr", **WINDOW | options)

    for number in range(9):
        save(tmp_path / f"data/{number}.parquet", dated(number))
        (tmp_path / f"data/{number - 6}.parquet").unlink(missing_ok=True)
        assert_holds(fit(), *map(dated, range(max(0, number - 4), number + 1)))
    (tmp_path / "data/3.parquet").unlink()
    save(tmp_path / "data/8.parquet", dated(8, 20))
    assert_holds(fit(deleted="drop"), *map(dated, range(4, 8)), dated(8, 20))


def test_a_run_file_by_file_is_identical_to_one_run(tmp_path):
    for number in range(9):
        save(tmp_path / f"data/{number}.parquet", dated(number), dated(number + 1, 5))
        model = streamblr.fit(tmp_path / "data", checkpoint=tmp_path / "m.blr", **WINDOW)
    assert_identical(model, streamblr.fit(tmp_path / "data", **WINDOW))


def test_the_command_takes_a_window(tmp_path):
    save(tmp_path / "a.csv", *map(dated, range(9)))
    arguments = "fit", tmp_path / "a.csv", "--checkpoint", tmp_path / "m.blr"
    assert "holds 60 rows" in run(*arguments, "--formula", "y ~ x", "--window", "5d", "--time", "t").stderr
    assert shown(tmp_path / "m.blr")["rows"] == 60
    assert "--window '6d' contradicts" in run(*arguments, "--window", "6d", code=2).stderr
    run(*arguments, "--window", "120h")


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"time": None}, "goes with"), ({"window": "90"}, "a duration"), ({"half_life": 100}, "cannot be combined")],
)
def test_a_window_needs_a_duration_and_a_clock(options, cause):
    with pytest.raises(UsageError, match=cause):
        streamblr.Model(**WINDOW | options)


def test_missing_values_leave_with_their_days():
    frames = [dated(number).assign(x=lambda frame: frame.x.where(np.arange(12) != 3)) for number in range(9)]
    model = fitted(pd.concat(frames), None, **WINDOW)
    assert (model.n_rows, model.n_skipped) == (55, 5)


def test_an_empty_column_is_named_under_a_window(tmp_path):
    path = tmp_path / "sales.csv"
    path.write_text("day,city,area,price\n" + "".join(f"2024-01-{day:02},,{day},{2 * day}\n" for day in range(1, 29)))
    with pytest.raises(streamblr.DataError, match="28 of 28 rows lack a value: 'city' in 28"):
        streamblr.fit(path, target="price", features=["area", "city"], time="day", window="10d")
