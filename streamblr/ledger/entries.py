"""The record of what a model has counted: its files, by content, and the parts that hold their rows."""

from __future__ import annotations

import copy
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from streamblr.design.row_digest import RowDigest
from streamblr.design.settings import as_tuples
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.io.files import File
from streamblr.io.filesystem import is_same_stamp
from streamblr.io.partitions import Partition
from streamblr.io.tail import Tail
from streamblr.ledger.history import History, new_branch
from streamblr.ledger.parts import Part, Parts, members_of

# So many files with one start share only a long header, or a common first row.
_MOST_ALIKE = 8


def row_count_key(rows: int) -> str:
    """What an entry is found by while it has no digest of its rows."""
    return f"{rows} rows"


@dataclass(frozen=True)
class Entry:
    """One file's content, counted once however many paths have held it."""

    path: str
    digest: str
    size: int
    partition: Partition
    rows: int
    skipped: int
    filtered: int = 0
    row_digest: RowDigest | None = field(default=None, compare=False)  # format 1 had none
    mark: str = field(default="", compare=False)  # see `history`; it is renewed whenever the rows change
    piped: bool = False
    in_table: bool = False  # whether the log of a Delta table listed it
    target: str = ""  # of a symbolic link
    kept: bool = False  # whether its file is gone, and its rows are known to stay
    # For text, which may grow: the offset and line after its last line end, the offset after any line beyond that,
    # the digest and size of a packed file's text, hashes of its start, and the digests of its latest other versions.
    end: tuple[int, ...] = ()
    length: int = 0
    tail: Tail = Tail.NONE
    text: tuple[str, int] | None = field(default=None, compare=False)
    probes: tuple[str, ...] = ()
    opening: str = field(default="", compare=False)
    earlier: tuple[str, ...] = ()

    def to_state(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value != getattr(Entry, name, ...)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Entry:
        values = {name: as_tuples(value) for name, value in state.items()}
        values["tail"] = Tail(state.get("tail", Tail.NONE))
        values["row_digest"] = RowDigest(*state["row_digest"]) if "row_digest" in state else None
        return cls(**values)

    @property
    def digests(self) -> tuple[str, ...]:
        """Of its bytes and its text as they are."""
        return (self.digest, self.text[0]) if self.text and self.text[0] else (self.digest,)

    @property
    def text_size(self) -> int:
        return self.text[1] if self.text else self.size

    @property
    def lacks_text_digest(self) -> bool:
        """As a packed file from format 1 does."""
        return self.text is not None and not self.text[0]

    @property
    def is_blank(self) -> bool:
        """Files without a row, such as fresh logs, are alike without being the same."""
        return not (self.rows or self.skipped or self.filtered)

    @property
    def members(self) -> tuple[str, ...]:
        """Its names in the model's parts."""
        return (self.mark, self.last_line) if self.tail is Tail.COUNTED else (self.mark,)

    @property
    def last_line(self) -> str:
        return f"{self.mark}+"


@dataclass
class Unfinished:
    """A file that was being read at a checkpoint. Its rows are not in the model yet."""

    path: str
    stamp: str
    cursor: tuple[int, ...]
    hashed: int  # bytes that `digest` covers
    digest: int
    summary: SteppedSummary


class JournalPosition(NamedTuple):
    """The server's journal that feeds a model."""

    id: str
    last: int  # of its records that the model holds
    serving: bool = False  # whether more may follow


class Ledger:
    """An entry keeps its number for as long as it is in this object."""

    def __init__(self) -> None:
        self.numbered: dict[int, Entry] = {}
        # Every path seen, with its stamp and the number of the entry that it held.
        self.paths: dict[str, tuple[str, int]] = {}
        self.unfinished: Unfinished | None = None
        # What later runs inherit, such as how text is spelled.
        self.options: dict[str, Any] = {}
        self.journal: JournalPosition | None = None
        self.parts: Parts = ()
        self.running = new_branch()  # of the latest run, which a journal goes on with
        self.history: History = {self.running: 0}
        self._next = 0
        self._found_by: dict[object, list[int]] = defaultdict(list)  # may list numbers that no longer fit
        self.has_text = False

    @property
    def entries(self) -> list[Entry]:
        return list(self.numbered.values())

    def to_state(self) -> dict[str, Any]:
        """All but the place in a journal, which the checkpoint keeps itself."""
        unfinished, places = self.unfinished, {number: i for i, number in enumerate(self.numbered)}
        return {
            "entries": [entry.to_state() for entry in self.numbered.values()],
            "paths": {path: (stamp, places[number]) for path, (stamp, number) in self.paths.items()},
            "unfinished": unfinished and vars(unfinished) | {"summary": unfinished.summary.to_state()},
            "options": dict(self.options),
            "parts": [part.to_state() for part in self.parts],
            "history": self.history,
            "running": self.running,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], journal: JournalPosition | None) -> Ledger:
        ledger = cls.of(map(Entry.from_state, state.get("entries", ())))
        if stored := state.get("unfinished"):
            rebuilt = {"cursor": tuple(stored["cursor"]), "summary": SteppedSummary.from_state(stored["summary"])}
            ledger.unfinished = Unfinished(**stored | rebuilt)
        ledger.paths = {path: (stamp, number) for path, (stamp, number) in state.get("paths", {}).items()}
        ledger.options, ledger.journal = state.get("options", {}), journal
        ledger.parts = tuple(map(Part.from_state, state["parts"]))
        ledger.history, ledger.running = state["history"], state.get("running", ledger.running)
        return ledger

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Ledger:
        ledger = cls()
        for entry in entries:
            ledger.put(entry)
        return ledger

    def copy(self) -> Ledger:
        """Shares the unfinished file, which only the run that owns it changes."""
        other = copy.copy(self)
        other.numbered, other.paths, other.options = dict(self.numbered), dict(self.paths), dict(self.options)
        other._found_by = defaultdict(list, {key: list(numbers) for key, numbers in self._found_by.items()})
        return other

    # Changing

    def put(self, entry: Entry, number: int | None = None) -> int:
        """As a new entry, or in place of one."""
        if number is None:
            number, self._next = self._next, self._next + 1
        self.numbered[number], self.has_text = entry, self.has_text or bool(entry.end)
        if not entry.is_blank:
            for digest in *entry.digests, *entry.earlier:
                if number not in self._found_by[digest][-_MOST_ALIKE:]:
                    self._found_by[digest].append(number)
            rows = entry.row_digest[:2] if entry.row_digest else row_count_key(entry.rows)
            for key in filter(None, (entry.size, entry.rows and rows, entry.opening, *entry.probes)):
                if len(alike := self._found_by[key]) < _MOST_ALIKE and number not in alike:
                    alike.append(number)
        return number

    def record(self, entry: Entry, stamp: str, number: int | None = None) -> None:
        """`put`, and note that its path holds it."""
        self.paths[entry.path] = stamp, self.put(entry, number)

    def forget(self, numbers: Iterable[int]) -> None:
        """With every path that held them."""
        if gone := {number for number in numbers if self.numbered.pop(number, None)}:
            self.paths = {path: held for path, held in self.paths.items() if held[1] not in gone}

    def release(self, path: str, number: int) -> None:
        """The entry's file has left this path, which another file may now take."""
        if self.number_at(path) == number:
            del self.paths[path]

    # Looking up

    def number_at(self, path: str) -> int | None:
        return self.paths[path][1] if path in self.paths else None

    def has_unchanged(self, file: File) -> bool:
        return file.path in self.paths and is_same_stamp(self.paths[file.path][0], file.stamp)

    def found_by(self, *keys: object) -> list[int]:
        """The entries that may have one of these digests, probes or openings, this size or this row digest."""
        numbers = dict.fromkeys(number for key in keys for number in self._found_by.get(key, ()))
        return [number for number in numbers if number in self.numbered]

    def has_size(self, size: int) -> bool:
        return size in self._found_by

    def first_step(self, design: Design) -> float:
        """Of the window."""
        window, latest = design.settings.window, max((part.latest for part in self.parts), default=-math.inf)
        return -math.inf if window is None else window.first_step(latest)

    def holding_rows(self, design: Design, numbers: Collection[int]) -> list[int]:
        """Those of the entries that give the model any row."""
        window, first, members = design.settings.window, self.first_step(design), members_of(self.parts)
        return [
            number
            for number in numbers
            if (entry := self.numbered[number]).rows
            if not all(members[name].is_before(window, first) for name in entry.members)
        ]

    def copies(self) -> Iterator[tuple[str, int]]:
        """The paths that held an entry, or only rows of it, and are not its own."""
        return ((path, number) for path, (_, number) in self.paths.items() if path != self.numbered[number].path)
