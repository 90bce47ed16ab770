"""Ingesting files as they land, until asked to stop."""

from __future__ import annotations

import time
from collections.abc import Callable

from streamblr.errors import DataError
from streamblr.ingest.pipeline import Pipeline
from streamblr.ingest.recorder import log
from streamblr.io.files import File
from streamblr.io.unreadable import Unreadable

_POLL_SECONDS = 0.5
# A file is tried once it has been still for this long, or has kept changing for the second, as a log does.
_STILL_SECONDS, _PATIENCE_SECONDS = 1.0, 5.0


def watch(pipeline: Pipeline, list_files: Callable[[], list[File]]) -> None:
    checkpointer = pipeline.checkpointer
    noticed: dict[str, float] = {}  # when each changing file was first passed over
    failed: dict[str, tuple[str, bool]] = {}  # the stamp at which a file failed, and whether it can only be waited for

    def is_ready(file: File) -> bool:
        stamp, incomplete = failed.get(file.path, ("", False))
        if stamp == file.stamp and (incomplete or file.recently_changed):
            return False
        now = time.time()
        if now - file.modified < _STILL_SECONDS and now - noticed.setdefault(file.path, now) < _PATIENCE_SECONDS:
            return False
        noticed.pop(file.path, None)
        return True

    while True:
        started = time.monotonic()
        try:
            files = list_files()
        except Unreadable as error:
            log.warning(f"Waiting: {error}")
            files = []
        listing = time.monotonic() - started
        try:
            pipeline.read(list(filter(is_ready, files)))
        except DataError as error:
            file = pipeline.current
            if (
                file is None
                or not checkpointer.may_save
                or not (isinstance(error, Unreadable) or file.recently_changed)
            ):
                raise
            if file.path not in failed:
                log.warning(f"Waiting for {file.path}, which may still be being written. So far: {error}")
            failed[file.path] = file.stamp, isinstance(error, Unreadable) and not file.remote
            continue
        checkpointer.refuse_mostly_missing()
        checkpointer.idle()
        checkpointer.stop.wait(max(_POLL_SECONDS, 4 * listing))
        checkpointer.check()
