"""A hash of a file's whole content that any number of workers can compute in parts.

It is the sum of a 128-bit xxhash of each MiB, seeded by its position, so it does not depend on the units.
"""

import threading
from collections.abc import Callable

import xxhash

from streamblr.tables.files import File, reading

LEAF = 1 << 20
_STEP = 1 << 17  # read and hashed while in cache
_FIRST_PROBE = 256
_local = threading.local()


def partial_digest(file: File, start: int, stop: int, check: Callable[[], None] = lambda: None) -> int:
    """The share of the bytes from `start`, a multiple of LEAF, to `stop`. `check` may raise to interrupt."""
    if not hasattr(_local, "memory"):
        _local.memory = memoryview(bytearray(_STEP))
    total, in_memory = 0, file.held is not None or file.remote
    with reading(file.path), file.open(sequential=True) as stream:
        stream.seek(start)
        for leaf in range(start, stop, LEAF):
            check()
            state, left = xxhash.xxh3_128(seed=leaf // LEAF), min(LEAF, stop - leaf)
            while left:
                part = stream.read_buffer(left) if in_memory else _local.memory[: stream.readinto(_local.memory[:left])]
                if not len(part):
                    raise EOFError("it became shorter while it was read")
                state.update(part)
                left -= len(part)
            total += state.intdigest()
    return total


def finished(total: int) -> str:
    return f"{total % (1 << 128):032x}"


def digest(file: File, size: int) -> str:
    """Of the file's first `size` bytes."""
    return finished(partial_digest(file, 0, size))


def probes(file: File) -> tuple[str, ...]:
    """Short hashes of the first 256, 512, ... bytes, to find the file that this one grew from."""
    with reading(file.path), file.open() as stream:
        head = memoryview(stream.read_buffer(min(file.size, LEAF)))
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
