"""Arrow columns as float64 values or as level codes. Times are seconds since 1970 UTC, durations seconds."""

import re
import uuid

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamblr.design import buffers
from streamblr.design.columns import Column, Kind
from streamblr.design.labels import label
from streamblr.errors import DataError
from streamblr.linalg.arrays import Array, Indices, Mask

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FARTHEST_SECONDS = 10**12
_PLAIN = {
    pa.from_numpy_dtype(dtype): np.dtype(dtype)
    for dtype in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
}
_UUID = pa.binary(16)
_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


class Unfit(ValueError):
    """A column cannot be used as asked. The message continues 'column x ...'."""

    def of(self, column: str, source: str) -> DataError:
        return DataError(f"{source}: column {column!r} {self}")


def column_of(kind: pa.DataType) -> Column | None:
    """What a column of this type is by default, or None if it holds nothing at all."""
    if isinstance(kind, pa.BaseExtensionType):
        return column_of(kind.storage_type)
    if types.is_null(kind):
        return None
    if kind in _PLAIN or types.is_boolean(kind) or types.is_decimal(kind):
        return Column(Kind.NUMBER)
    if types.is_timestamp(kind) or types.is_date(kind):
        return Column(Kind.TIME, zone=getattr(kind, "tz", None))
    if types.is_duration(kind) or types.is_time(kind):
        return Column(Kind.DURATION)
    if kind in _TEXT or types.is_dictionary(kind) or kind == _UUID:
        return Column(Kind.CATEGORY)
    if types.is_fixed_size_list(kind) and kind.list_size and column_of(kind.value_type) == Column(Kind.NUMBER):
        return Column(Kind.NUMBER, kind.list_size)
    raise Unfit(
        f"has the type {kind}, which cannot be used. Leave it out of `features=`, or store it as numbers, "
        f"text or a fixed-size list of numbers."
    )


def _seconds(array: pa.Array) -> Array:
    """Whole seconds and the fraction convert apart, so that the file's resolution changes no bit."""
    kind = array.type
    counts = buffers.view(array, np.int32 if kind.bit_width == 32 else np.int64)
    if types.is_date32(kind):
        return np.asarray(counts * 86400.0)
    per_second = _PER_SECOND[getattr(kind, "unit", "ms")]
    whole = counts // per_second
    far = np.abs(whole) > _FARTHEST_SECONDS
    if types.is_timestamp(kind) and (far & buffers.bits(array, 0) if array.null_count else far).any():
        raise Unfit("holds a time over 30,000 years away, so it has overflowed or has the wrong unit. Correct it.")
    return np.asarray(whole + (counts - whole * per_second) / per_second)


def _decimals(array: pa.Array) -> Array:
    """Correctly rounded, which Arrow's cast to float64 is not."""
    kind = array.type
    if kind.precision <= 15 and 0 <= kind.scale <= 22:
        array = array.cast(pa.decimal128(kind.precision, kind.scale))
        return np.asarray(buffers.view(array, "2i8")[:, 0] / 10.0**kind.scale)
    return buffers.view(array.cast(pa.string()).cast(pa.float64()), np.float64)


def _mismatch(array: pa.Array, found: Column | None, column: Column) -> Unfit:
    if found and found.kind is Kind.CATEGORY:
        return Unfit(
            f"holds text, such as {array.drop_null()[0].as_py()!r:.60}, where the model needs a "
            f"{column.kind}. Store it as one or, for a feature, name it in `categorical=`."
        )
    need = f"a list of {column.width} numbers" if column.width else f"a {column.kind}"
    return Unfit(f"has the type {array.type}, where the model needs {need}. Convert the column.")


