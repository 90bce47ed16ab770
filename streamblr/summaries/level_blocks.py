"""The Cholesky factor of [Z, columns], where Z holds a key's indicators and its slopes by level.

No two levels share a row, so that factor has a few rows for each level, and one dense triangle for what the levels
leave. Its size is linear in the levels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamblr.linalg import gram
from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.triangles import triangle_of

ONES = 0  # the first column

# A column of which a projection leaves less than this share of the squares is projected again, to clear rounding.
_PROJECT_AGAIN = 1e-3


def product(*factors: Array | None) -> Array | None:
    """None stands for ones."""
    result = None
    for factor in factors:
        result = factor if result is None else result if factor is None else result * factor
    return result


def sums(codes: Indices, size: int, *factors: Array | None) -> Array:
    """For each code, the sum of its rows' products."""
    return np.bincount(codes, product(*factors), size).astype(float, copy=False)


@dataclass(frozen=True, eq=False)
class LevelBlocks:
    """The levels run along the last axis of each array. The arrays never change.

    A level has a row for each of the `own` columns, which vary by level. It is kept without square roots, as a
    pivot and a row that is 1 at that column. So with an intercept, the first is the level's weight and its means.
    """

    own: tuple[int, ...]
    totals: Array  # (views, levels): each level's weight, after forgetting and before it
    pivots: Array  # (own, levels)
    rows: Array  # (own, columns, levels)
    within: Array  # (columns, columns)

    @classmethod
    def of(
        cls, own: tuple[int, ...], totals: Array, codes: Indices, columns: Sequence[Array | None], weights: Array | None
    ) -> LevelBlocks:
        """By modified Gram-Schmidt within every level at once, which is as accurate as Householder's QR."""
        size, width, columns = totals.shape[1], len(columns), list(columns)
        others = [column for column in range(width) if column not in own]
        order = [*own, *others]
        memory, fitted = scratch("residuals", width, len(codes)), scratch("fitted", 1, len(codes))[0]
        pivots, rows = np.empty((len(own), size)), np.zeros((len(own), width, size))
        typical_weight = 1.0 if weights is None else weights.mean()
        for step, column in enumerate(own):
            basis = columns[column]
            weighted = product(weights, basis)
            pivots[step] = totals[0] if weighted is None else sums(codes, size, weighted, basis)
            divisors = np.where(pivots[step] > 0, pivots[step], np.inf)
            rows[step, column] = 1.0
            for place, later in enumerate(order[step + 1 :], step + 1):
                for _ in range(2):
                    values = columns[later]
                    slopes = sums(codes, size, weighted, values) / divisors
                    rows[step, later] += slopes
                    np.take(slopes, codes, out=fitted, mode="clip")
                    if basis is not None:
                        fitted *= basis
                    columns[later] = left = np.subtract(1.0 if values is None else values, fitted, out=memory[place])
                    if step or typical_weight * np.dot(left, left) >= _PROJECT_AGAIN * np.dot(
                        pivots[0] * slopes, slopes
                    ):
                        break
        residuals, within = memory[len(own) :], np.zeros((width, width))
        if weights is not None:
            residuals *= np.sqrt(weights)
        within[np.ix_(others, others)] = gram.factor([], residuals)
        return cls(own, totals, pivots, rows, within)

    @classmethod
    def merged(cls, parts: Sequence[LevelBlocks], codes: Sequence[Indices], size: int) -> LevelBlocks:
        """`codes` says which of `size` levels each part's become. The parts' rows are factored like any others."""
        own, every = parts[0].own, np.concatenate(codes)
        totals = np.array([sums(every, size, view) for view in np.hstack([part.totals for part in parts])])
        columns: list[Array | None] = list(np.hstack([row for part in parts for row in part.rows]))
        if own == (ONES,):
            columns[ONES] = None
        weights = np.concatenate([part.pivots.ravel() for part in parts])
        blocks = cls.of(own, totals, np.concatenate([np.tile(one, len(own)) for one in codes]), columns, weights)
        return replace(blocks, within=triangle_of(np.vstack([blocks.within, *(part.within for part in parts)])))

    @classmethod
    def of_dense(
        cls, own: tuple[int, ...], totals: Array, by_level: Array, norms: Array, columns: Array
    ) -> LevelBlocks:
        """From the rows of any factor: `by_level` is (own, rows, levels), and `columns` is (rows, columns).

        Rounding error in `by_level` is relative to `norms`, of (own, levels).
        """
        by_level, columns = by_level.copy(), columns.copy()
        pivots, rows = np.empty((len(own), by_level.shape[2])), np.zeros((len(own), columns.shape[1], totals.shape[1]))
        for step, (column, basis) in enumerate(zip(own, by_level, strict=True)):
            squares = np.einsum("rl,rl->l", basis, basis)
            pivots[step] = np.where(squares > (1e-13 * norms[step]) ** 2, squares, 0.0)
            dual = basis / np.where(pivots[step] > 0, pivots[step], np.inf)
            for _ in range(2):
                slopes = columns.T @ dual
                rows[step] += slopes
                columns -= basis @ slopes.T
            rows[step, list(own[:step])], rows[step, column] = 0.0, 1.0
            by_level[step + 1 :] -= basis * np.einsum("rl,arl->al", dual, by_level[step + 1 :])[:, None]
        columns[:, list(own)] = 0.0
        return cls(own, totals, pivots, rows, triangle_of(columns))

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> LevelBlocks:
        blocks = cls(tuple(state["own"]), state["totals"], state["pivots"], state["rows"], state["within"])
        if blocks.rows.shape != (len(blocks.own), len(blocks.within), len(blocks)):
            raise ValueError("a key's levels have the wrong size")
        return blocks

    def __len__(self) -> int:
        return int(self.totals.shape[1])

    def __getitem__(self, levels: Indices) -> LevelBlocks:
        return replace(self, totals=self.totals[:, levels], pivots=self.pivots[:, levels], rows=self.rows[..., levels])

    def scaled(self, keep: float) -> LevelBlocks:
        """Every row's weight multiplied by `keep`."""
        totals = self.totals.copy()
        totals[0] *= keep
        return replace(self, totals=totals, pivots=self.pivots * keep, within=self.within * np.sqrt(keep))

    def moved(self, offset: Array) -> LevelBlocks:
        """With `offset` added to each column."""
        rows = self.rows + self.rows[:, ONES, None] * offset[:, None]
        return replace(self, rows=rows, within=self.within + self.within[:, ONES, None] * offset)

    def reordered(self, columns: Indices) -> LevelBlocks:
        """With these columns, in this order."""
        own = tuple(np.argsort(columns)[list(self.own)].tolist())
        return replace(self, own=own, rows=self.rows[:, columns], within=triangle_of(self.within[:, columns]))

    def factor_rows(self, mix: Array) -> Array:
        """(k, own, levels): the plain factor's rows, for the k columns that `mix` makes of these."""
        mixed = np.empty((mix.shape[1], *self.pivots.shape))
        for step, row in enumerate(self.rows):
            np.multiply(mix.T @ row, np.sqrt(self.pivots[step]), out=mixed[:, step])
        return mixed
