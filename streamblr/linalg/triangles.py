"""Upper triangles, alone or stacked along leading axes.

Large stacks of small triangles go to Numba, where LAPACK's cost per call would dominate.
"""

from functools import cache

import numpy as np
from scipy.linalg import lapack

from streamblr.linalg.arrays import Array
from streamblr.runtime.threads import serial_blas

_MANY = 256
_SMALL = 48
_identity = cache(np.eye)


def _is_large_stack(stack: Array) -> bool:
    size = stack.shape[-1]
    return bool(0 < size <= _SMALL and stack.size >= _MANY * size * size)


def _flat(stack: Array) -> Array:
    return stack.reshape(-1, *stack.shape[-2:])


def _positive(triangle: Array) -> Array:
    triangle *= np.copysign(1.0, triangle.diagonal())[:, None]
    return triangle


def triangle_of(rows: Array) -> Array:
    """R with R'R = rows'rows, by Householder reflections. `rows` is (n, k) and may be overwritten."""
    count, size = rows.shape
    if size <= _SMALL:
        top = np.zeros((size, size), order="F")
        return _positive(lapack.dtpqrt(0, min(size, 4), top, rows, overwrite_a=True, overwrite_b=True)[0])
    triangle = np.zeros((size, size))
    triangle[: min(count, size)] = np.triu(lapack.dgeqrf(rows, lwork=64 * size, overwrite_a=True)[0][:size])
    return _positive(triangle)


def _absorb_light(top: Array, rows: Array) -> Array | None:
    """chol(I + Z'Z) top for Z = rows top^-1, or None unless the rows are light beside `top`.

    It rounds each entry once where reflections round it several times, which adds up over a long stream.
    """
    whitened, singular = lapack.dtrtrs(top.T, rows.T, lower=True)
    if singular or not np.vdot(whitened, whitened) < len(top):
        return None
    identity = _identity(len(top))
    step = lapack.dpotrf(np.dot(whitened, whitened.T) + identity)[0] - identity
    return np.asarray(top + np.dot(step, top))


def absorb_one(top: Array, rows: Array, triangular: bool = False) -> Array:
    """`absorb` without a stack."""
    size = len(top)
    if size <= _SMALL and (light := _absorb_light(top, rows)) is not None:
        return light
    if size > _SMALL and 3 * len(used := np.flatnonzero(rows.any(axis=1))) < size:
        rows, triangular = rows[used if len(used) else [0]], False
    return _positive(
        lapack.dtpqrt(size * triangular, min(size, 8 if size <= 128 else 16 if size <= 1024 else 32), top, rows)[0]
    )


@serial_blas
def absorb(top: Array, rows: Array, *, triangular: bool = False) -> Array:
    """R with R'R = top'top + rows'rows: the Cholesky update by a block. Shapes (..., k, k) and (..., m, k).

    `triangular` promises that the last k of `rows` are an upper triangle, which saves two thirds of the work.
    """
    if rows.size == 0:
        return top.copy()
    if _is_large_stack(top):
        from streamblr.linalg.stacks import absorb_stack

        return absorb_stack(_flat(top).copy(), _flat(rows), triangular).reshape(top.shape)
    result = np.empty(top.shape)
    tops, blocks = _flat(top), _flat(rows)
    for i in range(len(tops)):
        _flat(result)[i] = absorb_one(tops[i], blocks[i], triangular)
    return result


def diagonal(stack: Array) -> Array:
    """A writable view of the diagonals."""
    view: Array = np.einsum("...ii->...i", stack)
    return view


def _regular(stack: Array) -> Array:
    """Zero pivots become one, so that a singular member spoils no other. Callers test for singularity."""
    if diagonal(stack).all():
        return stack
    stack = stack.copy()
    pivots = diagonal(stack)
    pivots[pivots == 0] = 1.0
    return stack


def invert(stack: Array) -> Array:
    """R^-1, for shape (b, k, k)."""
    if stack.size == 0:
        return stack.copy()
    stack = _regular(stack)
    if _is_large_stack(stack):
        from streamblr.linalg.stacks import invert_stack

        return invert_stack(stack)
    result = np.empty(stack.shape)
    for out, triangle in zip(result, stack, strict=True):
        out[:] = lapack.dtrtri(triangle.T, lower=True)[0].T
    return result


def solve(stack: Array, right: Array) -> Array:
    """R^-1 right by back substitution, for shapes (b, k, k) and (b, k, m)."""
    if right.size == 0:
        return right.copy()
    stack = _regular(stack)
    result = right.copy()
    if _is_large_stack(stack):
        for j in reversed(range(stack.shape[-1])):
            result[:, j] -= np.einsum("bi,bim->bm", stack[:, j, j + 1 :], result[:, j + 1 :])
            result[:, j] /= stack[:, j, j, None]
        return result
    for out, triangle in zip(result, stack, strict=True):
        out[:] = lapack.dtrtrs(triangle.T, out, lower=True, trans=1)[0]
    return result


def downdate(triangle: Array, row: Array) -> Array:
    """R with R'R = triangle'triangle - row row', for a `row` that was once absorbed. Singular is fine."""
    norms = np.linalg.norm(triangle, axis=0)
    norms[norms == 0] = 1.0
    whitened = np.linalg.lstsq((triangle / norms).T, row / norms, rcond=1e-12)[0]
    remainder = np.sqrt(max(0.0, 1.0 - float(whitened @ whitened)))
    return triangle_of(triangle - np.outer(whitened, row) / (1.0 + remainder))
