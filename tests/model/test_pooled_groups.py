"""`by=` under the automatic prior: against known truth, a dense mixed model, and itself by other routes."""

import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, assert_identical, assert_same, fitted

import streamblr
from streamblr import DataError, Model, UndeterminedError
from streamblr.checks.verify import verify

close = np.testing.assert_allclose


class World:
    """Keys whose coefficients and level effects have this SD, and whose noise variances have so many dof."""

    def __init__(self, keys, sd, noise_dof=1e6, levels=1, seed=0):
        self.random = random = np.random.default_rng(seed)
        self.lines = [1.0, 2.0, -1.0] + sd * random.normal(size=(keys, 3))
        self.effects = (random.normal(size=levels) + sd * random.normal(size=(keys, levels))) * (levels > 1)
        self.noise = np.sqrt(noise_dof / random.chisquare(noise_dof, keys))

    def rows(self, keys):
        x, level = self.random.normal(size=(len(keys), 2)), self.random.integers(0, self.effects.shape[1], len(keys))
        truth = self.lines[keys, 0] + (self.lines[keys, 1:] * x).sum(axis=1) + self.effects[keys, level]
        frame = pd.DataFrame({"key": keys, "a": x[:, 0], "b": x[:, 1], "c": [f"c{i}" for i in level], "truth": truth})
        frame["y"] = truth + self.noise[keys] * self.random.normal(size=len(keys))
        frame["z"], frame["w"] = frame.y * 3 + self.random.normal(size=len(keys)), self.random.uniform(1, 2, len(keys))
        frame["at"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(len(keys)), "min")
        return frame

    def sample(self, count, keys=None):
        return self.rows(self.random.integers(*keys or (0, len(self.noise)), count))


def error(model, frame):
    return np.sqrt(np.mean((model.predict(frame).mean - frame.truth) ** 2))


def covered(interval, values):
    return np.mean((interval[0] <= values) & (values <= interval[1]))


def assert_same_groups(found, expected, rtol=1e-7):
    assert list(found.groups) == list(expected.groups)
    for key in list(expected.groups)[:30]:
        assert_same(found.groups[key], expected.groups[key], rtol=rtol)


@pytest.mark.parametrize(("noise_dof", "levels"), [(1e6, 1), (6, 1), (10, 12)])
def test_keys_that_differ_beat_one_line_and_separate_fits_with_honest_intervals(noise_dof, levels):
    world, features = World(1200, 0.5, noise_dof, levels), ["a", "b", "c"][: 2 + (levels > 1)]
    train, seen, unseen = world.sample(5000, (0, 600)), world.sample(5000, (0, 600)), world.sample(5000, (600, 1200))
    seen = seen[seen.key.isin(train.key)]
    pooled, line = fitted(train, "y", features, by="key"), fitted(train, "y", features)
    separate = min(error(fitted(train, "y", features, by="key", ridge=ridge), seen) for ridge in (0.1, 1, 4))
    assert error(pooled, seen) < 0.8 * min(error(line, seen), separate)
    assert error(pooled, unseen) < 1.01 * error(line, unseen)
    for frame in seen, unseen:
        assert 0.93 < covered(pooled.predict(frame).interval(), frame.y) < 0.97
    assert 0.93 < covered(pooled.predict(seen).interval_mean(), seen.truth) < 0.97
    between = pooled.components["key"]
    assert between.names == ["intercept", *features]
    close(between.sd[:3], 0.5, atol=0.1)
    close(between.sd[3:], 0.5, atol=0.2)
    assert np.abs(between.correlation - np.eye(len(between.names))).max() < 0.25


def test_keys_that_do_not_differ_come_close_to_one_line_and_no_sd_collapses():
    world = World(1500, 0.0)
    model, later = fitted(world.sample(9000), "y", ["a", "b"], by="key"), world.sample(5000)
    assert error(model, later) < 0.06
    assert 0.94 < covered(model.predict(later).interval(), later.y) < 0.96
    assert (model.components["key"].sd > 0.02).all()


def test_the_flights_by_aircraft_are_as_good_as_one_line():
    frame = pd.read_parquet(ROOT / "data/flights/2013-01.parquet").dropna(subset=["arr_delay", "tailnum"])
    early, features = frame.time_hour.dt.day <= 14, ["dep_delay", "distance"]
    later = frame[~early].assign(truth=frame.arr_delay)
    model = fitted(frame[early], "arr_delay", features, by="tailnum")
    assert error(model, later) < 1.02 * error(fitted(frame[early], "arr_delay", features), later)
    predicted = model.predict(later)
    assert (predicted.se_mean > 0).all()
    assert 0.93 < covered(predicted.interval(), later.arr_delay) < 0.97


