"""Finding a counted file again, and reading its rows as they were counted."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from streamblr.design.row_digest import RowDigest
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.opening import open_table
from streamblr.io.sources import file_at
from streamblr.io.table import Table, Unit
from streamblr.io.tail import Tail
from streamblr.io.uris import is_remote
from streamblr.ledger.entries import Entry, Ledger
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.runtime.threads import thread_map


class Counted(NamedTuple):
    """A member of a part: a file's rows, or only its unended last line."""

    entry: Entry
    file: File
    is_last_line: bool = False


@dataclass(frozen=True)
class Reader:
    """How a model reads files. `query` is that of the URIs in use, which a ledger does not store."""

    design: Design
    text_options: Mapping[str, Any] = field(default_factory=dict)
    threads: int | None = None
    query: str = ""

    def open(self, source: object) -> Table:
        return open_table(source, self.text_options, list(self.design.columns))

    def units(self, table: Table, cursor: tuple[int, ...] = ()) -> Iterator[Unit]:
        return table.units(self.design.columns, self.design.chunk_rows, cursor, self.design.filter)

    def file_of(self, entry: Entry, path: str | None = None) -> File | None:
        """Whatever is at the entry's path, or at another, to be read as the entry was."""
        path = path or entry.path
        if entry.piped or (file := file_at(path, self.query if is_remote(path) else "")) is None:
            return None
        return replace(file, partition=entry.partition, in_table=entry.in_table)

    def locate(self, ledger: Ledger, number: int) -> File | None:
        """A file that holds the entry's bytes or, if they are text, starts with them."""
        entry = ledger.numbered[number]

        def holds(file: File) -> bool:
            if entry.end and (found := Fingerprint(file)).is_text and starts_with(found, entry):
                return True
            return file.size == entry.size and Fingerprint(file).digest == entry.digest

        own = self.file_of(entry)
        if own and ((ledger.has_unchanged(own) and ledger.number_at(own.path) == number) or holds(own)):
            return own
        copies = (self.file_of(entry, path) for path, held in ledger.copies() if held == number)
        return next(filter(holds, filter(None, copies)), None)

    def _units_of(self, counted: Counted) -> Iterator[Unit]:
        entry, table = counted.entry, self.open(counted.file)
        if entry.end:
            table.stop = entry.length if counted.is_last_line else entry.end[0]
        units = self.units(table, entry.end if counted.is_last_line else ())
        return (unit for unit in units if unit.tail is not Tail.CUT)

    def reread(self, members: Sequence[Counted]) -> Iterator[SteppedSummary]:
        """The rows of each, in turn."""

        def tasks() -> Iterator[tuple[int, Unit | None]]:
            for i, counted in enumerate(members):
                yield i, None
                yield from ((i, unit) for unit in self._units_of(counted))

        def summarise(task: tuple[int, Unit | None]) -> tuple[int, SteppedSummary]:
            return task[0], SteppedSummary.of(self.design, task[1].chunks() if task[1] else (), digest=True)

        for i, results in groupby(thread_map(summarise, tasks(), self.threads), itemgetter(0)):
            total = SteppedSummary()
            for _, rows in results:
                total.absorb(self.design, rows, members[i].file.path)
            _require_same_rows(members[i], total)
            yield total

    def row_digest(self, file: File) -> RowDigest | None:
        """Of a file as it is now."""
        return next(self.reread([Counted(Entry(file.path, "", file.size, (), -1, 0), file)])).digest


def _require_same_rows(counted: Counted, rows: SteppedSummary) -> None:
    entry = counted.entry
    if counted.is_last_line or entry.rows < 0:
        return
    if entry.tail is Tail.COUNTED:
        same = entry.rows - 1 <= rows.rows <= entry.rows
    else:
        same = rows.rows == entry.rows and (
            entry.row_digest is None or entry.row_digest.agrees(rows.digest or RowDigest())
        )
    if not same:
        raise DataError(
            f"{counted.file.path} has to be read again, and no longer gives the {entry.rows:,} rows that were counted. "
            f"It has just changed, or the options for reading it have. Take it out too with `remove()`, or fit "
            f"everything again with `restart=True`."
        )


def starts_with(found: Fingerprint, entry: Entry) -> bool:
    """Whether a text starts with all of an entry's."""
    if found.file is None:
        return not set(entry.digests).isdisjoint(found.earlier)
    digest, size = entry.text or (entry.digest, entry.size)
    if digest:
        return found.text_up_to(size) == (digest, size)
    # Format 1 has no digest of a packed file's text, but the file may have grown by whole streams.
    return entry.size <= found.size and found.digest_of_bytes(entry.size) == entry.digest
