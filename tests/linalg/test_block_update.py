"""Each path of the block update gives the factor of the old rows and the new ones together."""

import numpy as np
import pytest
from oracles import assert_triangle, exact_triangle, qr_triangle
from scipy.linalg import lapack

from streamblr.linalg import stacks
from streamblr.linalg.block_update import block_update
from streamblr.linalg.thresholds import MANY_TRIANGLES, SMALL_TRIANGLE, SPARSE_ROW_SHARE


def check(top, rows, oracle=qr_triangle, **options):
    before = np.concatenate([top, rows], axis=-2)
    assert_triangle(block_update(top, rows, **options), oracle(before))
    assert (np.concatenate([top, rows], axis=-2) == before).all()


@pytest.mark.parametrize("share", [1e-12, 0.99, 1.01, 1e12])
def test_only_light_rows_avoid_reflections(random, spy, share):
    reflections, top = spy(lapack, "dtpqrt"), qr_triangle(random.normal(size=(20, 6)))
    whitened = random.normal(size=(9, 6))
    whitened *= np.sqrt(share * len(top)) / np.linalg.norm(whitened)
    check(top, whitened @ top, exact_triangle)
    assert reflections.called == (share > 1)


def test_from_nothing_and_by_nothing(random):
    check(np.zeros((4, 4)), rows := random.normal(size=(9, 4)), exact_triangle)
    check(qr_triangle(rows), np.empty((0, 4)))
    check(qr_triangle(random.normal(size=(99, 60))), np.zeros((3, 60)))


@pytest.mark.parametrize("triangular", [False, True])
@pytest.mark.parametrize("size", [SMALL_TRIANGLE, SMALL_TRIANGLE + 1, 128, 129, 1024, 1025])
def test_each_width_of_panel(random, size, triangular):
    top = np.triu(random.normal(size=(size, size)), 1) + np.sqrt(size) * np.eye(size)
    rows = np.vstack([random.normal(size=(2, size)), np.triu(random.normal(size=(size, size)))])
    check(top, rows, triangular=triangular)


@pytest.mark.parametrize("short", [0, 1])
def test_rows_of_zeros_are_left_out_when_most_are(random, spy, short):
    reflections, size = spy(lapack, "dtpqrt"), 60
    used = round(SPARSE_ROW_SHARE * size) - short
    rows = np.triu(random.normal(size=(size, size)))
    rows[random.permutation(size)[used:]] = 0.0
    check(qr_triangle(random.normal(size=(99, size))), rows, triangular=True)
    assert len(reflections.call_args.args[3]) == (used if short else size)


@pytest.mark.parametrize("triangular", [False, True])
@pytest.mark.parametrize(
    ("shape", "size", "compiled"),
    [
        ((MANY_TRIANGLES - 1,), 5, False),
        ((MANY_TRIANGLES // 2, 2), 5, True),
        ((MANY_TRIANGLES,), SMALL_TRIANGLE, True),
        ((MANY_TRIANGLES,), SMALL_TRIANGLE + 1, False),
    ],
)
def test_stacks(random, spy, shape, size, compiled, triangular):
    kernel, top = spy(stacks, "update_stack"), qr_triangle(random.normal(size=(*shape, 2 * size, size)))
    rows = np.triu(random.normal(size=(*shape, size + 2, size)), -2)
    top[0], rows[0], rows[1] = 0.0, rows[0] + 5 * np.eye(size + 2, size, -2), 0.0
    check(top, rows, triangular=triangular)
    assert kernel.called == compiled
