"""CSV and TSV. Arrow reads what is regular; the rest goes record by record."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import reduce

import pyarrow as pa
import pyarrow.csv

from streamblr.design import buffers
from streamblr.design.columns import Kind, find_column
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.header import find_header
from streamblr.io.text.options import Position
from streamblr.io.text.records import Record, last_record_end, quotes_are_regular, records
from streamblr.io.text.stream import HEAD_BYTES, Bytes, Source, decode, line_ends

_PANDAS_INDEX = re.compile(r"Unnamed: \d+")
_TYPES: dict[Kind | None, pa.DataType] = {
    Kind.NUMBER: pa.float64(),
    Kind.CATEGORY: pa.dictionary(pa.int32(), pa.string()),
}


class Delimited:
    def __init__(
        self, source: Source, text: str, delimiter: str | None, wanted: Sequence[str], missing: MissingValues
    ) -> None:
        self._name, self._missing = source.name, missing
        unmarked = text.removeprefix("\ufeff")
        if not (header := find_header(unmarked, delimiter, wanted)):
            raise DataError(f"{self._name} is empty. It needs at least a header row that names its columns.")
        self.delimiter, record, self._width = header
        if record.runaway:
            raise self._error(record)
        if record.end == len(unmarked) and not source.head_is_all:
            raise DataError(f"{self._name} has no header row that ends in its first {HEAD_BYTES >> 20} MiB.")
        self._header = [cell.strip() for cell in record.cells[: self._width]]
        self.names = [name for name in self._header if name and not _PANDAS_INDEX.fullmatch(name)]
        before = text[: len(text) - len(unmarked) + record.end].encode()
        self.start = Position(len(before), 1 + line_ends(before))
        self.may_hold_commas = source.head.find(b'"' if self.delimiter == "," else b",", len(before)) >= 0

    def boundary(self, data: Bytes, size: int) -> int:
        return last_record_end(data, size, self.delimiter)

    def is_whole(self, data: Bytes, line: int) -> bool:
        text = data.decode(errors="replace")
        record = next(records(text, self.delimiter, line), None)
        if record and record.runaway and self._width > 1:
            # Rows that follow an open quote show a mistake, not a writer who has yet to finish.
            for later in text.splitlines()[1:-1]:
                if later.count(self.delimiter) == self._width - 1:
                    raise self._error(record)
        return not text.endswith("\ufffd") and (record is None or self._fits(record))

    def lines(self, data: Bytes, line: int) -> Iterator[int]:
        return (record.line for record in records(data.decode(errors="replace"), self.delimiter, line))

    def sample(self, data: Bytes, names: Sequence[str]) -> list[pa.Array]:
        places = self._places(names)
        if (found := self._by_arrow(data, dict.fromkeys(places, pa.string()), ".")) is not None:
            return found
        rows = records(data.decode(errors="replace"), self.delimiter, 1)
        return _columns(list(filter(self._fits, rows)), places)

    def read(self, data: Bytes, line: int, columns: Mapping[str, Kind | None], style: NumberStyle) -> list[pa.Array]:
        places = self._places(list(columns))
        text = dict.fromkeys(places, pa.string())
        typed = {at: _TYPES.get(kind, pa.string()) for at, kind in zip(places, columns.values(), strict=True)}
        for types in (text,) if style.doubts(data) else (typed, text):
            if (found := self._by_arrow(data, types, style.decimal)) is not None:
                return found
        rows = list(records(decode(data, self._name, line), self.delimiter, line))
        for row in rows:
            if not self._fits(row):
                raise self._error(row)
        return _columns(rows, places)

    def _places(self, names: Sequence[str]) -> list[int]:
        return [find_column(name, self._header, self._name) for name in names]

    def _fits(self, record: Record) -> bool:
        surplus = "".join(record.cells[len(self._header) :])
        return len(record.cells) == self._width and not record.runaway and not surplus.strip()

    def _error(self, record: Record) -> DataError:
        where = f"{self._name}, line {record.line}"
        if record.runaway:
            return DataError(f'{where}: a quote is not closed. Close it, and write a quote in a cell as "".')
        count = len(record.cells)
        expected = len(self._header) if count >= self._width else self._width
        return DataError(
            f"{where} has {count} {'field' if count == 1 else 'fields'}, not {expected}: "
            f"{self.delimiter.join(record.cells)[:80]!r}. Repair or remove the line, quote cells that hold "
            f"{self.delimiter!r}, or give another `delimiter=`."
        )

    def _by_arrow(self, data: Bytes, types: dict[int, pa.DataType], decimal: str) -> list[pa.Array] | None:
        """None where Arrow fails, or might read the text otherwise than `records` does."""
        surplus = dict.fromkeys(range(len(self._header), self._width), pa.null())
        named = {str(at): kind for at, kind in (types | surplus).items()}
        if quotes_are_regular(data, self.delimiter) and not data.startswith(BOM_UTF8):
            with suppress(pa.ArrowInvalid):
                table = pyarrow.csv.read_csv(
                    pa.BufferReader(pa.py_buffer(data)),
                    pyarrow.csv.ReadOptions(
                        use_threads=False,
                        block_size=len(data) + 1,
                        column_names=list(map(str, range(self._width))),
                    ),
                    pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=b'"' in data),
                    pyarrow.csv.ConvertOptions(
                        column_types=named,
                        include_columns=list(named),
                        null_values=self._missing.spellings,
                        decimal_point=decimal,
                    ),
                )
                found = [buffers.whole(column) for column in table.columns[: len(types)]]
                if _each_row_has_a_number(found) or not self._has_blank_row(data):
                    return found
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


def _each_row_has_a_number(columns: list[pa.Array]) -> bool:
    numeric = [column for column in columns if column.type == pa.float64()]
    if not numeric or not all(column.null_count for column in numeric):
        return bool(numeric)
    import pyarrow.compute as pc

    return not reduce(pc.or_, map(pc.is_valid, numeric)).false_count


def _columns(rows: list[Record], places: list[int]) -> list[pa.Array]:
    return [buffers.strings([row.cells[at] for row in rows]) for at in places]
