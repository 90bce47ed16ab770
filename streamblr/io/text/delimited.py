"""CSV and TSV. Arrow reads clean rows straight to their types, and untidy ones as text, which is then sifted."""

import re
from bisect import bisect_right
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial, reduce

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamblr.design import buffers
from streamblr.design.bad_rows import BadRowError
from streamblr.design.columns import Kind, find_column
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.header import find_header
from streamblr.io.text.options import Position, TextOptions
from streamblr.io.text.quotes import last_record_end, runaway_quote
from streamblr.io.text.sifted import Faults, Sifted
from streamblr.io.text.stream import HEAD_BYTES, Bytes, TextStream, as_utf8, is_utf8, last_line_end, line_ends, not_utf8

_LINE_END = re.compile(rb"[\r\n]")
_PANDAS_INDEX = re.compile(r"Unnamed: \d+")
_TYPES: dict[Kind | None, pa.DataType] = {
    Kind.NUMBER: pa.float64(),
    Kind.CATEGORY: pa.dictionary(pa.int32(), pa.string()),
}


class Delimited:
    def __init__(
        self, stream: TextStream, text: str, options: TextOptions, wanted: Sequence[str], missing: MissingValues
    ) -> None:
        self._name, self._missing, self._skips_bad_rows = stream.name, missing, options.skip_bad_rows
        head = text.encode()
        if not (header := find_header(head, options.delimiter, wanted, self._name)):
            raise DataError(f"{self._name} is empty. It needs at least a header row that names its columns.")
        self._dialect, self.header, self._width = header.dialect, header.names, header.width
        self.delimiter = header.dialect.delimiter
        if self._dialect.normalised(head[header.start : header.end])[1] is not None:
            raise DataError(self._open_quote(1 + line_ends(head[: header.start])))
        if header.end == len(head) and not stream.head_is_all:
            raise DataError(f"{self._name} has no header row that ends in its first {HEAD_BYTES >> 20} MiB.")
        self.names = [name for name in self.header if name and not _PANDAS_INDEX.fullmatch(name)]
        counts = Counter(self.header)
        self._place_of = {name: place for place, name in enumerate(self.header) if counts[name] == 1}
        self.start = Position(header.end, 1 + line_ends(head[: header.end]))
        self.may_hold_commas = head.find(b'"' if self.delimiter == "," else b",", header.end) >= 0

    def boundary(self, data: Bytes, size: int) -> int:
        return last_record_end(data, size, self.delimiter)

    def boundary_past_runaway(self, data: Bytes, size: int) -> int:
        """As `boundary`, but a quote that is left open takes only its own line, once a whole row has followed it."""
        if end := self.boundary(data, size):
            return end
        first, *later = data[: last_line_end(data, size)].splitlines(keepends=True) or [b""]
        return len(first) if self._holds_a_row(later) else 0

    def _holds_a_row(self, lines: Sequence[Bytes]) -> bool:
        """Rows that follow an open quote show a mistake, not a writer who has yet to finish."""
        return self._width > 1 and any(text.count(self.delimiter.encode()) == self._width - 1 for text in lines)

    def is_whole(self, data: Bytes, line: int) -> bool:
        normalised, runaway = self._dialect.normalised(data)
        if runaway is not None and self._holds_a_row(normalised.splitlines()[1:-1]):
            raise BadRowError(self._open_quote(line + line_ends(normalised[:runaway])))
        if data.decode(errors="replace").endswith("\ufffd"):
            return False
        return not self._sift(as_utf8(data), line).faults

    def sifted(self, data: Bytes, line: int) -> Sifted:
        """Without any column."""
        return self._sift(data, line)._replace(columns=[])

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        """Columns as text, from the rows that can be read."""
        places = self._places(names)
        if (found := self._read_clean(data, [dict.fromkeys(places, pa.string())], ".")) is not None:
            return found
        columns = self._sift(data, 1).columns
        return [columns[place] for place in places]

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> Sifted:
        places = self._places(list(columns))
        text = dict.fromkeys(places, pa.string())
        typed = {at: _TYPES.get(kind, pa.string()) for at, kind in zip(places, columns.values(), strict=True)}
        attempts = [text] if style.doubts(data) else [typed, text]
        # Arrow looks only at the columns in use, and whether a row is skipped must not depend on its neighbours.
        is_sound = not self._skips_bad_rows or is_utf8(data)
        if is_sound and (found := self._read_clean(data, attempts, style.decimal)) is not None:
            return Sifted(found, None, {})
        sifted = self._sift(data, line)
        return sifted._replace(columns=[sifted.columns[place] for place in places])

    def _places(self, names: Sequence[str]) -> list[int]:
        known = self._place_of
        return [known[name] if name in known else find_column(name, self.header, self._name) for name in names]

    def _read_clean(self, data: Bytes, attempts: list[dict[int, pa.DataType]], decimal: str) -> list[pa.Array] | None:
        """Columns of the first types that suit them, or None if a row is blank or does not fit the header."""
        data, runaway = self._dialect.normalised(data)
        # Arrow would drop a byte-order mark only where it happens to start a piece.
        if runaway is not None or data.startswith(BOM_UTF8):
            return None
        surplus = dict.fromkeys(range(len(self.header), self._width), pa.null())
        for types in attempts:
            with suppress(pa.ArrowInvalid):
                found = self._dialect.parse(
                    data, self._width, types | surplus, nulls=self._missing.spellings, decimal=decimal
                )[: len(types)]
                return found if _each_row_has_a_number(found) or not self._has_blank_row(data) else None
        return None

    def _has_blank_row(self, data: Bytes) -> bool:
        """Arrow passes over empty lines only. The bytes past ASCII are Unicode spaces."""
        blank = rb'(?:[ \t\v\f"\x1c-\x1f%b]|\xc2[\x85\xa0]|\xe2[\x80\x81].|\xe3\x80\x80)+(?:[\r\n]|\Z)'
        blank %= re.escape(self.delimiter.encode())
        return bool(
            re.match(blank, data)
            or re.search(b"\n" + blank, data)
            or (b"\r" in data and re.search(b"\r" + blank, data))
        )

    def _without_runaways(self, data: bytes, line: int, faults: Faults) -> Bytes:
        """Normalised, and with empty lines in place of each record whose quote is not closed, up to that line's end."""
        sound = bytearray()
        rest, runaway = self._dialect.normalised(data)
        while runaway is not None:
            start, end = last_record_end(rest, runaway, self.delimiter), _end_of_line(rest, runaway)
            at = line + line_ends(rest[:runaway])
            faults[at] = partial(self._open_quote, at)
            # The space keeps a CR before it and an LF after it from becoming one line end.
            sound += rest[:start] + b" \n" * line_ends(rest[start:end]) + b" "
            line, rest = at, rest[end:]
            runaway = runaway_quote(rest, self.delimiter)
        return sound + rest

    def _sift(self, data: Bytes, line: int) -> Sifted:
        """Read every cell as text, and leave out the rows that are blank or do not fit. `data` starts on `line`."""
        import pyarrow.compute as pc

        faults: Faults = {}
        doubtful = [] if is_utf8(data) else bytes(data).splitlines()
        spoiled = [at for at, text in enumerate(doubtful, line) if not is_utf8(text)]
        data = self._without_runaways(as_utf8(data), line, faults)
        ragged: list[pyarrow.csv.InvalidRow] = []

        def set_aside(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "skip"

        # An empty first line keeps Arrow from refusing an empty piece, and from dropping a byte-order mark.
        types = dict.fromkeys(range(self._width), pa.string())
        columns = self._dialect.parse(b"\n" + data, self._width, types, on_ragged=set_aside)
        lines, ragged_lines = _first_lines(columns, ragged, line - 1, may_span_lines=b'"' in data)

        for row, at in zip(ragged, ragged_lines, strict=True):
            if row.text.replace(self.delimiter, "").replace('"', "").strip():
                faults[at] = partial(self._wrong_count, at, row.actual_columns, row.text)
        filled = [buffers.view(pc.binary_length(pc.utf8_trim_whitespace(cells)), np.int32) > 0 for cells in columns]
        overlong = reduce(np.logical_or, filled[len(self.header) :], np.zeros(len(lines), bool))
        for row in np.flatnonzero(overlong).tolist():
            text = self.delimiter.join(cells[row].as_py() for cells in columns)
            faults[lines[row]] = partial(self._wrong_count, lines[row], self._width, text)
        starts = sorted([*lines, *ragged_lines]) if spoiled else []
        for at in reversed(spoiled):
            faults[starts[bisect_right(starts, at) - 1]] = partial(not_utf8, self._name, at)

        kept = np.flatnonzero(reduce(np.logical_or, filled) & ~np.isin(lines, list(faults)))
        rows = buffers.from_numpy(kept)
        return Sifted([cells.take(rows) for cells in columns], [lines[row] for row in kept.tolist()], faults)

    def _open_quote(self, line: int) -> str:
        return f'{self._name}, line {line}: a quote is not closed. Close it, and write a quote in a cell as "".'

    def _wrong_count(self, line: int, count: int, text: str) -> str:
        expected = len(self.header) if count >= self._width else self._width
        return (
            f"{self._name}, line {line} has {count} {'field' if count == 1 else 'fields'}, not {expected}: "
            f"{text[:80]!r}. Repair or remove the line, quote cells that hold {self.delimiter!r}, "
            "or give another `delimiter=`."
        )


def _end_of_line(data: Bytes, start: int) -> int:
    """Before its line end."""
    return found.start() if (found := _LINE_END.search(data, start)) else len(data)


def _first_lines(
    columns: list[pa.Array], ragged: list[pyarrow.csv.InvalidRow], line: int, *, may_span_lines: bool
) -> tuple[list[int], list[int]]:
    """The physical line on which each row of `columns` starts, and each ragged row. Arrow counts only rows."""
    import pyarrow.compute as pc

    heights = np.ones(len(columns[0]) + len(ragged), np.int64)
    is_ragged = np.zeros(len(heights), bool)
    is_ragged[[row.number - 1 for row in ragged]] = True
    if may_span_lines:
        heights[is_ragged] += np.array([line_ends(row.text.encode()) for row in ragged], np.int64)
        for cells in columns:
            heights[~is_ragged] += buffers.view(pc.count_substring_regex(cells, r"\r\n?|\n"), np.int32)
    starts = line + np.cumsum(heights) - heights
    return starts[~is_ragged].tolist(), starts[is_ragged].tolist()


def _each_row_has_a_number(columns: list[pa.Array]) -> bool:
    numeric = [column for column in columns if column.type == pa.float64()]
    if not numeric or not all(column.null_count for column in numeric):
        return bool(numeric)
    import pyarrow.compute as pc

    return not reduce(pc.or_, map(pc.is_valid, numeric)).false_count
