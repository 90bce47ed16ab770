"""JSON Lines. Arrow needs each key to keep one type, so where types vary the values are first put in quotes."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial

import pyarrow as pa
import pyarrow.json

from streamblr.design import buffers
from streamblr.design.bad_rows import BadRowError
from streamblr.design.cells import BadCell, quoted, without_codes
from streamblr.design.columns import Kind
from streamblr.design.labels import label
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.io.text.options import Position, TextOptions
from streamblr.io.text.sifted import Faults, Sifted
from streamblr.io.text.stream import Bytes, TextStream, is_utf8, last_line_end, line_ends, not_utf8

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

    def __init__(self, stream: TextStream, options: TextOptions) -> None:
        self._name = stream.name
        self.start = Position(len(BOM_UTF8) if stream.head.startswith(BOM_UTF8) else 0, 1)
        head = stream.head[self.start.offset :]
        first = head.lstrip().splitlines()[:1]
        first_line = 1 + line_ends(head[: len(head) - len(head.lstrip())])
        is_ended = first and first_line <= line_ends(head)
        if is_ended and not options.skip_bad_rows and not self.is_whole(first[0], first_line):
            raise BadRowError(self._problem(first[0], first_line))
        # A line that is cut short shows only some of its keys.
        end = last_line_end(head, len(head))
        head = head if self.is_whole(head[end:], 1) else head[:end]
        if options.skip_bad_rows and not (is_utf8(head) and _parse(head, {}) is not None):
            bad = self.sifted(head, 1).faults
            head = b"\n".join(text for at, text in enumerate(head.splitlines(), 1) if at not in bad)
        self._types = _first_types(head)
        self._keys = {key.strip(): key for key in self._types if key.strip()}
        self.names = self.header = list(self._keys)

    def boundary(self, data: Bytes, size: int) -> int:
        return last_line_end(data, size)

    boundary_past_runaway = boundary

    def is_whole(self, data: Bytes, line: int) -> bool:
        return _parse(_quoted(data, {}), {}) is not None

    def sifted(self, data: Bytes, line: int) -> Sifted:
        """Without any column."""
        return self._sift(data, line, {}, lambda lines: _parse(lines, {}))

    def _sift(
        self, data: Bytes, line: int, spellings: Mapping[str, _Spell], typed: Callable[[bytes], list[pa.Array] | None]
    ) -> Sifted:
        """For text that Arrow cannot read as it is. `typed` is the quick way to read its sound lines."""
        texts = {at: text.removeprefix(BOM_UTF8).strip() for at, text in enumerate(bytes(data).splitlines(), line)}
        texts = {at: text + b"\n" for at, text in texts.items() if text}
        good = {at: text for at, text in texts.items() if text[:1] + text[-2:] == b"{}\n" and is_utf8(text)}
        if (found := typed(joined := b"".join(good.values()))) is None:
            as_text, types = _quoted(joined, spellings), dict.fromkeys(spellings, pa.string())
            if (found := _parse(as_text, types)) is None:
                good = dict(zip(good, as_text.splitlines(keepends=True), strict=True))
                for at in _refused(list(good.items()), types):
                    del good[at]
                found = _parse(b"".join(good.values()), types)
        assert found is not None
        faults: Faults = {at: partial(self._problem, texts[at].rstrip(), at) for at in texts.keys() - good.keys()}
        return Sifted(found, list(good), faults)

    def is_scalar(self, name: str) -> bool:
        """Whether the head settles that."""
        return self._types.get(self._key(name)) in (pa.bool_(), pa.int64(), pa.float64(), pa.string())

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        """Columns as text, from the rows that can be read."""
        keys = list(map(self._key, names))
        types = {key: self._types[key] if self.is_scalar(key) else pa.string() for key in keys}
        if not is_utf8(data) or (found := _parse(data, types)) is None:
            found = self._sift(data, 1, dict.fromkeys(keys, bytes), lambda lines: _parse(lines, types)).columns
        return [cells.cast(pa.string()) for cells in found]

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> Sifted:
        kinds = {self._key(name): kind for name, kind in columns.items()}
        types = {key: _arrow_type(self._types.get(key), kind) for key, kind in kinds.items()}
        spellings = {key: _spelling(kind, style) for key, kind in kinds.items()}

        def typed(lines: Bytes) -> list[pa.Array] | None:
            if (found := _parse(lines, types)) is None:
                return None
            return [cells.cast(pa.string()) if cells.type in (pa.bool_(), pa.int64()) else cells for cells in found]

        # Arrow passes over bytes that are not UTF-8.
        if is_utf8(data) and (found := typed(data)) is not None:
            return Sifted(found, None, {})
        return self._sift(data, line, spellings, typed)

    def _key(self, name: str) -> str:
        return self._keys.get(name, name)

    def _problem(self, text: bytes, line: int) -> str:
        if not is_utf8(text):
            return not_utf8(self._name, line)
        shown = text.decode()[:80]
        keys = [key for key, value in _MEMBER.findall(text) if value]
        if len(set(keys)) < len(keys) and self.is_whole(text, line):
            return f"{self._name}, line {line} has a key twice: {shown!r}. Remove one of them."
        return (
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


def _quoted(data: Bytes, spellings: Mapping[str, _Spell]) -> bytes:
    """With every value as text, whatever its type."""
    spelling_of = cache(lambda key: spellings.get(_unquoted(key), bytes))

    def with_quotes(member: re.Match[bytes]) -> bytes:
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
    return _MEMBER.sub(with_quotes, data)


def _refused(lines: list[tuple[int, bytes]], types: Mapping[str, pa.DataType]) -> list[int]:
    """The numbers of the lines that Arrow refuses, by halving, since its errors name no line."""
    if _parse(b"".join(text for _, text in lines), types) is not None:
        return []
    if len(lines) == 1:
        return [lines[0][0]]
    return _refused(lines[: len(lines) // 2], types) + _refused(lines[len(lines) // 2 :], types)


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
        if wrong := [row for row, array in enumerate(arrays) if array != "null" and vector_width(array) != width]:
            raise BadCell({row: quoted(arrays[row], problem) for row in wrong})
        if not arrays:
            return pa.nulls(0, pa.list_(pa.float64(), width))
        text = "".join(f'{{"v":{array}}}\n' for array in arrays)
        text = text.replace("true", "1").replace("false", "0").replace("NaN", "null")
        cells = buffers.whole(_read_json(text.encode(), pa.schema({"v": _LIST}))["v"])
    try:
        vectors = cells.cast(pa.list_(pa.float64(), width))
    except pa.ArrowInvalid:
        wrong = [row for row, length in enumerate(cells.value_lengths().to_pylist()) if length not in (None, width)]
        raise BadCell({row: quoted(str(cells[row].as_py()), problem) for row in wrong}) from None
    elements = without_codes(vectors.values, missing)
    return pa.Array.from_buffers(vectors.type, len(vectors), vectors.buffers()[:1], children=[elements])
