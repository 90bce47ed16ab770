"""Entering a file that has been read into the model and the ledger, so that each row counts exactly once."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Container
from dataclasses import replace

from streamblr.errors import DataError
from streamblr.ingest import fingerprint
from streamblr.ingest.keeper import Keeper
from streamblr.ingest.tasks import Finish, Reader, Reading
from streamblr.tables.files import File, Unreadable, reading
from streamblr.tables.ledger import Entry, Tail
from streamblr.tables.tally import Tally

log = logging.getLogger("streamblr")

# A file that is known to grow counts as being written for this long after its last change.
QUIET_SECONDS = 60.0
_VERSIONS_KEPT = 16
_TWINS_NAMED = 20


def recently_changed(file: File) -> bool:
    return time.time() - file.modified < QUIET_SECONDS


class Books:
    """`read_on` reads the rest of a text file from a Reading's cursor."""

    def __init__(
        self, keeper: Keeper, reader: Reader, count_duplicates: bool, read_on: Callable[[File, Reading], Finish]
    ) -> None:
        self._keeper, self._reader, self._count_duplicates, self._read_on = keeper, reader, count_duplicates, read_on
        self._model, self._ledger, self.counts = keeper.model, keeper.model.ledger, keeper.counts

    def _add(self, tally: Tally, source: str) -> tuple[int, int]:
        rows, skipped = tally.rows, tally.skipped
        self._model.absorb(self._reader.design, tally, source)
        self.counts.rows += rows
        self.counts.skipped += skipped
        self._keeper.changed = True
        return rows, skipped

    def _twin(self, path: str, number: int) -> None:
        self.counts.twins += 1
        if self.counts.twins <= _TWINS_NAMED:
            original = self._ledger.entries[number].path
            log.warning(f"Skipped {path}: it has the same content as {original}. --count-duplicates would count it.")

    def _alias(self, file: File, number: int) -> None:
        if self._ledger.entries[number].path == file.path:
            self.counts.unchanged += 1
        else:
            self._twin(file.path, number)
        self._ledger.paths[file.path] = file.stamp, number
        self._keeper.changed = True

    def enter_stream(self, name: str, tally: Tally, digest: int | None, size: int) -> None:
        """A pipe, or a table in memory, which has no digest."""
        self._keeper.reading = None
        text = None if digest is None else fingerprint.finished(digest)
        if text and not self._count_duplicates and (twin := self._ledger.holding(text, ())) is not None:
            self._twin(name, twin)
            return
        rows, skipped = self._add(tally, name)
        self.counts.read += 1
        if text:
            self._ledger.record(Entry(name, text, size, (), rows, skipped), "")

    def _require_unchanged(self, file: File, digest: str, finish: Finish) -> None:
        with reading(file.path):
            stamp, size = file.now()
        if stamp != file.stamp and not (
            finish.plain and size >= file.size and fingerprint.digest(file, file.size) == digest
        ):
            raise Unreadable(
                f"{file.path} changed while it was read, so none of it was counted. Run again once it is complete."
            )

    def enter(self, file: File, result: Reading, finish: Finish) -> None:
        """A file at a new path, read from its start."""
        self._keeper.reading = None
        if self._ledger.unfinished is not None and self._ledger.unfinished.path == file.path:
            self._keeper.drop_unfinished()
        digest = fingerprint.finished(result.progress.digest)
        self._require_unchanged(file, digest, finish)
        if not self._count_duplicates:
            twin = self._ledger.holding(digest, file.partition)
            # Files without a row, such as fresh logs, are alike without being the same.
            if twin is not None and self._ledger.entries[twin].rows + self._ledger.entries[twin].skipped:
                self._alias(file, twin)
                return
            for number in self._ledger.starting_like(finish.probes):
                if self._continues(file, self._ledger.entries[number]):
                    log.warning(
                        f"{file.path} starts with all of {self._ledger.entries[number].path}, so only the rest counts."
                    )
                    self._grow(file, number, digest)
                    return
        rows, skipped = self._add(result.progress.tally, file.path)
        self.counts.read += 1
        self._record(file, Entry(file.path, digest, file.size, file.partition, rows, skipped), result, finish, None)

    def _record(self, file: File, entry: Entry, result: Reading, finish: Finish, replacing: int | None) -> None:
        if finish.grows:
            entry = replace(entry, end=result.progress.cursor or (0, 1), tail=result.tail, probes=finish.probes)
        self._ledger.record(entry, file.stamp, replacing)
        if result.tail in (Tail.CUT, Tail.WAITING):
            state = "is incomplete" if result.tail is Tail.CUT else "has no line end yet"
            log.warning(f"{file.path}: line {entry.end[1]} {state}, so it is left for a later run.")

    def _continues(self, file: File, entry: Entry) -> bool:
        fits = bool(entry.end) and entry.size <= file.size and entry.partition == file.partition
        return fits and fingerprint.digest(file, entry.size) == entry.digest

    def is_due(self, file: File, present: Container[str]) -> bool | None:
        """None for a file to read from its start; for a known one, whether it needs another look."""
        if (known := self._ledger.paths.get(file.path)) is None:
            return None
        stamp, entry = known[0], self._ledger.entries[known[1]]
        if self._count_duplicates and entry.path != file.path and entry.path in present and stamp == file.stamp:
            return None  # an earlier run skipped it as a copy
        return stamp != file.stamp or (
            entry.tail is Tail.WAITING and entry.path == file.path and not recently_changed(file)
        )

    def revisit(self, file: File) -> None:
        """A file at a known path that was touched, has grown, or has other content."""
        number = self._ledger.paths[file.path][1]
        entry, digest = self._ledger.entries[number], fingerprint.digest(file, file.size)
        same = number if digest == entry.digest else self._ledger.holding(digest, file.partition)
        if same is not None and not (digest == entry.digest and entry.tail is Tail.WAITING):
            self._alias(file, same)
        elif self._continues(file, entry):
            self._grow(file, number, digest)
        else:
            raise DataError(
                f"{file.path} has changed since its {entry.rows:,} rows were counted, and they cannot be taken "
                f"back. Restore it, fit everything again with --restart or, if it holds only new rows, rename it."
            )

    def _grow(self, file: File, number: int, digest: str) -> None:
        entry, design = self._ledger.entries[number], self._reader.design
        cursor, stale = entry.end, None
        if entry.tail is Tail.COUNTED:
            cursor, stale = self._after_counted_tail(file, entry)
        result = Reading.of(design, file.path, file.stamp, cursor, hashed=file.size)
        finish = self._read_on(file, result)
        self._require_unchanged(file, digest, finish)
        rows, skipped = (-stale.rows, -stale.skipped) if stale else (0, 0)
        added = self._add(result.progress.tally, file.path)
        if stale:
            self._model.retract(stale)
            self.counts.rows += rows
        self.counts.read += 1
        earlier = (
            (*entry.earlier, entry.digest)[-_VERSIONS_KEPT:] if entry.rows and digest != entry.digest else entry.earlier
        )
        rows, skipped = entry.rows + rows + added[0], entry.skipped + skipped + added[1]
        self._record(
            file,
            Entry(file.path, digest, file.size, file.partition, rows, skipped, earlier=earlier),
            result,
            finish,
            number,
        )

    def _after_counted_tail(self, file: File, entry: Entry) -> tuple[tuple[int, ...], Tally | None]:
        """Where to go on after a last line that counted without its line end, and its row if it was half of one."""
        design, table = self._reader.design, self._reader.open(file)
        if table.plain:
            with reading(file.path), file.open() as stream:
                stream.seek(entry.size)
                if stream.read(1) in b"\r\n":
                    return (entry.size, entry.end[1]), None
        if design.settings.forgetting:
            raise DataError(
                f"{file.path}: line {entry.end[1]} was counted as the last row and has since become longer. "
                f"Under forgetting it cannot be taken back, so fit again with --restart."
            )
        units = self._reader.open(replace(file, size=entry.size)).units(design.columns, design.chunk_rows, entry.end)
        return entry.end, Tally.of(design, (chunk for unit in units for chunk in unit.chunks()))
