"""A hash of a file's whole content that any number of workers can compute in pieces.

It is the sum of a 128-bit xxhash of each 4 MiB, seeded by its position, so it does not depend on the units.
"""

from collections.abc import Callable
from typing import Any

import xxhash

from streamblr.io.files import File
from streamblr.io.unreadable import reading
from streamblr.linalg.arrays import scratch

LEAF = 4 << 20


def partial_digest(file: File, start: int, stop: int, check: Callable[[], None] = lambda: None) -> int:
    """The share of the bytes from `start`, a multiple of LEAF, to `stop`. `check` may raise to interrupt."""
    total, in_memory = 0, file.held is not None or file.remote
    with reading(file.path), file.open(sequential=True) as stream:
        stream.seek(start)
        for leaf in range(start, stop, LEAF):
            check()
            size = min(LEAF, stop - leaf)
            if in_memory:
                data = stream.read_buffer(size)
            else:
                data = scratch("leaf", 1, LEAF // 8).data.cast("B")[:size]
                data = data[: stream.readinto(data)]
            if len(data) < size:
                raise EOFError("it became shorter while it was read")
            total += xxhash.xxh3_128_intdigest(data, seed=leaf // LEAF)
    return total


def finished(total: int) -> str:
    return f"{total % (1 << 128):032x}"


class Running:
    """The same digest for bytes that pass only once."""

    def __init__(self) -> None:
        self.size, self._total, self._leaf = 0, 0, xxhash.xxh3_128()

    def update(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(part := rest[: LEAF - self.size % LEAF]):
            self._leaf.update(part)
            self.size, rest = self.size + len(part), rest[len(part) :]
            if self.size % LEAF == 0:
                self._total += self._leaf.intdigest()
                self._leaf = xxhash.xxh3_128(seed=self.size // LEAF)

    @property
    def total(self) -> int:
        return self._total + (self._leaf.intdigest() if self.size % LEAF else 0)


class Digesting:
    """A stream that cannot seek. At its end it reports the digest and the size of all that it gave."""

    def __init__(self, stream: Any, report: Callable[[tuple[str, int]], None]) -> None:
        self._stream, self._report, self._running = stream, report, Running()

    def read(self, size: int) -> bytes:
        self._running.update(data := self._stream.read(size))
        if size and not data:
            self._report((finished(self._running.total), self._running.size))
        return bytes(data)

    def seekable(self) -> bool:
        return False

    def close(self) -> None:
        self._stream.close()
