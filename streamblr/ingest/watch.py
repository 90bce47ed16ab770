"""Ingesting files as they land, until asked to stop."""

from __future__ import annotations

import time
from collections.abc import Callable

from streamblr.design.bad_rows import BadRowError, MostlyBadError, UnendedRowError
from streamblr.design.future import FutureTimeError
from streamblr.errors import DataError
from streamblr.ingest.pipeline import Pipeline
from streamblr.ingest.recorder import log
from streamblr.io.files import File
from streamblr.io.sources import Found
from streamblr.io.unreadable import Unreadable

_POLL_SECONDS = 0.5
# A file is tried once it has been still for this long, or has kept changing for the second, as a log does.
_STILL_SECONDS, _PATIENCE_SECONDS = 1.0, 5.0
# A file that fails within this time of its last change is tried again, and does not end the run.
_WRITING_SECONDS = 60.0


def _may_be_unfinished(file: File) -> bool:
    return time.time() - file.modified < _WRITING_SECONDS


def _is_beyond_mending(error: DataError) -> bool:
    """Whether the fault is in whole rows, which no further writing changes."""
    return isinstance(error, BadRowError | FutureTimeError | MostlyBadError) and not isinstance(error, UnendedRowError)


def watch(pipeline: Pipeline, find: Callable[[], tuple[Found, list[File]]]) -> None:
    checkpointer = pipeline.checkpointer
    noticed: dict[str, float] = {}  # when each changing file was first passed over
    failed: dict[str, tuple[str, bool]] = {}  # the stamp at which a file failed, and whether it can only be waited for
    reported: dict[str, str] = {}  # each file's latest error

    def is_ready(file: File) -> bool:
        stamp, incomplete = failed.get(file.path, ("", False))
        if stamp == file.stamp and (incomplete or _may_be_unfinished(file)):
            return False
        now = time.time()
        if now - file.modified < _STILL_SECONDS and now - noticed.setdefault(file.path, now) < _PATIENCE_SECONDS:
            return False
        noticed.pop(file.path, None)
        return True

    listed, last_read = set(checkpointer.model.ledger.paths), time.monotonic()
    while True:
        started = time.monotonic()
        try:
            found, files = find()
        except Unreadable as error:
            log.warning(f"Waiting: {error}")
            found, files = Found(), []
        listing = time.monotonic() - started
        ready = list(filter(is_ready, files))
        waiting = {file.path for file in files}.difference(file.path for file in ready)
        # Files that have left may be turning into others, as in a compaction, so those are given time to land.
        is_rewriting = waiting - failed.keys() and not listed <= {file.path for file in files}
        try:
            if not is_rewriting or time.monotonic() - last_read > 2 * _PATIENCE_SECONDS:
                listed, last_read = {file.path for file in files}, time.monotonic()
                pipeline.read(found, ready, waiting)
        except DataError as error:
            file = checkpointer.current
            if (
                file is None
                or not checkpointer.may_save
                or _is_beyond_mending(error)
                or not (isinstance(error, Unreadable) or _may_be_unfinished(file))
            ):
                raise
            if reported.get(file.path) != str(error):
                reported[file.path] = str(error)
                log.warning(f"Waiting for {file.path}, which may still be being written. So far: {error}")
            failed[file.path] = file.stamp, isinstance(error, Unreadable) and not file.remote
            continue
        checkpointer.refuse_mostly_missing()
        checkpointer.idle()
        checkpointer.stop.wait(max(_POLL_SECONDS, 4 * listing))
        checkpointer.check()
