"""Numba kernels for thousands of small triangles at once, as groups need them."""

import math

import numpy as np

from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.thresholds import SLAB_ROWS
from streamblr.runtime.jit import compiled


@compiled(nogil=True, reorder=True)
def _reflect(top: Array, columns: Array, count: int, triangular: bool) -> None:
    """Householder update of `top` by the first `count` rows held in `columns`, which is (k, m)."""
    size = len(top)
    for j in range(size):
        used = count - (size - 1 - j) if triangular else count
        pivot = columns[j]
        squares = 0.0
        for i in range(used):
            squares += pivot[i] * pivot[i]
        if squares == 0.0:
            continue
        old = top[j, j]
        new = math.sqrt(old * old + squares)
        to_head, to_tail = 1.0 / new, 1.0 / (old + new)
        top[j, j] = new
        for c in range(j + 1, size):
            column = columns[c]
            dot = 0.0
            for i in range(used):
                dot += pivot[i] * column[i]
            head = (old * top[j, c] + dot) * to_head
            step = (top[j, c] + head) * to_tail
            top[j, c] = head
            for i in range(used):
                column[i] -= step * pivot[i]


@compiled(nogil=True)
def update_stack(tops: Array, rows: Array, triangular: bool) -> Array:
    """`block_update` in place."""
    _, count, size = rows.shape
    columns = np.empty((size, count))
    for b in range(len(tops)):
        for i in range(count):
            for j in range(size):
                columns[j, i] = rows[b, i, j]
        _reflect(tops[b], columns, count, triangular)
    return tops


@compiled(nogil=True)
def invert_stack(stack: Array) -> Array:
    inverse = np.zeros(stack.shape)
    size = stack.shape[1]
    for b in range(len(stack)):
        for j in range(size):
            inverse[b, j, j] = 1.0 / stack[b, j, j]
            for i in range(j):
                total = 0.0
                for m in range(i, j):
                    total += inverse[b, i, m] * stack[b, m, j]
                inverse[b, i, j] = -total * inverse[b, j, j]
    return inverse


@compiled(nogil=True)
def orthogonalise_stack(stack: Array) -> Array:
    """Jacobi rotations of each (k, k + 1) matrix's rows, in place, until their first k columns are orthogonal."""
    size = stack.shape[1]
    for b in range(len(stack)):
        for _ in range(30):
            rotated = False
            for i in range(size):
                for j in range(i + 1, size):
                    first = second = dot = 0.0
                    for c in range(size):
                        first += stack[b, i, c] ** 2
                        second += stack[b, j, c] ** 2
                        dot += stack[b, i, c] * stack[b, j, c]
                    if dot * dot <= 1e-28 * first * second or min(first, second) < 1e-40 * max(first, second):
                        continue
                    rotated, gap = True, second - first
                    tangent = 2 * dot / (gap + math.copysign(math.sqrt(gap * gap + 4 * dot * dot), gap))
                    cosine = 1 / math.sqrt(1 + tangent * tangent)
                    for c in range(size + 1):
                        upper, lower = stack[b, i, c], stack[b, j, c]
                        stack[b, i, c] = cosine * (upper - tangent * lower)
                        stack[b, j, c] = cosine * (lower + tangent * upper)
            if not rotated:
                break
    return stack


@compiled(nogil=True)
def _sort_rows(columns: Array, weights: Array, groups: Indices, starts: Indices, rows: Array) -> None:
    """Counting sort by group into `rows`, each row led by its weight. No `weights` means ones."""
    free = starts.copy()
    for i in range(len(groups)):
        at = free[groups[i]]
        free[groups[i]] = at + 1
        rows[at, 0] = weights[i] if len(weights) else 1.0
        for j in range(len(columns)):
            rows[at, j + 1] = columns[j, i]


@compiled(nogil=True)
def _factor_groups(rows: Array, starts: Indices, shifts: Array, triangles: Array) -> None:
    """Each group's factor of [1, columns - shift], where the shift is the group's heaviest row."""
    size = rows.shape[1]
    columns = np.empty((size, SLAB_ROWS))
    for g in range(len(shifts)):
        heaviest = starts[g]
        for i in range(starts[g], starts[g + 1]):
            if rows[i, 0] > rows[heaviest, 0]:
                heaviest = i
        shift = shifts[g]
        for j in range(1, size):
            shift[j - 1] = rows[heaviest, j]
        for first in range(starts[g], starts[g + 1], SLAB_ROWS):
            count = min(SLAB_ROWS, starts[g + 1] - first)
            for i in range(count):
                root = math.sqrt(rows[first + i, 0])
                columns[0, i] = root
                for j in range(1, size):
                    columns[j, i] = (rows[first + i, j] - shift[j - 1]) * root
            _reflect(triangles[g], columns, count, False)


def factor_stack(columns: Array, weights: Array | None, groups: Indices, n_groups: int) -> tuple[Array, Array]:
    """For `columns` of (k, n): each group's factor of [1, columns - shift], and its shift."""
    size = 1 + len(columns)
    starts = np.append(0, np.cumsum(np.bincount(groups, minlength=n_groups)))
    rows = scratch("sorted", len(groups), size)
    _sort_rows(columns, np.empty(0) if weights is None else weights, groups, starts, rows)
    shifts, triangles = np.empty((n_groups, size - 1)), np.zeros((n_groups, size, size))
    _factor_groups(rows, starts, shifts, triangles)
    return triangles, shifts
