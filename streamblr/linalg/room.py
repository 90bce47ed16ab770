"""Arrays with an entry for each group, which grow without being copied.

Such an array is the start of a longer one. Memory that is never written costs nothing but its addresses.
"""

from __future__ import annotations

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Fewer entries than this are quickly copied.
FEWEST_WITH_ROOM = 32
_MOST_ENTRIES, _MOST_BYTES = 1 << 17, 1 << 27


class _Room(mmap.mmap):
    """Unlike NumPy's own large arrays it has small pages, so that the first write to one takes microseconds."""


def zeros_like(example: NDArray[Any], length: int) -> NDArray[Any]:
    """So many entries of zeros, each shaped like those of `example`."""
    shape = example.shape[1:]
    if length < FEWEST_WITH_ROOM:
        return np.zeros((length, *shape), example.dtype)
    size = max(example.itemsize * math.prod(shape), 1)
    entries = max(length + length // 2, min(_MOST_ENTRIES, _MOST_BYTES // size))
    memory = _Room(-1, entries * size, access=mmap.ACCESS_COPY)
    return np.ndarray((entries, *shape), example.dtype, memory)[:length]


def has_room(array: NDArray[Any], length: int) -> bool:
    whole = array.base
    return isinstance(whole, np.ndarray) and isinstance(whole.base, _Room) and length <= len(whole)


def lengthened(array: NDArray[Any], length: int) -> NDArray[Any]:
    """With zeros at the end. It may share the memory of `array`, whose place it must take."""
    if has_room(array, length):
        assert array.base is not None
        return array.base[:length]
    longer = zeros_like(array, length)
    longer[: len(array)] = array
    return longer