def test_the_posterior_is_that_of_the_dense_mixed_model_with_the_reported_components():
    frame = World(41, 0.4, levels=4).sample(400, (0, 40))
    model = fitted(frame, "y", ["a", "b", "c"], by="key", weight="w", noise_precision=1.0)
    between, common = model.components["key"], model.components["c"].sd[0]
    spread = np.diag(np.full(7, between.sd[3] ** 2))
    spread[:3, :3] = (between.correlation * np.outer(between.sd, between.sd))[:3, :3]

    def columns(rows):
        own = np.column_stack([np.ones(len(rows)), rows.a, rows.b, *(rows.c == f"c{i}" for i in range(4))])
        return np.hstack([own, *(own * (rows.key == key).to_numpy()[:, None] for key in range(41))])

    precision = np.kron(np.diag([0, *[1] * 41]), np.linalg.inv(spread))
    precision[:7, :7] = np.diag([0, 0, 0, *[common**-2] * 4])
    X, later = columns(frame), World(41, 0.4, levels=4).rows(np.arange(41))
    cov = np.linalg.inv(X.T @ (X * frame.w.to_numpy()[:, None]) + precision)
    at, predicted = columns(later), model.predict(later)
    close(predicted.mean, at @ cov @ X.T @ (frame.w * frame.y), atol=1e-5)
    close(predicted.se_mean, np.sqrt(np.einsum("ij,jk,ik->i", at, cov, at)), rtol=1e-5)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_few_large_groups_keep_their_own_fits_and_promise_little_for_another(count):
    hits = []
    for seed in range(8):
        world = World(count + 50, 0.5, seed=seed)
        world.noise[:count] = [0.3, 0.01, 1.0][:count]
        frame, later = world.sample(2000 * count, (0, count)), world.sample(500, (count, count + 50))
        model, separate = (fitted(frame, "y", ["a", "b"], by="key", ridge=ridge) for ridge in (None, 0))
        for key, alone in separate.groups.items():
            assert (np.abs(model.groups[key].mean - alone.mean) < alone.se).all()
            close(model.groups[key].se, alone.se, rtol=0.1)
        hits.append(covered(model.predict(later).interval_mean(), later.truth))
    assert np.mean(hits) > 0.93


def test_units_and_offsets_change_no_prediction():
    frame = World(1100, 0.3, 8, 3).sample(5000)
    moved = frame.assign(a=frame.a * 1e4 + 1.7e9, b=frame.b / 1e6, y=frame.y * 100 - 1e6)
    plain, other = (fitted(rows, None, formula="y ~ c*a + b", by="key").predict(rows) for rows in (frame, moved))
    close((other.mean + 1e6) / 100, plain.mean, atol=1e-4)
    close(other.se / 100, plain.se, rtol=1e-4)


def test_order_merging_and_tuning_give_one_model_even_when_the_groups_are_sampled():
    frame = World(1000, 0.3, 8, 3).sample(6000)
    whole, half, rest = (
        fitted(rows, "y", ["a", "b", "c"], by="key") for rows in (frame, frame[:3000:][::-1], frame[3000:])
    )
    rest.merge(half)
    assert_same_groups(rest, whole)
    separate = fitted(frame[:5900].query("c != 'c2'"), "y", ["a", "b", "c"], by="key", ridge=1)
    separate.update_many(frame[5900:].to_dict("records"))  # a level that their stack lacks moves groups out of it
    separate.update_table(frame[:5900].query("c == 'c2'"))
    separate.tune()
    assert_same_groups(separate, whole)
    whole.tune(ridge=1, noise_precision=1)
    assert_same_groups(whole, fitted(frame, "y", ["a", "b", "c"], by="key", ridge=1, noise_precision=1))


OPTIONS = [
    {"formula": "y ~ a + b"},
    {"formula": "y + z ~ a + c", "weight": "w"},
    {"formula": "y ~ c*a"},
    {"formula": "y ~ 0 + a + c", "noise_precision": 1.0},
    {"formula": "y ~ 1"},
    {"formula": "y ~ a + c", "half_life": 7},
    {"formula": "y ~ a + b", "half_life": "1h", "time": "at"},
]


def stream():
    """A level and a column's variation both come late."""
    frame = World(12, 0.5, 8, 3).sample(200)
    frame.loc[:100, "b"], frame.loc[:130, "c"] = 0.0, frame.c.replace("c1", "c0")
    return frame


