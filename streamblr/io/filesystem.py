"""Reaching files on disk and in object storage, and replacing one whole or not at all.

Requests to object storage are retried by pyarrow, which knows from the protocol which failures may pass.
"""

from __future__ import annotations

import glob
import io
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

import pyarrow as pa

from streamblr.io.uris import is_remote, real_path, split_uri

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

# S3 copies an object in one request only up to this size.
_MOST_BYTES_COPIED = 5_000_000_000
# Windows' "access denied" and "sharing violation", with which it refuses to replace a file that a reader has open.
_IN_USE = (5, 32)
_SECONDS_FOR_READERS = 10.0


@cache
def _connect(root: str, query: str, _environment: tuple[tuple[str, str], ...]) -> tuple[FileSystem, str]:
    """The filesystem at a URI's root, and what its paths start with: the bucket on S3, but only "/" on HDFS."""
    from pyarrow import fs

    try:
        filesystem, path = fs.FileSystem.from_uri(f"{root}/key{query}")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, ImportError) as error:
        raise OSError(str(error).replace(f"{root}/key", root)) from None
    return filesystem, path.removesuffix("key")


def locate(uri: str, query: str) -> tuple[FileSystem, str]:
    """The filesystem for a remote URI, made once in each process from its own environment, and the path there."""
    scheme, _, rest = uri.partition("://")
    authority, _, key = rest.partition("/")
    environment = tuple(item for item in sorted(os.environ.items()) if item[0].startswith("AWS_"))
    filesystem, prefix = _connect(f"{scheme}://{authority}", query, environment)
    return filesystem, (prefix + key).rstrip("/") or prefix


