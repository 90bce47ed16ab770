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
    if size.bit_length() + bits > 63 or bits > 32:
        return np.unique(codes, return_inverse=True)
    # Sorting the codes with their positions in the low bits is several times quicker than an argsort.
    packed = np.left_shift(codes, bits)
    packed |= np.arange(len(codes))
    packed.sort()
    positions, starts = packed & (1 << bits) - 1, np.ones(len(codes), bool)
    packed >>= bits
    np.not_equal(packed[1:], packed[:-1], out=starts[1:])
    used, ranks = packed[starts], np.cumsum(starts, dtype=np.uint32)
    ranks -= 1
    packed[positions] = ranks
    return used, packed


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
        kept = [part._recoded(a, b, shape[1]) for part, (a, b) in zip(parts, codes, strict=True)]
        values, recoded = [values for _, values in kept], np.concatenate([cells for cells, _ in kept])
        del kept
        cells, places = distinct(recoded, shape[0] * shape[1])
        del recoded
        totals = np.zeros((*values[0].shape[:2], len(cells)))
        for own, part in zip(np.split(places, np.cumsum([part.shape[2] for part in values])[:-1]), values, strict=True):
            for cell in np.ndindex(totals.shape[:2]):
                np.add.at(totals[cell], own, part[cell])
        return cls(cells, shape, totals)

    def _recoded(self, for_first: Indices, for_second: Indices, width: int) -> tuple[Indices, Array]:
        first, second = self.levels
        first, second = for_first.take(first), for_second.take(second)
        kept = slice(None) if min(for_first.min(), for_second.min()) >= 0 else (first >= 0) & (second >= 0)
        first *= width
        first += second
        return first[kept], self.sums[..., kept]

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
