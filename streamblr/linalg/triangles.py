"""Upper triangles, alone or stacked along leading axes.

Large stacks of small triangles go to Numba, where LAPACK's cost per call would dominate.
"""

import numpy as np
from scipy.linalg import lapack

from streamblr.linalg.arrays import Array
from streamblr.linalg.lapack import inverse, solved
from streamblr.linalg.thresholds import (
    JACOBI_COLUMNS,
    SMALL_TRIANGLE,
    SPECTRUM_GRAM_COLUMNS,
    SPECTRUM_GRAM_RATIO,
    SPECTRUM_ZERO,
    is_large_stack,
)


def with_positive_diagonal(triangle: Array) -> Array:
    """Flip the signs of rows in place, which leaves R'R as it is."""
    triangle *= np.copysign(1.0, triangle.diagonal())[:, None]
    return triangle


def triangle_of(rows: Array) -> Array:
    """R with R'R = rows'rows, by Householder reflections. `rows` is (n, k) and may be overwritten."""
    count, size = rows.shape
    if size <= SMALL_TRIANGLE:
        top = np.zeros((size, size), order="F")
        return with_positive_diagonal(lapack.dtpqrt(0, min(size, 4), top, rows, overwrite_a=True, overwrite_b=True)[0])
    triangle = np.zeros((size, size))
    triangle[: min(count, size)] = np.triu(lapack.dgeqrf(rows, lwork=64 * size, overwrite_a=True)[0][:size])
    return with_positive_diagonal(triangle)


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
    if is_large_stack(stack.shape):
        from streamblr.linalg.stacks import invert_stack

        return invert_stack(stack)
    result = np.empty(stack.shape)
    for out, triangle in zip(result, stack, strict=True):
        out[:] = inverse(triangle.T, lower=True).T
    return result


def solve(stack: Array, right: Array) -> Array:
    """R^-1 right by back substitution, for shapes (b, k, k) and (b, k, m)."""
    if right.size == 0:
        return right.copy()
    stack = _regular(stack)
    result = right.copy()
    if is_large_stack(stack.shape):
        for j in reversed(range(stack.shape[-1])):
            result[:, j] -= np.einsum("bi,bim->bm", stack[:, j, j + 1 :], result[:, j + 1 :])
            result[:, j] /= stack[:, j, j, None]
        return result
    for out, triangle in zip(result, stack, strict=True):
        out[:] = solved(triangle, out)
    return result


def _gram_spectrum(triangle: Array, right: Array) -> tuple[Array, Array] | None:
    """From RR', at a third of the cost. None if a direction is too weak for that to tell, and yet is not zero."""
    squares, parts, norms = np.zeros(len(right)), right**2, np.einsum("ij,ij->i", triangle, triangle)
    rows = triangle[used := np.flatnonzero(norms > SPECTRUM_ZERO * norms.max())]
    sizes, directions = np.linalg.eigh(rows @ rows.T)
    weak = sizes <= SPECTRUM_GRAM_RATIO * sizes.max(initial=0.0)
    if np.linalg.norm(directions[:, weak].T @ rows) ** 2 > SPECTRUM_ZERO * sizes.max(initial=0.0):
        return None
    squares[used], parts[used] = sizes * ~weak, (right[used] @ directions) ** 2
    return squares, parts


def spectrum(stack: Array, right: Array) -> tuple[Array, Array]:
    """The squares of S and of U'right for R = USV', in no particular order. Shapes (b, k, k) and (b, k)."""
    if is_large_stack(stack.shape) and stack.shape[-1] <= JACOBI_COLUMNS:
        from streamblr.linalg.stacks import orthogonalise_stack

        rows = orthogonalise_stack(np.concatenate([stack, right[:, :, None]], axis=2))
        return np.einsum("bij,bij->bi", rows[:, :, :-1], rows[:, :, :-1]), rows[:, :, -1] ** 2
    if len(stack) == 1 and stack.shape[-1] > SPECTRUM_GRAM_COLUMNS and (found := _gram_spectrum(stack[0], right[0])):
        return found[0][None], found[1][None]
    directions, singular, _ = np.linalg.svd(stack)
    return singular**2, np.einsum("bij,bi->bj", directions, right) ** 2
