"""The Cholesky update by a block of rows, for one triangle or a stack of them."""

from functools import cache

import numpy as np
from scipy.linalg import lapack

from streamblr.linalg.arrays import Array
from streamblr.linalg.lapack import updated
from streamblr.linalg.thresholds import SMALL_TRIANGLE, SPARSE_ROW_SHARE, is_large_stack, panel_columns
from streamblr.linalg.triangles import with_positive_diagonal
from streamblr.runtime.blas import serial_blas

_identity = cache(np.eye)


@serial_blas
def block_update(top: Array, rows: Array, *, triangular: bool = False) -> Array:
    """R with R'R = top'top + rows'rows. Shapes (..., k, k) and (..., m, k).

    `triangular` promises that the last k of `rows` are an upper triangle, which saves two thirds of the work.
    """
    if rows.size == 0:
        return top.copy()
    tops, blocks = top.reshape(-1, *top.shape[-2:]), rows.reshape(-1, *rows.shape[-2:])
    if is_large_stack(top.shape):
        from streamblr.linalg.stacks import update_stack

        return update_stack(tops.copy(), blocks, triangular).reshape(top.shape)
    result = np.empty(tops.shape)
    for i in range(len(tops)):
        result[i] = block_update_one(tops[i], blocks[i], triangular)
    return result.reshape(top.shape)


def retriangulated(squares: Array) -> Array:
    """R with R'R = squares'squares, for (b, k, k). It costs O(k^2) for each row that reaches under the diagonal."""
    spilled = np.asarray(np.tril(squares.any(axis=0), -1).any(axis=1))
    return block_update(squares * ~spilled[:, None], squares[:, spilled]) if spilled.any() else squares


def block_update_one(top: Array, rows: Array, triangular: bool = False) -> Array:
    """`block_update` of a single triangle, under the caller's limit on BLAS threads."""
    size = len(top)
    if size <= SMALL_TRIANGLE:
        if (result := _update_by_light_rows(top, rows)) is not None:
            return result
    elif len(used := np.flatnonzero(rows.any(axis=1))) < SPARSE_ROW_SHARE * size:
        rows, triangular = rows[used if len(used) else [0]], False
    elif triangular and len(used := np.flatnonzero(top.any(axis=1))) < SPARSE_ROW_SHARE * size:
        # A few rows beneath a full triangle, such as a prior's, cost as little as a full triangle beneath a few.
        top, rows, triangular = rows[-size:], np.vstack([rows[:-size], top[used if len(used) else [0]]]), False
    return with_positive_diagonal(updated(top, rows, size * triangular, panel_columns(size)))


def _update_by_light_rows(top: Array, rows: Array) -> Array | None:
    """chol(I + Z'Z) top for Z = rows top^-1, or None unless the rows are light beside `top`.

    It rounds each entry once where reflections round it several times, which adds up over a long stream.
    """
    whitened, singular = lapack.dtrtrs(top.T, rows.T, lower=True)
    if singular or not np.vdot(whitened, whitened) < len(top):
        return None
    identity = _identity(len(top))
    step = lapack.dpotrf(np.dot(whitened, whitened.T) + identity)[0] - identity
    return np.asarray(top + np.dot(step, top))
