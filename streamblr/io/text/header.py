"""Finding the delimiter and the header row, by the names that the user asked for."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamblr.design.columns import folded
from streamblr.errors import DataError
from streamblr.io.text.dialect import Dialect
from streamblr.io.text.quotes import quoted_cell
from streamblr.runtime.lazy import cached_property

_DELIMITERS = ",\t;|"
# The header is looked for among a few rows, and among more only if it is not there. Comments do not count.
_FEW_ROWS, _MOST_ROWS = 50, 1_000
_SEP_LINE = re.compile(rb'"?sep=([\t -/:-@^|~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_COMMENT = re.compile(rb"#(?![,;|\t])[^\r\n]*")


class Header(NamedTuple):
    dialect: Dialect
    names: list[str]  # by place in a row; row names have the name ""
    width: int  # cells in a row, which is more than the names where rows end in a delimiter
    start: int
    end: int


class _Row:
    """`outline` is the cells with each quoted one reduced to a quote: enough to judge a shape without parsing."""

    def __init__(self, dialect: Dialect, text: bytes, start: int, end: int, is_comment: bool) -> None:
        self.dialect, self.text, self.start, self.end, self.is_comment = dialect, text, start, end, is_comment
        if b'"' in text:
            text = quoted_cell(dialect.delimiter).sub(b'"', text)
        cells = text.split(dialect.delimiter.encode())
        self.outline = list(map(bytes.strip, filter(None, cells) if dialect.aligned else cells))

    @property
    def has_several_cells(self) -> bool:
        return len(self.outline) - self.outline.count(b"") > 1

    @cached_property
    def cells(self) -> list[str]:
        return self.dialect.cells(self.text)


class _Score(NamedTuple):
    """How much a row looks like the header. Earlier fields count first."""

    wanted_names: int
    is_not_comment: bool
    has_several_cells: bool
    fits_the_rows: bool
    earliness: int
    cells: int


class _Candidate(NamedTuple):
    score: _Score
    row: _Row
    below: list[_Row]


def find_header(head: bytes, delimiter: str | None, wanted: Sequence[str], source: str) -> Header | None:
    """The best candidate in `head`, which is valid UTF-8, or None if all its rows are blank."""
    start = len(BOM_UTF8) if head.startswith(BOM_UTF8) else 0
    if declared := _SEP_LINE.match(head, start):
        start, delimiter = declared.end(), delimiter or declared[1].decode()
    names = {folded(name) for name in wanted}
    # A delimiter that is absent gives one column, as the first does if it is absent too.
    marks = delimiter or [mark for mark in _DELIMITERS if mark == "," or mark.encode() in head]
    for mark in marks:
        if plain := _plain_header(head, start, Dialect(mark), names):
            return plain
    for limit in (_FEW_ROWS, _MOST_ROWS):
        best = _best([each for mark in marks for each in _candidates(head, start, Dialect(mark), limit, names)])
        if best is None:
            return None
        if _is_convincing(best):
            return _layout(best, source)
    assert best is not None
    if not delimiter:
        # Any sentence has spaces, so they are a delimiter only where the rows bear that out.
        spaced = [each for limit in (_FEW_ROWS, _MOST_ROWS) for each in _spaced(head, start, limit, names)]
        best = _best([best, *spaced]) or best
    return _layout(best, source)


def _plain_header(head: bytes, start: int, dialect: Dialect, names: set[str]) -> Header | None:
    """The usual case, which needs no search: the first row holds every name, and the next are as wide."""
    rows = list(_rows(head, start, dialect, 4))
    if not rows or rows[0].is_comment or any(len(row.outline) != len(rows[0].outline) for row in rows):
        return None
    first = rows[0]
    if not first.has_several_cells or not 0 < len(names) == _count_names(first, names):
        return None
    return Header(dialect, first.cells, len(first.cells), first.start, first.end)


def _is_convincing(candidate: _Candidate) -> bool:
    score = candidate.score
    # What looks like a single column may be a title above columns that spaces separate.
    is_table = score.has_several_cells or not any(b" " in row.text for row in candidate.below)
    return score.wanted_names > 0 and score.fits_the_rows and is_table


def _best(candidates: list[_Candidate]) -> _Candidate | None:
    return max(candidates, key=lambda candidate: candidate.score, default=None)


def _rows(head: bytes, start: int, dialect: Dialect, limit: int) -> Iterator[_Row]:
    """Comments, and the first `limit` other rows that are not blank."""
    quoted = quoted_cell(dialect.delimiter).pattern
    record = re.compile(rb'[^\r\n"]*+(?!")|(?:%b|[^\r\n])*' % quoted)
    blank = b' \t"' + dialect.delimiter.encode()
    # Without what is before `start`, a quote at `start` is seen to open a cell.
    rest, at = memoryview(head)[start:], 0
    while limit and at < len(rest):
        comment = _COMMENT.match(rest, at)
        found = comment or record.match(rest, at)
        assert found is not None
        text = bytes(found[0])
        end = min(len(rest), found.end() + (2 if head.startswith(b"\r\n", start + found.end()) else 1))
        if text.strip(blank):
            yield _Row(dialect, text, start + at, start + end, comment is not None)
            limit -= comment is None
        at = end


def _candidates(head: bytes, start: int, dialect: Dialect, limit: int, names: set[str]) -> Iterator[_Candidate]:
    rows = list(_rows(head, start, dialect, limit))
    data = [row for row in rows if not row.is_comment]
    widths = [len(row.outline) for row in data]
    counts = [_count_names(row, names) for row in rows]
    passed, any_hold_names = 0, any(counts)
    for row, count in zip(rows, counts, strict=True):
        passed += not row.is_comment
        if any_hold_names and not count:
            continue
        below = data[passed : passed + _FEW_ROWS]
        alike = widths[passed : passed + _FEW_ROWS].count(_width(row, below))
        fits = (2 * alike >= len(below) or _has_row_names(row, below)) if below else len(data) <= 1
        score = _Score(count, not row.is_comment, row.has_several_cells, fits, -row.start, len(row.outline))
        yield _Candidate(score, row, below)


def _count_names(row: _Row, names: set[str]) -> int:
    text, delimiter = folded(row.text.decode().replace('"', "")), row.dialect.delimiter
    # Most rows hold no name, and are not worth a call to the parser.
    if names.isdisjoint(map(str.strip, text.split(delimiter))):
        needing_quotes = (name for name in names if delimiter in name or '"' in name)
        if b'"' not in row.text or not any(name.replace('"', "") in text for name in needing_quotes):
            return 0
    return len(names.intersection(map(folded, row.cells)))


def _spaced(head: bytes, start: int, limit: int, names: set[str]) -> list[_Candidate]:
    """The best header of a table whose cells are separated by spaces, if there is one.

    Spaces that align columns count as one. R's single spaces each count, since a cell may be empty.
    """
    aligned = _candidates(head, start, Dialect(" ", aligned=True), limit, names)
    single = filter(_has_single_spaces, _candidates(head, start, Dialect(" "), limit, names))
    best = _best([each for each in (*single, *aligned) if each.score.fits_the_rows and each.score.has_several_cells])
    return [best] if best and (best.score.wanted_names or best.below) else []


def _has_single_spaces(candidate: _Candidate) -> bool:
    header, below = candidate.row.outline, candidate.below
    if set(header) == {b'"'}:
        return len({len(row.outline) for row in below}) == 1
    return all(header) and all(all(row.outline[:-1]) and not row.outline[-1] for row in below)


def _width(header: _Row, below: list[_Row]) -> int:
    """Cells in a row. Either the header or the rows may have trailing delimiters."""
    first = (below[0] if below else header).outline
    differing = header.outline[len(first) :] + first[len(header.outline) :]
    return len(header.outline) if any(differing) else len(first)


def _layout(candidate: _Candidate, source: str) -> Header:
    _, header, below = candidate
    names, width = header.cells, _width(header, below)
    if _has_row_names(header, below):
        names, width = ["", *names], len(names) + 1
    elif width == len(names) + 1 and header.dialect.delimiter in " \t" and len(below) > 1 and _is_numbered(below):
        raise DataError(
            f"{source}: the rows have one field more than the header. The first counts 1, 2, 3 and the last is "
            "empty, so either may be the one without a name. Add a name for it to the header."
        )
    return Header(header.dialect, names[:width], width, header.start, header.end)


def _has_row_names(header: _Row, below: list[_Row]) -> bool:
    """Whether each row starts with a name of its own that has no header cell, as R's write.table has it."""
    if not below or any(len(row.outline) != len(header.outline) + 1 for row in below):
        return False
    labels = _first_cells(below)
    if len(set(labels)) < len(labels) or any(re.fullmatch(rb"(-?\d*[.,]\d+)?", label) for label in labels):
        return False
    # R quotes the header, the row names and text, but no number.
    quoted_as_in_r = set(header.outline) == {row.outline[0] for row in below} == {b'"'} and any(
        cell not in (b'"', b"") for row in below for cell in row.outline
    )
    if header.dialect.delimiter in " \t":
        return quoted_as_in_r or any(row.outline[-1] for row in below)
    return quoted_as_in_r and (_is_numbered(below) or any(row.outline[-1] for row in below))


def _first_cells(rows: list[_Row]) -> list[bytes]:
    cells = []
    for row in rows:
        quoted = quoted_cell(row.dialect.delimiter).match(row.text.lstrip(b" "))
        cells.append(quoted[1].strip(b'"') if quoted else row.outline[0])
    return cells


def _is_numbered(rows: list[_Row]) -> bool:
    return _first_cells(rows) == [b"%d" % number for number in range(1, len(rows) + 1)]
