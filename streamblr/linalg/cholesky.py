"""The Cholesky factor of [1, columns], kept about the columns' means."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.block_update import block_update, block_update_one
from streamblr.runtime.blas import serial_blas

# The cells of one factor, which the row kernels index directly.
WEIGHT = 0  # the sum of the rows' weights
MEAN = 1  # from here: the means, their rounding errors, and the triangle row by row

# Scaled values below this become zero before they can turn subnormal.
NEGLIGIBLE = 1e-140
# The flops below which no BLAS starts a thread, so that holding it to one would only cost time.
_TOO_SMALL_FOR_THREADS = 2**17


def cell_count(width: int) -> int:
    return MEAN + width * (width + 2)


def packed_count(width: int) -> int:
    return MEAN + 2 * width + width * (width + 1) // 2


@lru_cache(maxsize=4)
def _packed_cells(width: int) -> Mask:
    """All the cells but the zeros under the triangle's diagonal."""
    return np.concatenate([np.ones(MEAN + 2 * width, bool), ~np.tri(width, k=-1, dtype=bool).ravel()])


class Cholesky:
    """Factors for `width` columns, stacked along the leading axes of `cells`.

    The factor of [1, columns] has the first row sqrt(weight) * [1, mean], above the factor of the centred columns.
    That row is kept as a weight and a mean in two floats a column, so a large offset costs no digits.
    """

    __slots__ = ("cells", "width")

    def __init__(self, cells: Array, width: int) -> None:
        self.cells = cells
        self.width = width

    @classmethod
    def zeros(cls, width: int, *shape: int) -> Cholesky:
        return cls(np.zeros((*shape, cell_count(width))), width)

    @classmethod
    def of_shifted(cls, triangle: Array, shift: Array) -> Cholesky:
        """From the plain factor of [1, columns - shift]."""
        result = cls.zeros(shift.shape[-1], *shift.shape[:-1])
        root, centre = triangle[..., 0, :1], result.centre
        result.cells[..., WEIGHT, None] = root * root
        offset = triangle[..., 0, 1:] / root
        centre[..., 0, :] = mean = shift + offset
        centre[..., 1, :] = offset - (mean - shift)
        result.triangle[...] = triangle[..., 1:, 1:]
        return result

    @classmethod
    def stack(cls, factors: Sequence[Cholesky], axis: int = 0) -> Cholesky:
        return cls(np.stack([factor.cells for factor in factors], axis), factors[0].width)

    def packed(self) -> Array:
        """For storage: the cells without the zeros under the diagonal."""
        return self.cells.compress(_packed_cells(self.width), axis=-1)

    @classmethod
    def unpacked(cls, packed: Array, width: int) -> Cholesky:
        if packed.shape[-1] != packed_count(width):
            raise ValueError("a factor does not fit the model's columns")
        result = cls.zeros(width, *packed.shape[:-1])
        result.cells[np.broadcast_to(_packed_cells(width), result.cells.shape)] = packed.ravel()
        return result

    def __getitem__(self, index: Any) -> Cholesky:
        return Cholesky(self.cells[index], self.width)

    def __setitem__(self, index: Any, other: Cholesky) -> None:
        self.cells[index] = other.cells

    def copy(self) -> Cholesky:
        return Cholesky(self.cells.copy(), self.width)

    def reshaped(self, *shape: int) -> Cholesky:
        return Cholesky(self.cells.reshape(*shape, self.cells.shape[-1]), self.width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape[:-1]

    @property
    def weight(self) -> Array:
        return self.cells[..., WEIGHT]

    @property
    def mean(self) -> Array:
        return self.cells[..., MEAN : MEAN + self.width]

    @property
    def centre(self) -> Array:
        """(..., 2, width): the mean and its rounding error."""
        return self.cells[..., MEAN : MEAN + 2 * self.width].reshape(*self.shape, 2, self.width)

    @property
    def triangle(self) -> Array:
        """(..., width, width): the upper factor of the centred columns."""
        return self.cells[..., MEAN + 2 * self.width :].reshape(*self.shape, self.width, self.width)

    def uncentred(self) -> Array:
        """The plain factor of [1, columns]."""
        full = np.zeros((*self.shape, self.width + 1, self.width + 1))
        full[..., 0, 0] = np.sqrt(self.weight)
        full[..., 0, 1:] = full[..., 0, :1] * self.mean
        full[..., 1:, 1:] = self.triangle
        return full

    def shifted(self, origin: Array) -> Array:
        """The plain factor of [1, columns - origin]."""
        full, centre = self.uncentred(), self.centre
        full[..., 0, 1:] = full[..., 0, :1] * ((centre[..., 0, :] - origin) + centre[..., 1, :])
        return full

    def squares(self, *, centred: bool) -> Array:
        """Each column's weighted sum of squares, about its mean or about zero."""
        spread: Array = np.einsum("...ij,...ij->...j", self.triangle, self.triangle)
        return spread if centred else spread + self.weight[..., None] * self.mean**2

    def _gap(self, other: Cholesky) -> Array:
        gaps = other.centre - self.centre
        return gaps[..., 0, :] + gaps[..., 1, :]

    def _move_centre(self, start: Array, step: Array) -> None:
        step = step + start[..., 1, :]
        centre = self.centre
        centre[..., 0, :] = mean = start[..., 0, :] + step
        centre[..., 1, :] = step - (mean - start[..., 0, :])

    def merged(self, other: Cholesky) -> Cholesky:
        """The factor of both sets of rows. An infinite weight pins the mean."""
        mine, theirs = self.cells[..., WEIGHT, None], other.cells[..., WEIGHT, None]
        lighter = np.minimum(mine, theirs)
        ratio = lighter / np.maximum(np.maximum(mine, theirs), 1e-300)
        share = ratio / (1.0 + ratio)
        gap = self._gap(other)
        result = Cholesky(np.empty(self.cells.shape), self.width)
        result.cells[..., WEIGHT, None] = mine + theirs
        # Stepping from the heavier mean keeps the step, and so its rounding error, small.
        heavier = mine >= theirs
        start = np.where(heavier[..., None], self.centre, other.centre)
        result._move_centre(start, np.where(heavier, share, -share) * gap)
        between = np.sqrt(lighter * (1.0 - share)) * gap
        rows = np.concatenate([between[..., None, :], other.triangle], axis=-2)
        result.triangle[...] = block_update(self.triangle, rows, triangular=True)
        return result

    def with_rows(self, values: Array) -> Cholesky:
        """A few rows more, in one step. `values` is (1 + width, n), with a spare first row, and is overwritten.

        For a single factor that has rows already, so that its mean is a sound origin.
        """
        size, (mean, error) = self.width, self.centre
        values[0] = 1.0
        values[1:] -= mean[:, None]
        top = np.zeros((1 + size, 1 + size))
        top[0, 0] = root = math.sqrt(self.cells[WEIGHT])
        top[0, 1:] = root * error
        top[1:, 1:] = self.triangle
        update = block_update_one if values.size * size <= _TOO_SMALL_FOR_THREADS else serial_blas(block_update_one)
        return Cholesky.of_shifted(update(top, values.T), mean)

    @serial_blas
    def total(self) -> Cholesky:
        """The factor of the rows of a whole stack."""
        origin = self.mean[self.weight.argmax()]
        return Cholesky.of_shifted(triangles.triangle_of(self.shifted(origin).reshape(-1, 1 + self.width)), origin)

    def scaled(self, keep: Array) -> Cholesky:
        """Every row's weight multiplied by `keep`, which has this stack's shape."""
        result = self.copy()
        result.weight[...] *= keep
        result.triangle[...] *= np.sqrt(keep)[..., None, None]
        values = result.cells[..., MEAN:]
        values[np.abs(values) < NEGLIGIBLE] = 0.0
        return result

    def _with_width(self, width: int) -> Cholesky:
        result = Cholesky.zeros(width, *self.shape)
        result.weight[...] = self.weight
        return result

    def extended(self, positions: Indices, width: int) -> Cholesky:
        """These columns at `positions` among new ones that were zero in every row.

        Columns that share a position are added up. Ascending positions cost O(d^2), and others O(d^3).
        """
        result = self._with_width(width)
        if (np.diff(positions) > 0).all():
            result.centre[..., positions] = self.centre
            _spread(self.triangle, positions, result.triangle)
        else:
            rows = np.zeros((*self.shape, 2 + self.width, width))
            np.add.at(rows.T, positions, np.concatenate([self.centre, self.triangle], axis=-2).T)
            result.centre[...] = rows[..., :2, :]
            result.triangle[...] = block_update(result.triangle, rows[..., 2:, :])
        return result

    def selected(self, columns: Indices) -> Cholesky:
        """The factor of the ascending `columns` alone."""
        if len(columns) == self.width:
            return self
        result = self._with_width(len(columns))
        result.centre[...] = self.centre[..., columns]
        kept = self.triangle[..., columns]
        result.triangle[...] = block_update(kept[..., columns, :], np.delete(kept, columns, axis=-2))
        return result

    def summed(self, sets: Sequence[range]) -> Cholesky:
        """With a column for each of the `sets`, the sum of the columns in it."""
        marks = np.array([np.isin(np.arange(self.width), own) for own in sets], float).T
        result = self._with_width(len(sets))
        result.centre[...] = self.centre @ marks
        result.triangle[...] = block_update(result.triangle, self.triangle @ marks)
        return result

    def moved(self, offset: Array) -> Cholesky:
        """With `offset` added to each column."""
        result = self.copy()
        result._move_centre(self.centre, offset)
        return result


def _spread(triangle: Array, positions: Indices, wider: Array) -> None:
    """Copy it to these ascending rows and columns. A few runs of them go as blocks, several times as quickly."""
    starts = np.flatnonzero(np.diff(positions, prepend=-2) > 1).tolist()
    if len(starts) ** 2 * 500 > triangle.size:
        wider[..., positions[:, None], positions] = triangle
        return
    runs = [(slice(a, b), slice(positions[a], positions[b - 1] + 1)) for a, b in pairwise([*starts, len(positions)])]
    for (rows, to_rows), (columns, to_columns) in combinations_with_replacement(runs, 2):
        wider[..., to_rows, to_columns] = triangle[..., rows, columns]