def fill(array: pa.Array, column: Column, out: Array) -> Mask | None:
    """Write the values into `out`, of shape (max(width, 1), rows). Returns which rows are null, if any are."""
    dtype = _PLAIN.get(array.type) if column.kind is Kind.NUMBER and not column.width else None
    if array.null_count == len(array):
        out[:] = 0.0
        return np.ones(len(array), bool)
    if dtype is not None:
        out[0] = buffers.view(array, dtype)
    elif isinstance(array.type, pa.BaseExtensionType):
        return fill(array.storage, column, out)
    elif types.is_dictionary(array.type):
        return fill(array.dictionary_decode(), column, out)
    elif (found := column_of(array.type)) is None or (found.kind, found.width) != (column.kind, column.width):
        if found != Column(Kind.NUMBER) or column.kind is not Kind.DURATION:
            raise _mismatch(array, found, column)
        return fill(array, found, out)
    elif column.width:
        flat = np.empty((1, len(array) * column.width))
        holes = fill(array.values.slice(array.offset * column.width, flat.size), Column(Kind.NUMBER), flat)
        if holes is not None:
            flat[0, holes] = np.nan
        out[:] = flat.reshape(len(array), column.width).T
    elif types.is_boolean(array.type):
        out[0] = buffers.bits(array, 1)
    else:
        out[0] = _decimals(array) if types.is_decimal(array.type) else _seconds(array)
    return ~buffers.bits(array, 0) if array.null_count else None


def wall_clock(seconds: Array, zone: str | None) -> Array:
    """Seconds since 1970 as a clock in `zone` shows them."""
    if zone is None or zone == "UTC":
        return seconds
    if offset := re.fullmatch(r"([-+])(\d\d):(\d\d)", zone):
        return seconds + int(f"{offset[1]}1") * (3600 * int(offset[2]) + 60 * int(offset[3]))
    import pyarrow.compute as pc

    stamps = buffers.from_numpy(np.floor(np.ravel(seconds)).astype(np.int64), pa.timestamp("s", zone))
    return buffers.view(pc.local_timestamp(stamps), np.int64).astype(float).reshape(np.shape(seconds))


def _hashable(kind: pa.DataType) -> pa.DataType:
    if types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    return pa.float64() if types.is_float16(kind) else kind


def uuids_as_text(array: pa.Array) -> pa.Array:
    """Any other array stays as it is."""
    if array.type != _UUID:
        return array
    return buffers.strings([value and str(uuid.UUID(bytes=value)) for value in array.to_pylist()])


class Coded:
    """A column of levels as `codes` into its distinct values. The last code is for null."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        if types.is_null(column.type):
            column = column.cast(pa.string())
        if isinstance(column.type, pa.BaseExtensionType):
            column = pa.chunked_array([chunk.storage for chunk in column.chunks])
        if (found := column_of(column.type)) and found.width:
            raise Unfit("holds lists, which cannot be levels. Leave it out of `categorical=` and `by=`.")
        if not types.is_dictionary(column.type):
            column = column.cast(_hashable(column.type)).dictionary_encode()
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        self._values, places = chunks[0].dictionary, None
        if any(not chunk.dictionary.equals(self._values) for chunk in chunks[1:]):
            united = pa.concat_arrays([chunk.dictionary for chunk in chunks]).dictionary_encode("encode")
            self._values, places = united.dictionary, buffers.view(united, np.int32).astype(np.intp)
        self.size = len(self._values) + 1
        self.codes: Indices = np.empty(len(column), np.intp)
        start = 0
        for chunk in chunks:
            part = self.codes[start : (start := start + len(chunk))]
            part[:] = buffers.view(chunk, _PLAIN[chunk.type.index_type])
            if places is not None and len(chunk.dictionary):
                np.take(places, part, out=part, mode="clip")
                places = places[len(chunk.dictionary) :]
            if chunk.indices.null_count:
                part[~buffers.bits(chunk, 0)] = self.size - 1

    def labels(self, codes: Indices) -> list[str | None]:
        """The labels for some ascending codes."""
        present = codes[codes < self.size - 1]
        values = self._values
        if len(present) < len(values):
            values = (values.cast(pa.large_binary()) if values.type in _TEXT else values).take(
                buffers.from_numpy(present)
            )
        if values.type in _PLAIN and types.is_integer(values.type) and not values.null_count:
            labels: list[str | None] = list(map(str, buffers.view(values, _PLAIN[values.type]).tolist()))
        else:
            # Through text, a float32 0.1 is 0.1 and not 0.10000000149.
            values = values.cast(pa.string()).cast(pa.float64()) if types.is_float32(values.type) else values
            try:
                labels = [label(value) for value in uuids_as_text(values).to_pylist()]
            except (ValueError, OverflowError) as error:
                raise Unfit(f"{error}. Leave it out of `features=`, or correct it.") from None
        return labels + [None] * (len(codes) - len(present))
