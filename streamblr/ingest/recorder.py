"""Entering each file into the model and the ledger, so that each row counts exactly once."""

from __future__ import annotations

import logging
from dataclasses import replace

from streamblr.contents import files
from streamblr.contents.files import Read, Renaming
from streamblr.design.named_summary import Skipped
from streamblr.design.steps import SteppedSummary
from streamblr.ingest.checkpointer import Checkpointer
from streamblr.ingest.reading import Readers
from streamblr.io.digests import Running, finished
from streamblr.io.files import File
from streamblr.io.tail import Tail
from streamblr.io.unreadable import reading
from streamblr.ledger.entries import Entry
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Classifier, Finding, Status

log = logging.getLogger("streamblr")

_VERSIONS_KEPT = 16
_DUPLICATES_NAMED = 20
_HOW = {
    Status.COUNTED: "has the same content as",
    Status.REWRITTEN: "has the same rows as",
    Status.OLDER: "holds only rows of",
}


def _with_versions(entry: Entry, digests: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*entry.earlier, *digests)))[-_VERSIONS_KEPT:]


class Recorder:
    def __init__(self, checkpointer: Checkpointer, classifier: Classifier, readers: Readers) -> None:
        self._checkpointer, self._classifier, self._readers = checkpointer, classifier, readers
        self._contents, self._counts = checkpointer.model.contents, checkpointer.counts
        self._ledger, self._design = classifier.ledger, classifier.reader.design

    def _add(self, read: Read, growing: int | None = None) -> None:
        sets = [(rows.rows, rows.skipped) for rows in (read.rows, read.last_line) if rows]
        self._checkpointer.admit_file(self._design, read)
        files.add(self._contents, self._design, read, growing)
        for rows, skipped in sets:
            self._counts.add(rows, skipped)
        self._counts.read += 1
        self._checkpointer.entered(read.entry.size)
        if read.entry.tail is Tail.CUT:
            log.warning(f"{read.entry.path}: line {read.entry.end[1]} is incomplete, so it is left for a later run.")

    def _skip_duplicate(self, path: str, original: str, status: Status) -> None:
        self._counts.duplicates += 1
        if self._counts.duplicates <= _DUPLICATES_NAMED:
            log.warning(
                f"Skipped {path}: it {_HOW[status]} {original}. A true twin counts with `count_duplicates=True`."
            )

    def note_move(self, before: str, after: str) -> None:
        self._counts.duplicates += 1
        if self._counts.duplicates <= _DUPLICATES_NAMED:
            log.warning(f"{after} was counted as {before}, and its rows count once.")

    def enter_table(self, name: str, rows: SteppedSummary) -> None:
        """A table in memory has no digest, and always counts."""
        count, skipped = rows.rows, rows.skipped
        self._contents.catch_up(self._classifier.reader)
        self._checkpointer.admit(self._design, name, [rows], count + skipped.rows + skipped.filtered)
        self._contents.absorb(self._design, rows, name)
        self._counts.add(count, skipped)
        self._counts.read += 1
        self._checkpointer.entered(0)

    def enter_pipe(self, name: str, rows: SteppedSummary, seen: Running) -> None:
        counts = rows.rows, rows.skipped.rows, rows.skipped.filtered
        entry = Entry(name, finished(seen.total), seen.size, (), *counts, piped=True)
        status, number = self._classifier.classify(Fingerprint.of_entry(entry, None))
        if status in _HOW:
            self._skip_duplicate(name, self._ledger.numbered[number].path, status)
        else:
            self._add(Read(entry, "", rows))

    def enter(self, file: File, read: Read) -> None:
        """A file that has been read from its start."""
        found = Fingerprint.of_entry(read.entry, file)
        status, number = finding = self._classifier.classify(found)
        if status in (Status.NEW, Status.CHANGED):
            self._add(read)
        elif status is Status.REWRITTEN and self._has_left(number, file):
            self._skip_duplicate(file.path, self._ledger.numbered[number].path, status)
            files.rename(self._contents, self._classifier.reader, [Renaming([number], [read])])
            self._checkpointer.changed = True
        else:
            self._follow(file, found, finding)

    def revisit(self, file: File, found: Fingerprint) -> bool:
        """A file that its bytes should identify. False if it has to be read from its start after all."""
        finding = self._classifier.classify(found)
        if finding.status in (Status.NEW, Status.CHANGED):
            return False
        self._follow(file, found, finding)
        return True

    def _has_left(self, number: int, file: File) -> bool:
        """Whether the entry's own path no longer holds it, so that this file's takes its place."""
        entry = self._ledger.numbered[number]
        return entry.path == file.path or self._classifier.has_left(number, file.path)

    def _follow(self, file: File, found: Fingerprint, finding: Finding) -> None:
        (status, number), ledger = finding, self._ledger
        entry, self._checkpointer.changed = ledger.numbered[number], True
        if status is Status.GROWN and entry.path != file.path:
            log.warning(f"{file.path} starts with all of {entry.path}, so only the rest counts.")
        # A line that was left for later may be whole under other options, or under an earlier release's rule.
        if status is Status.GROWN or (status is Status.COUNTED and entry.tail is Tail.CUT and entry.path == file.path):
            self._grow(file, found, number)
            return
        if entry.path != file.path:
            self._skip_duplicate(file.path, entry.path, status)
        if status is Status.OLDER:
            ledger.put(replace(entry, earlier=_with_versions(entry, (found.digest,))), number)
        elif status is Status.COUNTED and self._has_left(number, file):
            ledger.release(entry.path, number)
            ledger.put(found.in_place_of(entry), number)
        ledger.paths[file.path] = file.stamp, number

    def _grow(self, file: File, found: Fingerprint, number: int) -> None:
        reader = self._classifier.reader
        if self._ledger.numbered[number].tail is Tail.COUNTED:
            stands = self._ends_a_line(file, self._ledger.numbered[number])
            row = files.settle_last_line(self._contents, reader, number, file, stands=stands)
            self._counts.add(-row.rows, Skipped() - row.skipped)
        before = self._ledger.numbered[number]
        read = self._readers.read_on(file, found.digest, before.end)
        new, versions = read.entry, before.digests if before.rows and before.digest != found.digest else ()
        entry = replace(
            new,
            rows=before.rows + new.rows,
            skipped=before.skipped + new.skipped,
            filtered=before.filtered + new.filtered,
            row_digest=before.row_digest and new.row_digest and before.row_digest.plus(new.row_digest),
            earlier=_with_versions(before, versions),
        )
        if before.path != file.path and self._classifier.has_left(number, file.path):
            self._ledger.release(before.path, number)
        self._add(read._replace(entry=entry), number)

    def _ends_a_line(self, file: File, entry: Entry) -> bool:
        """Whether the first byte after the entry's text is a line end."""
        if not self._classifier.reader.open(file).plain:
            return False
        with reading(file.path), file.open() as stream:
            stream.seek(entry.length)
            return stream.read(1) in (b"\r", b"\n")
