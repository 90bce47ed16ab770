"""Reading a checkpoint, and holding the sole right to replace it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import filelock

from streamblr.checkpoint import container
from streamblr.checkpoint.places import InStorage, OnDisk, place_of
from streamblr.errors import CheckpointError
from streamblr.tables.model import Model


@contextmanager
def _failing(verb: str, name: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {verb} {name}: {error.strerror or error}. {way_out}") from None


def read(place: OnDisk | InStorage) -> tuple[Model, bool] | None:
    """The model and whether it stands for a SequentialPosterior, or None if there is no checkpoint."""
    with _failing("read", place.name, "Check the path and its permissions."):
        data = place.read()
    return None if data is None else container.decode(data, place.name)


class Writer:
    """Holds a checkpoint's lock inside `with`. A second writer is refused at once, and readers need no lock."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.place = place_of(path)
        self.name = self.place.name
        self.unnamed = False
        self._lock = filelock.FileLock(self.place.lock_path, timeout=0, thread_local=False)

    def __enter__(self) -> Writer:
        with _failing("write", self.name, "Choose a folder that can be written to."):
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise CheckpointError(
                    f"Another process is writing {self.name}. Wait for it to finish, or use another checkpoint."
                ) from None
            try:
                self.place.prepare()
            except BaseException:
                self._lock.release()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def load(self) -> Model | None:
        if (found := read(self.place)) is None:
            return None
        model, self.unnamed = found
        return model

    def require_replaceable(self) -> None:
        """Before a save that did not start from `load`: a slip of the hand must not overwrite data."""
        if not self.name.endswith(".blr"):
            with _failing("read", self.name, "Choose another path."):
                data = self.place.read()
            if data and container.MARK not in data[-min(4096, len(data)) :].to_pybytes():
                raise CheckpointError(f"{self.name} exists and is not a checkpoint. Remove it or choose another path.")

    def save(self, model: Model) -> None:
        data = container.encode(model, unnamed=self.unnamed)
        with _failing("write", self.name, "Any earlier checkpoint is intact: make room or fix access, and run again."):
            self.place.write(data)