def stamp_of(status: os.stat_result) -> str:
    """The size and the time of modification alone would miss a file that took another's place, or was backdated."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def is_same_stamp(earlier: str, now: str) -> bool:
    """A checkpoint of format 1 holds only the size and the time of modification."""
    return now == earlier or (earlier != "" and now.startswith(f"{earlier}:"))


def is_unwritten_since(earlier: str, now: str) -> bool:
    """For a file that has been open all along, which a new link or new permissions do not change."""
    return earlier.split(":")[:2] == now.split(":")[:2]


def remote_stamp(uri: str, query: str) -> tuple[str, int]:
    """The ETag and size. A time of modification, in whole seconds, would miss a quick overwrite."""
    filesystem, path = locate(uri, query)
    with filesystem.open_input_file(path) as stream:
        etag = stream.metadata().get("ETag")
        return (etag.decode() if etag else f"{stream.size()}:{filesystem.get_file_info(path).mtime_ns}"), stream.size()


def remote_version(uri: str, query: str) -> str | None:
    """The stamp, or None if there is no such object."""
    try:
        return remote_stamp(uri, query)[0]
    except FileNotFoundError:
        return None


class RemoteFile(io.RawIOBase):
    """Fetches at least `ahead` bytes at a time, and keeps the last fetch. `held` is an offset and the bytes there."""

    def __init__(self, uri: str, query: str, size: int, ahead: int, held: tuple[int, pa.Buffer] | None) -> None:
        self._uri, self._query, self._size, self._ahead = uri, query, size, ahead
        self._start, self._held = held or (0, pa.py_buffer(b""))
        self._position = 0
        self._stream: pa.NativeFile | None = None

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def _fetch(self, start: int, size: int) -> pa.Buffer:
        if self._stream is None:
            filesystem, path = locate(self._uri, self._query)
            self._stream = filesystem.open_input_file(path)
        self._stream.seek(start)
        return self._stream.read_buffer(size)

    def read_buffer(self, size: int) -> pa.Buffer:
        start = self._position
        size = max(0, min(size, self._size - start))
        if size and not self._start <= start <= self._start + self._held.size - size:
            self._start, self._held = start, self._fetch(start, min(max(size, self._ahead), self._size - start))
            size = min(size, self._held.size)
        self._position += size
        return self._held.slice(start - self._start, size) if size else pa.py_buffer(b"")

    def read(self, size: int = -1) -> bytes:
        return bytes(self.read_buffer(self._size if size < 0 else size).to_pybytes())


def atomic_write(
    name: str, *, durable: bool = False, before_replacing: Callable[[], None] = lambda: None
) -> AbstractContextManager[pa.NativeFile]:
    """A stream to a hidden file that takes the place of `name`, a path or URI, if the block ends without an error.

    A `durable` file also outlasts a power cut. `before_replacing` runs once the hidden file is whole, and may raise
    to leave the old one in place.
    """
    if is_remote(name):
        return _write_in_storage(*split_uri(name), before_replacing)
    return _write_on_disk(real_path(name), durable, before_replacing)


def remove_leftovers(name: str) -> None:
    """Delete the hidden files of writers of `name` that were killed. The caller must be its only writer."""
    if not is_remote(name):
        for leftover in glob.glob(glob.escape(_hidden_prefix(real_path(name))) + "[0-9a-f]" * 8 + ".tmp"):
            os.unlink(leftover)
        return
    from pyarrow import fs

    filesystem, path = locate(*split_uri(name))
    for info in filesystem.get_file_info(fs.FileSelector(path.rpartition("/")[0], allow_not_found=True)):
        if re.fullmatch(re.escape(_hidden_prefix(path)) + r"[0-9a-f]{8}\.tmp", info.path):
            filesystem.delete_file(info.path)


def _hidden_prefix(path: str) -> str:
    name = os.path.basename(path)
    return f"{path.removesuffix(name)}.{name}."


def _new_hidden_path(path: str) -> str:
    return f"{_hidden_prefix(path)}{secrets.token_hex(4)}.tmp"


@contextmanager
def _write_on_disk(path: str, durable: bool, before_replacing: Callable[[], None]) -> Iterator[pa.NativeFile]:
    hidden = _new_hidden_path(path)
    try:
        with pa.OSFile(os.fsencode(hidden), "w") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, hidden)
            yield stream
            if durable:
                os.fsync(stream.fileno())
        before_replacing()
        _replace(hidden, path)
    except OSError as error:
        if error.errno:
            error.strerror = os.strerror(error.errno)  # pyarrow's own wording names the hidden file
        raise
    finally:
        with suppress(OSError):
            os.unlink(hidden)
    if durable and os.name == "posix":  # Windows cannot open a folder
        folder = os.open(os.path.dirname(path), os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _replace(hidden: str, path: str) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(hidden, path)
        except PermissionError as error:
            if getattr(error, "winerror", None) not in _IN_USE or time.monotonic() > deadline:
                raise
        time.sleep(0.02)


@contextmanager
def _write_in_storage(uri: str, query: str, before_replacing: Callable[[], None]) -> Iterator[pa.NativeFile]:
    """pyarrow cannot abandon an upload: after an error it publishes the bytes so far. Hence the hidden key."""
    filesystem, path = locate(uri, query)
    hidden = _new_hidden_path(path)
    try:
        with filesystem.open_output_stream(hidden, compression=None) as stream:
            yield stream
            size = stream.tell()
        before_replacing()
        if filesystem.type_name == "hdfs":  # it can rename, and its copy is not atomic
            filesystem.move(hidden, path)
        elif filesystem.type_name == "s3" and size > _MOST_BYTES_COPIED:
            _copy_in_parts(hidden, uri, query)
        else:
            filesystem.copy_file(hidden, path)
    finally:
        with suppress(OSError):
            filesystem.delete_file(hidden)


def _copy_in_parts(hidden: str, uri: str, query: str) -> None:
    """Download and upload again. After an error or an interrupt, an upload that was published short is deleted."""
    filesystem, path = locate(uri, query)
    before = remote_version(uri, query)
    try:
        with filesystem.open_input_file(hidden) as whole, filesystem.open_output_stream(path, None) as upload:
            while part := whole.read_buffer(64 << 20):
                upload.write(part)
                upload.flush()  # or the parts would queue up in memory
    except BaseException:
        if remote_version(uri, query) != before:
            filesystem.delete_file(path)
        raise
