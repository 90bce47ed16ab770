"""Text from a pipe that may never end. Its head, which settles its conventions, grows as lines arrive."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

from streamblr.design.filters import Filter
from streamblr.io.arrivals import Arrived
from streamblr.io.opening import open_table
from streamblr.io.pipes import Pipe
from streamblr.io.table import Wanted
from streamblr.io.text.options import Position, TextOptions
from streamblr.io.text.reader import Text
from streamblr.io.text.stream import (
    HEAD_BYTES,
    LONGEST_RECORD,
    as_utf8,
    is_utf8,
    last_line_end,
    line_ends,
    recoder,
    too_long,
)

# The head is read again whenever it grows, so it stops short of a file's unless more than this comes at once.
_FULL_HEAD = 128 << 10


class ArrivingText:
    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        self._name, self._options = name, options
        self._recoded = recoder(name, TextOptions.among(options))
        self._data, self._dropped = bytearray(), 0  # the bytes in hand, and how many came before them
        self._head, self._next, self._after_return = b"", Position(0, 1), False
        self.ended = False

    @property
    def head_lines(self) -> int:
        return line_ends(self._head)

    @property
    def head_is_full(self) -> bool:
        return len(self._head) >= _FULL_HEAD

    def extend(self, block: bytes, *, is_last: bool) -> bool:
        """Whether the head has changed, so that it is due to be opened again."""
        self._data += self._recoded(block)
        self.ended, data = is_last, self._data
        if self.head_is_full:
            return False
        size = min(len(data), HEAD_BYTES)
        end = size if is_last and size == len(data) else last_line_end(data, size)
        end = size if end < _FULL_HEAD and size == HEAD_BYTES else end  # a line that is longer than any head
        before, self._head = self._head, bytes(data[:end])
        return is_last or len(self._head) > len(before)

    def head(self, options: Mapping[str, Any], hints: Sequence[str]) -> Text:
        """As a table of its own. Bad bytes below its first line are left for the reading of their rows to report."""
        head = self._head
        if not is_utf8(head) and is_utf8(head.splitlines()[0]):
            head = as_utf8(head)
        table = open_table(Pipe(self._name, io.BytesIO(head)), {**options, "encoding": "utf-8"}, hints)
        assert isinstance(table, Text)
        return table

    def rewind(self) -> None:
        """Only until rows have been taken under a full head."""
        self._next, self._after_return = Position(0, 1), False

    def read_as(self, wanted: Wanted, where: Filter | None) -> None:
        """From here on, under the conventions of the head as it now is."""
        head = self.head(self._options, list(wanted))
        self._boundary, self._unit_of = head.boundary, head.units_of_cuts(wanted, where)
        if self._next.offset < head.start.offset:
            self._next, self._after_return = head.start, self._head[: head.start.offset].endswith(b"\r")

    def take(self) -> Arrived | None:
        """The next whole records, or at the pipe's end all the rest."""
        start = self._next.offset - self._dropped
        start += self._after_return and self._data[start : start + 1] == b"\n"
        rest = self._data[start:]
        if not (end := self._boundary(rest, len(rest)) or (len(rest) if self.ended else 0)):
            if len(rest) > LONGEST_RECORD:
                raise too_long(self._name, self._next.line)
            return None
        del rest[end:]
        line = self._next.line
        self._next = Position(self._dropped + start + end, line + line_ends(rest))
        self._after_return = rest.endswith(b"\r")
        if self.head_is_full:
            del self._data[: start + end]
            self._dropped = self._next.offset
        return self._arrived(rest, line, self._next.line)

    def _arrived(self, data: bytearray, line: int, end_line: int) -> Arrived:
        def halves() -> list[Arrived]:
            middle = self._boundary(data, len(data) // 2) or self._boundary(data, max(0, len(data) - 2))
            middle += data[middle - 1 : middle + 1] == b"\r\n"
            if not 0 < middle < len(data):
                return []
            between = line + line_ends(data[:middle])
            return [self._arrived(data[:middle], line, between), self._arrived(data[middle:], between, end_line)]

        end = Position(0, end_line)
        return Arrived(self._unit_of((data, line, end, data.endswith((b"\r", b"\n")))), halves)
