"""`verify` passes every kind of sound keyed model, and no kind on other rows or with a wrong posterior."""

import numpy as np
import pytest
from mixed import crowd, fit, visits
from support import STATED

from streamblr import Model
from streamblr.checks.verify import verify
from streamblr.results.keyed import KeyedSnapshot


def table(rows=1_500, seed=0):
    frame, noise = visits(rows, 60, seed), np.random.default_rng(seed + 7).normal(size=rows)
    frame["t"] += 1.7e9
    frame["pure"] = noise - frame.assign(noise=noise).groupby("user").noise.transform("mean")  # a variance of zero
    frame["session"], frame["silent"] = np.arange(rows) // 5, np.where(frame.index < 50, 5 + frame.z, 0)
    frame["steady"], frame["sharp"] = np.sin(frame.user) + 1e-7 * frame.z, frame.y + 1e5 * np.cos(frame.user)
    frame["exact"] = 3 * frame.x + np.sin(frame.user)
    return frame.assign(constant=0.1, zero=0.0, far=frame.y + 1e8, copy=frame.x, only="one")


KINDS = [
    ("y ~ x + (1 | user)", {}),
    ("y ~ 0 + (1 | user)", {}),
    ("y ~ 0 + x + (0 + z | user)", {}),
    ("y ~ x + z + (x | user) + (z || shop) + C(day)", {"weight": "w"}),
    ("y ~ x * shop + only + (1 | user/day)", {}),
    ("y + v ~ x + (x | user) + shop", {}),
    ("pure ~ (1 | user)", {}),
    ("y ~ x + fixed(user) + (1 | shop)", {}),
    ("y ~ x * fixed(shop) + fixed(day) + (1 | user)", {}),
    ("y ~ t * fixed(shop) + (1 | day)", {}),
    ("y ~ x + shop + (1 | user)", {"ridge": 0}),
    ("y ~ x + fixed(day) + shop + (1 | user)", {"ridge": 3}),
    ("y ~ x * shop + (x | user)", {"prior_mean": 1, **STATED}),
    ("y ~ t + shop + (1 | user)", {"prior_precision": 2}),
    ("y ~ x + copy + constant + (1 | user)", {}),
    ("y ~ t + (t | user)", {}),
    ("y ~ steady + (1 | user)", {}),
    ("sharp ~ x + steady + (1 | user)", {}),
    ("far ~ x + (1 | user) + shop", {}),
    ("exact ~ x + (1 | user)", {}),
    ("constant ~ x + (1 | user)", {}),
    ("zero ~ x + (1 | user)", {}),
    ("y ~ x + (x | user) + shop", {"half_life": 500}),
    ("y ~ x + silent + (1 | session) + (1 | user)", {"half_life": 20}),
    ("y ~ x + (1 | session) + shop", {"half_life": "20min", "time": "t", "weight": "w"}),
]


def assert_confirmed(model, frame, least=4):
    verdict = verify(model, frame)
    assert verdict.ok, str(verdict)
    assert min(verdict.mean_digits, verdict.se_digits) > least, str(verdict)


@pytest.mark.parametrize(("formula", "options"), KINDS, ids=str)
def test_a_model_is_confirmed_by_its_own_rows_and_by_no_others(formula, options):
    frame, target = table(), formula.partition(" ~")[0].split()[-1]
    model = fit(frame, formula, **options)
    assert_confirmed(model, frame)
    others = [frame.assign(**{target: table(seed=1).y})]
    others += [frame.assign(**{target: frame[target] + 0.1 * (frame.index == row)}) for row in (0, 1_499)]
    for other in others:
        verdict = verify(model, other)
        assert not verdict.ok
        assert f"differ from the model's in {target!r}" in str(verdict)


@pytest.mark.parametrize("options", [{}, {"half_life": 300}, {"half_life": 10}, {"half_life": 300, "ridge": 2}])
def test_a_model_that_learned_from_events_is_confirmed(options):
    frame = table(700)
    model = fit(frame[:600], "y ~ x + t + (x | user) + shop", **options)
    for row in frame[600:].to_dict("records"):
        model.update(row)
    assert_confirmed(model, frame)


@pytest.mark.parametrize("options", [{}, {"half_life": 50}])
def test_a_plain_category_that_turned_keyed_is_confirmed(options):
    frame, model = crowd(4_000), Model(formula="y ~ x + user + shop * z", **options)
    for rows in frame[:200], frame[200:]:
        model.update_table(rows)
    assert isinstance(model.snapshot(), KeyedSnapshot)
    assert_confirmed(model, frame)
    assert "a sample of" in str(verify(model, frame))


def test_rows_under_the_wrong_level_show():
    frame = table()
    model = fit(frame, "y ~ x + (1 | user) + (1 | shop)")
    other = frame.index[frame.user != frame.user[0]][0]
    swapped = frame.copy()
    swapped.loc[[0, other], "user"] = frame.user[[other, 0]].to_numpy()
    assert "of the levels of 'user', such as" in str(verify(model, swapped))
    assert "1 rows have a level of 'shop'" in str(verify(model, frame.assign(shop=["new", *frame.shop[1:]])))
    assert not verify(model, frame[:0]).ok


def test_wrong_pairs_show_though_every_level_keeps_its_sums():
    frame = table()
    frame.loc[:1, ["user", "shop", "y"]] = [[1, "s1", 3.0], [2, "s2", 3.0]]
    model = fit(frame, "y ~ (1 | user) + (1 | shop)")
    frame.loc[:1, "shop"] = ["s2", "s1"]
    assert "in 2 of the levels of 'shop'" in str(verify(model, frame))


def test_only_a_level_that_has_faded_away_may_be_lacking():
    frame = table()
    model = fit(frame, "y ~ x + (1 | session)", half_life=20)
    assert "session=0" not in model.names
    frame.loc[1_400, "session"] = 0
    assert "1 rows have a level of 'session'" in str(verify(model, frame))


@pytest.mark.parametrize("name", ["mean", "se", "_noise"])
@pytest.mark.parametrize("place", [0, -1])
def test_a_wrong_posterior_over_the_right_rows_fails(name, place):
    frame = table()
    model = fit(frame, "y ~ x + (1 | user)")
    getattr(model.posterior(), name).flat[place] *= 1 + 1e-6
    assert "more than rounding can explain" in str(verify(model, frame))


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_a_few_rows_are_confirmed(rows):
    frame = table()[:rows]
    assert_confirmed(fit(frame, "y ~ x + (1 | user) + shop"), frame)
