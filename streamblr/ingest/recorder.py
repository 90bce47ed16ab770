"""Entering a file that has been read into the model and the ledger, so that each row counts exactly once."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container
from dataclasses import replace

from streamblr.design.named_summary import NamedSummary
from streamblr.errors import DataError
from streamblr.ingest.checkpointer import Checkpointer
from streamblr.ingest.tasks import FileEnd, FileProgress, TaskPlanner
from streamblr.io.files import File
from streamblr.io.tail import Tail
from streamblr.io.unreadable import Unreadable, reading
from streamblr.ledger import fingerprint, matching
from streamblr.ledger.entries import Entry
from streamblr.ledger.matching import Match

log = logging.getLogger("streamblr")

_VERSIONS_KEPT = 16
_DUPLICATES_NAMED = 20
_TAILS = {
    Tail.CUT: "is incomplete, so it is left for a later run",
    Tail.WAITING: "has no line end and may still be being written, so it is left for a later run",
    Tail.COUNTED: "has no line end. It counts, and a later run will correct it if it becomes longer",
}


def _entry(file: File, digest: str, result: FileProgress, finish: FileEnd) -> Entry:
    summary = result.progress.summary
    entry = Entry(file.path, digest, file.size, file.partition, summary.rows, summary.skipped.rows, file.inode)
    if not finish.grows:
        return entry
    end = result.progress.cursor or (0, 1)
    return replace(entry, end=end, length=max(result.length, end[0]), tail=result.tail, probes=finish.probes)


def _with_version(entry: Entry, digest: str) -> tuple[str, ...]:
    return (*entry.earlier, digest)[-_VERSIONS_KEPT:]


class Recorder:
    """`read_on` reads the rest of a text file from a FileProgress's cursor."""

    def __init__(
        self,
        checkpointer: Checkpointer,
        reader: TaskPlanner,
        count_duplicates: bool,
        read_on: Callable[[File, FileProgress], FileEnd],
    ) -> None:
        self._checkpointer, self._reader, self._count_duplicates, self._read_on = (
            checkpointer,
            reader,
            count_duplicates,
            read_on,
        )
        self._model, self._ledger, self._counts = checkpointer.model, checkpointer.model.ledger, checkpointer.counts

    def _add(self, summary: NamedSummary, source: str, replacing: NamedSummary | None = None) -> None:
        rows, skipped = summary.rows, summary.skipped.rows
        self._model.absorb(self._reader.design, summary, source, replacing)
        self._counts.read += 1
        self._counts.rows += rows
        self._counts.skipped += skipped
        self._counts.filtered += summary.skipped.filtered
        self._checkpointer.changed = True

    def _record(self, file: File, entry: Entry, replacing: int | None = None) -> None:
        if replacing is not None and matching.has_moved(self._ledger, before := self._ledger.entries[replacing], file):
            self._ledger.release(before.path, replacing)
        self._ledger.record(entry, file.stamp, replacing)
        self._checkpointer.changed = True

    def _note_tail(self, file: File, entry: Entry) -> None:
        if entry.tail in _TAILS and (entry.tail is not Tail.COUNTED or file.recently_changed):
            log.warning(f"{file.path}: line {entry.end[1]} {_TAILS[entry.tail]}.")

    def _skip_duplicate(self, path: str, original: str, how: str = "has the same content as") -> None:
        self._counts.duplicates += 1
        if self._counts.duplicates <= _DUPLICATES_NAMED:
            log.warning(f"Skipped {path}: it {how} {original}. A true twin counts with `count_duplicates=True`.")

    def _alias(self, file: File, digest: str, number: int) -> None:
        entry = self._ledger.entries[number]
        if digest not in entry.digests:
            self._skip_duplicate(file.path, entry.path, "holds only rows of")
            self._ledger.replace(number, replace(entry, earlier=_with_version(entry, digest)))
        elif entry.path != file.path:
            self._skip_duplicate(file.path, entry.path)
        else:
            self._counts.unchanged += 1
        if digest == entry.digest and (entry.path == file.path or matching.has_moved(self._ledger, entry, file)):
            self._record(file, replace(entry, path=file.path, partition=file.partition, inode=file.inode), number)
        self._ledger.paths[file.path] = file.stamp, number
        self._checkpointer.changed = True

    def enter_stream(self, name: str, summary: NamedSummary, digest: int | None, size: int) -> None:
        """A pipe, or a table in memory, which has no digest."""
        self._checkpointer.reading = None
        entry = Entry(name, fingerprint.finished(digest or 0), size, (), summary.rows, summary.skipped.rows)
        if digest is not None and not self._count_duplicates and (duplicates := self._ledger.holding(entry.digest)):
            self._skip_duplicate(name, self._ledger.entries[duplicates[0]].path)
            return
        self._add(summary, name)
        if digest is not None:
            self._ledger.record(entry, "")

    def _close(self, file: File, digest: str, finish: FileEnd) -> None:
        """The file is read, and must still be what was hashed."""
        self._checkpointer.reading = None
        if self._ledger.unfinished is not None and self._ledger.unfinished.path == file.path:
            self._checkpointer.drop_unfinished()
        with reading(file.path):
            stamp, size = file.now()
        only_grew = finish.plain and size >= file.size
        if stamp != file.stamp and not (only_grew and fingerprint.digests(file, file.size)[0] == digest):
            raise Unreadable(
                f"{file.path} changed while it was read, so none of it was counted. Run again once it is complete."
            )

    def enter(self, file: File, result: FileProgress, finish: FileEnd) -> None:
        """A file at a new path, read from its start."""
        entry = _entry(file, fingerprint.finished(result.progress.digest), result, finish)
        self._close(file, entry.digest, finish)
        match matching.find_match(self._ledger, self._reader.design, file, entry, self._count_duplicates):
            case Match.DUPLICATE, number:
                self._alias(file, entry.digest, number)
            case Match.GROWN, number:
                log.warning(
                    f"{file.path} starts with all of {self._ledger.entries[number].path}, so only the rest counts."
                )
                self._grow(file, number, entry.digest)
            case _:
                self._add(result.progress.summary, file.path)
                self._record(file, entry)
                self._note_tail(file, entry)

    def is_due(self, file: File, present: Container[str]) -> bool | None:
        """None for a file to read from its start; for a known one, whether it needs another look."""
        if (known := self._ledger.paths.get(file.path)) is None:
            return None
        stamp, entry = known[0], self._ledger.entries[known[1]]
        if self._count_duplicates and entry.path != file.path and entry.path in present and stamp == file.stamp:
            return None  # an earlier run skipped it as a copy
        waited = entry.tail is Tail.WAITING and entry.path == file.path and not file.recently_changed
        return stamp != file.stamp or waited

    def revisit(self, file: File, unread: Container[int]) -> bool:
        """A file at a known path that was touched, has grown, or has other content.

        False if the path's old file has moved, perhaps to one of the `unread` inodes, as when a log is rotated.
        The path is then free once that file has been entered.
        """
        if file.path not in self._ledger.paths:
            return False
        number = self._ledger.paths[file.path][1]
        entry = self._ledger.entries[number]
        start, digest = fingerprint.digests(file, min(entry.size, file.size), file.size)
        same = [number] if digest in entry.digests else self._ledger.holding(digest)
        if entry.inode != file.inode and entry.inode in unread and not same:
            return False
        if same and not (digest == entry.digest and entry.tail is Tail.WAITING):
            self._alias(file, digest, same[0])
        elif entry.end and start == entry.digest:
            self._grow(file, number, digest)
        elif matching.is_start_of(file, digest, entry):
            self._alias(file, digest, number)
        else:
            raise DataError(
                f"{file.path} has changed since its {entry.rows:,} rows were counted, and they cannot be taken "
                f"back. Restore it, fit everything again with `restart=True` or, if it holds only new rows, rename it."
            )
        return True

    def _grow(self, file: File, number: int, digest: str) -> None:
        before = self._ledger.entries[number]
        cursor, stale = self._after_counted_tail(file, before) if before.tail is Tail.COUNTED else (before.end, None)
        # The mark keeps this reading apart from one of the same file from its start.
        result = self._checkpointer.resumed(
            FileProgress.of(self._reader.design, file.path, f"{file.stamp}+", cursor, file.size)
        )
        self._checkpointer.reading = result
        finish = self._read_on(file, result)
        self._close(file, digest, finish)
        entry = _entry(file, digest, result, finish)
        rows, skipped = before.rows + entry.rows, before.skipped + entry.skipped
        self._add(result.progress.summary, file.path, stale)
        if stale:
            rows, skipped = rows - stale.rows, skipped - stale.skipped.rows
            self._counts.rows -= stale.rows
        earlier = _with_version(before, before.digest) if before.rows and digest != before.digest else before.earlier
        self._record(file, replace(entry, rows=rows, skipped=skipped, earlier=earlier), number)
        self._note_tail(file, entry)

    def _after_counted_tail(self, file: File, entry: Entry) -> tuple[tuple[int, ...], NamedSummary | None]:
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
                f"Under forgetting it cannot be taken back, so fit again with `restart=True`."
            )
        table.stop = entry.length
        units = table.units(design.columns, design.chunk_rows, entry.end)
        return entry.end, NamedSummary.of(design, (chunk for unit in units for chunk in unit.chunks()))
