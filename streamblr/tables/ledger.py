"""The record of which files a model has read, by content."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from streamblr.errors import DataError
from streamblr.tables.tally import Tally

Partition = tuple[tuple[str, str | None], ...]


class Tail(StrEnum):
    """What became of a text file's last line, if no line end followed it."""

    NONE = "none"
    CUT = "cut"  # half a row, so not read
    WAITING = "waiting"  # a whole row so far, but the file is being written
    COUNTED = "counted"


@dataclass(frozen=True)
class Entry:
    """One file's content, counted once however many paths have held it."""

    path: str
    digest: str
    size: int
    partition: Partition
    rows: int
    skipped: int
    # For text, which may grow: the offset and line after the last line end, hashes of the first 256, 512, ...
    # bytes, and the digests of its latest shorter versions.
    end: tuple[int, ...] = ()
    tail: Tail = Tail.NONE
    probes: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()

    def identities(self) -> list[tuple[str, Partition]]:
        return [(digest, self.partition) for digest in (*self.earlier, self.digest)]


@dataclass
class Unfinished:
    """A file that was being read at a checkpoint. Its rows are not in the model yet."""

    path: str
    stamp: str
    cursor: tuple[int, ...]
    hashed: int  # bytes that `digest` covers
    digest: int
    tally: Tally


@dataclass
class Ledger:
    entries: list[Entry] = field(default_factory=list)
    # Every path seen, with its size and modification time or ETag, and the number of the entry that it held.
    paths: dict[str, tuple[str, int]] = field(default_factory=dict)
    unfinished: Unfinished | None = None
    # The reading options that later runs inherit, such as how text is spelled.
    options: dict[str, Any] = field(default_factory=dict)
    # The server journal that feeds this model, the last of its records held here, and whether more may follow.
    journal: tuple[str, int, bool] | None = None

    def __post_init__(self) -> None:
        self._by_content: dict[tuple[str, Partition], int] = {}
        self._by_probe: dict[str, set[int]] = defaultdict(set)
        for number, entry in enumerate(self.entries):
            self._index(number, entry)

    def _index(self, number: int, entry: Entry) -> None:
        for identity in entry.identities():
            self._by_content.setdefault(identity, number)
        if entry.probes and entry.rows:
            self._by_probe[entry.probes[-1]].add(number)

    def copy(self) -> Ledger:
        """Shares the unfinished file, which only the run that owns it changes."""
        return Ledger(list(self.entries), dict(self.paths), self.unfinished, dict(self.options), self.journal)

    def holding(self, digest: str, partition: Partition) -> int | None:
        """The number of the entry for this content."""
        return self._by_content.get((digest, partition))

    def starting_like(self, probes: Iterable[str]) -> list[int]:
        """The text entries that a file with these probes may have grown from, the longest first."""
        found = {number for probe in probes for number in self._by_probe.get(probe, ())}
        return sorted(found, key=lambda number: (-self.entries[number].size, number))

    def record(self, entry: Entry, stamp: str, replacing: int | None = None) -> None:
        number = len(self.entries) if replacing is None else replacing
        self.entries[number : number + 1] = [entry]
        self.paths[entry.path] = stamp, number
        self._index(number, entry)

    def require_disjoint(self, other: Ledger) -> None:
        if self.journal and other.journal and self.journal[0] == other.journal[0]:
            raise DataError("Both models hold rows from the same server, so merging would count them twice. Keep one.")
        for entry in other.entries:
            shared = [n for identity in entry.identities() if (n := self._by_content.get(identity)) is not None]
            if entry.probes and entry.path in self.paths:  # one log at two lengths
                probes = self.entries[number := self.paths[entry.path][1]].probes
                shared += [number] * (bool(probes) and all(a == b for a, b in zip(probes, entry.probes, strict=False)))
            if shared and entry.rows:
                mine = self.entries[shared[0]].path
                again = "" if mine == entry.path else f" (the other read it as {entry.path})"
                raise DataError(
                    f"Both models hold the rows of {mine}{again}, so merging would count them twice. "
                    f"Fit one of them again without that file."
                )

    def unite(self, other: Ledger) -> None:
        first = len(self.entries)
        for entry in other.entries:
            self._index(len(self.entries), entry)
            self.entries.append(entry)
        self.paths |= {path: (stamp, first + number) for path, (stamp, number) in other.paths.items()}
        self.options = other.options | self.options
