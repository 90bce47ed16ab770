"""One input, on disk, in object storage or through a pipe, and how to get at its bytes."""

from __future__ import annotations

import io
import lzma
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from streamblr.design.labels import printable
from streamblr.errors import DataError, StreamblrError, UsageError
from streamblr.ledger.entries import Partition

T = TypeVar("T")
_QUIET_SECONDS = 60.0
_PAUSES = (0.2, 1.0, 3.0)
_LASTING = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT|NO_SUCH_|RESOURCE_NOT_FOUND|status 40[0134]"
)


class Unreadable(DataError):
    """An input that is damaged, cut short or changing, as one is while it is still being written."""


def is_remote(path: str) -> bool:
    return "://" in path and re.match(r"[a-z][a-z0-9]+://", path) is not None


def split_uri(uri: str) -> tuple[str, str]:
    """The URI without its options, such as ?region=..., and those options. Neither holds a credential."""
    match = re.fullmatch(r"(.*?)(\?\w+=.*)?", uri, re.DOTALL)
    assert match is not None
    address, query = match[1], match[2] or ""
    if re.match(r"\w+://[^/@]*:.*@|s3://[^/]*@", address) or re.search(r"(?i)key|secret|token|sig|password", query):
        raise UsageError(
            "A URI cannot hold credentials, which would end up in checkpoints and messages. "
            "Put them in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return address.rstrip("/"), query


@cache
def _filesystem(root: str, _environment: tuple[tuple[str, str], ...]) -> Any:
    from pyarrow import fs

    return fs.FileSystem.from_uri(root)[0]


def locate(uri: str, query: str) -> tuple[Any, str]:
    """The filesystem for a remote URI, made once in each process from its own environment, and the path there."""
    scheme, _, path = uri.partition("://")
    environment = tuple(item for item in sorted(os.environ.items()) if item[0].startswith("AWS_"))
    return _filesystem(f"{scheme}://{path.partition('/')[0]}{query}", environment), path


def retrying(action: Callable[[], T]) -> T:
    """Object storage fails now and then. pyarrow retries at once; this waits, and tries again."""
    for pause in _PAUSES:
        try:
            return action()
        except OSError as error:
            if isinstance(error, FileNotFoundError | PermissionError) or _LASTING.search(str(error)):
                raise
        time.sleep(pause)
    return action()


def stamp_of(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


def remote_stamp(uri: str, query: str) -> tuple[str, int]:
    """The ETag and size. A time of modification, in whole seconds, would miss a quick overwrite."""
    filesystem, path = locate(uri, query)
    with retrying(lambda: filesystem.open_input_file(path)) as stream:
        etag = stream.metadata().get("ETag")
        return (etag.decode() if etag else f"{stream.size()}:{filesystem.get_file_info(path).mtime_ns}"), stream.size()


class _Remote(io.RawIOBase):
    """A remote file that fetches at least `ahead` bytes at a time, with retries, and keeps the last fetch."""

    def __init__(self, file: File, ahead: int) -> None:
        self._file, self._ahead, self._position = file, ahead, 0
        self._start, self._held = file.held or (0, pa.py_buffer(b""))
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def _fetch(self, start: int, size: int) -> pa.Buffer:
        if self._stream is None:
            filesystem, path = locate(self._file.path, self._file.query)
            self._stream = filesystem.open_input_file(path)
        self._stream.seek(start)
        return self._stream.read_buffer(size)

    def read_buffer(self, size: int) -> pa.Buffer:
        start = self._position
        size = max(0, min(size, self._file.size - start))
        if size and not self._start <= start <= self._start + self._held.size - size:
            wanted = min(max(size, self._ahead), self._file.size - start)
            self._start, self._held = start, retrying(lambda: self._fetch(start, wanted))
            size = min(size, self._held.size)
        self._position += size
        return self._held.slice(start - self._start, size) if size else pa.py_buffer(b"")

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._file.size if size < 0 else size).to_pybytes())


@dataclass(frozen=True)
class File:
    """`path` is absolute, or a URI. `stamp` changes when the content does. `held` is a range in memory."""

    path: str
    size: int
    stamp: str
    modified: float = 0.0
    partition: Partition = ()
    query: str = ""
    inode: int = 0
    held: tuple[int, pa.Buffer] | None = field(default=None, repr=False, compare=False)

    @property
    def remote(self) -> bool:
        return is_remote(self.path)

    @property
    def recently_changed(self) -> bool:
        """Whether it may still be being written."""
        return time.time() - self.modified < _QUIET_SECONDS

    def peek(self, size: int) -> bytes:
        with self.open() as stream:
            return bytes(stream.read(size))

    def open(self, *, sequential: bool = False) -> pa.NativeFile:
        if self.held is not None and self.held[1].size == self.size and not self.held[0]:
            return pa.BufferReader(self.held[1])
        if self.remote:
            return pa.PythonFile(_Remote(self, 8 << 20 if sequential else 0), "r")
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


class Pipe(io.RawIOBase):
    """Bytes that can be read only once. `observe` sees each of them, and `last` holds the final few."""

    partition: Partition = ()

    def __init__(self, path: str, stream: BinaryIO) -> None:
        self.path, self._stream = path, stream
        self.observe: Callable[[bytes], None] = lambda _: None
        self._ahead, self.last, self.position = b"", b"", 0

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        self._ahead += self._stream.read(max(0, size - len(self._ahead)))
        return self._ahead[:size]

    def read(self, size: int = -1) -> bytes:
        size = (1 << 62) if size < 0 else size
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        if len(data) < size:
            data += self._stream.read(size - len(data) if size < 1 << 62 else -1)
        self.observe(data)
        self.position += len(data)
        self.last = (self.last + data[-8:])[-8:]
        return data

    def close(self) -> None:
        """Readers close what they were given, but the rest of the bytes are still to be observed."""


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn whatever a damaged or missing input raises into one message that names it."""
    try:
        yield
    except (StreamblrError, MemoryError):
        raise
    except (OSError, EOFError, pa.ArrowException, lzma.LZMAError, UnicodeDecodeError) as error:
        reason = " ".join(str(error).split())[:300]
        lost = isinstance(error, OSError) and (error.errno is not None or "AWS Error" in reason)
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else reason
        way_out = (
            "Check that it exists and may be read" if lost else "It may be damaged or cut short: repair or remove it"
        )
        raise Unreadable(f"{path} cannot be read: {printable(reason).rstrip('.')}. {way_out}, and run again.") from None
