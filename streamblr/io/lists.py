"""Tables made of Python's own containers: a dict of columns, or a list of dicts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design.kinds import column_of_value, is_null
from streamblr.design.labels import LONGEST_LABEL, identity, label
from streamblr.errors import DataError


def python_columns(data: Mapping[Any, Any] | Sequence[Any]) -> dict[str, Any]:
    """Each column as a list, unless it has a type of its own. A key that a row lacks is missing there."""
    if isinstance(data, Mapping):
        columns = {str(name): list(column) if _is_untyped(column) else column for name, column in data.items()}
        first = next(iter(columns))
        for name, column in columns.items():
            if len(column) != len(columns[first]):
                raise DataError(f"Column {name!r} has {len(column):,} values, and {first!r} {len(columns[first]):,}.")
        return columns
    for i, row in enumerate(data):
        if not isinstance(row, Mapping):
            raise DataError(f"rows[{i}]: A row must be a dict of column names and values, not {row!r:.60}.")
    keys = dict.fromkeys(key for row in data for key in row if isinstance(key, str))
    return {key: [row.get(key) for row in data] for key in keys}


def _is_untyped(column: object) -> bool:
    return isinstance(column, list | tuple | range) or (isinstance(column, np.ndarray) and column.dtype == object)


def to_arrow(column: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(column, list):
        return _from_list([None if is_null(value) else value for value in column])
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(pa.array(column.ravel()), column.shape[1])
    return pa.chunked_array(column) if hasattr(column, "__arrow_c_stream__") else pa.array(column)


def _from_list(values: list[Any]) -> pa.Array:
    """Arrow would force the first value's type and zone on the rest, so a mixture goes as text, to be parsed."""
    present = [value for value in values if value is not None]
    forms = {(type(value), getattr(value, "tzinfo", None)) for value in present}
    with suppress(pa.ArrowException, OverflowError, TypeError):
        if present and (width := column_of_value(present[0]).width):
            return pa.array([None if row is None else list(row) for row in values], pa.list_(pa.float64(), width))
        if len(forms) <= 1 or {kind for kind, _ in forms} in ({int, float}, {str, bytes}):
            return pa.array(values)
    return pa.array(_as_texts(values), pa.string())


def _as_texts(values: list[Any]) -> list[str | None]:
    """1, 1.0 and True are one value, so they must not add a spelling of it, which would be another level."""
    texts = dict.fromkeys(value for value in values if isinstance(value, str))
    written = [str(label(text)) for text in texts if text.isascii() and len(text) <= LONGEST_LABEL]
    spellings = {identity(text): text for text in written}

    def as_text(value: object) -> str:
        if not isinstance(value, int | float | Decimal | np.integer | np.floating | np.bool_):
            return str(value)
        text = str(label(value))
        return text if text in texts else spellings.setdefault(identity(text), text)

    return [None if value is None else as_text(value) for value in values]
