"""An input that is a file, on disk or in object storage."""

from __future__ import annotations

import os
import stat
from dataclasses import dataclass, field, replace

import pyarrow as pa

from streamblr.io.filesystem import RemoteFile, remote_stamp, stamp_of
from streamblr.io.partitions import Partition, partition_of
from streamblr.io.unreadable import reading
from streamblr.io.uris import is_remote

_READ_AHEAD = 8 << 20


@dataclass(frozen=True)
class File:
    """`path` is absolute, or a URI. `stamp` changes when the content does. `held` is a range in memory."""

    path: str
    size: int
    stamp: str
    modified: float = 0.0
    partition: Partition = ()
    query: str = ""
    target: str = ""  # for a symbolic link, the real path
    in_table: bool = False  # whether the log of a Delta table lists it
    schema: pa.Schema | None = field(default=None, repr=False, compare=False)  # of the Delta table that it lies in
    deliberate: bool = field(default=False, compare=False)  # asked for by itself, and so data even if we wrote it
    held: tuple[int, pa.Buffer] | None = field(default=None, repr=False, compare=False)

    @property
    def remote(self) -> bool:
        return is_remote(self.path)

    def peek(self, size: int) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(size))

    def open(self, *, sequential: bool = False) -> pa.NativeFile:
        if self.held is not None and self.held[1].size == self.size and not self.held[0]:
            return pa.BufferReader(self.held[1])
        if self.remote:
            ahead = _READ_AHEAD if sequential else 0
            return pa.PythonFile(RemoteFile(self.path, self.query, self.size, ahead, self.held), "r")
        return pa.OSFile(os.fsencode(self.path))

    def holding(self, start: int, stop: int) -> File:
        """The same file with these bytes fetched in one request."""
        with self.open() as stream:
            stream.seek(start)
            return replace(self, held=(start, stream.read_buffer(stop - start)))

    def now(self) -> tuple[str, int]:
        """The stamp and size at this moment."""
        if self.remote:
            return remote_stamp(self.path, self.query)
        status = os.stat(self.path)
        return stamp_of(status), status.st_size


def local_file(path: str, status: os.stat_result, is_link: bool) -> File:
    target = os.path.realpath(path) if is_link else ""
    return File(path, status.st_size, stamp_of(status), status.st_mtime, partition_of(path), "", target)


def stamped_file(path: str, query: str) -> File | None:
    """The file at an absolute path or URI as it is now, or None if there is none."""
    with reading(path):
        try:
            if not is_remote(path):
                status = os.stat(path)
                return local_file(path, status, os.path.islink(path)) if stat.S_ISREG(status.st_mode) else None
            stamp, size = remote_stamp(path, query)
        except (FileNotFoundError, NotADirectoryError):
            return None
    return File(path, size, stamp, partition=partition_of(path), query=query)
