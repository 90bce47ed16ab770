"""What happens between any two results of a run: progress, the checkpoint, and reasons to stop."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from streamblr.checkpoint import Writer
from streamblr.contents.files import Read
from streamblr.design.bad_rows import MOST_NAMED, MostlyBadError
from streamblr.design.filters import no_row_passes
from streamblr.design.named_summary import Skipped
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.ingest import restart
from streamblr.ingest.tasks import FileProgress
from streamblr.io.files import File
from streamblr.io.filesystem import is_same_stamp
from streamblr.ledger.rereading import Reader
from streamblr.model import Model

log = logging.getLogger("streamblr")

DEFAULT_INTERVAL = 10.0
# By default the interval stretches, so that saving takes at most this share of a run.
_SAVING_SHARE = 0.04
# Once this many rows are in, a run that skips most of them stops without reading on.
_ROWS_TO_JUDGE = 5_000_000
# A watched input is not called mostly bad before it has had so many bad rows.
_BAD_ROWS_TO_JUDGE = 100
# With so many, any input that is mostly bad so far is not read to its end.
_BAD_ROWS_TO_STOP_AT = 200_000
# A run that goes on names a few more bad rows after so many seconds.
_NAMING_SECONDS = 60.0

# Called with the rows so far, the bytes so far, and the bytes in all (0 where that is unknown).
OnProgress = Callable[[int, int, int], None]


class Stopped(Exception):
    """The run was asked to stop."""


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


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
    bad: int = 0
    dropped_files: int = 0
    dropped_rows: int = 0
    missing: Counter[str] = field(default_factory=Counter, compare=False, repr=False)  # skipped rows, by column

    def add(self, rows: int, skipped: Skipped) -> None:
        self.rows += rows
        self.skipped += skipped.rows
        self.missing.update(skipped.by_column)
        self.filtered += skipped.filtered
        self.bad += skipped.bad

    def __str__(self) -> str:
        def files(count: int) -> str:
            return counted(count, "file")

        parts = [f"Read {self.rows:,} new rows from {files(self.read)}"]
        if self.dropped_files:
            parts.append(f"took out {self.dropped_rows:,} rows of {files(self.dropped_files)} gone or replaced")
        if self.skipped:
            parts.append(f"skipped {self.skipped:,} rows with a missing value")
        if self.bad:
            parts.append(f"left out {counted(self.bad, 'bad row')}")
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
        counts: Counts,
        every: float | None,
        stop: threading.Event,
        on_progress: OnProgress | None,
    ) -> None:
        self.model, self._writer, self._every, self.stop, self._on_progress = model, writer, every, stop, on_progress
        self.counts = counts
        self.reading: FileProgress | None = None  # the input in progress
        self.current: File | None = None  # the file that an error belongs to
        self.reader: Reader | None = None
        self.bytes_done = self.bytes_due = 0
        self._owed = 0  # bytes that have yet to replace some that were taken out, before the model is worth saving
        self._said: set[str] = set()
        self.changed = False  # since the last save
        self.has_new_answer = False  # such as `deleted=`, which is worth a save only if the run is not refused
        self.may_save = True
        self.is_watching = False
        self._named: set[str] = set()  # bad rows, since `_naming_from`
        self._naming_from = time.monotonic()
        self._before = model.n_rows, model.n_skipped
        self._schedule(0.0)

    def _schedule(self, cost: float) -> None:
        interval = max(DEFAULT_INTERVAL, cost / _SAVING_SHARE) if self._every is None else self._every
        self._next_save = time.monotonic() + interval

    def check(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.info(message)

    @contextmanager
    def unsaved(self) -> Iterator[None]:
        before, self.may_save = self.may_save, False
        try:
            yield
        finally:
            self.may_save, self.reading = before, None

    @contextmanager
    def removing(self, size: int) -> Iterator[None]:
        """Around taking out files of this size."""
        rows, skipped = self.model.n_rows, self.model.n_skipped
        yield
        self._before = self._before[0] + self.model.n_rows - rows, self._before[1] + self.model.n_skipped - skipped
        self.changed, self._owed = True, self._owed + size

    def entered(self, size: int) -> None:
        self.changed, self._owed = True, max(0, self._owed - size)

    def caught_up(self) -> None:
        """Every source has been read."""
        self.model.contents.catch_up(self.reader)
        self._owed, self.changed, self.has_new_answer = 0, self.changed or self.has_new_answer, False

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
        # A window may have let go of rows that this run skipped.
        missing = (Counter(self.model.missing) | self.counts.missing) + (
            self.reading.progress.summary.skipped.by_column if self.reading else Counter()
        )
        causes = [f"{name!r} in {n:,}" for name, n in missing.most_common(8) if 20 * n >= max(missing.values())]
        raise DataError(
            f"{skipped:,} of {rows + skipped:,} rows lack a value: {', '.join(causes)}. Leave such columns "
            f"out with `features=`, or pass `allow_missing=True` to fit on the other {rows:,} rows."
        )

    def refuse_mostly_bad(self, name: str, bad: int, others: int, *, is_whole: bool = False) -> None:
        if bad > others and (is_whole or bad >= _BAD_ROWS_TO_JUDGE):
            raise MostlyBadError(
                f"{bad:,} of {bad + others:,} rows of {name} are bad, which is too many to leave out. Correct "
                f"what they have in common, or the options for reading them."
            )

    def name_bad_rows(self, rows: SteppedSummary) -> None:
        if rows.bad_rows and self.is_watching and time.monotonic() - self._naming_from > _NAMING_SECONDS:
            self._named, self._naming_from = set(), time.monotonic()
        for problem in rows.bad_rows:
            if len(self._named) < MOST_NAMED and problem not in self._named:
                self._named.add(problem)
                log.warning(f"Left out a bad row. {problem}")

    def admit(self, design: Design, name: str, sets: list[SteppedSummary], others: int) -> None:
        """Before an input's new rows enter the model. It has so many `others` that are not bad, old ones included."""
        for rows in sets:
            self.name_bad_rows(rows)
        self.refuse_mostly_bad(name, sum(rows.skipped.bad for rows in sets), others, is_whole=not self.is_watching)
        self.model.contents.require_no_leap(design, tuple(stretch for rows in sets for stretch in rows.stretches))

    def admit_file(self, design: Design, read: Read) -> None:
        entry, sets = read.entry, [rows for rows in (read.rows, read.last_line) if rows]
        self.admit(design, entry.path, sets, entry.rows + entry.skipped + entry.filtered)

    def refuse_all_filtered(self) -> None:
        """Such a filter is most likely mistyped, and a checkpoint would hold the next run to it."""
        model, files = self.model, self.counts.ruled_out
        if not model.n_rows and (model.n_filtered or files):
            self.may_save = False
            raise no_row_passes(str(model.settings.where), model.n_filtered, model.missing, files)

    def resumed(self, fresh: FileProgress) -> FileProgress:
        """The saved reading of the same file as it was then, or else the fresh one."""
        saved = self.model.ledger.unfinished
        same = (
            saved is not None and saved.path == fresh.progress.path and is_same_stamp(saved.stamp, fresh.progress.stamp)
        )
        return FileProgress(saved) if saved and same else fresh

    def drop_unfinished(self) -> None:
        self.changed |= self.model.ledger.unfinished is not None
        self.reading = self.model.ledger.unfinished = None

    def save(self, *, finished: bool = False) -> None:
        """Write the checkpoint, if there is anything new that may be kept. A restart waits until `finished`."""
        if publishing := finished and restart.is_staged(self.model):
            restart.finish(self.model)
            self.changed = True
        if (reading := self.reading) is not None:
            # After an unended last line a file can only be finished, since the cursor stays before that line.
            resumable = reading.last_line is None and bool(reading.progress.cursor)
            self.changed |= resumable or self.model.ledger.unfinished is not None
            self.model.ledger.unfinished = reading.progress if resumable else None
        started = time.monotonic()
        if self._writer and self.changed and self.may_save and not self._owed and not self._mostly_missing():
            self.model.contents.catch_up(self.reader)
            save = self._writer.stage if restart.is_staged(self.model) else self._writer.save
            save(self.model.to_checkpoint())
            self.changed = False
            if publishing:
                self._writer.drop_staged()
        self._schedule(time.monotonic() - started)

    @property
    def is_save_due(self) -> bool:
        return self.may_save and time.monotonic() >= self._next_save

    def report_progress(self) -> None:
        if self._on_progress:
            done = self.bytes_done + (self.reading.progress.hashed if self.reading else 0)
            self._on_progress(sum(self._totals()) - sum(self._before), done, self.bytes_due)

    def tick(self) -> None:
        self.report_progress()
        if sum(self._totals()) - sum(self._before) > _ROWS_TO_JUDGE:
            self.refuse_mostly_missing()
        if self.reading and (rows := self.reading.progress.summary).bad_rows:
            self.name_bad_rows(rows)
            if rows.skipped.bad > _BAD_ROWS_TO_STOP_AT:
                others = rows.rows + rows.skipped.rows + rows.skipped.filtered
                self.refuse_mostly_bad(self.reading.progress.path, rows.skipped.bad, others)
        if self.is_save_due:
            self.save()
        self.check()

    def idle(self) -> None:
        """With nothing to read, a cheap save delays nothing, so it need not wait for the default interval."""
        is_cheap = self._every is None and self._next_save - time.monotonic() <= DEFAULT_INTERVAL
        if is_cheap or restart.is_staged(self.model):
            self.save(finished=bool(self.model.n_rows))
        self.tick()
