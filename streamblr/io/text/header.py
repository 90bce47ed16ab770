"""Finding the delimiter and the header row, by the names that the user asked for."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from streamblr.design.columns import folded
from streamblr.io.text.records import Record, records

DELIMITERS = ",\t;|"
HEADER_ROWS = 50
_SEP_LINE = re.compile(r'"?sep=([\t -/:-@^|~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)


class Header(NamedTuple):
    delimiter: str
    record: Record
    width: int  # Cells in a row. Either the header or the rows may have trailing delimiters.


def find_header(text: str, delimiter: str | None, wanted: Sequence[str]) -> Header | None:
    """The best candidate among the first rows, or None if all are blank."""
    at, line = 0, 1
    if declared := _SEP_LINE.match(text):
        at, line, delimiter = declared.end(), 2, delimiter or declared[1]
    names = {folded(name) for name in wanted}
    best: tuple[tuple[int, ...], Header] | None = None
    for mark in delimiter or DELIMITERS:
        # A delimiter that is absent can only give one column.
        if best and len(best[1].record.cells) > 1 and mark not in text:
            continue
        rows = list(islice(records(text, mark, line, at), HEADER_ROWS))
        for score, header in _candidates(rows, mark, names):
            if best is None or score > best[0]:
                best = score, header
    return best[1] if best else None


def _candidates(rows: list[Record], mark: str, names: set[str]) -> Iterator[tuple[tuple[int, ...], Header]]:
    widths = Counter(len(row.cells) for row in reversed(rows))
    usual = max(widths, key=widths.__getitem__, default=0)
    for row, following in zip(rows, [*rows[1:], *rows[-1:]], strict=True):
        joined = folded(mark.join(row.cells))
        hits = any(name in joined for name in names) and len(names.intersection(map(folded, row.cells)))
        width = len(following.cells)
        if any(map(str.strip, row.cells[width:] + following.cells[len(row.cells) :])):
            width = len(row.cells)
        several = len(row.cells) - row.cells.count("") > 1
        yield (hits, several, width == usual, -row.line, len(row.cells)), Header(mark, row, width)
