"""An input that arrives through a pipe."""

import io
from collections.abc import Callable
from typing import Any

from streamblr.io.partitions import Partition


class Pipe(io.RawIOBase):
    """Bytes that can be read only once. `observe` sees each of them, and `last` holds the final few."""

    partition: Partition = ()

    def __init__(self, path: str, stream: Any) -> None:
        self.path, self.stream = path, stream
        self.observe: Callable[[bytes], None] = lambda _: None
        self._ahead, self.last, self.position = b"", b"", 0
        self.has_ended = False

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        self._ahead += self.stream.read(max(0, size - len(self._ahead)))
        return bytes(self._ahead[:size])

    def read(self, size: int = -1) -> bytes:
        size = (1 << 62) if size < 0 else size
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        if len(data) < size:
            data += self.stream.read(size - len(data) if size < 1 << 62 else -1)
        self.has_ended = len(data) < size
        self.observe(data)
        self.position += len(data)
        self.last = (self.last + data[-8:])[-8:]
        return bytes(data)

    def close(self) -> None:
        """Readers close what they were given, but the rest of the bytes are still to be observed."""
