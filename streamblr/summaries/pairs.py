"""The sums of products between two keys' columns, for only the pairs of levels that occur."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.level_blocks import product, sums


def distinct(codes: Indices, size: int) -> tuple[Indices, Indices]:
    """Those of the numbers below `size` that occur, in ascending order, and each code's place among them."""
    if size <= 4 * len(codes) + 1024:
        present = np.zeros(size, bool)
        present[codes] = True
        used, places = np.flatnonzero(present), np.empty(size, np.intp)
        places[used] = np.arange(len(used))
        return used, codes if len(used) == size else places.take(codes)
    bits = len(codes).bit_length()
    if size.bit_length() + bits > 63:
        return np.unique(codes, return_inverse=True)
    # Sorting the codes with their positions in the low bits is several times quicker than an argsort.
    packed = np.sort(codes << bits | np.arange(len(codes)))
    ordered, starts, places = packed >> bits, np.ones(len(codes), bool), np.empty(len(codes), np.intp)
    np.not_equal(ordered[1:], ordered[:-1], out=starts[1:])
    places[packed & (1 << bits) - 1] = np.cumsum(starts) - 1
    return ordered[starts], places


@dataclass(frozen=True, eq=False)
class Pairs:
    """In ascending order of the first key's level, and then of the second's."""

    cells: Indices  # first * shape[1] + second
    shape: tuple[int, int]  # the number of levels of each key
    sums: Array  # (the first key's own columns, the second's, pairs)

    @classmethod
    def of(
        cls,
        codes: Sequence[Indices],
        shape: tuple[int, int],
        columns: Sequence[Sequence[Array | None]],
        weights: Array | None,
    ) -> Pairs:
        """From each row's two levels, and its values in each key's own columns."""
        cells, places = distinct(codes[0] * shape[1] + codes[1], shape[0] * shape[1])
        weighted = [product(weights, column) for column in columns[0]]
        return cls(cells, shape, np.array([[sums(places, len(cells), a, b) for b in columns[1]] for a in weighted]))

    @classmethod
    def merged(cls, parts: Sequence[Pairs], codes: Sequence[Sequence[Indices]], shape: tuple[int, int]) -> Pairs:
        """`codes` says, for each part and key, what its levels become. A pair with a negative code is left out."""
        recoded, values = [], []
        for part, (for_first, for_second) in zip(parts, codes, strict=True):
            first, second = part.levels
            first, second = for_first[first], for_second[second]
            kept = slice(None) if min(for_first.min(), for_second.min()) >= 0 else (first >= 0) & (second >= 0)
            recoded.append((first * shape[1] + second)[kept])
            values.append(part.sums[..., kept])
        cells, places = distinct(np.concatenate(recoded), shape[0] * shape[1])
        totals = [[sums(places, len(cells), one) for one in row] for row in np.concatenate(values, axis=2)]
        return cls(cells, shape, np.array(totals))

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def levels(self) -> tuple[Indices, Indices]:
        first = self.cells // self.shape[1]
        return first, self.cells - first * self.shape[1]

    def scaled(self, keep: float) -> Pairs:
        return Pairs(self.cells, self.shape, self.sums * keep)

    def moved(self, first: Array, second: Array) -> Pairs:
        """With an offset added to each key's own columns. A key that has one has the ones as its first column."""
        moved = self.sums + first[:, None, None] * self.sums[:1]
        return Pairs(self.cells, self.shape, moved + second[:, None] * moved[:, :1])
