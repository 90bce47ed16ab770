"""The mergeable summary of a set of rows: the Cholesky factor of [1, X, y]."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update, block_update_one
from streamblr.runtime.threads import serial_blas

# The cells of one summary. Kernels index them directly, and checkpoints store them.
ROWS = 0  # rows of positive weight
COUNT = 1  # the same after forgetting, which sets the degrees of freedom
LOG_WEIGHT = 2  # sum of log weights, for the evidence
WEIGHT = 3  # sum of weights
CLOCK = 4  # the latest time seen
HEAD = 5  # then the mean, the mean's rounding error, and the factor row by row

# Faded values below this become zero before they can turn subnormal.
NEGLIGIBLE = 1e-140


class Summary:
    """Summaries of `width` columns, stacked along the leading axes of `cells`.

    The factor of [1, X, y] has the first row sqrt(weight) * [1, mean] over the factor of the centred
    columns. That row is kept as a weight and a mean in two floats a column, so a large offset costs no digits.
    """

    __slots__ = ("cells", "width")

    def __init__(self, cells: Array, width: int) -> None:
        self.cells = cells
        self.width = width

    @classmethod
    def empty(cls, width: int, *shape: int) -> Summary:
        cells = np.zeros((*shape, HEAD + width * (width + 2)))
        cells[..., CLOCK] = -np.inf
        return cls(cells, width)

    @classmethod
    def of_triangle(cls, triangle: Array, shift: Array) -> Summary:
        """From the factor of [1, columns - shift]. The counts are left at zero."""
        summary = cls.empty(shift.shape[-1], *shift.shape[:-1])
        root, centre = triangle[..., 0, :1], summary.centre
        summary.cells[..., WEIGHT, None] = root * root
        offset = triangle[..., 0, 1:] / root
        centre[..., 0, :] = mean = shift + offset
        centre[..., 1, :] = offset - (mean - shift)
        summary.factor[...] = triangle[..., 1:, 1:]
        return summary

    @classmethod
    def stack(cls, summaries: Sequence[Summary], axis: int = 0) -> Summary:
        return cls(np.stack([summary.cells for summary in summaries], axis), summaries[0].width)

    def __getitem__(self, index: Any) -> Summary:
        return Summary(self.cells[index], self.width)

    def copy(self) -> Summary:
        return Summary(self.cells.copy(), self.width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.cells.shape[:-1]

    @property
    def rows(self) -> Array:
        return self.cells[..., ROWS]

    @property
    def count(self) -> Array:
        return self.cells[..., COUNT]

    @property
    def weight(self) -> Array:
        return self.cells[..., WEIGHT]

    @property
    def clock(self) -> Array:
        return self.cells[..., CLOCK]

    @property
    def centre(self) -> Array:
        """(..., 2, width): the mean and its rounding error."""
        return self.cells[..., HEAD : HEAD + 2 * self.width].reshape(*self.shape, 2, self.width)

    @property
    def mean(self) -> Array:
        return self.cells[..., HEAD : HEAD + self.width]

    @property
    def factor(self) -> Array:
        """(..., width, width): the upper Cholesky factor of the centred columns."""
        return self.cells[..., HEAD + 2 * self.width :].reshape(*self.shape, self.width, self.width)

    def squares(self, *, centred: bool) -> Array:
        """Each column's weighted sum of squares, about its mean or about zero."""
        spread: Array = np.einsum("...ij,...ij->...j", self.factor, self.factor)
        return spread if centred else spread + self.weight[..., None] * self.mean**2

    def triangle(self) -> Array:
        """The factor of [1, X, y] itself."""
        full = np.zeros((*self.shape, self.width + 1, self.width + 1))
        full[..., 0, 0] = np.sqrt(self.weight)
        full[..., 0, 1:] = full[..., 0, :1] * self.mean
        full[..., 1:, 1:] = self.factor
        return full

    def _gap(self, other: Summary) -> Array:
        gaps = other.centre - self.centre
        return gaps[..., 0, :] + gaps[..., 1, :]

    def _move_centre(self, start: Array, step: Array) -> None:
        step = step + start[..., 1, :]
        centre = self.centre
        centre[..., 0, :] = mean = start[..., 0, :] + step
        centre[..., 1, :] = step - (mean - start[..., 0, :])

    def merged(self, other: Summary) -> Summary:
        """The summary of both sets of rows. An infinite weight pins the mean."""
        mine, theirs = self.cells[..., WEIGHT, None], other.cells[..., WEIGHT, None]
        lighter = np.minimum(mine, theirs)
        ratio = lighter / np.maximum(np.maximum(mine, theirs), 1e-300)
        share = ratio / (1.0 + ratio)
        gap = self._gap(other)
        result = Summary(np.empty(self.cells.shape), self.width)
        result.cells[..., :CLOCK] = self.cells[..., :CLOCK] + other.cells[..., :CLOCK]
        result.cells[..., CLOCK] = np.maximum(self.clock, other.clock)
        # Stepping from the heavier mean keeps the step, and so its rounding error, small.
        heavier = mine >= theirs
        start = np.where(heavier[..., None], self.centre, other.centre)
        result._move_centre(start, np.where(heavier, share, -share) * gap)
        between = np.sqrt(lighter * (1.0 - share)) * gap
        rows = np.concatenate([between[..., None, :], other.factor], axis=-2)
        result.factor[...] = block_update(self.factor, rows, triangular=True)
        return result

    @serial_blas
    def with_rows(self, values: Array) -> Summary:
        """A few rows more, in one step. `values` is (1 + width, n), with a spare first row, and is overwritten.

        For a stack of one that has rows already, so that its mean is a sound origin.
        """
        cells, size = self.cells[0], self.width
        mean = cells[HEAD : HEAD + size]
        values[0] = 1.0
        values[1:] -= mean[:, None]
        top = np.zeros((1 + size, 1 + size))
        top[0, 0] = root = math.sqrt(cells[WEIGHT])
        top[0, 1:] = root * cells[HEAD + size : HEAD + 2 * size]
        top[1:, 1:] = self.factor[0]
        result = Summary.of_triangle(block_update_one(top, values.T), mean)
        result.cells[:WEIGHT] = cells[:WEIGHT]
        result.cells[:LOG_WEIGHT] += values.shape[1]
        return result[None]

    def without(self, row: Summary) -> Summary:
        """Take back the single row that `row` summarises. Neither may be a stack."""
        if self.rows == 1:
            return Summary.empty(self.width)
        result = self.copy()
        result.cells[:CLOCK] -= row.cells[:CLOCK]
        gap = self._gap(row)
        share = row.weight / result.weight
        result._move_centre(self.centre, -share * gap)
        result.factor[...] = triangles.downdate(self.factor, np.sqrt(share * self.weight) * gap)
        return result

    def faded(self, keep: Array) -> Summary:
        """Every row's weight and count multiplied by `keep`, which has this stack's shape."""
        result = self.copy()
        result.cells[..., COUNT:CLOCK] *= keep[..., None]
        result.factor[...] *= np.sqrt(keep)[..., None, None]
        values = result.cells[..., HEAD:]
        values[np.abs(values) < NEGLIGIBLE] = 0.0
        return result

    def _with_width(self, width: int) -> Summary:
        result = Summary.empty(width, *self.shape)
        result.cells[..., :HEAD] = self.cells[..., :HEAD]
        return result

    def widened(self, positions: Indices, width: int) -> Summary:
        """These columns at ascending `positions` among new ones that were zero in every row."""
        if width == self.width:
            return self
        result = self._with_width(width)
        result.centre[..., positions] = self.centre
        result.factor[..., positions[:, None], positions] = self.factor
        return result

    def selected(self, columns: Indices) -> Summary:
        """The summary of the ascending `columns` alone."""
        if len(columns) == self.width:
            return self
        result = self._with_width(len(columns))
        result.centre[...] = self.centre[..., columns]
        kept = self.factor[..., columns]
        result.factor[...] = block_update(kept[..., columns, :], np.delete(kept, columns, axis=-2))
        return result

    def reordered(self, columns: Indices) -> Summary:
        result = self._with_width(self.width)
        result.centre[...] = self.centre[..., columns]
        result.factor[...] = block_update(result.factor, self.factor[..., columns])
        return result

    def per_target(self, targets: int) -> Summary:
        """From a stack of (b,), a stack of (b * targets,) in which each has the features and one target."""
        if targets == 1:
            return self
        features = np.arange(self.width - targets)
        parts = [self.selected(np.append(features, len(features) + target)) for target in range(targets)]
        cells = Summary.stack(parts, axis=1).cells
        return Summary(cells.reshape(-1, cells.shape[-1]), len(features) + 1)
