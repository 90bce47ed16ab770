"""The compiled pass that factors every group of a block at once."""

import numpy as np
import pytest
from oracles import assert_triangle, exact_triangle, qr_triangle, with_ones

from streamblr.linalg import gram, thresholds
from streamblr.linalg.stacks import factor_stack


@pytest.mark.parametrize("weighted", [False, True])
def test_groups_on_both_sides_of_a_slab(random, weighted):
    sizes = [9, thresholds.SLAB_ROWS - 1, thresholds.SLAB_ROWS, thresholds.SLAB_ROWS + 1, 3 * thresholds.SLAB_ROWS]
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    rows = random.normal(size=(len(groups), 3)) + np.array([1.7e9, 0, 0])
    weights = 4.0 ** random.integers(-3, 4, len(groups)) if weighted else np.ones(len(groups))
    triangles, shifts = factor_stack(rows.T.copy(), weights if weighted else None, groups, len(sizes))
    for group, (triangle, shift) in enumerate(zip(triangles, shifts, strict=True)):
        own, roots = rows[groups == group], np.sqrt(weights[groups == group])
        assert (shift == own[roots.argmax()]).all()
        assert_triangle(triangle, exact_triangle(with_ones(own - shift) * roots[:, None]), 1e-14)


def test_a_single_row_and_a_constant_column_leave_exact_zeros(random):
    columns = np.array([random.normal(size=6), np.full(6, 0.1)])
    triangles, _ = factor_stack(columns, None, np.array([1, 1, 0, 1, 1, 1]), 2)
    assert (triangles[0] == np.diag([1.0, 0, 0])).all()
    assert not triangles[1][:, 2].any()


@pytest.mark.parametrize(
    ("count", "width", "at_once"),
    [
        (2 * thresholds.STACKED_GROUP_ROWS - 1, 3, True),
        (2 * thresholds.STACKED_GROUP_ROWS, 3, False),
        (600, thresholds.STACKED_GROUP_COLUMNS, True),
        (600, thresholds.STACKED_GROUP_COLUMNS + 1, False),
    ],
)
def test_both_kernels_hold_where_one_gives_way_to_the_other(random, count, width, at_once):
    assert thresholds.factors_groups_at_once(count, width, 2) == at_once
    rows, groups = random.normal(size=(count, width)), np.arange(count) % 2
    triangles, shifts = factor_stack(rows.T.copy(), None, groups, 2)
    for group in 0, 1:
        shifted = with_ones(rows[groups == group] - shifts[group])
        assert_triangle(triangles[group], qr_triangle(shifted))
        assert_triangle(gram.factor([], shifted.T.copy()), qr_triangle(shifted))
