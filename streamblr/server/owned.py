"""The checkpoint that a server writes, for as long as nobody puts another in its place.

The lock keeps other writers of ours away, but not `mv` or `cp`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

from streamblr.checkpoint import Checkpoint, container
from streamblr.checkpoint.places import OnDisk
from streamblr.checkpoint.reader import failing
from streamblr.errors import CheckpointError

# A checkpoint ends with a checksum of all its bytes, so its end identifies it, however it is touched or moved.
_END_BYTES = 4096


class ReplacedError(CheckpointError):
    """Someone else's file is where the server's checkpoint was."""


class OwnedCheckpoint:
    """One thread may write while another asks whether it `is_replaced`."""

    def __init__(self, place: OnDisk) -> None:
        self.place, self.size = place, 0
        self._ends: tuple[bytes | None, ...] = ()  # two of them while a new file takes the old one's place

    def _end(self) -> bytes | None:
        with failing("read", self.place.name, "Check its permissions."):
            try:
                with open(self.place.path, "rb") as file:
                    file.seek(max(0, os.fstat(file.fileno()).st_size - _END_BYTES))
                    return file.read(_END_BYTES)
            except FileNotFoundError:
                return None

    def claim(self) -> None:
        """Take the file that is there now for the server's own."""
        self._ends = (self._end(),)

    def is_replaced(self) -> bool:
        """A file that has only been removed is not: the next write brings it back, and overwrites nothing."""
        before = self._ends
        return self._end() not in (None, *before, *self._ends)

    def require_own(self) -> None:
        if self.is_replaced():
            raise ReplacedError(f"Another file has taken the place of {self.place.name}, and was left as it is.")

    def write(self, pieces: Iterable[bytes]) -> None:
        end, size = b"", 0

        def noted() -> Iterator[bytes]:
            nonlocal end, size
            for piece in pieces:
                end, size = (end + piece[-_END_BYTES:])[-_END_BYTES:], size + len(piece)
                yield piece

        def before_replacing() -> None:
            self.require_own()
            self._ends = self._ends[0], end

        with failing("write", self.place.name, "The earlier checkpoint is intact: make room or fix access."):
            self.place.write(noted(), before_replacing)
        self._ends, self.size = (end,), size

    def write_aside(self, checkpoint: Checkpoint) -> str:
        """Save a checkpoint that stands alone under a new name beside this one, and return its path."""
        stem = f"{self.place.path.removesuffix('.blr')}.replaced-{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}"
        aside, number = OnDisk(f"{stem}.blr"), 1
        while aside.exists():
            number += 1
            aside = OnDisk(f"{stem}-{number}.blr")
        with failing("write", aside.name, "Make room or fix access, or the rows in the server's memory are lost."):
            aside.write(container.encode(replace(checkpoint, journal=None)))
        return aside.path
