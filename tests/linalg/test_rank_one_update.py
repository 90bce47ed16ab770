from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamblr.linalg.cholesky import Cholesky
from streamblr.linalg.rank_one_update import rank_one_update, scale


def updated(rows, weights):
    factor = Cholesky.zeros(rows.shape[1])
    for row, weight in zip(rows, weights, strict=True):
        rank_one_update(factor.cells, row.copy(), weight)
    return factor


def exact_moments(rows, weights):
    """The weighted means, and the sums of products about them."""
    rows, weights = (np.vectorize(Fraction)(values) for values in (rows, weights))
    mean = weights @ rows / weights.sum()
    return mean.astype(float), (((rows - mean).T * weights) @ (rows - mean)).astype(float)


def assert_is_factor_of(factor, rows, weights, unit=1.0):
    mean, products = exact_moments(rows / unit, weights)
    triangle = factor.triangle / unit
    assert (np.tril(triangle, -1) == 0).all() and (triangle.diagonal() >= 0).all()
    np.testing.assert_allclose(factor.weight, weights.sum(), rtol=1e-14)
    np.testing.assert_allclose(factor.mean / unit, mean, rtol=1e-14, atol=1e-14)
    np.testing.assert_allclose(triangle.T @ triangle, products, rtol=0, atol=1e-13 * products.max())


@given(st.integers(0, 10**6), st.integers(1, 30), st.integers(1, 6), st.sampled_from([0, 1e9]))
def test_rows_of_any_weight_and_offset_give_the_exact_factor(seed, count, width, offset):
    random = np.random.default_rng(seed)
    rows = offset + random.normal(size=(count, width)) * (random.random((count, width)) < 0.7)
    weights = 10.0 ** random.integers(-6, 7, count)  # so that the mean moves from either side
    assert_is_factor_of(updated(rows, weights), rows, weights)


@pytest.mark.parametrize("exponent", [-520, -460, 0, 460, 500])
def test_lengths_on_both_sides_of_those_whose_squares_are_safe(exponent):
    rows, weights = 2.0**exponent * np.random.default_rng(0).normal(size=(9, 3)), np.ones(9)
    assert_is_factor_of(updated(rows, weights), rows, weights, 2.0**exponent)


def test_scaling_multiplies_the_weights_and_flushes_what_would_be_subnormal():
    rows, weights = np.random.default_rng(0).normal(size=(9, 3)), np.arange(1.0, 10)
    factor = updated(rows, weights)
    expected = factor.scaled(np.array(0.3))
    scale(factor.cells, 3, 0.3)
    assert (factor.cells == expected.cells).all()
    assert_is_factor_of(factor, rows, 0.3 * weights)
    scale(factor.cells, 3, 1e-290)
    assert not factor.triangle.any()


@pytest.mark.parametrize("positions", [[0, 2, 3], [3, 0, 1], [1, 1, 2]])
def test_columns_may_move_and_be_added_up(positions):
    rows, weights = np.random.default_rng(0).normal(size=(9, 3)), np.ones(9)
    assert_is_factor_of(updated(rows, weights).extended(np.array(positions), 4), rows @ np.eye(4)[positions], weights)
