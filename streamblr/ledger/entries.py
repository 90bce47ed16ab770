"""The record of which files a model has read, by content."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamblr.design.named_summary import NamedSummary
from streamblr.design.settings import as_tuples
from streamblr.errors import DataError
from streamblr.io.partitions import Partition
from streamblr.io.tail import Tail

# Files that agree this far, 1 KiB, share more than a header.
_PROBES_FOR_CERTAINTY = 3
# So many files with one start share only a long header.
_MOST_ALIKE = 8


@dataclass(frozen=True)
class Entry:
    """One file's content, counted once however many paths have held it."""

    path: str
    digest: str
    size: int
    partition: Partition
    rows: int
    skipped: int
    inode: int = 0  # tells a file that was moved from a copy of it
    # For text, which may grow: the offset and line after its last line end, its length once unpacked, hashes
    # of its first 256, 512, ... bytes, and the digests of its latest other versions.
    end: tuple[int, ...] = ()
    length: int = 0
    tail: Tail = Tail.NONE
    probes: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Entry:
        values = {name: as_tuples(value) for name, value in state.items()}
        values.update(tail=Tail(state["tail"]))
        return cls(**values)

    @property
    def digests(self) -> tuple[str, ...]:
        return *self.earlier, self.digest

    def overlaps(self, other: Entry) -> bool:
        """Whether both are the same content in the same partition or none, or one log at two lengths."""
        if self.partition and other.partition and self.partition != other.partition:
            return False
        shared = min(len(self.probes), len(other.probes))
        enough = shared >= (1 if self.path == other.path else _PROBES_FOR_CERTAINTY)
        return bool({*self.digests} & {*other.digests}) or (enough and self.probes[:shared] == other.probes[:shared])


@dataclass
class Unfinished:
    """A file that was being read at a checkpoint. Its rows are not in the model yet."""

    path: str
    stamp: str
    cursor: tuple[int, ...]
    hashed: int  # bytes that `digest` covers
    digest: int
    summary: NamedSummary


class JournalPosition(NamedTuple):
    """The server's journal that feeds a model."""

    id: str
    last: int  # of its records that the model holds
    serving: bool = False  # whether more may follow


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    # Every path seen, with its size and modification time or ETag, and the number of the entry that it held.
    paths: dict[str, tuple[str, int]] = field(default_factory=dict)
    unfinished: Unfinished | None = None
    # The reading options that later runs inherit, such as how text is spelled.
    options: dict[str, Any] = field(default_factory=dict)
    journal: JournalPosition | None = None

    def __post_init__(self) -> None:
        self._by_digest: dict[str, list[int]] = defaultdict(list)
        self._by_start: dict[str | int, list[int]] = defaultdict(list)  # text entries by probe, and by inode
        for number, entry in enumerate(self.entries):
            self._index(number, entry)

    def to_state(self) -> dict[str, Any]:
        """All but the place in a journal, which the checkpoint keeps itself."""
        unfinished = self.unfinished
        return {
            "entries": [vars(entry) for entry in self.entries],
            "paths": dict(self.paths),
            "unfinished": unfinished and vars(unfinished) | {"summary": unfinished.summary.to_state()},
            "options": dict(self.options),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], journal: JournalPosition | None) -> Ledger:
        entries = [Entry.from_state(entry) for entry in state.get("entries", ())]
        if unfinished := state.get("unfinished"):
            rebuilt = {"cursor": tuple(unfinished["cursor"]), "summary": NamedSummary.from_state(unfinished["summary"])}
            unfinished = Unfinished(**unfinished | rebuilt)
        paths = {path: (stamp, number) for path, (stamp, number) in state.get("paths", {}).items()}
        return cls(entries, paths, unfinished, state.get("options", {}), journal)

    def _index(self, number: int, entry: Entry) -> None:
        for digest in entry.digests:
            if number not in self._by_digest[digest][-_MOST_ALIKE:]:
                self._by_digest[digest].append(number)
        starts: list[str | int] = [*entry.probes, entry.inode] if entry.end and entry.rows else []
        for start in filter(None, starts):
            if len(alike := self._by_start[start]) < _MOST_ALIKE and number not in alike:
                alike.append(number)

    def copy(self) -> Ledger:
        """Shares the unfinished file, which only the run that owns it changes."""
        return Ledger(list(self.entries), dict(self.paths), self.unfinished, dict(self.options), self.journal)

    def holding(self, digest: str) -> list[int]:
        """The numbers of the entries for this content."""
        return self._by_digest.get(digest, [])

    def starting_like(self, text: Entry) -> list[int]:
        """The text entries of which either this one or they may be the start, the longest first."""
        starts: list[str | int] = [*text.probes, text.inode] if text.end else []
        found = {number for start in starts for number in self._by_start.get(start, ())}
        agreeing = [n for n in found if all(map(str.__eq__, text.probes, self.entries[n].probes))]
        return sorted(agreeing, key=lambda number: (-self.entries[number].length, number))

    def replace(self, number: int, entry: Entry) -> None:
        self.entries[number : number + 1] = [entry]
        self._index(number, entry)

    def record(self, entry: Entry, stamp: str, replacing: int | None = None) -> None:
        number = len(self.entries) if replacing is None else replacing
        self.replace(number, entry)
        self.paths[entry.path] = stamp, number

    def release(self, path: str, number: int) -> None:
        """The entry's file has left this path, which another file may now take."""
        if self.paths.get(path, ("", -1))[1] == number:
            del self.paths[path]

    def require_disjoint(self, other: Ledger) -> None:
        if self.journal and other.journal and self.journal[0] == other.journal[0]:
            raise DataError("Both models hold rows from the same server, so merging would count them twice. Keep one.")
        for entry in other.entries:
            near = [number for digest in entry.digests for number in self.holding(digest)] + self.starting_like(entry)
            shared = [number for number in near if entry.overlaps(self.entries[number])]
            if shared and entry.rows:
                mine = self.entries[shared[0]].path
                again = "" if mine == entry.path else f" (the other read it as {entry.path})"
                raise DataError(
                    f"Both models hold the rows of {mine}{again}, so merging would count them twice. "
                    f"Fit one of them again without that file."
                )

    def united(self, other: Ledger) -> Ledger:
        first = len(self.entries)
        paths = self.paths | {path: (stamp, first + number) for path, (stamp, number) in other.paths.items()}
        return Ledger(self.entries + other.entries, paths, self.unfinished, other.options | self.options, self.journal)
