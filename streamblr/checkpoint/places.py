"""Where a checkpoint lives, on disk or in object storage, and how it is replaced whole or not at all."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import secrets
import shutil
import tempfile
from contextlib import suppress

import pyarrow as pa

from streamblr.errors import CheckpointError
from streamblr.io.files import is_remote, locate, remote_stamp, retrying, split_uri


class OnDisk:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, os.path.realpath(os.path.expanduser(name))
        self._folder = os.path.dirname(self.path)
        self.lock_path = self.beside("lock")

    def beside(self, suffix: str) -> str:
        """A hidden companion of the checkpoint."""
        return os.path.join(self._folder, f".{os.path.basename(self.path)}.{suffix}")

    def read(self) -> pa.Buffer | None:
        try:
            with open(self.path, "rb") as file:
                buffer = pa.allocate_buffer(os.fstat(file.fileno()).st_size)
                return buffer.slice(0, file.readinto(memoryview(buffer)))
        except FileNotFoundError:
            return None

    def prepare(self) -> None:
        """Under the lock: sweep what killed writers left, and fail now if no save could succeed."""
        for leftover in glob.glob(glob.escape(self.beside("")) + "[0-9a-f]" * 8 + ".tmp"):
            os.unlink(leftover)
        tempfile.TemporaryFile(dir=self._folder).close()

    def write(self, data: memoryview) -> None:
        temporary = self.beside(f"{secrets.token_hex(4)}.tmp")
        try:
            with open(temporary, "xb") as file:
                with suppress(FileNotFoundError):
                    shutil.copymode(self.path, temporary)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, self.path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary)
        if os.name == "posix":
            folder = os.open(self._folder, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)


class InStorage:
    """The lock only holds on this machine. Against others, the ETag is compared just before each replacement."""

    def __init__(self, name: str) -> None:
        self.name, self._query = split_uri(name)
        self.path = self.name
        self.lock_path = os.path.join(
            tempfile.gettempdir(), f"streamblr-{hashlib.sha256(self.name.encode()).hexdigest()[:32]}.lock"
        )
        self._expected: str | None = None

    def _stamp(self) -> str | None:
        try:
            return remote_stamp(self.name, self._query)[0]
        except FileNotFoundError:
            return None

    def read(self) -> pa.Buffer | None:
        filesystem, path = locate(self.name, self._query)

        def fetch() -> pa.Buffer:
            with filesystem.open_input_file(path) as stream:
                return stream.read_buffer()

        for _ in range(5):
            if (stamp := self._stamp()) is None:
                return None
            data = retrying(fetch)
            if self._stamp() == stamp:  # otherwise the size and the bytes may be of different versions
                break
        return data

    def _temporary(self) -> str:
        folder, _, base = locate(self.name, self._query)[1].rpartition("/")
        return f"{folder}/.{base}."

    def prepare(self) -> None:
        from pyarrow import fs

        self._expected = self._stamp()
        filesystem, start = locate(self.name, self._query)[0], self._temporary()
        selector = fs.FileSelector(start.rpartition("/")[0], allow_not_found=True)
        for info in retrying(lambda: filesystem.get_file_info(selector)):
            if re.fullmatch(re.escape(start) + r"[0-9a-f]{8}\.tmp", info.path):
                filesystem.delete_file(info.path)

    def write(self, data: memoryview) -> None:
        """An upload that fails can still leave a short object, so it goes to another key and is copied whole."""
        filesystem, path = locate(self.name, self._query)
        temporary = f"{self._temporary()}{secrets.token_hex(4)}.tmp"

        def upload() -> None:
            with filesystem.open_output_stream(temporary, compression=None) as stream:
                stream.write(data)

        try:
            retrying(upload)
            if self._stamp() != self._expected:
                raise CheckpointError(
                    f"Another writer has replaced {self.name} since this run read it, so it was left as it is. "
                    f"Run again to go on from that checkpoint."
                )
            retrying(lambda: filesystem.copy_file(temporary, path))
            # Read back, so that a rival's copy in the same instant is not mistaken for ours.
            stamp = self._stamp()
            with retrying(lambda: filesystem.open_input_file(path)) as stream:
                last = retrying(lambda: stream.read_at(4096, max(0, stream.size() - 4096)))
            self._expected = stamp if last == data[-4096:] else ""
        finally:
            with suppress(OSError):
                filesystem.delete_file(temporary)


def place_of(path: str | os.PathLike[str]) -> OnDisk | InStorage:
    name = os.fsdecode(path)
    return InStorage(name) if is_remote(name) else OnDisk(name)
