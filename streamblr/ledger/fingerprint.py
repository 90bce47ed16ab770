"""A hash of a file's whole content that any number of workers can compute in parts.

It is the sum of a 128-bit xxhash of each 4 MiB, seeded by its position, so it does not depend on the units.
"""

from collections.abc import Callable

import xxhash

from streamblr.io.compression import codec_of, unpacked
from streamblr.io.files import File
from streamblr.io.unreadable import reading
from streamblr.linalg.arrays import scratch

LEAF = 4 << 20
_FIRST_PROBE, _LAST_PROBE = 256, 1 << 20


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


def digests(file: File, *sizes: int) -> list[str]:
    """Of the file's first bytes, for ascending `sizes`, in one pass."""
    found, total, start = [], 0, 0
    for size in sizes:
        total += partial_digest(file, start, start := size // LEAF * LEAF)
        found.append(finished(total + partial_digest(file, start, size)))
    return found


def unpacked_digest(file: File, size: int) -> str:
    """Of the first `size` bytes of a compressed file's text."""
    running = Running()
    with unpacked(file, codec_of(file)) as stream:
        while size and (data := stream.read(min(size, LEAF))):
            running.update(data)
            size -= len(data)
    return finished(running.total)


def probes(file: File) -> tuple[str, ...]:
    """Short hashes of the text's first 256, 512, ... bytes, to find files that start alike."""
    with reading(file.path), unpacked(file, codec_of(file)) as stream:
        head = memoryview(stream.read(_LAST_PROBE))
    lengths = [_FIRST_PROBE << i for i in range((len(head) // _FIRST_PROBE).bit_length())]
    return tuple(xxhash.xxh3_64_hexdigest(head[:length])[:12] for length in lengths)


class Running:
    """The same digest for bytes that pass only once."""

    def __init__(self) -> None:
        self._size, self._total, self._leaf = 0, 0, xxhash.xxh3_128()

    def update(self, data: bytes) -> None:
        rest = memoryview(data)
        while len(part := rest[: LEAF - self._size % LEAF]):
            self._leaf.update(part)
            self._size, rest = self._size + len(part), rest[len(part) :]
            if self._size % LEAF == 0:
                self._total += self._leaf.intdigest()
                self._leaf = xxhash.xxh3_128(seed=self._size // LEAF)

    @property
    def total(self) -> int:
        return self._total + (self._leaf.intdigest() if self._size % LEAF else 0)
