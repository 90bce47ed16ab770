"""Rows that lme4 refuses, and that every stream begins with."""

import numpy as np
import pytest

import streamblr


def rows(count, levels, seed):
    random = np.random.default_rng(seed)
    k, j, x = random.integers(0, levels, count), random.integers(0, 5, count), random.normal(size=count)
    return {"k": k, "j": j, "x": x, "y": 1 + x + random.normal(size=levels)[k] + random.normal(size=count)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bars", ["(1 | k)", "(x | k)", "(1 | k) + (1 | j)"])
@pytest.mark.parametrize("count", [4, 6])
def test_effects_that_can_absorb_every_row_leave_some_noise(bars, count):
    for seed in range(12):
        assert streamblr.fit(rows(count, 20, seed), formula=f"y ~ x + {bars}").noise_sd > 0.01


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bar", ["(1 | k)", "(x | k)"])
def test_one_level_is_predicted_by_least_squares(bar):
    for seed in range(4):
        data, row = rows(30, 1, seed), {"k": 0, "x": 2.0}
        model, line = streamblr.fit(data, formula=f"y ~ x + {bar}"), streamblr.fit(data, formula="y ~ x", ridge=0)
        np.testing.assert_allclose(model.predict(row), line.predict(row), rtol=1e-8)
        assert model.noise_sd < model.predict(row | {"k": 1}).se_mean < 10 * model.noise_sd
