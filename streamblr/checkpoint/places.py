"""Where a checkpoint lives, on disk or in object storage, and what keeps two writers apart."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa

from streamblr.errors import CheckpointError
from streamblr.io.filesystem import atomic_write, locate, remote_version, remove_leftovers, stamp_of
from streamblr.io.uris import is_remote, real_path, split_uri, without_file_scheme

# A file is synced in the background after each so many bytes, so that the final sync has little left to wait for.
_SYNC_BYTES = 6 << 20


class OnDisk:
    def __init__(self, name: str) -> None:
        self.name, self.path = without_file_scheme(name), real_path(name)
        self._folder = os.path.dirname(self.path)
        self.lock_path = os.path.join(self._folder, f".{os.path.basename(self.path)}.lock")

    def exists(self) -> bool:
        return os.path.exists(self.path)

    def version(self) -> str | None:
        """It changes whenever the file does. None if there is none."""
        try:
            return stamp_of(os.stat(self.path))
        except FileNotFoundError:
            return None

    def open(self) -> pa.NativeFile:
        return pa.OSFile(os.fsencode(self.path))

    def beside(self, suffix: str) -> OnDisk:
        """A hidden file that belongs with this one."""
        return OnDisk(os.path.join(self._folder, f".{os.path.basename(self.path)}.{suffix}"))

    def delete(self) -> None:
        os.unlink(self.path)

    def read(self) -> pa.Buffer | None:
        try:
            with open(self.path, "rb") as file:
                buffer = pa.allocate_buffer(os.fstat(file.fileno()).st_size, pa.system_memory_pool())
                return buffer.slice(0, file.readinto(memoryview(buffer)))
        except FileNotFoundError:
            return None

    def prepare(self) -> None:
        """Under the lock: sweep what killed writers left, and fail now if no save could succeed."""
        remove_leftovers(self.path)
        tempfile.TemporaryFile(dir=self._folder).close()

    def write(self, pieces: Iterable[bytes], before_replacing: Callable[[], None] = lambda: None) -> None:
        writing = atomic_write(self.path, durable=True, before_replacing=before_replacing)
        with writing as stream, ThreadPoolExecutor(1, "streamblr") as pool:
            syncs, synced = list[Future[None]](), 0
            for piece in pieces:
                stream.write(piece)
                if stream.tell() - synced > _SYNC_BYTES and (not syncs or syncs[-1].done()):
                    syncs.append(pool.submit(os.fsync, stream.fileno()))
                    synced = stream.tell()
            for sync in syncs:
                sync.result()  # a failed write is reported to only one sync


class InStorage:
    """The lock only holds on this machine. Against others, the ETag is compared just before each replacement."""

    def __init__(self, name: str) -> None:
        self.name, self._query = split_uri(name)
        self.path = self.name
        self.lock_path = os.path.join(
            tempfile.gettempdir(), f"streamblr-{hashlib.sha256(self.name.encode()).hexdigest()[:32]}.lock"
        )
        self._expected: str | None = None

    def version(self) -> str | None:
        return remote_version(self.name, self._query)

    def open(self) -> pa.NativeFile:
        filesystem, path = locate(self.name, self._query)
        return filesystem.open_input_file(path)

    def exists(self) -> bool:
        return self.version() is not None

    def beside(self, suffix: str) -> InStorage:
        folder, _, name = self.name.rpartition("/")
        return InStorage(f"{folder}/.{name}.{suffix}{self._query}")

    def delete(self) -> None:
        filesystem, path = locate(self.name, self._query)
        filesystem.delete_file(path)

    def read(self) -> pa.Buffer | None:
        for _ in range(5):
            if (version := self.version()) is None:
                return None
            with self.open() as stream:
                data = stream.read_buffer()
            if self.version() == version:  # otherwise the size and the bytes may be of different versions
                break
        return data

    def prepare(self) -> None:
        self._expected = self.version()
        remove_leftovers(self.name + self._query)

    def _require_unchanged(self) -> None:
        if self.version() != self._expected:
            raise CheckpointError(
                f"Another writer has replaced {self.name} since this run read it, so it was left as it is. "
                f"Run again to go on from that checkpoint."
            )

    def write(self, pieces: Iterable[bytes]) -> None:
        end = b""
        with atomic_write(self.name + self._query, before_replacing=self._require_unchanged) as stream:
            for piece in pieces:
                stream.write(piece)
                end = (end + piece[-4096:])[-4096:]
        # Read back, so that a rival's copy in the same instant is not mistaken for ours.
        version = self.version()
        with self.open() as stream:
            last = stream.read_at(4096, max(0, stream.size() - 4096))
        self._expected = version if last == end else ""


def place_of(path: str | os.PathLike[str]) -> OnDisk | InStorage:
    name = os.fsdecode(path)
    return InStorage(name) if is_remote(name) else OnDisk(name)
