"""Where quoted cells are, which cutting a file needs to know before Arrow can parse it.

A quote opens a cell only at the cell's start, padding aside. Anywhere else, as in 5", it is a character.
"""

import re
from functools import cache

import numpy as np

from streamblr.io.text.stream import Bytes, last_line_end

_QUOTE, _SPACE, _LF, _CR = b'" \n\r'
# Repeated groups are made atomic with (?>...), because early releases of Python 3.11 get (...)*+ wrong.
_INSIDE = rb'[^"]*+(?>(?:""[^"]*+)*)'


@cache
def quoted_cell(delimiter: str) -> re.Pattern[bytes]:
    """Matches a quoted cell, which is group 1, with the padding before it. One left open runs to the end."""
    padding = b"" if delimiter == " " else b" *+"
    return re.compile(rb'(?<![^%b\r\n])%b("%b"?)' % (re.escape(delimiter.encode()), padding, _INSIDE))


def without_padding(data: Bytes, delimiter: str) -> bytes:
    """Arrow takes a quote that follows a space for a character, so those spaces go."""
    return b"".join(quoted_cell(delimiter).split(data)) if b' "' in data else bytes(data)


def runaway_quote(data: Bytes, delimiter: str) -> int | None:
    """The offset of a quote that never closes, or closes lines later in the middle of a cell.

    Arrow would silently take the rows that follow it for one cell. `data` has no padding before quotes.
    """
    mark = re.escape(delimiter.encode())
    inside_a_cell = rb'(?<=[^%b\r\n])"' % mark
    closed_on_its_line = rb'"[^"\r\n]*+(?>(?:""[^"\r\n]*+)*)"'
    closed_at_a_cell_end = rb'"%b"(?=[ \t]*(?:[%b\r\n]|\Z))' % (_INSIDE, mark)
    sound = re.match(rb'(?:[^"]++|%b|%b|%b)*' % (inside_a_cell, closed_on_its_line, closed_at_a_cell_end), data)
    return sound.end() if sound and sound.end() < len(data) else None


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
        while end and data[end - 1] == _QUOTE:
            end -= 1
        if (last - end) % 2:
            continue
        before = end
        while before and data[before - 1] == _SPACE != delimiter:
            before -= 1
        if before and data[before - 1] not in (delimiter, _LF, _CR):
            break
        toggles.append(end)
    return toggles[0] if len(toggles) % 2 else None


def quotes_are_regular(data: Bytes, delimiter: str) -> bool:
    """Whether quotes only ever wrap whole cells: a quick proof that none is padded or runs away."""
    if b'"' not in data:
        return True
    codes = np.frombuffer(data, np.uint8)
    quotes = np.flatnonzero(codes == _QUOTE)
    allowed = np.zeros(256, bool)
    allowed[[ord(delimiter), _LF, _CR, _QUOTE]] = True
    before, after = codes.take(quotes[::2] - 1, mode="clip"), codes.take(quotes[1::2] + 1, mode="clip")
    return len(before) == len(after) and bool(allowed[before].all() and allowed[after].all())
