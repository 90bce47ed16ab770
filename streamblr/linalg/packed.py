"""Thousands of wide factors, in half the memory that their squares would take."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamblr.linalg.arrays import Array
from streamblr.linalg.cholesky import Cholesky, packed_count


class PackedFactors:
    """A stack of (groups, views) factors. Indexing it by group gives a plain `Cholesky`.

    Each group is an array of its own, which is replaced and never changed. So a copy of the stack costs nothing.
    """

    __slots__ = ("_each", "views", "width")

    def __init__(self, each: NDArray[np.object_], width: int, views: int) -> None:
        self._each, self.width, self.views = each, width, views

    @classmethod
    def zeros(cls, width: int, groups: int, views: int) -> PackedFactors:
        each = np.empty(groups, object)
        each.fill(np.zeros((views, packed_count(width))))
        return cls(each, width, views)

    @classmethod
    def over(cls, packed: Array, width: int) -> PackedFactors:
        """From what `Cholesky.packed` gives, whose memory it shares."""
        if packed.ndim != 3 or packed.shape[-1] != packed_count(width):
            raise ValueError("a factor does not fit the model's columns")
        return cls(np.fromiter(packed, object, len(packed)), width, packed.shape[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._each), self.views

    @property
    def nbytes(self) -> int:
        return 8 * len(self._each) * self.views * packed_count(self.width)

    def __iter__(self) -> Iterator[Array]:
        """Each group's packed cells."""
        return iter(self._each)

    def take(self, groups: Any) -> PackedFactors:
        return PackedFactors(self._each[groups].copy(), self.width, self.views)

    def copy(self) -> PackedFactors:
        return self.take(slice(None))

    def release(self, groups: slice) -> None:
        """Let go of some groups, which cannot be read again."""
        self._each[groups] = None

    def packed(self) -> PackedFactors:
        return self.copy()

    def __getitem__(self, groups: Any) -> Cholesky:
        chosen = self._each[groups]
        return Cholesky.unpacked(np.array(list(chosen)).reshape(-1, self.views, packed_count(self.width)), self.width)

    def __setitem__(self, groups: Any, other: Cholesky | PackedFactors) -> None:
        if isinstance(other, PackedFactors):
            self._each[groups] = other._each
        else:
            self._each[groups] = np.fromiter((other[i].packed() for i in range(other.shape[0])), object)
