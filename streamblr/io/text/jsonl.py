"""JSON Lines. Arrow needs each key to keep one type, so where types vary the values are first put in quotes."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import pyarrow as pa
import pyarrow.json

from streamblr.design import buffers
from streamblr.design.cells import BadCell, without_codes
from streamblr.design.columns import Kind
from streamblr.design.labels import label
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.options import Position
from streamblr.io.text.stream import Bytes, TextStream, decode, last_line_end, line_ends

_DEEPEST = 32
_STRING = rb'"[^"\\\r\n]*+(?>(?:\\.[^"\\\r\n]*+)*"?)'
_NUMBER = rb"-?(?:(?:0|[1-9]\d*+)(?:\.\d++)?(?:[eE][-+]?\d++)?|Infinity)"
_NESTED = rb'[\[{](?>(?:[^"\[\]{}\r\n]++|%b|' % _STRING * _DEEPEST + b"(?!)" + rb")*)[\]}]" * _DEEPEST
# A key and its value. A nested value is passed over whole, so only a row's own keys match.
_MEMBER = re.compile(rb"(%b)(?:[ \t]*+:[ \t]*+(%b|%b|true|false|null|NaN|%b))?" % (_STRING, _STRING, _NUMBER, _NESTED))
_ELEMENT = rf"\s*(?:{_NUMBER.decode()}|true|false|null|NaN)\s*"
_VECTOR = re.compile(rf"\[{_ELEMENT}(?:,{_ELEMENT})*\]", re.ASCII)
_LIST = pa.list_(pa.float64())
_TYPE_BY_FIRST_BYTE = {b'"': pa.string(), b"t": pa.bool_(), b"f": pa.bool_(), b"[": _LIST, b"{": pa.struct([])}

# Rewrites a JSON number as the text that a column's converter should see.
_Spell = Callable[[bytes], bytes]


class JsonLines:
    delimiter = None
    may_hold_commas = True

    def __init__(self, stream: TextStream) -> None:
        self._name = stream.name
        self.start = Position(len(BOM_UTF8) if stream.head.startswith(BOM_UTF8) else 0, 1)
        head = stream.head[self.start.offset :]
        first = head.lstrip().splitlines()[:1]
        first_line = 1 + line_ends(head[: len(head) - len(head.lstrip())])
        if first and first_line <= line_ends(head) and not self.is_whole(first[0], first_line):
            raise self._error(first[0], first_line)
        # A line that is cut short shows only some of its keys.
        end = last_line_end(head, len(head))
        self._types = _first_types(head if self.is_whole(head[end:], 1) else head[:end])
        self._keys = {key.strip(): key for key in self._types if key.strip()}
        self.names = self.header = list(self._keys)

    def boundary(self, data: Bytes, size: int) -> int:
        return last_line_end(data, size)

    def is_whole(self, data: Bytes, line: int) -> bool:
        return _as_text(data, {}) is not None

    def lines(self, data: Bytes, line: int) -> list[int]:
        return _filled_lines(data, line)

    def is_scalar(self, name: str) -> bool:
        """Whether the head settles that."""
        return self._types.get(self._key(name)) in (pa.bool_(), pa.int64(), pa.float64(), pa.string())

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        """Columns as text, from the rows before any that cannot be read."""
        keys = list(map(self._key, names))
        types = {key: self._types[key] if self.is_scalar(key) else pa.string() for key in keys}
        if (found := _parse(data, types)) is not None:
            return [cells.cast(pa.string()) for cells in found]
        spellings: dict[str, _Spell] = dict.fromkeys(keys, bytes)
        if (found := _as_text(data, spellings)) is None:
            lines = bytes(data).splitlines(keepends=True)
            found = _as_text(b"".join(lines[: _first_bad(lines, spellings)]), spellings)
        assert found is not None
        return found

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> list[pa.Array]:
        kinds = {self._key(name): kind for name, kind in columns.items()}
        types = {key: _arrow_type(self._types.get(key), kind) for key, kind in kinds.items()}
        if (found := _parse(data, types)) is not None:
            return [cells.cast(pa.string()) if cells.type in (pa.bool_(), pa.int64()) else cells for cells in found]
        spellings = {key: _spelling(kind, style) for key, kind in kinds.items()}
        if (found := _as_text(data, spellings)) is not None:
            return found
        lines = bytes(data).splitlines(keepends=True)
        bad = _first_bad(lines, spellings)
        raise self._error(lines[bad].rstrip(), line + bad)

    def _key(self, name: str) -> str:
        return self._keys.get(name, name)

    def _error(self, text: bytes, line: int) -> DataError:
        shown = decode(text, self._name, line)[:80]
        keys = [key for key, value in _MEMBER.findall(text) if value]
        if len(set(keys)) < len(keys) and self.is_whole(text, line):
            return DataError(f"{self._name}, line {line} has a key twice: {shown!r}. Remove one of them.")
        return DataError(
            f"{self._name}, line {line} is not a JSON object: {shown!r}. "
            "JSON Lines has one whole object on each line; `jq -c '.[]'` makes that of an array."
        )


def _filled_lines(data: Bytes, line: int) -> list[int]:
    return [number for number, text in enumerate(bytes(data).splitlines(), line) if text.strip()]


def _read_json(data: Bytes, schema: pa.Schema | None) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
        pyarrow.json.ParseOptions(
            explicit_schema=schema, unexpected_field_behavior="infer" if schema is None else "ignore"
        ),
    )


def _parse(data: Bytes, types: Mapping[str, pa.DataType]) -> list[pa.Array] | None:
    """The keys' values, or None unless each line that is not blank is one object with those types."""
    if not data or data.isspace():
        return [pa.nulls(0, kind) for kind in types.values()]
    with suppress(pa.ArrowException, UnicodeError):
        table = _read_json(data, pa.schema(types.items()))
        # Arrow also takes several objects on a line, and one object over several lines.
        if table.num_rows == line_ends(data) or table.num_rows == len(_filled_lines(data, 1)):
            return [buffers.whole(table[key]) for key in types]
    return None


