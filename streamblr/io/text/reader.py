"""CSV, TSV and JSON Lines, plain or compressed, as a table of units."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

import pyarrow as pa

from streamblr.design.columns import Column
from streamblr.io.compression import codec_of, unpacked
from streamblr.io.digests import Digesting
from streamblr.io.files import File
from streamblr.io.pipes import Pipe
from streamblr.io.table import Cursor, Locate, Selection, Table, Unit, Wanted
from streamblr.io.tail import Tail
from streamblr.io.text import Piece, Position, TextOptions, TextTable

# A model that asks for longer chunks than this pays for each one, so its units join several pieces.
_LONG_CHUNK = 64_000
_MOST_PIECES = 16
_UTF8 = ("utf-8", "utf8")


def _parsed(pieces: list[Piece], _: File | None) -> Iterator[tuple[pa.Table, Locate]]:
    batches = [piece.parse() for piece in pieces]

    def locate(row: int) -> str:
        i = 0
        while row >= batches[i].num_rows:
            row, i = row - batches[i].num_rows, i + 1
        return f"line {pieces[i].line_of(row)}"

    yield pa.Table.from_batches(batches), locate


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

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        return {
            name: Column(kind, self._text.width(name)) if kind else None
            for name, kind in self._text.kinds(names).items()
        }

    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]:
        kinds = {name: column.kind if column else None for name, column in wanted.items()}
        pieces = self._text.pieces(kinds, Position(*cursor) if cursor else None, self.stop)
        for terminated, run in groupby(pieces, attrgetter("terminated")):
            while some := list(islice(run, _MOST_PIECES if rows > _LONG_CHUNK else 1)):
                tail = Tail.NONE if terminated else Tail.COUNTED if some[0].whole else Tail.CUT
                end = some[-1].end.offset, some[-1].end.line
                yield Unit(selection, partial(_parsed, some), end, (0, end[0] if self.plain else 0), tail)
