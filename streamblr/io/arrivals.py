"""A pipe that may never end, read as its bytes arrive."""

from __future__ import annotations

import io
import select
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from streamblr.io.table import Unit

# Bytes wait at most this long for more to join them.
GATHERING_SECONDS = 0.1
# No more than this is in the system's buffer at the moment of a stop.
_MOST_BUFFERED = 1 << 20


class Arrived(NamedTuple):
    """Rows that came together. `halves` gives the same rows in two, or nothing for a single row."""

    unit: Unit
    halves: Callable[[], list[Arrived]]


class Interrupted(Exception):
    """The run was asked to stop, and all that had arrived by then has been read."""


class Arrivals:
    """`on_wait` is called whenever a blocking `read` has waited for a moment."""

    def __init__(self, stream: Any, stop: threading.Event) -> None:
        self._stream, self._stop = stream, stop
        self.on_wait: Callable[[], None] = lambda: None
        self.ended = False
        self._left_after_stop = _MOST_BUFFERED
        self._ahead = bytearray()

    def _is_ready(self, seconds: float) -> bool:
        try:
            return bool(select.select([self._stream], [], [], max(seconds, 0))[0])
        except io.UnsupportedOperation:  # a stream in memory
            return True

    def _gather(self, enough: int) -> None:
        """Until `enough` bytes are at hand, the pipe ends or a moment has passed."""
        deadline = time.monotonic() + GATHERING_SECONDS
        while len(self._ahead) < enough and not self.ended and self._left_after_stop > 0:
            is_stopping = self._stop.is_set()
            if not self._is_ready(0 if is_stopping else deadline - time.monotonic()):
                self._left_after_stop = 0 if is_stopping else self._left_after_stop
                return
            self._ahead += (block := self._stream.read1(1 << 16))
            if is_stopping:
                self._left_after_stop -= len(block)
            elif block and time.monotonic() > deadline:
                return
            if not block:
                # Ctrl-C also kills the writer, perhaps in the middle of a line, and that is no end.
                self.ended = not self._stop.wait(GATHERING_SECONDS)
                self._left_after_stop = 0

    def _check(self) -> None:
        if self._left_after_stop <= 0 and not self.ended:
            raise Interrupted

    def _taken(self, size: int) -> bytes:
        taken = bytes(memoryview(self._ahead)[:size])
        del self._ahead[:size]
        return taken

    def some(self, enough: int) -> bytes:
        """Whatever comes within a moment, which may be nothing."""
        if not self._ahead:
            self._check()
        self._gather(enough)
        return self._taken(len(self._ahead))

    def _wait_for(self, size: int) -> None:
        while len(self._ahead) < size and not self.ended:
            self._check()
            self._gather(size)
            if len(self._ahead) < size:
                self.on_wait()

    def peek(self, size: int) -> bytes:
        """All that is at hand, once that is `size` bytes or the pipe has ended."""
        self._wait_for(size)
        return bytes(self._ahead)

    def read(self, size: int) -> bytes:
        self._wait_for(size)
        return self._taken(size)
