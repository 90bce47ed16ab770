"""A file as UTF-8 bytes, from any offset, cut at record boundaries."""

import codecs
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import IO, Any

import numpy as np

from streamblr.design.bad_rows import BadRowError
from streamblr.errors import DataError
from streamblr.io.text.options import Position, TextOptions

HEAD_BYTES = 1 << 20
PIECE_BYTES = 2 << 20
LONGEST_RECORD = 16 << 20

Bytes = bytes | bytearray
Read = Callable[[int], bytes]
# A run of whole records: the bytes, their first line, their end, and whether a line end closes them.
Cut = tuple[Bytes, int, Position, bool]


def line_ends(data: Bytes) -> int:
    """How many of LF, CRLF and CR there are. NumPy is several times faster than `bytes.count`."""
    codes = np.frombuffer(data, np.uint8)
    feeds = codes == 10
    if b"\r" not in data:
        return int(np.count_nonzero(feeds))
    returns = codes == 13
    return int(np.count_nonzero(feeds | returns) - np.count_nonzero(returns[:-1] & feeds[1:]))


def last_line_end(data: Bytes, end: int) -> int:
    """The offset just past the last line end before `end`, or 0."""
    feed = data.rfind(b"\n", 0, end)
    return max(feed, data.rfind(b"\r", feed + 1, end)) + 1


def decode(data: Bytes, name: str, line: int) -> str:
    """`data` starts on `line`. A character cut short by its end is dropped."""
    try:
        return codecs.utf_8_decode(data, "strict", False)[0]
    except UnicodeDecodeError as error:
        raise BadRowError(not_utf8(name, line + line_ends(data[: error.start]))) from None


def _wrong_encoding(where: str, encoding: str) -> str:
    return f"{where} is not {encoding} text. Name its encoding with `encoding=`, such as cp1252 or utf-16."


def not_utf8(name: str, line: int) -> str:
    return _wrong_encoding(f"{name}, line {line}", "UTF-8")


def is_utf8(data: Bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def as_utf8(data: Bytes) -> bytes:
    """With a question mark for each byte that is not, so that offsets stay as they are."""
    return data.decode(errors="surrogateescape").encode(errors="replace")


def _means_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


def recoder(name: str, options: TextOptions) -> Callable[[bytes], bytes]:
    """Turns blocks of text into UTF-8. Where bad rows are skipped, a meaningless byte stays and spoils its line."""
    if _means_utf8(encoding := options.encoding):
        return bytes
    decoder = codecs.getincrementaldecoder(encoding)("surrogateescape" if options.skip_bad_rows else "strict")

    def recoded(block: bytes) -> bytes:
        try:
            return decoder.decode(block).encode(errors="surrogateescape")
        except UnicodeError:
            raise DataError(_wrong_encoding(name, encoding)) from None

    return recoded


def too_long(name: str, line: int) -> DataError:
    return DataError(
        f"{name}, line {line}: a record is longer than {LONGEST_RECORD >> 20} MiB. "
        "Look for a quote that is never closed."
    )


def _exactly(read: Read, size: int) -> bytes:
    """Pipes return less than was asked for, and the cuts must not depend on that."""
    parts = []
    while size > 0 and (part := read(size)):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


class TextStream:
    """The head is kept in memory. A stream that opens only once is spooled while it is looked ahead in."""

    def __init__(self, open_stream: Callable[[], Any], name: str, options: TextOptions, reopenable: bool) -> None:
        self.name, self._open, self._options = name, open_stream, options
        self._is_utf8 = _means_utf8(options.encoding)
        self._spool: IO[bytes] | None = None
        self._once = None if reopenable else self._utf8(open_stream())
        if self._once:
            self.head = _exactly(self._once, HEAD_BYTES)
        else:
            with closing(open_stream()) as stream:
                self.head = _exactly(self._utf8(stream), HEAD_BYTES)
        self.head_is_all = len(self.head) < HEAD_BYTES

    def _utf8(self, stream: Any) -> Read:
        if self._is_utf8:
            return lambda size: bytes(stream.read(size))
        recoded, ready = recoder(self.name, self._options), bytearray()

        def read(size: int) -> bytes:
            while not ready and (raw := stream.read(HEAD_BYTES)):
                ready.extend(recoded(raw))
            data = bytes(ready[:size])
            del ready[:size]
            return data

        return read

    def _blocks(self, offset: int, look_ahead: bool) -> Generator[bytes, None, None]:
        yield self.head[offset:]
        if self.head_is_all:
            return
        offset = max(offset, len(self.head))
        if self._once:
            yield from _skipping(self._replay(self._once, look_ahead), offset - len(self.head))
            return
        with closing(self._open()) as stream:
            if self._is_utf8 and stream.seekable():
                stream.seek(offset)
                offset = 0
            yield from _skipping(_until_end(self._utf8(stream)), offset)

    def _replay(self, read: Read, look_ahead: bool) -> Iterator[bytes]:
        if self._spool:
            self._spool.seek(0)
            yield from _until_end(self._spool.read)
            if not look_ahead:
                self._spool.close()
        for block in _until_end(read):
            if look_ahead:
                self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115
                self._spool.write(block)
            yield block

    def cuts(
        self,
        boundary: Callable[[Bytes, int], int],
        start: Position,
        stop: int | None = None,
        *,
        look_ahead: bool = False,
    ) -> Iterator[Cut]:
        """From `start` to the offset `stop`.

        `boundary(data, size)` is the end of the last record within `size` bytes, or 0. Each cut looks at a
        fixed window from the cut before it, so that resuming at one gives the same cuts after it.
        """
        offset, line = start.offset, start.line
        # One byte of overlap shows whether the last cut fell between a CR and its LF.
        overlap = min(offset, 1)
        with closing(self._blocks(offset - overlap, look_ahead)) as blocks:
            data = bytearray()
            _fill(data, blocks, overlap)
            after_return = data[:overlap] == b"\r"
            del data[:overlap]
            while True:
                for window in range(PIECE_BYTES, LONGEST_RECORD + 1, PIECE_BYTES):
                    wanted = window if stop is None else max(0, min(window, stop - offset))
                    size = _fill(data, blocks, wanted)
                    if (end := boundary(data, size)) or size < window:
                        break
                else:
                    raise too_long(self.name, line)
                if not size:
                    return
                piece, data = data, data[end or size :]
                del piece[end or size :]
                first = line - (after_return and piece.startswith(b"\n"))
                offset, line = offset + len(piece), first + line_ends(piece)
                after_return = piece.endswith(b"\r")
                yield piece, first, Position(offset, line), end > 0


def _fill(data: bytearray, blocks: Iterator[bytes], size: int) -> int:
    """Extend `data` to at least `size` bytes, and say how many of those there are."""
    while len(data) < size and (block := next(blocks, None)) is not None:
        data += block
    return min(size, len(data))


def _until_end(read: Read) -> Iterator[bytes]:
    # Small blocks leave little to copy over from one piece to the next.
    return iter(lambda: read(PIECE_BYTES // 8), b"")


def _skipping(blocks: Iterator[bytes], count: int) -> Iterator[bytes]:
    for block in blocks:
        yield block[count:]
        count = max(0, count - len(block))
