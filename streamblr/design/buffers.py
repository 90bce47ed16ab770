"""Arrow arrays to and from buffers, because `pa.array` and `to_numpy` import pandas."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

_ROWS_BETWEEN_RELEASES = 750_000
_read = threading.local()
_WARM_BYTES = 7 << 20
_WARM = pa.jemalloc_memory_pool() if "jemalloc" in pa.supported_memory_backends() else None


def pool_for(size: int) -> pa.MemoryPool | None:
    """For buffers of this size that come and go. Up to a size, jemalloc hands the same warm pages back."""
    return _WARM if size <= _WARM_BYTES else None


def release_after(rows: int) -> None:
    """Have Arrow's pool give back its unused pages, each time that this thread has read enough rows to pay for it."""
    _read.rows = getattr(_read, "rows", 0) + rows
    if _read.rows >= _ROWS_BETWEEN_RELEASES:
        _read.rows = 0
        pa.default_memory_pool().release_unused()


def _validity(values: Sequence[object]) -> pa.Buffer:
    return pa.py_buffer(np.packbits([value is not None for value in values] or [False], bitorder="little"))


def strings(values: Sequence[str | None], codes: NDArray[Any] | None = None) -> pa.Array:
    """The values or, with `codes`, the one that each code picks."""
    encoded = [(value or "").encode(errors="replace") for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [_validity(values), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    array = pa.Array.from_buffers(pa.string(), len(values), buffers)
    return array if codes is None else array.take(from_numpy(codes.astype(np.int64)))


def numbers(values: Sequence[float | None], kind: pa.DataType) -> pa.Array:
    """`kind` is float64 or a timestamp."""
    dtype = np.float64 if kind == pa.float64() else np.int64
    data = np.array([0 if value is None else value for value in values], dtype)
    return pa.Array.from_buffers(kind, len(values), [_validity(values), pa.py_buffer(data)])


def whole(column: pa.ChunkedArray) -> pa.Array:
    """One array, without a copy where there is only one chunk."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return pa.concat_arrays(column.chunks or [pa.nulls(0, column.type)])


def nan_to_null(array: pa.Array) -> pa.Array:
    """For a float64 array that is not a slice."""
    if not len(array) or not np.isnan(np.frombuffer(array.buffers()[1], np.float64, len(array))).any():
        return array
    import pyarrow.compute as pc

    return pc.if_else(pc.is_nan(array), pa.nulls(len(array), array.type), array)


def from_numpy(values: NDArray[Any], kind: pa.DataType | None = None) -> pa.Array:
    """Without a copy. NaN becomes null."""
    values = np.ascontiguousarray(values)
    missing = np.isnan(values) if values.dtype.kind == "f" else None
    valid = pa.py_buffer(np.packbits(~missing, bitorder="little")) if missing is not None and missing.any() else None
    return pa.Array.from_buffers(kind or pa.from_numpy_dtype(values.dtype), len(values), [valid, pa.py_buffer(values)])


def repeated(value: pa.Array, count: int) -> pa.Array:
    """An array of one value, `count` times over. Text becomes a dictionary."""
    codes = from_numpy(np.zeros(count, np.int8))
    return pa.DictionaryArray.from_arrays(codes, value, safe=False) if value.type == pa.string() else value.take(codes)


def floats(array: pa.Array) -> NDArray[np.float64]:
    """A float64 array's values, with NaN for null."""
    values = view(array, np.float64) if len(array) else np.empty(0)
    return np.where(bits(array, 0), values, np.nan) if array.null_count else values


def view(array: pa.Array, dtype: DTypeLike) -> NDArray[Any]:
    """A fixed-width array's values, whatever its null slots hold."""
    size = np.dtype(dtype).itemsize
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * size)


def bits(array: pa.Array, buffer: int) -> NDArray[np.bool_]:
    """A bitmap as booleans: buffer 0 says which values are present, and buffer 1 holds a boolean array's values."""
    first, skip = divmod(array.offset, 8)
    packed = np.frombuffer(array.buffers()[buffer], np.uint8, offset=first)
    return np.unpackbits(packed, count=skip + len(array), bitorder="little")[skip:].view(bool)
