"""The work on one file, cut into tasks whose results depend on nothing but the file and the design."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from streamblr.design.chunks import Chunk
from streamblr.design.named_summary import NamedSummary
from streamblr.design.terms import Design
from streamblr.io.files import File
from streamblr.io.opening import open_table
from streamblr.io.table import Cursor, Table, Unit
from streamblr.io.tail import Tail
from streamblr.io.unreadable import NotData, reading
from streamblr.ledger import fingerprint
from streamblr.ledger.entries import Unfinished
from streamblr.ledger.fingerprint import LEAF

# Raises to interrupt a task.
Check = Callable[[], None]

# A file up to this size is fetched once, whole, and is one task.
SMALL_FILE = 4 << 20
# A remote unit up to this size is fetched in one request. A larger one, anywhere, is hashed by a task of its own.
_LARGE_UNIT = 128 << 20
_TAIL_BYTES = 1 << 16


@dataclass
class TaskResult:
    """What one task found."""

    summary: NamedSummary | None
    digest: int = 0
    hashed: int = 0
    cursor: Cursor | None = None
    tail: Tail = Tail.NONE


@dataclass
class FileProgress:
    """One file, as far as its parts have been folded in. `progress.cursor` stays before an unended last line."""

    progress: Unfinished
    tail: Tail = Tail.NONE
    length: int = 0  # of a text, with that line

    @classmethod
    def of(cls, design: Design, path: str, stamp: str, cursor: Cursor = (), hashed: int = 0) -> FileProgress:
        return cls(Unfinished(path, stamp, cursor, hashed, 0, NamedSummary.empty(design)))

    def add(self, design: Design, part: TaskResult) -> None:
        progress = self.progress
        if part.summary is not None:
            progress.summary.absorb(design, part.summary, progress.path)
        progress.digest += part.digest
        progress.hashed = max(progress.hashed, part.hashed)
        if part.tail is not Tail.NONE:
            self.tail, self.length = part.tail, part.cursor[0] if part.cursor else 0
        elif part.cursor is not None:
            progress.cursor = part.cursor


@dataclass(frozen=True)
class UnitTask:
    """Summarise a unit, hash a range of bytes, or both."""

    design: Design
    file: File | None
    unit: Unit | None
    hashing: tuple[int, int] = (0, 0)
    tail: Tail = Tail.NONE
    threads: int | None = 1  # for the unit's chunks, which fold in the same order on any number

    def __call__(self, check: Check = lambda: None) -> TaskResult:
        file, unit, (start, stop) = self.file, self.unit, self.hashing
        fetchable = unit is not None and unit.span[0] > 0 and unit.span[1] - unit.span[0] <= _LARGE_UNIT
        if file and unit and fetchable and file.remote and file.held is None:
            with reading(file.path):
                file = file.holding(min(start, unit.span[0]), unit.span[1])
        digest = fingerprint.partial_digest(file, start, stop, check) if file and start < stop else 0
        if unit is None:
            return TaskResult(None, digest, stop, None, self.tail)

        def checked(chunk: Chunk) -> Chunk:
            check()
            return chunk

        return TaskResult(
            NamedSummary.of(self.design, map(checked, unit.chunks(file)), self.threads),
            digest,
            stop,
            unit.cursor,
            self.tail,
        )


def _looks_cut(file: File) -> bool:
    """Whether the last line's last field is clearly shorter than on each of the lines before it."""
    with reading(file.path), file.open() as stream:
        stream.seek(max(0, file.size - _TAIL_BYTES))
        lines = stream.read(min(file.size, _TAIL_BYTES)).splitlines()[1:]
    lengths = [len(re.split(rb"[,;\t|]", line)[-1]) for line in lines[-100:]]
    return len(lengths) > 5 and lengths[-1] < min(lengths[:-1]) - 1


def _held_back(file: File, unit: Unit, growing: bool) -> Tail | None:
    """Why an unended last line is not read yet. Many a finished file has one, so it takes a sign of writing."""
    if unit.tail is Tail.COUNTED and file.recently_changed and (growing or (unit.span[1] and _looks_cut(file))):
        return Tail.WAITING
    return Tail.CUT if unit.tail is Tail.CUT else None


@dataclass(frozen=True)
class TaskPlanner:
    """How this run reads files."""

    design: Design
    text_options: Mapping[str, str] = field(default_factory=dict)

    def open(self, source: object) -> Table:
        return open_table(source, self.text_options, list(self.design.columns))

    def tasks(self, table: Table, file: File | None, progress: Unfinished, growing: bool) -> Iterator[UnitTask]:
        """From where `progress` stands. Without a `file`, nothing is hashed and no line is held back."""
        design, hashed = self.design, progress.hashed
        for unit in table.units(design.columns, design.chunk_rows, progress.cursor, design.filter):
            hashing = (
                hashed,
                hashed if file is None else max(hashed, min(unit.span[1], file.size) // LEAF * LEAF),
            )
            if file is not None and unit.span[1] >= file.size:
                hashing = hashed, file.size
            hashed = hashing[1]
            if hashing[1] - hashing[0] > _LARGE_UNIT:
                yield UnitTask(design, file, None, hashing)
                hashing = hashed, hashed
            if file is not None and (held := _held_back(file, unit, growing)):
                yield UnitTask(design, file, None, hashing, held)
            else:
                yield UnitTask(design, file, unit, hashing, unit.tail)
        while file is not None and hashed < file.size:
            yield UnitTask(design, file, None, (hashed, hashed := min(hashed + _LARGE_UNIT, file.size)))


@dataclass(frozen=True)
class FileEnd:
    """The mark after a file's last part."""

    grows: bool
    plain: bool
    probes: tuple[str, ...]

    @classmethod
    def of(cls, table: Table, file: File) -> FileEnd:
        return cls(table.grows, table.plain, fingerprint.probes(file) if table.grows else ())


@dataclass(frozen=True)
class FileTask:
    """All of a file's pieces in one task, folded in the same order. A checkpoint among the data gives None."""

    reader: TaskPlanner
    file: File
    growing: bool

    def __call__(self, check: Check = lambda: None) -> tuple[FileProgress, FileEnd] | None:
        file, design = self.file, self.reader.design
        if file.size <= SMALL_FILE:
            with reading(file.path):
                file = file.holding(0, file.size)
        try:
            table = self.reader.open(file)
        except NotData:
            return None
        result = FileProgress.of(design, file.path, file.stamp)
        for piece in self.reader.tasks(table, file, result.progress, self.growing):
            result.add(design, piece(check))
        return result, FileEnd.of(table, file)
