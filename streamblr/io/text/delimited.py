"""CSV and TSV. Arrow reads clean rows straight to their types, and untidy ones as text, which is then sifted."""

import re
from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from streamblr.design import buffers
from streamblr.design.columns import Kind, find_column
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.header import find_header
from streamblr.io.text.options import Position
from streamblr.io.text.quotes import last_record_end
from streamblr.io.text.stream import HEAD_BYTES, Bytes, TextStream, decode, line_ends

_PANDAS_INDEX = re.compile(r"Unnamed: \d+")
_TYPES: dict[Kind | None, pa.DataType] = {
    Kind.NUMBER: pa.float64(),
    Kind.CATEGORY: pa.dictionary(pa.int32(), pa.string()),
}


class _Sifted(NamedTuple):
    """The rows that fit the header, the line that each starts on, and the error for the first that does not."""

    columns: list[pa.Array]
    lines: list[int]
    error: DataError | None


class Delimited:
    def __init__(
        self, stream: TextStream, text: str, delimiter: str | None, wanted: Sequence[str], missing: MissingValues
    ) -> None:
        self._name, self._missing = stream.name, missing
        head = text.encode()
        if not (header := find_header(head, delimiter, wanted, self._name)):
            raise DataError(f"{self._name} is empty. It needs at least a header row that names its columns.")
        self._dialect, self.header, self._width = header.dialect, header.names, header.width
        self.delimiter = header.dialect.delimiter
        if self._dialect.normalised(head[header.start : header.end])[1] is not None:
            raise self._open_quote(1 + line_ends(head[: header.start]))
        if header.end == len(head) and not stream.head_is_all:
            raise DataError(f"{self._name} has no header row that ends in its first {HEAD_BYTES >> 20} MiB.")
        self.names = [name for name in self.header if name and not _PANDAS_INDEX.fullmatch(name)]
        counts = Counter(self.header)
        self._place_of = {name: place for place, name in enumerate(self.header) if counts[name] == 1}
        self.start = Position(header.end, 1 + line_ends(head[: header.end]))
        self.may_hold_commas = head.find(b'"' if self.delimiter == "," else b",", header.end) >= 0

    def boundary(self, data: Bytes, size: int) -> int:
        return last_record_end(data, size, self.delimiter)

    def is_whole(self, data: Bytes, line: int) -> bool:
        data, runaway = self._dialect.normalised(data)
        if runaway is not None and self._width > 1:
            # Rows that follow an open quote show a mistake, not a writer who has yet to finish.
            for later in data.splitlines()[1:-1]:
                if later.count(self.delimiter.encode()) == self._width - 1:
                    raise self._open_quote(line + line_ends(data[:runaway]))
        return not data.decode(errors="replace").endswith("\ufffd") and not self._sift(data, line).error

    def lines(self, data: Bytes, line: int) -> list[int]:
        return self._checked(data, line).lines

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        """Columns as text, from the rows that can be read."""
        places = self._places(names)
        if (found := self._read_clean(data, [dict.fromkeys(places, pa.string())], ".")) is not None:
            return found
        columns = self._sift(data, 1).columns
        return [columns[place] for place in places]

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> list[pa.Array]:
        places = self._places(list(columns))
        text = dict.fromkeys(places, pa.string())
        typed = {at: _TYPES.get(kind, pa.string()) for at, kind in zip(places, columns.values(), strict=True)}
        if (
            found := self._read_clean(data, [text] if style.doubts(data) else [typed, text], style.decimal)
        ) is not None:
            return found
        every_column = self._checked(data, line).columns
        return [every_column[place] for place in places]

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

    def _checked(self, data: Bytes, line: int) -> _Sifted:
        decode(data, self._name, line)
        sifted = self._sift(data, line)
        if sifted.error:
            raise sifted.error
        return sifted

    def _sift(self, data: Bytes, line: int) -> _Sifted:
        """Read every cell as text, and leave out the rows that are blank or do not fit. `data` starts on `line`."""
        import pyarrow.compute as pc

        errors: dict[int, DataError] = {}
        data, runaway = self._dialect.normalised(data.decode(errors="replace").encode())
        if runaway is not None:
            quote_line = line + line_ends(data[:runaway])
            errors[quote_line] = self._open_quote(quote_line)
            data = data[: self.boundary(data, runaway)]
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
                errors[at] = self._wrong_count(at, row.actual_columns, row.text)
                break
        filled = [buffers.view(pc.binary_length(pc.utf8_trim_whitespace(cells)), np.int32) > 0 for cells in columns]
        overlong = reduce(np.logical_or, filled[len(self.header) :], np.zeros(len(lines), bool))
        for row in np.flatnonzero(overlong)[:1].tolist():
            text = self.delimiter.join(cells[row].as_py() for cells in columns)
            errors[lines[row]] = self._wrong_count(lines[row], self._width, text)

        kept = np.flatnonzero(reduce(np.logical_or, filled) & ~overlong)
        rows = buffers.from_numpy(kept)
        return _Sifted(
            [cells.take(rows) for cells in columns],
            [lines[row] for row in kept.tolist()],
            errors[min(errors)] if errors else None,
        )

    def _open_quote(self, line: int) -> DataError:
        return DataError(
            f'{self._name}, line {line}: a quote is not closed. Close it, and write a quote in a cell as "".'
        )

    def _wrong_count(self, line: int, count: int, text: str) -> DataError:
        expected = len(self.header) if count >= self._width else self._width
        return DataError(
            f"{self._name}, line {line} has {count} {'field' if count == 1 else 'fields'}, not {expected}: "
            f"{text[:80]!r}. Repair or remove the line, quote cells that hold {self.delimiter!r}, "
            "or give another `delimiter=`."
        )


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
