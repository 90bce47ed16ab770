"""The work on one file, cut into tasks whose results depend on nothing but the file and the design."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from streamblr.design.bad_rows import BadRowError, UnendedRowError
from streamblr.design.chunks import Chunk
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.io.digests import LEAF, partial_digest
from streamblr.io.files import File
from streamblr.io.table import Cursor, Table, Unit
from streamblr.io.tail import Tail
from streamblr.io.unreadable import NotData, reading
from streamblr.ledger.entries import Unfinished
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.rereading import Reader

# Raises to interrupt a task.
Check = Callable[[], None]

# A file up to this size is fetched once, whole, and is one task.
SMALL_FILE = 4 << 20
# A remote unit up to this size is fetched in one request. A larger one, anywhere, is hashed by a task of its own.
_LARGE_UNIT = 128 << 20


@dataclass
class TaskResult:
    """What one task found."""

    summary: SteppedSummary | None
    digest: int = 0
    hashed: int = 0
    cursor: Cursor | None = None
    tail: Tail = Tail.NONE


@dataclass
class FileProgress:
    """One file, as far as its results have been folded in. `progress` stays before an unended last line."""

    progress: Unfinished
    last_line: TaskResult | None = None

    @classmethod
    def of(cls, path: str, stamp: str, cursor: Cursor = (), hashed: int = 0) -> FileProgress:
        return cls(Unfinished(path, stamp, cursor, hashed, 0, SteppedSummary()))

    def add(self, design: Design, result: TaskResult) -> None:
        progress = self.progress
        if result.tail is not Tail.NONE:
            self.last_line = result
        elif result.summary is not None:
            progress.summary.absorb(design, result.summary, progress.path)
            progress.cursor = result.cursor or ()
        progress.digest += result.digest
        progress.hashed = max(progress.hashed, result.hashed)


@dataclass(frozen=True)
class UnitTask:
    """Summarise a unit, hash a range of bytes, or both."""

    design: Design
    file: File | None
    unit: Unit | None
    hashing: tuple[int, int] = (0, 0)
    threads: int | None = 1  # for the unit's chunks, which fold in the same order on any number

    def __call__(self, check: Check = lambda: None) -> TaskResult:
        file, unit, (start, stop) = self.file, self.unit, self.hashing
        fetchable = unit is not None and unit.span[0] > 0 and unit.span[1] - unit.span[0] <= _LARGE_UNIT
        if file and unit and fetchable and file.remote and file.held is None:
            with reading(file.path):
                file = file.holding(min(start, unit.span[0]), unit.span[1])
        digest = partial_digest(file, start, stop, check) if file and start < stop else 0
        if unit is None:
            return TaskResult(None, digest, stop)
        tail = Tail.NONE if file is None else unit.tail  # a pipe has ended, so its last line is all that will come
        if tail is Tail.CUT:
            return TaskResult(None, digest, stop, unit.cursor, tail)

        def checked(chunk: Chunk) -> Chunk:
            check()
            return chunk

        chunks = map(checked, unit.chunks(file))
        try:
            rows = SteppedSummary.of(self.design, chunks, self.threads, digest=file is not None)
        except BadRowError as error:
            if tail is Tail.NONE:
                raise
            raise UnendedRowError(str(error)) from None
        return TaskResult(rows, digest, stop, unit.cursor, tail)


def tasks(reader: Reader, table: Table, file: File | None, progress: Unfinished) -> Iterator[UnitTask]:
    """From where `progress` stands. Without a `file`, nothing is hashed."""
    design, hashed = reader.design, progress.hashed
    for unit in reader.units(table, progress.cursor):
        hashing = hashed, hashed if file is None else max(hashed, min(unit.span[1], file.size) // LEAF * LEAF)
        if file is not None and unit.span[1] >= file.size:
            hashing = hashed, file.size
        hashed = hashing[1]
        if hashing[1] - hashing[0] > _LARGE_UNIT:
            yield UnitTask(design, file, None, hashing)
            hashing = hashed, hashed
        yield UnitTask(design, file, unit, hashing)
    while file is not None and hashed < file.size:
        yield UnitTask(design, file, None, (hashed, hashed := min(hashed + _LARGE_UNIT, file.size)))


@dataclass(frozen=True)
class FileEnd:
    """The mark after a file's last result, with what the ledger notes of a text."""

    grows: bool = False
    plain: bool = False
    probes: tuple[str, ...] = ()
    opening: str = ""
    text: tuple[str, int] | None = None

    @classmethod
    def of(cls, table: Table, file: File) -> FileEnd:
        if not table.grows:
            return cls()
        found = Fingerprint(file)
        text = None if found.codec is None else table.text or found.text
        return cls(True, table.plain, found.probes, found.opening, text)


@dataclass(frozen=True)
class FileTask:
    """All of a file's units in one task, folded in the same order."""

    reader: Reader
    file: File

    def __call__(self, check: Check = lambda: None) -> tuple[FileProgress, FileEnd] | NotData:
        file = self.file
        if file.size <= SMALL_FILE:
            with reading(file.path):
                file = file.holding(0, file.size)
        try:
            table = self.reader.open(file)
        except NotData as reason:
            return reason
        result = FileProgress.of(file.path, file.stamp)
        for task in tasks(self.reader, table, file, result.progress):
            result.add(self.reader.design, task(check))
        return result, FileEnd.of(table, file)
