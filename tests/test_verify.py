"""`verify` passes every kind of sound model, and no kind on other rows or with a wrong posterior."""

import numpy as np
import pandas as pd
import pytest
from support import STATED

from streamblr import Model
from streamblr.checks.verify import verify
from streamblr.inference.posterior import Posterior


def table(rows=2_000, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 3)), columns=["x", "z", "noise"])
    frame["g"], frame["h"] = random.choice(list("abcdefgh"), rows), random.choice(list("pqr"), rows)
    frame["t"], frame["w"] = 1.7e9 + np.sort(random.uniform(0, 14 * 86400, rows)), random.uniform(0.5, 2, rows)
    frame["y"] = frame.x + (frame.g == "a") * (frame.t - 1.7e9) / 1e6 + frame.noise
    frame["key"] = np.where(frame.index < 3, frame.index.astype(str), frame.h)  # three groups of one row
    frame["silent"], frame["only"] = np.where(frame.index < 50, 5 + frame.z, 0), "one"
    return frame.assign(exact=3 * frame.x + (frame.h == "p"), constant=0.1, zero=0.0, far=frame.y + 1e8, copy=frame.x)


def fit(frame, formula, **options):
    model = Model(formula=formula, **options)
    model.update_table(frame)
    return model


KINDS = [
    ("y ~ x + g", {}),
    ("y ~ x + z", {"ard": True}),
    ("y ~ 0 + g + h", {}),
    ("y ~ g * h + only", {}),
    ("y ~ x + copy + constant", {}),
    ("y ~ x + g", {"prior_mean": 1, **STATED}),
    ("y ~ x + g", {"prior_precision": 2}),
    ("y ~ x * g + only", {"ridge": 0}),
    ("y ~ x * fixed(g) + h", {}),
    ("y ~ x + fixed(g)", {"ridge": 3, "by": "h"}),
    ("y ~ x + g", {"weight": "w"}),
    ("y ~ x + g", {"by": "key"}),
    ("y ~ x + z", {"by": "key", "ridge": 0}),
    ("y ~ x + g + silent", {"half_life": 20}),
    ("y ~ x + g", {"half_life": "1d", "time": "t", "by": "h"}),
    ("y ~ g * t", {}),
    ("y ~ g * t", {"ridge": 0}),
    ("y ~ t + g:t", {}),
    ("y ~ x + I(x + 1e-9 * z)", {"ridge": 0}),
    ("exact ~ x + z + h", {}),
    ("exact ~ x + z + h + t", {"ridge": 0}),
    ("constant ~ x + g", {}),
    ("constant ~ x + g", {"ridge": 0}),
    ("zero ~ x + g", {}),
    ("far ~ x + g", {"prior_precision": 1}),
    ("z + y ~ x + g", {}),
]


@pytest.mark.parametrize(("formula", "options"), KINDS, ids=str)
def test_a_model_is_confirmed_by_its_own_rows_and_by_no_others(formula, options):
    frame, target = table(), formula.partition(" ~")[0].split()[-1]
    model = fit(frame, formula, **options)
    verdict = verify(model, frame)
    assert verdict.ok, str(verdict)
    assert min(verdict.mean_digits, verdict.se_digits) > 4
    others = [frame.assign(**{target: table(seed=1).y})]
    others += [frame.assign(**{target: frame[target] + 1e-2 * (frame.index == row)}) for row in (0, 1_999)]
    for other in others:
        verdict = verify(model, other)
        assert not verdict.ok
        assert f"differ from the model's in {target!r}" in str(verdict)


@pytest.mark.parametrize("options", [{}, {"half_life": 300}, {"by": "h"}])
def test_a_model_that_learned_from_events_is_confirmed(options):
    frame, model = table(1_500), Model(formula="y ~ x + t + g", **options)
    for row in frame.to_dict("records"):
        model.update(row)
    assert (verdict := verify(model, frame)).ok, str(verdict)


@pytest.mark.parametrize(("column", "value"), [("x", 0.5), ("g", "b"), ("w", 1.0), ("t", 1.7e9), ("h", "q")])
def test_one_changed_value_shows_in_any_column(column, value):
    frame = table()
    model = fit(frame, "y ~ x + g", weight="w", half_life="30d", time="t", by="h")
    frame.loc[frame.query("g == 'a' and h == 'p'").index[5], column] = value
    assert not verify(model, frame).ok


def test_shuffled_targets_show_though_their_own_moments_stay():
    frame = table()
    assert not verify(fit(frame, "y ~ g * t"), frame.assign(y=frame.y.to_numpy()[::-1])).ok


@pytest.mark.parametrize("name", ["mean", "se", "noise_sd", "dof"])
def test_a_wrong_posterior_over_the_right_rows_fails(name, monkeypatch):
    frame, right = table(), getattr(Posterior, name)
    model = fit(frame, "y ~ x + g")
    posterior = model.posterior()
    monkeypatch.setitem(vars(posterior), name, right.__get__(posterior) * (1 + 1e-7))
    assert "more than rounding can explain" in str(verify(model, frame))


def test_what_could_not_be_compared_is_said_and_no_digits_are_never_ok():
    frame = table()
    verdict = verify(fit(frame, "y ~ x + z", by="key", ridge=0), frame)
    assert (verdict.ok, verdict.undetermined) == (True, 3)
    assert "Undetermined groups" in str(verdict)
    assert "noise is unknown" in str(verify(fit(frame[:2], "y ~ x", ridge=0), frame[:2]))
    verdict = verify(fit(frame, "y ~ x + copy", by="h", ridge=0), frame)
    assert (verdict.ok, verdict.differences, verdict.mean_digits) == (False, [], 0)
    assert "NOT CONFIRMED" in str(verdict)
