"""Arrow columns as float64 values or as level codes. Times are seconds since 1970 UTC, durations seconds."""

import uuid

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamblr.design import buffers
from streamblr.design.cells import to_numbers
from streamblr.design.columns import Column, Kind
from streamblr.design.columns import Unfit as Unfit
from streamblr.design.kinds import BYTES, STRINGS, UUID_TYPE, column_of_type
from streamblr.design.labels import label
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.design.times import TimeStyle, to_durations, to_times
from streamblr.linalg.arrays import Array, Indices, Mask

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FARTHEST_SECONDS = 10**12
_PLAIN = {
    pa.from_numpy_dtype(dtype): np.dtype(dtype)
    for dtype in ("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1")
}
_TEXT = (*STRINGS, *BYTES)
# Text among typed values has no file around it to show its conventions.
PLAIN_NUMBERS = NumberStyle(lambda: None, may_hold_commas=False, semicolons=False)
PLAIN_TIMES = TimeStyle([], None)


def stored_type(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if types.is_dictionary(kind) else kind


def as_strings(column: pa.ChunkedArray) -> pa.Array:
    """A column of any of Arrow's types for text, or a dictionary of one."""
    if types.is_dictionary(column.type):
        parts = [part.dictionary.cast(pa.string()).take(part.indices) for part in column.chunks]
        column = pa.chunked_array(parts, pa.string())
    return buffers.whole(column.cast(pa.string()))


def from_text(cells: pa.Array, kind: Kind, missing: MissingValues, date_format: str | None = None) -> pa.Array:
    """Numbers, times or durations, by the parsers that read text files. Raises BadCell."""
    if kind is Kind.TIME:
        head = [cell for cell in cells[:1].to_pylist() if cell]
        return to_times(
            cells, date_format, lambda: TimeStyle(head, date_format) if date_format else PLAIN_TIMES, missing
        )
    return to_numbers(cells, PLAIN_NUMBERS, missing) if kind is Kind.NUMBER else to_durations(cells, missing)


def is_missing_level(text: str, missing: MissingValues) -> bool:
    """For the user's own `missing_values`. A code such as -999 is missing however it is written."""
    try:
        return missing.is_level(text) or float(text) in missing.numbers
    except ValueError:
        return False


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


def far_times(column: pa.ChunkedArray) -> list[int]:
    """The rows of a column of timestamps that are too far away to be read."""
    if not types.is_timestamp(column.type):
        return []
    limit = _FARTHEST_SECONDS * _PER_SECOND[column.type.unit]
    return [row for row, count in enumerate(column.cast(pa.int64()).to_pylist()) if count and abs(count) > limit]


def _no_level(error: Exception) -> Unfit:
    return Unfit(f"{error}. Leave it out of `features=`, or correct it.")


def unfit_levels(column: pa.ChunkedArray) -> dict[int, Unfit]:
    """Why each row of a column of text cannot be a level, if it cannot."""
    problems = {}
    for row, value in enumerate(column.to_pylist() if stored_type(column.type) in _TEXT else ()):
        try:
            label(value)
        except ValueError as error:
            problems[row] = _no_level(error)
    return problems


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
    elif (found := column_of_type(array.type)) is None or (found.kind, found.width) != (column.kind, column.width):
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


def _hashable(kind: pa.DataType) -> pa.DataType:
    if types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    return pa.float64() if types.is_float16(kind) else kind


def uuids_as_text(array: pa.Array) -> pa.Array:
    """Any other array stays as it is."""
    if array.type != UUID_TYPE:
        return array
    return buffers.strings([value and str(uuid.UUID(bytes=value)) for value in array.to_pylist()])


class Coded:
    """A column of levels as `codes` into its distinct values. The last code is for null."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        if types.is_null(column.type):
            column = column.cast(pa.string())
        if isinstance(column.type, pa.BaseExtensionType):
            column = pa.chunked_array([chunk.storage for chunk in column.chunks])
        if (found := column_of_type(column.type)) and found.width:
            raise Unfit("holds lists, which cannot be levels. Leave it out of `categorical=` and `by=`.")
        self.is_distinct = not types.is_dictionary(column.type)  # a file's own dictionary may repeat a value
        if self.is_distinct:
            column = column.cast(_hashable(column.type)).dictionary_encode()
        chunks = [chunk for chunk in column.chunks if len(chunk)]
        self.values, places = chunks[0].dictionary, None
        if any(not chunk.dictionary.equals(self.values) for chunk in chunks[1:]):
            every = pa.concat_arrays([chunk.dictionary for chunk in chunks])
            # Arrow encodes a null among views as empty text.
            united = (every.cast(pa.large_binary()) if every.type in _TEXT else every).dictionary_encode("encode")
            self.is_distinct = True
            self.values, places = united.dictionary, buffers.view(united, np.int32).astype(np.intp)
        self.size = len(self.values) + 1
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
        values = self.values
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
                raise _no_level(error) from None
        return labels + [None] * (len(codes) - len(present))
