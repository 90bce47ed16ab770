"""Factoring, inverting and solving, through LAPACK and through the kernels for large stacks."""

import numpy as np
import pytest
from oracles import assert_triangle, exact_triangle, qr_triangle

from streamblr.linalg import stacks, thresholds, triangles
from streamblr.linalg.thresholds import MANY_TRIANGLES, SMALL_TRIANGLE

STACKS = [
    (MANY_TRIANGLES - 1, 5, False),
    (MANY_TRIANGLES, 5, True),
    (MANY_TRIANGLES, 1, True),
    (MANY_TRIANGLES, SMALL_TRIANGLE, True),
    (MANY_TRIANGLES, SMALL_TRIANGLE + 1, False),
]


@pytest.mark.parametrize("size", [1, SMALL_TRIANGLE, SMALL_TRIANGLE + 1])
@pytest.mark.parametrize("count", [1, 20, 200])
def test_the_triangle_of_few_and_many_rows(random, count, size):
    rows = random.normal(size=(count, size))
    assert_triangle(triangles.triangle_of(rows.copy()), qr_triangle(rows), 1e-12)


def test_columns_of_very_different_sizes(random):
    rows = random.normal(size=(50, 4)) * [1e-150, 1, 1e100, 1e-8]
    assert_triangle(triangles.triangle_of(rows.copy()), exact_triangle(rows), 1e-14)


@pytest.mark.parametrize(("count", "size", "compiled"), STACKS)
def test_inverses_and_solutions_are_unspoilt_by_a_singular_member(random, spy, count, size, compiled):
    kernel = spy(stacks, "invert_stack")
    stack, right = qr_triangle(random.normal(size=(count, 3 * size, size))), random.normal(size=(count, size, 2))
    stack[0, -1, -1] = 0.0
    before = stack.copy()
    inverse, solution = triangles.invert(stack), triangles.solve(stack, right)
    assert_triangle(inverse[1:], np.linalg.inv(stack[1:]))
    np.testing.assert_allclose(solution[1:], np.linalg.solve(stack[1:], right[1:]), rtol=1e-12, atol=1e-13)
    assert np.isfinite(inverse).all() and np.isfinite(solution).all() and (stack == before).all()
    assert kernel.called == compiled


@pytest.mark.parametrize(("rows", "weakest"), [(400, 1.0), (400, 1e-7), (60, 1.0), (0, 1.0)])
@pytest.mark.parametrize("size", [thresholds.SPECTRUM_GRAM_COLUMNS, thresholds.SPECTRUM_GRAM_COLUMNS + 1])
def test_a_wide_spectrum_is_that_of_the_svd(size, rows, weakest):
    random = np.random.default_rng(0)
    values = np.vstack([random.normal(size=(rows, size + 1)), np.zeros((size + 1, size + 1))])
    values[:, 1] = values[:, 0] + weakest * values[:, 1]
    factor = np.linalg.qr(values, mode="r")
    squares, parts = (found[0] for found in triangles.spectrum(factor[None, :-1, :-1], factor[None, :-1, -1]))
    directions, singular, _ = np.linalg.svd(factor[:-1, :-1])
    rank, order = min(rows, size), np.argsort(-squares)
    np.testing.assert_allclose(squares[order], singular**2, rtol=1e-7, atol=1e-22)
    np.testing.assert_allclose(parts[order][:rank], (factor[:-1, -1] @ directions)[:rank] ** 2, rtol=1e-6)
