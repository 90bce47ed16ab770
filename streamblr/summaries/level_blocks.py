"""The Cholesky factor of [Z, columns], where Z holds a key's indicators and its slopes by level.

No two levels share a row, so that factor has a few rows for each level, and one dense triangle for what the levels
leave. Its size is linear in the levels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamblr.linalg import gram
from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.triangles import triangle_of
from streamblr.summaries.summary import FADED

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


def _factor_of_rest(own: tuple[int, ...], values: Array, weights: Array | None) -> Array:
    """Of the rows in `values`, which is overwritten, with zeros in the own columns."""
    others, triangle = [column for column in range(len(values)) if column not in own], np.zeros((len(values),) * 2)
    for place, column in enumerate(others[::-1], 1):
        if column != len(values) - place:
            values[-place] = values[column]
    rest = values[len(own) :]
    if weights is not None:
        rest *= np.sqrt(weights)
    triangle[np.ix_(others, others)] = gram.factor([], rest)
    return triangle


def _free_cells(own: tuple[int, ...], width: int) -> list[tuple[int, int]]:
    return [(step, column) for step in range(len(own)) for column in range(width) if column not in own[: step + 1]]


def _one_to_one(part: LevelBlocks, codes: Indices, size: int) -> Iterator[tuple[LevelBlocks, Indices]]:
    """The levels in sets, within which no two have the same code."""
    holders = np.empty(size, np.intp)
    while True:
        holders[codes] = everyone = np.arange(len(codes))
        if (chosen := holders.take(codes) == everyone).all():
            yield part, codes
            return
        yield part[np.flatnonzero(chosen)], codes[chosen]
        part, codes = part[np.flatnonzero(~chosen)], codes[~chosen]


@dataclass(frozen=True, eq=False)
class LevelBlocks:
    """The levels run along the last axis of each array. The arrays never change.

    A level has a row for each of the `own` columns, which vary by level. It is kept without square roots, as a
    pivot and a row that is 1 at that column. So with an intercept, the first is the level's weight and its means.
    """

    own: tuple[int, ...]
    # (views, levels): each level's weight, after forgetting and before it. The first is an intercept's pivot exactly.
    totals: Array
    pivots: Array  # (own, levels)
    rows: Array  # (own, columns, levels)
    within: Array  # (columns, columns)

    @classmethod
    def of(
        cls, own: tuple[int, ...], totals: Array, codes: Indices, values: Array, weights: Array | None
    ) -> LevelBlocks:
        """By modified Gram-Schmidt within every level at once, which is as accurate as Householder's QR.

        `values` is (columns, rows), with a spare first row for the ones, and is overwritten.
        """
        size, width, fitted = totals.shape[1], len(values), scratch("fitted", 1, len(codes))[0]
        order = [*own, *(column for column in range(width) if column not in own)]
        pivots, rows = np.empty((len(own), size)), np.zeros((len(own), width, size))
        typical_weight = 1.0 if weights is None else weights.mean()
        if ONES not in own:
            values[ONES] = 1.0
        for step, column in enumerate(own):
            basis = None if column == ONES else values[column]
            weighted = product(weights, basis)
            pivots[step] = totals[FADED] if basis is None else sums(codes, size, weighted, basis)
            divisors = np.where(pivots[step] > 0, pivots[step], np.inf)
            rows[step, column] = 1.0
            for later in order[step + 1 :]:
                left = values[later]
                for again in False, True:
                    explained = sums(codes, size, weighted, left)
                    slopes = np.divide(explained, divisors, out=None if again else rows[step, later])
                    if again:
                        rows[step, later] += slopes
                    np.take(slopes, codes, out=fitted, mode="clip")
                    left -= fitted if basis is None else np.multiply(fitted, basis, out=fitted)
                    if step or typical_weight * np.dot(left, left) >= _PROJECT_AGAIN * np.dot(explained, slopes):
                        break
        return cls(own, totals, pivots, rows, _factor_of_rest(own, values, weights))

    @classmethod
    def merged(cls, parts: Sequence[LevelBlocks], codes: Sequence[Indices], size: int) -> LevelBlocks:
        """`codes` says which of `size` levels each part's become. Only a lone part may repeat a code."""
        (first, places), *later = (
            zip(parts, codes, strict=True) if len(parts) > 1 else _one_to_one(parts[0], codes[0], size)
        )
        sources = np.full(size, -1)
        sources[places] = np.arange(len(first))
        sources[absent := np.flatnonzero(sources < 0)] = 0
        totals, pivots, rows = (own.take(sources, -1) for own in (first.totals, first.pivots, first.rows))
        for row in (*totals, *pivots, *(rows[cell] for cell in _free_cells(first.own, len(first.within)))):
            row[absent] = 0.0
        blocks, triangles = cls(first.own, totals, pivots, rows, first.within), [part.within for part in parts]
        for part, places in later:
            for row, their_row in zip(totals, part.totals, strict=True):
                np.add.at(row, places, their_row)
            for step in range(len(first.own)):
                triangles.append(blocks._take_in(places, part.rows[step], part.pivots[step], step))
        return replace(blocks, within=triangle_of(np.vstack(triangles)))

    def _take_in(self, levels: Indices, given: Array, weights: Array, first: int) -> Array:
        """Rotate one row into each of some levels, in place, and return the factor of what is left of the rows.

        These are Givens rotations without square roots. The rows are zero in the own columns before the `first`.
        """
        values, left = given, scratch("copy", *given.shape)
        for step, column in list(enumerate(self.own))[first:]:
            pivot, basis = self.pivots[step].take(levels), values[column]
            weighted = weights if column == ONES else weights * basis
            self.pivots[step, levels] = grown = pivot + (weighted if column == ONES else weighted * basis)
            divisors = grown if grown.all() else np.where(grown > 0, grown, np.inf)
            kept, share = np.where(grown > 0, pivot / divisors, 1.0), weighted / divisors
            for other in (other for at, other in _free_cells(self.own, len(given)) if at == step):
                row, value = self.rows[step, other], values[other]
                before = row.take(levels)
                if column == ONES:  # this form leaves the mean of equal values as it is
                    np.subtract(value, before, out=left[other])
                    np.add.at(row, levels, np.multiply(share, left[other], out=before))
                else:
                    row[levels] = kept * before + share * value
                    np.subtract(value, basis * before, out=left[other])
            values, weights = left, weights * kept
        return _factor_of_rest(self.own, left, weights)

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
        if own[0] == ONES:
            totals = np.vstack([pivots[0], totals[1:]])
        return cls(own, totals, pivots, rows, triangle_of(columns))

    def to_state(self) -> dict[str, Any]:
        """Without the cells of `rows` that are always 0 or 1, or the pivots that are the levels' weights."""
        rows = [self.rows[step, column] for step, column in _free_cells(self.own, len(self.within))]
        pivots = list(self.pivots[self.own[0] == ONES :])
        return {"own": self.own, "totals": self.totals, "pivots": pivots, "rows": rows, "within": self.within}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> LevelBlocks:
        own, totals, within = tuple(state["own"]), state["totals"], state["within"]
        pivots = np.array([*totals[: own[0] == ONES], *state["pivots"]]).reshape(len(own), totals.shape[1])
        rows = np.zeros((len(own), len(within), totals.shape[1]))
        rows[np.arange(len(own)), own] = 1.0
        for cell, values in zip(_free_cells(own, len(within)), state["rows"], strict=True):
            rows[cell] = values
        return cls(own, totals, pivots, rows, within)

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

    def without_levels(self) -> Array:
        """The plain factor of the columns alone."""

        def rows(levels: slice) -> Array:
            return np.asarray(self.rows[..., levels].transpose(1, 0, 2) * np.sqrt(self.pivots[:, levels]))

        return triangle_of(np.vstack([*gram.factors_by_slice(rows, len(self), self.rows[..., 0].size), self.within]))

    def factor_rows(self, mix: Array) -> Array:
        """(k, own, levels): the plain factor's rows, for the k columns that `mix` makes of these."""
        mixed = np.empty((mix.shape[1], *self.pivots.shape))
        for step, row in enumerate(self.rows):
            np.matmul(mix.T, row, out=mixed[:, step])
        mixed *= np.sqrt(self.pivots)
        return mixed
