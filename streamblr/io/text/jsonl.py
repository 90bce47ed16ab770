"""JSON Lines. Arrow reads values that keep the type they had in the head; the rest goes line by line."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from streamblr.design import buffers
from streamblr.design.columns import Kind
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.options import Position
from streamblr.io.text.stream import Bytes, Source, decode, last_line_end, line_ends

_DECODER = json.JSONDecoder()


class JsonLines:
    delimiter = None
    may_hold_commas = True

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self.start = Position(len(BOM_UTF8) if source.head.startswith(BOM_UTF8) else 0, 1)
        self._types: dict[str, type] = {}
        for index, (line, text) in enumerate(_numbered(source.head[self.start.offset :], 1)):
            if (row := _object(text)) is None and not index and line <= line_ends(source.head):
                raise self._error(text, line)
            for key, value in (row or {}).items():
                if self._types.get(key, type(None)) is type(None):
                    self._types[key] = type(value)
        self._keys = {key.strip(): key for key in self._types if key.strip()}
        self.names = list(self._keys)

    def boundary(self, data: Bytes, size: int) -> int:
        return last_line_end(data, size)

    def is_whole(self, data: Bytes, line: int) -> bool:
        return not data.strip() or _object(data) is not None

    def lines(self, data: Bytes, line: int) -> Iterator[int]:
        return (number for number, _ in _numbered(data, line))

    def is_scalar(self, name: str) -> bool:
        """Whether the head settles that."""
        return self._types.get(self._keys.get(name, name)) in (bool, int, float, str)

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        columns = dict.fromkeys(names)
        if (found := self._by_arrow(data, columns)) is not None:
            return found
        rows = [row for _, text in _numbered(data, 1) if (row := _object(text)) is not None]
        return self._columns(rows, columns, ".")

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> list[pa.Array]:
        if (found := self._by_arrow(data, columns)) is not None:
            return found
        rows = []
        for number, text in _numbered(data, line):
            if (row := _object(text)) is None:
                raise self._error(text, number)
            rows.append(row)
        return self._columns(rows, columns, style.decimal)

    def _error(self, text: Bytes, line: int) -> DataError:
        return DataError(
            f"{self._name}, line {line} is not a JSON object: {decode(text, self._name, line)[:80]!r}. "
            "JSON Lines has one whole object on each line; `jq -c '.[]'` makes that of an array."
        )

    def _columns(self, rows: list[dict[str, Any]], columns: Mapping[str, Kind | None], decimal: str) -> list[pa.Array]:
        found = []
        for name, kind in columns.items():
            key, mark = self._keys.get(name, name), decimal if kind is Kind.NUMBER else "."
            found.append(buffers.strings([_as_text(row.get(key), mark) for row in rows]))
        return found

    def _by_arrow(self, data: Bytes, columns: Mapping[str, Kind | None]) -> list[pa.Array] | None:
        keys = [self._keys.get(name, name) for name in columns]
        kinds = list(columns.values())
        types = [_arrow_type(self._types.get(key), kind) for key, kind in zip(keys, kinds, strict=True)]
        with suppress(pa.ArrowException, UnicodeError):
            table = pyarrow.json.read_json(
                pa.BufferReader(pa.py_buffer(data)),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
                pyarrow.json.ParseOptions(
                    explicit_schema=pa.schema(zip(keys, types, strict=True)),
                    unexpected_field_behavior="ignore",
                ),
            )
            # Arrow also takes several objects on a line, and one object over several lines.
            if table.num_rows == line_ends(data) or table.num_rows == len(list(self.lines(data, 1))):
                found = [buffers.whole(table[key]) for key in keys]
                return [a.cast(pa.string()) if a.type in (pa.bool_(), pa.int64()) else a for a in found]
        return None


def _arrow_type(seen: type | None, kind: Kind | None) -> pa.DataType:
    if kind is Kind.NUMBER and seen not in (bool, str):
        return pa.list_(pa.float64()) if seen is list else pa.float64()
    return pa.bool_() if seen is bool else pa.int64() if seen is int else pa.string()


def _numbered(data: Bytes, line: int) -> Iterator[tuple[int, Bytes]]:
    return ((number, text) for number, text in enumerate(bytes(data).splitlines(), line) if text.strip())


def _object(text: Bytes) -> dict[str, Any] | None:
    try:
        row = _DECODER.decode(text.removeprefix(BOM_UTF8).decode())
    except (ValueError, RecursionError):
        return None
    return row if isinstance(row, dict) else None


def _as_text(value: Any, decimal: str) -> str | None:
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, float):
        return repr(value).replace(".", decimal)
    return json.dumps(value, ensure_ascii=False)


def vector(text: str) -> list[float | None] | None:
    """The numbers of a JSON array, or None if `text` is anything else."""
    with suppress(ValueError, RecursionError):
        values = json.loads(text, parse_int=float)
        if isinstance(values, list) and all(isinstance(value, float | bool | None) for value in values):
            return [None if value is None or value != value else float(value) for value in values]
    return None
