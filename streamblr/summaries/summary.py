"""The mergeable summary of a set of rows: their counts, and the Cholesky factor of [1, X, y].

It holds no prior, no names and no rows. Four operations are all that the rest of the library asks of it:

    update    `with_rows` for a block, and `summaries.rows.add_row` for one row
    merge     `merged`
    scale     `scaled`, for forgetting
    extend    `extended` and `selected`, as levels come and go

Only the solver looks at the factor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from streamblr.linalg import room
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.cholesky import Cholesky

# The counts of one summary, which the row kernel indexes directly.
ROWS = 0  # rows of positive weight
COUNT = 1  # the same after forgetting, which sets the degrees of freedom
LOG_WEIGHT = 2  # sum of log weights, for the evidence
CLOCK = 3  # the latest time seen

# A summary's last stack axis has these views. Without forgetting there is one, which serves as both.
FADED = 0
LIFETIME = -1  # never fades: it sets the automatic prior's scale, so that the prior does not fade either


class Summary:
    """Summaries of `width` columns, the features and then the targets, stacked along leading axes."""

    __slots__ = ("counts", "factor")

    def __init__(self, counts: Array, factor: Cholesky) -> None:
        self.counts = counts
        self.factor = factor

    @classmethod
    def uncounted(cls, factor: Cholesky) -> Summary:
        """With its counts at zero."""
        counts = np.zeros((*factor.shape, CLOCK + 1))
        counts[..., CLOCK] = -np.inf
        return cls(counts, factor)

    @classmethod
    def empty(cls, width: int, *shape: int) -> Summary:
        return cls.uncounted(Cholesky.zeros(width, *shape))

    @classmethod
    def of_weights(cls, rows: int, weights: Array | None) -> Summary:
        """Of shape (1,), for rows without any column."""
        summary = cls.empty(0, 1)
        summary.counts[:, :LOG_WEIGHT] = summary.weight[...] = rows
        if weights is not None:
            summary.weight[...], summary.log_weight[...] = weights.sum(), np.log(weights).sum()
        return summary

    @classmethod
    def of_triangle(cls, triangle: Array) -> Summary:
        """For a regression without an intercept whose factor this is. It counts as one row."""
        summary = cls.empty(len(triangle))
        summary.factor.triangle[...], summary.counts[:LOG_WEIGHT] = triangle, 1.0
        return summary

    @classmethod
    def stack(cls, summaries: Sequence[Summary], axis: int = 0) -> Summary:
        counts = np.stack([summary.counts for summary in summaries], axis)
        return cls(counts, Cholesky.stack([summary.factor for summary in summaries], axis))

    def to_state(self) -> dict[str, Any]:
        return {"width": self.width, "counts": self.counts.copy(), "factor": self.factor.packed()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Summary:
        summary = cls(np.array(state["counts"], float), Cholesky.unpacked(state["factor"], state["width"]))
        if summary.counts.shape != (*summary.factor.shape, CLOCK + 1):
            raise ValueError("a summary has the wrong size")
        return summary

    def __len__(self) -> int:
        return len(self.counts)

    def __getitem__(self, index: Any) -> Summary:
        return Summary(self.counts[index], self.factor[index])

    def __setitem__(self, index: Any, other: Summary) -> None:
        self.counts[index], self.factor[index] = other.counts, other.factor

    def copy(self) -> Summary:
        return Summary(self.counts.copy(), self.factor.copy())

    def lengthened(self, length: int) -> Summary:
        """With empty summaries at the end. See `room.lengthened`."""
        factor = Cholesky(room.lengthened(self.factor.cells, length), self.width)
        longer = Summary(room.lengthened(self.counts, length), factor)
        longer.clock[len(self) :] = -np.inf
        return longer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.counts.shape[:-1]

    @property
    def width(self) -> int:
        return self.factor.width

    @property
    def rows(self) -> Array:
        return self.counts[..., ROWS]

    @property
    def count(self) -> Array:
        return self.counts[..., COUNT]

    @property
    def log_weight(self) -> Array:
        return self.counts[..., LOG_WEIGHT]

    @property
    def clock(self) -> Array:
        return self.counts[..., CLOCK]

    @property
    def weight(self) -> Array:
        return self.factor.weight

    @property
    def mean(self) -> Array:
        return self.factor.mean

    def squares(self, *, centred: bool) -> Array:
        """Each column's weighted sum of squares, about its mean or about zero."""
        return self.factor.squares(centred=centred)

    def products(self) -> Array:
        """The weighted sums of products of each pair of columns, about their means."""
        return np.asarray(self.factor.triangle.swapaxes(-1, -2) @ self.factor.triangle)

    def used(self) -> Mask:
        """For the shape (..., views): the columns that were not zero in every row."""
        return self[..., LIFETIME, :].squares(centred=False) > 0

    def with_rows(self, values: Array) -> Summary:
        """A few unweighted rows more, for a single summary that has rows. See `Cholesky.with_rows`."""
        counts = self.counts.copy()
        counts[:LOG_WEIGHT] += values.shape[1]
        return Summary(counts, self.factor.with_rows(values))

    def merged(self, other: Summary) -> Summary:
        """The summary of both sets of rows."""
        counts = self.counts + other.counts
        counts[..., CLOCK] = np.maximum(self.clock, other.clock)
        return Summary(counts, self.factor.merged(other.factor))

    def total(self) -> Summary:
        """From a stack of (groups, views), in which every group has rows: all of them as one group."""
        counts = self.counts.sum(axis=0)
        counts[:, CLOCK] = self.clock.max(axis=0)
        return Summary(counts, Cholesky.stack([self.factor[:, view].total() for view in range(len(counts))]))[None]

    def scaled(self, keep: Array) -> Summary:
        """Every row's weight and count multiplied by `keep`, which has this stack's shape."""
        counts = self.counts.copy()
        counts[..., COUNT:CLOCK] *= keep[..., None]
        return Summary(counts, self.factor.scaled(keep))

    def extended(self, positions: Indices, width: int) -> Summary:
        """These columns at `positions` among new ones that were zero. Those that share a position are added up."""
        return Summary(self.counts.copy(), self.factor.extended(positions, width))

    def selected(self, columns: Indices) -> Summary:
        """The summary of the ascending `columns` alone."""
        return Summary(self.counts, self.factor.selected(columns))

    def summed(self, sets: Sequence[range]) -> Summary:
        """With a column for each of the `sets`, the sum of the columns in it."""
        return Summary(self.counts, self.factor.summed(sets))

    def moved(self, offset: Array) -> Summary:
        """With `offset` added to each column."""
        return Summary(self.counts, self.factor.moved(offset))

    def per_target(self, targets: int) -> Summary:
        """From a stack of (b,), a stack of (b * targets,) in which each has the features and one target."""
        if targets == 1:
            return self
        features = np.arange(self.width - targets)
        parts = [self.factor.selected(np.append(features, len(features) + target)) for target in range(targets)]
        return Summary(np.repeat(self.counts, targets, axis=0), Cholesky.stack(parts, axis=1).reshaped(-1))
