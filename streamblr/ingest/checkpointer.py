"""What happens between any two results of a run: progress, the checkpoint, and reasons to stop."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from streamblr.checkpoint import Writer
from streamblr.design.filters import no_row_passes
from streamblr.errors import DataError
from streamblr.ingest.tasks import FileProgress
from streamblr.io.tail import Tail
from streamblr.model import Model

DEFAULT_INTERVAL = 10.0
# By default the interval stretches, so that saving takes at most this share of a run.
_SAVING_SHARE = 0.04
# Once this many rows are in, a run that skips most of them stops without reading on.
_ROWS_TO_JUDGE = 5_000_000

# Called with the rows so far, the bytes so far, and the bytes in all (0 where that is unknown).
OnProgress = Callable[[int, int, int], None]


class Stopped(Exception):
    """The run was asked to stop."""


@dataclass
class Counts:
    """What a run has entered in the model: files, then rows."""

    read: int = 0
    unchanged: int = 0
    duplicates: int = 0
    ruled_out: int = 0  # by the filter, from their folders' names
    rows: int = 0
    skipped: int = 0
    filtered: int = 0

    def __str__(self) -> str:
        def files(count: int) -> str:
            return "1 file" if count == 1 else f"{count:,} files"

        parts = [f"Read {self.rows:,} new rows from {files(self.read)}"]
        if self.skipped:
            parts.append(f"skipped {self.skipped:,} rows with a missing value")
        if self.filtered:
            parts.append(f"filtered out {self.filtered:,} rows")
        if self.ruled_out:
            parts.append(f"passed over {files(self.ruled_out)} in folders that cannot match the filter")
        if self.unchanged:
            parts.append(f"{files(self.unchanged)} had been read before")
        if self.duplicates:
            parts.append(f"{files(self.duplicates)} had been read under another name")
        return "; ".join(parts) + "."


class Checkpointer:
    def __init__(
        self,
        model: Model,
        writer: Writer | None,
        every: float | None,
        stop: threading.Event,
        on_progress: OnProgress | None,
    ) -> None:
        self.model, self._writer, self._every, self.stop, self._on_progress = model, writer, every, stop, on_progress
        self.counts = Counts()
        self.reading: FileProgress | None = None  # the input in progress
        self.bytes_done = self.bytes_due = 0
        self.changed = False  # since the last save
        self.may_save = True
        self._before = model.n_rows, model.n_skipped
        self._schedule(0.0)

    def _schedule(self, cost: float) -> None:
        interval = max(DEFAULT_INTERVAL, cost / _SAVING_SHARE) if self._every is None else self._every
        self._next_save = time.monotonic() + interval

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def _totals(self) -> tuple[int, int]:
        """The rows used and skipped, in the model and so far in the input in progress."""
        rows, skipped = self._before[0] + self.counts.rows, self._before[1] + self.counts.skipped
        if self.reading is None:
            return rows, skipped
        return rows + self.reading.progress.summary.rows, skipped + self.reading.progress.summary.skipped.rows

    def _mostly_missing(self) -> bool:
        rows, skipped = self._totals()
        return skipped > rows and not self.model.ledger.options.get("allow_missing")

    def refuse_mostly_missing(self) -> None:
        if not self._mostly_missing():
            return
        self.may_save = False
        rows, skipped = self._totals()
        missing = Counter(self.model.missing) + (
            self.reading.progress.summary.skipped.by_column if self.reading else Counter()
        )
        causes = [f"{name!r} in {n:,}" for name, n in missing.most_common(8) if 20 * n >= max(missing.values())]
        raise DataError(
            f"{skipped:,} of {rows + skipped:,} rows lack a value: {', '.join(causes)}. Leave such columns "
            f"out with `features=`, or pass `allow_missing=True` to fit on the other {rows:,} rows."
        )

    def refuse_all_filtered(self) -> None:
        """Such a filter is most likely mistyped, and a checkpoint would hold the next run to it."""
        model, files = self.model, self.counts.ruled_out
        if not model.n_rows and (model.n_filtered or files):
            self.may_save = False
            raise no_row_passes(str(model.settings.where), model.n_filtered, model.missing, files)

    def resumed(self, fresh: FileProgress) -> FileProgress:
        """The saved reading of the same file as it was then, or else the fresh one."""
        saved = self.model.ledger.unfinished
        same = saved is not None and (saved.path, saved.stamp) == (fresh.progress.path, fresh.progress.stamp)
        return FileProgress(saved) if saved and same else fresh

    def drop_unfinished(self) -> None:
        self.changed |= self.model.ledger.unfinished is not None
        self.reading = self.model.ledger.unfinished = None

    def save(self) -> None:
        """Write the checkpoint, if there is anything new that may be kept."""
        if (reading := self.reading) is not None:
            # After an unended last line a file can only be finished, since the cursor stays before that line.
            resumable = reading.tail is Tail.NONE and bool(reading.progress.cursor)
            self.changed |= resumable or self.model.ledger.unfinished is not None
            self.model.ledger.unfinished = reading.progress if resumable else None
        started = time.monotonic()
        if self._writer is not None and self.changed and self.may_save and not self._mostly_missing():
            self._writer.save(self.model.to_checkpoint())
            self.changed = False
        self._schedule(time.monotonic() - started)

    def tick(self) -> None:
        rows, skipped = self._totals()
        if self._on_progress:
            done = self.bytes_done + (self.reading.progress.hashed if self.reading else 0)
            self._on_progress(rows + skipped - sum(self._before), done, self.bytes_due)
        if rows + skipped - sum(self._before) > _ROWS_TO_JUDGE:
            self.refuse_mostly_missing()
        if self.may_save and time.monotonic() >= self._next_save:
            self.save()
        self.check()

    def idle(self) -> None:
        """With nothing to read, a cheap save delays nothing, so it need not wait for the default interval."""
        if self._every is None and self._next_save - time.monotonic() <= DEFAULT_INTERVAL:
            self.save()
        self.tick()
