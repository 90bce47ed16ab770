"""Thompson draws under default settings, from the first decision. benchmarks/bandits.py measures regret."""

import numpy as np
import pandas as pd
import pytest
from support import fitted

from streamblr import DataError, Model, UndeterminedError

FORMS = {
    "by": {"formula": "reward ~ 1", "by": "arm"},
    "by with context": {"formula": "reward ~ x", "by": "arm"},
    "category": {"formula": "reward ~ arm"},
    "bar": {"formula": "reward ~ (1 | arm)"},
}
forms = pytest.mark.parametrize("options", FORMS.values(), ids=FORMS)
ARMS = [{"arm": arm, "x": 0.3} for arm in "abcd"]
STARTS = {
    "no row": [],
    "one row": [("a", 1)],
    "only zeros": [("a", 0), ("b", 0), ("a", 0)],
    "no noise": [("a", 0), ("b", 1)] * 2,
    "no difference": [("a", 0), ("b", 0), ("a", 1), ("b", 1)],
    "one sale": [("a", 0), ("b", 0)] * 10 + [("b", 1)],
}


def after(start, options, scale=1.0, offset=0.0):
    model = Model(**options)
    for i, (arm, reward) in enumerate(start):
        model.update({"arm": arm, "x": np.sin(2.0 * i)}, offset + scale * reward)
    return model


@forms
@pytest.mark.parametrize("start", STARTS.values(), ids=STARTS)
def test_every_arm_has_a_chance_after_any_start_at_any_scale(options, start):
    shares = []
    for scale, offset in (1, 0), (1e-6, 0), (1e9, 0), (1, -1e9):
        draws = after(start, options, scale, offset).sample(3_000, 0, [*ARMS, ARMS[2]])
        assert np.isfinite(draws).all()
        np.testing.assert_allclose(draws[:, 2], draws[:, -1])
        shares.append(np.bincount(draws[:, :4].argmax(axis=1), minlength=4) / len(draws))
    assert np.min(shares) > 0.003
    assert np.ptp(shares, axis=0).max() < 0.03


@forms
def test_a_bandit_settles_on_the_best_arm_and_its_draws_change_nothing(options):
    random, (model, quiet), chosen = np.random.default_rng(0), (Model(**options) for _ in range(2)), []
    for _ in range(120):
        arm = model.sample(seed=random, at=ARMS)[0].argmax()
        row = ARMS[arm] | {"x": random.normal(), "reward": 5e-6 + 1e-6 * (arm + 0.7 * random.normal())}
        for one in model, quiet:
            one.update(row)
        chosen.append(arm)
    assert chosen[60:].count(3) > 45
    assert np.array_equal(model.predict(ARMS), quiet.predict(ARMS))


@pytest.mark.parametrize("offset", [0.0, 0.1])
@pytest.mark.parametrize("sales", [0, 1])
def test_an_arm_with_an_unlucky_start_is_still_tried(sales, offset):
    rewards = np.concatenate([20.0 * (np.arange(3_000) % 11 == 0), 30.0 * (np.arange(80) < sales)])
    frame = pd.DataFrame({"arm": ["usual"] * 3_000 + ["unlucky"] * 80, "reward": rewards + offset})
    draws = fitted(frame, "reward", [], by="arm").sample(20_000, 0, [{"arm": "usual"}, {"arm": "unlucky"}])
    assert 0.003 < draws.argmax(axis=1).mean() < 0.1


@pytest.mark.parametrize("options", [{}, {"half_life": 40}, {"prior_precision": 1.0, "noise_precision": 1.0}])
@pytest.mark.parametrize("target", ["y", "y + z"])
def test_keys_are_drawn_from_their_predictions_alone_or_together(target, options):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(1_500, 3)), columns=["x", "y", "z"]).assign(arm=np.arange(1_500) % 30)
    model = fitted(frame.assign(y=frame.y + frame.arm % 3), None, formula=f"{target} ~ x", by="arm", **options)
    at = [{"arm": arm, "x": 1.0} for arm in (0, "1", "new", "other", 2, "02")] + [{"arm": 3.0, "x": "1"}]
    draws, predicted = model.sample(20_000, 0, at), model.predict(at)
    sd = predicted.se_mean / np.sqrt(1 - 2 / predicted.dof)
    assert np.abs((draws.mean(axis=0) - predicted.mean) / sd).max() < 0.04
    np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.03)
    expected = np.eye(7)
    expected[4:6, 4:6] = 1
    np.testing.assert_allclose(np.corrcoef(draws.reshape(20_000, 7, -1)[:, :, 0].T), expected, atol=0.04)
    with pytest.raises(DataError, match=r"rows\[1\]: 'x'"):
        model.sample(at=[at[0], {"arm": 1, "x": np.nan}])


def test_a_stated_prior_and_draws_of_the_coefficients_get_no_stand_in():
    with pytest.raises(UndeterminedError, match="too few rows"):
        Model("reward", ["arm"], ridge=1).sample(at=ARMS)
    with pytest.raises(UndeterminedError, match="too few rows"):
        Model("reward", ["x"]).sample()