def _as_text(data: Bytes, spellings: Mapping[str, _Spell]) -> list[pa.Array] | None:
    """As `_parse`, with every value as text, whatever its type."""
    spelling_of = cache(lambda key: spellings.get(_unquoted(key), bytes))

    def quoted(member: re.Match[bytes]) -> bytes:
        key, value = member.groups()
        if value is None or value[0] in b'"n':
            return member[0]
        if value == b"NaN":
            return key + b":null"
        if value[0] in b"[{":
            value = value.replace(b"\\", b"\\\\").replace(b'"', b'\\"').replace(b"\t", b" ")
        elif value[0] not in b"tf":
            value = spelling_of(key)(value)
        return b'%b:"%b"' % (key, value)

    # Files that were joined end to end have a byte-order mark at the start of each.
    data = bytes(data).removeprefix(BOM_UTF8).replace(b"\n" + BOM_UTF8, b"\n")
    return _parse(_MEMBER.sub(quoted, data), dict.fromkeys(spellings, pa.string()))


def _first_bad(lines: list[bytes], spellings: Mapping[str, _Spell]) -> int:
    """The index of the first line that Arrow refuses, by halving, since its errors name no line."""
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        if _as_text(b"".join(lines[low:middle]), spellings) is None:
            high = middle
        else:
            low = middle
    return low


def _unquoted(key: bytes) -> str:
    if b"\\" in key:
        with suppress(pa.ArrowException, UnicodeError):
            return str(_read_json(b"{%b:0}" % key, None).schema.names[0])
    return key[1:-1].decode(errors="replace")


def _first_types(head: bytes) -> dict[str, pa.DataType | None]:
    """Each key, in order of appearance, with the type of its first value that is not null."""
    first: dict[bytes, bytes] = {}
    for key, value in _MEMBER.findall(head):
        if value and first.get(key, b"null") == b"null":
            first[key] = value
    return {_unquoted(key): _type_of(value) for key, value in first.items()}


def _type_of(value: bytes) -> pa.DataType | None:
    if value == b"null":
        return None
    return _TYPE_BY_FIRST_BYTE.get(value[:1], pa.int64() if value.lstrip(b"-").isdigit() else pa.float64())


def _arrow_type(seen: pa.DataType | None, kind: Kind | None) -> pa.DataType:
    if kind is Kind.NUMBER and seen not in (pa.bool_(), pa.string()):
        return _LIST if seen == _LIST else pa.float64()
    return seen if seen in (pa.bool_(), pa.int64()) else pa.string()


def _spelling(kind: Kind | None, style: NumberStyle) -> _Spell:
    if kind is Kind.NUMBER:
        return partial(_with_mark, mark=style.decimal.encode())
    return cache(_as_level) if kind is Kind.CATEGORY else bytes


def _with_mark(number: bytes, mark: bytes) -> bytes:
    return number.replace(b".", mark)


def _as_level(number: bytes) -> bytes:
    """A number has a value and no spelling, so 250 and 250.0 are one level."""
    return number if number.lstrip(b"-").isdigit() else str(label(float(number))).encode()


def vector_width(text: str) -> int:
    """The length of a JSON array of numbers, or 0 if `text` is anything else."""
    return text.count(",") + 1 if _VECTOR.fullmatch(text) else 0


def to_vectors(cells: pa.Array, width: int, missing: MissingValues) -> pa.Array:
    """From lists of any length, or from their JSON text."""
    problem = f"is not an array of {width} numbers, as earlier rows are. Correct it."
    if cells.type != _LIST:
        arrays = ["null" if cell is None or missing.is_value(cell) else cell.strip() for cell in cells.to_pylist()]
        for row, array in enumerate(arrays):
            if array != "null" and vector_width(array) != width:
                raise BadCell(row, array, problem)
        if not arrays:
            return pa.nulls(0, pa.list_(pa.float64(), width))
        text = "".join(f'{{"v":{array}}}\n' for array in arrays)
        text = text.replace("true", "1").replace("false", "0").replace("NaN", "null")
        cells = buffers.whole(_read_json(text.encode(), pa.schema({"v": _LIST}))["v"])
    try:
        vectors = cells.cast(pa.list_(pa.float64(), width))
    except pa.ArrowInvalid:
        row = next(i for i, length in enumerate(cells.value_lengths().to_pylist()) if length not in (None, width))
        raise BadCell(row, str(cells[row].as_py()), problem) from None
    elements = without_codes(vectors.values, missing)
    return pa.Array.from_buffers(vectors.type, len(vectors), vectors.buffers()[:1], children=[elements])
