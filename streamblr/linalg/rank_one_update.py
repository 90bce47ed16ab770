"""The rank-one Cholesky update, by Givens rotations, in O(d^2). Importing this module loads Numba.

The kernels work in place on the cells of one `Cholesky`.
"""

import math

import numpy as np

from streamblr.linalg.arrays import Array
from streamblr.linalg.cholesky import MEAN, NEGLIGIBLE, WEIGHT
from streamblr.runtime.jit import compiled


@compiled()
def rank_one_update(cells: Array, row: Array, weight: float) -> None:
    """Replace the factor R of [1, columns] by that of R'R + weight [1, row][1, row]'. `row` is overwritten."""
    if weight == 0.0:
        return
    width, before = len(row), cells[WEIGHT]
    cells[WEIGHT] += weight
    # The rotation against the ones column: the mean moves, from whichever of it and the row weighs more.
    lighter = min(before, weight)
    share = lighter / cells[WEIGHT]
    root = math.sqrt(lighter * (1.0 - share))
    for j in range(width):
        mean, error = cells[MEAN + j], cells[MEAN + width + j]
        gap = (row[j] - mean) - error
        start, step = (mean, error + share * gap) if before >= weight else (row[j], -share * gap)
        cells[MEAN + j] = start + step
        cells[MEAN + width + j] = step - (cells[MEAN + j] - start)
        row[j] = root * gap
    # One rotation for each column turns the row's entry there into zero.
    at = MEAN + 2 * width
    for j in range(width):
        value = row[j]
        if value != 0.0:
            pivot = cells[at + j]
            length = math.sqrt(pivot * pivot + value * value)
            if not 1e-140 < length < 1e140:
                length = math.hypot(pivot, value)
            cos, sin = pivot / length, value / length
            # Not `length`: the pivot must share the rounding of cos and sin with the rest of its row.
            cells[at + j] = cos * pivot + sin * value
            # Unsigned indices spare the test for negative ones, which would stop the loop from vectorising.
            for i in range(np.uintp(j + 1), np.uintp(width)):
                upper, lower = cells[np.uintp(at) + i], row[i]
                cells[np.uintp(at) + i] = cos * upper + sin * lower
                row[i] = cos * lower - sin * upper
        at += width


@compiled()
def triangle_row(cells: Array, width: int, j: int) -> Array:
    """Row j of the triangle, from the diagonal on."""
    at = MEAN + (2 + j) * width
    return cells[at + j : at + width]


@compiled()
def scale(cells: Array, width: int, keep: float) -> None:
    """Multiply every row's weight by `keep`."""
    cells[WEIGHT] *= keep
    for i in range(MEAN, MEAN + 2 * width):
        if abs(cells[i]) < NEGLIGIBLE:
            cells[i] = 0.0
    root = math.sqrt(keep)
    for j in range(width):
        values = triangle_row(cells, width, j)
        for i in range(len(values)):
            value = values[i] * root
            values[i] = value if abs(value) >= NEGLIGIBLE else 0.0
