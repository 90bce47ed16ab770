"""A model that follows a checkpoint which others write. It takes no lock and writes nothing."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress

from streamblr.checkpoint.places import place_of
from streamblr.checkpoint.reader import failing, read_for_replica
from streamblr.errors import CheckpointError
from streamblr.model import Model
from streamblr.server.child import is_large
from streamblr.server.columns import warmed

log = logging.getLogger("streamblr")

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 5.0  # for a file that could not be loaded and has not changed, since the cause may lie elsewhere


class Replica:
    """It starts by loading the checkpoint, unless it is given a `model` to serve until `refresh` has."""

    model: Model

    def __init__(self, path: str, model: Model | None = None) -> None:
        self.path, self.loads, self.failures = path, 0, 0
        self._version: str | None = None
        self._size = 0
        self._failed: tuple[str | None, float] | None = None  # a version, and when to try it again
        self._doubt: str | None = None
        self._stopping = asyncio.Event()
        if model is None:
            self._load(self._current_version())
        else:
            self.model = model

    def _current_version(self) -> str | None:
        place = place_of(self.path)  # each time, because a symbolic link may have been pointed elsewhere
        with failing("read", place.name, "Check the path and its permissions."):
            return place.version()

    def _load(self, version: str | None) -> None:
        stored, doubt = read_for_replica(place_of(self.path))
        self.model = warmed(Model.from_checkpoint(stored))
        self._version, self._size, self._failed = version, stored.size, None
        if doubt != self._doubt and self.is_on_disk():  # otherwise its server has just folded again
            self._doubt = doubt
            if doubt is not None:
                log.warning(doubt)

    def refresh(self) -> None:
        """Load the checkpoint if it has changed. If that fails, the model stays as it is."""
        version = None
        try:
            version = self._current_version()
            if self._failed is not None and version == self._failed[0] and time.monotonic() < self._failed[1]:
                return
            if version is None or version != self._version:
                self._load(version)
                self.loads += 1
        except Exception as error:  # whatever is wrong with the new file, the old model can still answer
            if self._failed is None or version != self._failed[0]:
                self.failures += 1
                log.warning(f"Still serving the last good model. {str(error) or repr(error)}")
            self._failed = version, time.monotonic() + _RETRY_SECONDS

    @property
    def is_large(self) -> bool:
        return is_large(self.model, self._size)

    def is_on_disk(self) -> bool:
        """Whether loading the checkpoint would give the model that is being served."""
        try:
            return self._version is not None and self._current_version() == self._version
        except CheckpointError:
            return False

    def stop(self) -> None:
        self._stopping.set()

    async def run(self) -> None:
        while not self._stopping.is_set():
            await asyncio.to_thread(self.refresh)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), _POLL_SECONDS)