@pytest.mark.parametrize("options", OPTIONS)
def test_events_agree_with_the_batch_formula_whatever_is_read_or_saved(options, tmp_path):
    frame, path = stream(), tmp_path / "m.blr"
    quiet, busy = Model(by="key", **options), Model(by="key", **options)
    quiet.update_many(rows := frame.to_dict("records"))
    for i, row in enumerate(rows):
        busy.update(row)
        if i > 10 and i % 3 == 0:
            busy.predict([rows[0], row | {"key": "new", "c": "new"}])
        if i % 25 == 0:
            busy.save(path)
            busy = streamblr.load(path)
    assert_identical(busy, quiet)
    assert verify(quiet, frame).ok
    at = pd.concat([frame[:6], frame[:2].assign(key=99), frame[:2].assign(c="new")])
    from_table, from_dicts = quiet.predict(at), quiet.predict(at.to_dict("records"))
    for name in "mean", "se", "se_mean", "dof":
        close(getattr(from_dicts, name), getattr(from_table, name), rtol=1e-8)
    afresh = fitted(frame, None, by="key", **options).predict(at)
    assert np.median(np.abs(from_table.mean - afresh.mean) / afresh.se_mean) < 0.5


def test_a_refused_batch_leaves_the_population_as_it_was(monkeypatch):
    rows = stream().to_dict("records")
    model = Model(formula="y ~ a + b + c", by="key")
    model.update_many(rows[:20])
    untouched, learn_one = copy.copy(model), streamblr.groups.learning._learn_one

    def failing(store, key, event):
        if key == "last":
            raise DataError("as if interrupted")
        learn_one(store, key, event)

    monkeypatch.setattr(streamblr.groups.learning, "_learn_one", failing)
    with pytest.raises(DataError):
        model.update_many([rows[0] | {"key": "first"}, *rows[20:], rows[0] | {"key": "last"}])
    for one in model, untouched:
        one.update_many(rows[20:40])
    assert model.summary().to_dict() == untouched.summary().to_dict()


def test_thompson_draws_follow_the_prediction_for_seen_and_unseen_keys_and_levels():
    model = fitted(World(100, 0.5, levels=5).sample(1500), "y", ["a", "c"], by="key")
    at = [{"key": key, "a": 1.0, "c": level} for key in (0, "new") for level in ("c0", "new")]
    draws, predicted = model.sample(20_000, 1, at), model.predict(at)
    close(draws.mean(axis=0), predicted.mean, atol=0.04)
    close(draws.std(axis=0), predicted.se_mean * np.sqrt(predicted.dof / (predicted.dof - 2)), rtol=0.03)
    assert predicted.se_mean[0] < predicted.se_mean[2] < predicted.se_mean[3]


def test_effects_are_differences_from_the_population():
    world = World(200, 0.5)
    model = fitted(world.rows(np.repeat(np.arange(200), 40)), "y", ["a", "b"], by="key")
    effects = model.effects("key").to_pandas()
    assert list(effects) == ["level", "term", "rows", "mean", "se"]
    assert effects[:4].level.tolist() == ["0", "0", "0", "1"] and (effects.rows == 40).all()
    truth = (world.lines - world.lines.mean(axis=0)).ravel()
    assert 0.92 < np.mean(np.abs(effects["mean"] - truth) < 1.96 * effects.se) < 0.98
    record = model.summary().to_dict()
    close(record["population"]["mean"], world.lines.mean(axis=0), atol=0.04)
    close(record["components"]["key"]["sd"], model.components["key"].sd)
    assert "200 by key, pooled" in str(model.summary())


def test_under_a_half_life_in_time_keys_that_fell_silent_leave_the_population():
    old, new = World(200, 0.1).sample(2000, (0, 100)), World(200, 0.1).sample(2000, (100, 200))
    new = new.assign(y=new.y + 10, at=new["at"] + pd.Timedelta("300D"))
    model = fitted(pd.concat([old, new]), "y", ["a", "b"], by="key", half_life="7d", time="at")
    close(model.predict({"key": "new", "a": 0, "b": 0}).mean, 11, atol=0.2)


def test_awkward_targets_and_columns():
    frame = World(300, 0.3).sample(3000)
    rare = frame.assign(y=(frame.y > 4.5) * 1.0)
    predicted = fitted(rare, "y", ["a"], by="key").predict(rare)
    assert predicted.se.min() > 0.05 and abs(predicted.mean.mean() - rare.y.mean()) < 0.01
    exact = frame.assign(y=frame.truth, twin=frame.a, one=1.0)
    assert (
        error(
            fitted(exact, "y", ["a", "b", "twin", "one"], by="key"),
            exact.groupby("key").filter(lambda rows: len(rows) > 4),
        )
        < 1e-6
    )
    with pytest.raises(UndeterminedError, match="too few or too alike"):
        fitted(frame.assign(y=0.0), "y", ["a"], by="key").predict({"key": "new", "a": 0})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 30), st.integers(1, 25), st.sampled_from(OPTIONS), st.integers(0, 100))
def test_the_first_few_events_all_count(keys, rows, options, seed):
    frame = World(keys, 1.0, 4, 3, seed).sample(rows)
    model = Model(by="key", **options)
    for row in frame.to_dict("records"):
        model.update(row)
    assert model.n_rows == rows
    assert not verify(model, frame).differences
    assert np.isfinite(model.predict(frame).mean).all()
