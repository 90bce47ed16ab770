"""The grammar of delimited text.

A quote opens a cell only at the cell's start, padding aside. Anywhere else, as in 5", it is a character.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from streamblr.io.text.stream import Bytes, last_line_end

QUOTE = ord('"')
LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_LINE_END = re.compile(r"\r\n?|\n")


class Record(NamedTuple):
    line: int
    cells: list[str]
    end: int
    runaway: bool  # A quote never closes, or closes lines later in the middle of a cell.


def records(text: str, delimiter: str, line: int, at: int = 0) -> Iterator[Record]:
    """The records that are not blank, from offset `at`, which is on `line`."""
    rest = rf"([^{re.escape(delimiter)}\r\n]*)"
    padding = "" if delimiter == " " else " *"
    cell = re.compile(rf'(?:{padding}"([^"]*(?:""[^"]*)*)("?))?{rest}(\r\n|.|\Z)', re.DOTALL)
    while at < len(text) and (plain := LINE.match(text, at)):
        first, runaway = line, False
        if '"' not in plain[1]:
            cells, at = plain[1].split(delimiter), plain.end()
        else:
            cells = []
            for found in cell.finditer(text, at):
                quoted, closed, tail, after = found.groups()
                if quoted is None:
                    cells.append(tail)
                else:
                    inner = len(_LINE_END.findall(quoted))
                    runaway |= not closed or bool(inner and tail.strip())
                    line += inner
                    cells.append(quoted.replace('""', '"') + tail)
                if after != delimiter:
                    at = found.end()
                    break
        line += 1
        if runaway or any(map(str.strip, cells)):
            yield Record(first, cells, at, runaway)


def last_record_end(data: Bytes, size: int, delimiter: str) -> int:
    """The offset just past the last line end within `size` bytes that is outside quotes, or 0."""
    end = last_line_end(data, size)
    while (opening := _open_quote(data, end, ord(delimiter))) is not None:
        end = last_line_end(data, opening)
    return end


def _open_quote(data: Bytes, end: int, delimiter: int) -> int | None:
    """Where the quoted cell that is still open at `end` starts.

    An even run of quotes changes nothing. An odd run at a cell's start opens or closes, and an odd run
    anywhere else leaves us outside whatever came before. So the search goes backwards, and is short.
    """
    toggles = []
    while (last := data.rfind(b'"', 0, end)) >= 0:
        end = last
        while end and data[end - 1] == QUOTE:
            end -= 1
        if (last - end) % 2:
            continue
        before = end
        while before and data[before - 1] == 32 != delimiter:
            before -= 1
        if before and data[before - 1] not in (delimiter, 10, 13):
            break
        toggles.append(end)
    return toggles[0] if len(toggles) % 2 else None


def quotes_are_regular(data: Bytes, delimiter: str) -> bool:
    """Whether quotes only ever wrap whole cells. Arrow's grammar agrees with ours on such text."""
    if b'"' not in data:
        return True
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == QUOTE)
    allowed = np.zeros(256, bool)
    allowed[[ord(delimiter), 10, 13, QUOTE]] = True
    before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
    return len(before) == len(after) and bool(allowed[before].all() and allowed[after].all())
