"""The checked Gram kernel against exact arithmetic and QR, on both sides of each threshold."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_triangle, exact_triangle, hard_case, qr_triangle, with_ones

from streamblr.linalg import gram, thresholds
from streamblr.linalg.gram import Indicators


def factor(rows, **options):
    return gram.factor([], rows.T.copy(), **options)


def assert_same_products(triangle, rows):
    """For dependent columns, whose factor is not unique."""
    norms = np.linalg.norm(rows, axis=0)
    assert not np.tril(triangle, -1).any()
    assert (np.abs(triangle.T @ triangle - rows.T @ rows) <= 1e-12 * np.outer(norms, norms)).all()


@pytest.mark.parametrize("short", [0, 1])
@pytest.mark.parametrize(
    ("count", "width"), [(thresholds.GRAM_FLOPS // 100, 10), (50 * thresholds.GRAM_ROWS_PER_COLUMN, 50)]
)
def test_few_rows_go_to_reflections(random, spy, count, width, short):
    products, rows = spy(gram, "_gram"), random.normal(size=(count - short, width))
    assert_triangle(factor(rows), qr_triangle(rows))
    assert products.called != short


@pytest.mark.parametrize("share", [0.95, 1.05])
def test_a_column_is_trusted_up_to_the_amplification(random, spy, share):
    residuals, rows = spy(gram, "_residual_rows"), np.linalg.qr(random.normal(size=(20_000, 3)))[0]
    # The last column of the scaled R^-1 has the squared norm (1 + r^2) / (1 - r^2).
    amplification = share * thresholds.GRAM_AMPLIFICATION
    r = np.sqrt((amplification - 1) / (amplification + 1))
    rows[:, 2] = r * rows[:, 0] + np.sqrt(1 - r * r) * rows[:, 2]
    assert_triangle(factor(rows), exact_triangle(rows), 2e-14)
    assert residuals.called == (share > 1)


@pytest.mark.parametrize("rounds", range(thresholds.GRAM_ROUNDS + 1))
@pytest.mark.parametrize("case", ["epoch", "collinear", "polynomial", "correlated", "near-perfect"])
def test_hard_columns_keep_the_digits_of_qr_whenever_the_rounds_run_out(case, rounds):
    X, y = hard_case(case, 3_000)
    rows = np.column_stack([with_ones(X), y])
    exact = exact_triangle(rows)
    # How far each pivot moves, as a share of itself, when every column moves by its norm. B'B alone loses the square.
    sensitivity = np.linalg.norm(rows, axis=0) @ np.abs(np.linalg.inv(exact))
    errors = np.abs(factor(rows, rounds=rounds).diagonal() / exact.diagonal() - 1)
    assert (errors <= 1e-14 * sensitivity).all()


@pytest.mark.parametrize("extra", [0, 1])
def test_residuals_are_formed_in_slices(random, spy, extra):
    rows = random.normal(size=(thresholds.RESIDUAL_VALUES + extra, 2))
    rows[:, 1] = rows[:, 0] + 1e-5 * rows[:, 1]
    calls = spy(gram, "factor")
    assert_triangle(factor(rows), exact_triangle(rows))
    assert calls.call_count == 2 + extra


@pytest.mark.parametrize("share", [1e-60, 0.9, 1.1])
def test_a_column_whose_squares_underflow_goes_to_reflections(random, spy, share):
    reflections, rows = spy(gram, "_householder"), random.normal(size=(8_000, 4))
    rows[:, 1] *= share * thresholds.GRAM_SMALLEST_NORM / np.linalg.norm(rows[:, 1])
    assert_triangle(factor(rows), exact_triangle(rows))
    assert reflections.called == (share < 1)


def test_zero_and_repeated_columns(random):
    rows = random.normal(size=(5_000, 6))
    rows[:, 1], rows[:, 4] = 0.0, rows[:, 2]
    triangle = factor(rows)
    assert_same_products(triangle, rows)
    assert not triangle[:, 1].any()


def check_categories(random, count, sizes, weighted=False):
    values = random.uniform(0.5, 2, count) if weighted else None
    sparse = [Indicators(random.integers(size, size=count), size, values) for size in sizes]
    dense = random.normal(size=(3, count))
    written_out = [np.eye(term.size)[term.codes] * (values[:, None] if weighted else 1) for term in sparse]
    rows = np.hstack([*written_out, dense.T])
    order = random.permutation(rows.shape[1])
    assert_same_products(gram.factor(sparse, dense, order), rows[:, order])


@pytest.mark.parametrize(
    ("count", "sizes", "weighted", "tabled"),
    [
        (2_000, [40], False, False),
        (2_000, [40, 50], False, True),
        (1_999, [40, 50], False, False),
        (2_000, [40, 50], True, False),
        (2 * thresholds.TABLE_CELLS, [8, 8, 8, 8, thresholds.TABLE_CELLS // 8**4], False, True),
        (2 * thresholds.TABLE_CELLS, [8, 8, 8, 8, thresholds.TABLE_CELLS // 8**4 + 1], False, False),
        (2_000, [3, 4] + [1] * (thresholds.TABLE_TERMS - 2), False, True),
        (2_000, [3, 4] + [1] * (thresholds.TABLE_TERMS - 1), False, False),
    ],
)
def test_categories_with_and_without_the_table_of_cells(random, spy, count, sizes, weighted, tabled):
    table = spy(gram, "_fill_from_cells")
    check_categories(random, count, sizes, weighted)
    assert table.called == tabled


@given(st.integers(1, 3_000), st.lists(st.integers(1, 12), max_size=4), st.booleans(), st.integers(0, 99))
def test_any_categories_give_the_products_of_their_columns(count, sizes, weighted, seed):
    check_categories(np.random.default_rng(seed), count, sizes, weighted)
