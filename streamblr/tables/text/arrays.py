"""Arrow arrays built from buffers, because `pa.array` imports pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa


def _validity(values: Sequence[object]) -> pa.Buffer:
    return pa.py_buffer(np.packbits([value is not None for value in values] or [False], bitorder="little"))


def strings(values: Sequence[str | None]) -> pa.Array:
    encoded = [(value or "").encode(errors="replace") for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [_validity(values), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


def numbers(values: Sequence[float | None], kind: pa.DataType) -> pa.Array:
    """`kind` is float64 or a timestamp."""
    dtype = np.float64 if kind == pa.float64() else np.int64
    data = np.array([0 if value is None else value for value in values], dtype)
    return pa.Array.from_buffers(kind, len(values), [_validity(values), pa.py_buffer(data)])


def vectors(rows: Sequence[Sequence[float | None] | None], width: int) -> pa.Array:
    flat = numbers([value for row in rows for value in row or [None] * width], pa.float64())
    return pa.Array.from_buffers(pa.list_(pa.float64(), width), len(rows), [_validity(rows)], children=[flat])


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
