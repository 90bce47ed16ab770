"""CSV, TSV and JSON Lines, plain or compressed, as a table of units."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import pyarrow as pa

from streamblr.design.bad_rows import BadRows
from streamblr.design.columns import Column, Kind
from streamblr.design.filtered_chunks import passing
from streamblr.design.filters import Filter
from streamblr.errors import DataError
from streamblr.io.compression import codec_of, unpacked
from streamblr.io.digests import Digesting
from streamblr.io.files import File
from streamblr.io.pipes import Pipe
from streamblr.io.table import Cursor, Locate, Selection, Table, Unit, Wanted, rows_from
from streamblr.io.tail import Tail
from streamblr.io.text import Piece, Position, TextOptions, TextTable
from streamblr.io.text.stream import Cut

# A model that asks for longer chunks than this pays for each one, so its units join several pieces.
_LONG_CHUNK = 64_000
_MOST_PIECES = 16
_UTF8 = ("utf-8", "utf8")


def _filtered_out(selection: Selection, batch: pa.RecordBatch, cells: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """Those of the cells whose rows the filter leaves out, by other columns."""
    if selection.where is None:
        return []
    try:
        kept = passing(selection.where, selection.chunk(pa.Table.from_batches([batch]), rows_from(0))).kept
    except DataError:  # the filter is applied again, where a row can be named
        return []
    tested = {selection.stored.get(name) for name in selection.where.columns}
    passed = range(batch.num_rows) if kept is None else set(kept.tolist())
    return [(row, name) for row, name in cells if row not in passed and name not in tested]


def _parsed(selection: Selection, pieces: list[Piece], _: File | None) -> Iterator[tuple[pa.Table, Locate, BadRows]]:
    parsed = [piece.parse(partial(_filtered_out, selection)) for piece in pieces]
    batches = [one.batch for one in parsed]

    def locate(row: int) -> str:
        i = 0
        while row >= batches[i].num_rows:
            row, i = row - batches[i].num_rows, i + 1
        return f"line {parsed[i].line_of(row)}"

    yield pa.Table.from_batches(batches), locate, reduce(BadRows.plus, (one.bad for one in parsed))


def _kinds(wanted: Wanted) -> dict[str, Kind | None]:
    return {name: column.kind if column else None for name, column in wanted.items()}


class Text(Table):
    grows = True

    def __init__(self, source: File | Pipe, options: TextOptions, hints: Sequence[str]) -> None:
        codec = codec_of(source)
        # Where offsets in the text are offsets in the file, reading seeks, and ends at the size that was stamped.
        file = source if isinstance(source, File) and not codec and options.encoding.lower() in _UTF8 else None
        self.plain, self.stop = file is not None, file.size if file else None

        def open_stream() -> Any:
            if file:
                return file.open(sequential=True)
            stream = unpacked(source, codec)
            return Digesting(stream, partial(setattr, self, "text")) if codec and isinstance(source, File) else stream

        self._text = TextTable(open_stream, source.path, options, hints, reopenable=isinstance(source, File))
        super().__init__(source.path, self._text.names, source.partition, None)
        self.start, self.boundary = self._text.start, self._text.boundary_past_runaway

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        return {
            name: Column(kind, self._text.width(name)) if kind else None
            for name, kind in self._text.kinds(names).items()
        }

    def units_of_cuts(self, wanted: Wanted, where: Filter | None) -> Callable[[Cut], Unit]:
        """For records that come after this text, under its conventions."""
        selection, read = self.select(wanted, where)
        plan = self._text.plan(_kinds(read))
        return lambda cut: Unit(selection, partial(_parsed, selection, [self._text.piece(plan, cut)]), ())

    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]:
        pieces = self._text.pieces(_kinds(wanted), Position(*cursor) if cursor else None, self.stop)
        for terminated, run in groupby(pieces, attrgetter("terminated")):
            while some := list(islice(run, _MOST_PIECES if rows > _LONG_CHUNK else 1)):
                tail = Tail.NONE if terminated else Tail.COUNTED if some[0].whole else Tail.CUT
                end = some[-1].end.offset, some[-1].end.line
                yield Unit(selection, partial(_parsed, selection, some), end, (0, end[0] if self.plain else 0), tail)
