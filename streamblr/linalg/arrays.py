"""Array types, the limit on values, and scratch memory."""

import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamblr.errors import DataError

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

# Squares of values up to this size can be weighted and summed without overflow.
LARGEST = 1e100
UNUSABLE = f"NaN, infinite or beyond ±{LARGEST:g}"

_scratch = threading.local()
_MOST_KEPT = 1 << 24


def floats(values: Any, name: str) -> Array:
    """`values` as a float64 array, without a copy where it is one."""
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(
                f"it has the type {array.dtype}" + ("" if array.dtype.kind == "c" else ". Give times in seconds")
            )
        array = array.astype(np.float64, copy=False)
        return np.where(values.mask, np.nan, array) if type(values).__name__.startswith("Masked") else array
    except (TypeError, ValueError, OverflowError) as error:
        raise DataError(f"{name} must hold real numbers only: {error}") from None


def times(a: Array, b: Array) -> Array:
    """a * b, where zero times infinity is zero."""
    if np.isfinite(a).all() and np.isfinite(b).all():
        return a * b
    with np.errstate(invalid="ignore"):
        return np.where((a == 0) | (b == 0), 0.0, a * b)


def suspect(values: Array) -> bool:
    """False if every value is usable, which one quick pass shows."""
    return not np.vdot(values, values) <= LARGEST**2


def unusable(values: Array) -> Mask | None:
    """Where `values` is NaN, infinite or too large, or None if nowhere."""
    if not suspect(values):
        return None
    bad: Mask = ~(np.abs(values) <= LARGEST)
    return bad if bad.any() else None


def scratch(purpose: str, rows: int, columns: int) -> Array:
    """Uninitialised memory that this thread's next call reuses, since fresh pages cost more than the maths."""
    size = rows * columns
    memory: Array | None = getattr(_scratch, purpose, None)
    if memory is None or memory.size < size:
        memory = np.empty(size)
        if size <= _MOST_KEPT:
            setattr(_scratch, purpose, memory)
    return memory[:size].reshape(rows, columns)
