"""Whether a file is new, counted, grown or changed. Only its bytes and its rows decide, never the clock."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from streamblr.design.columns import matches
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.unreadable import Unreadable
from streamblr.io.uris import is_remote
from streamblr.ledger import likeness
from streamblr.ledger.entries import Entry, Ledger, row_count_key
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.rereading import Reader, starts_with

# Both files are read again to confirm that they are twins, so only this many are tried.
_MOST_TWINS = 2


class Status(Enum):
    NEW = auto()
    COUNTED = auto()  # it has the entry's text, packed in any way
    REWRITTEN = auto()  # it has the entry's rows, in another order or format
    OLDER = auto()  # the entry's text starts with all of it
    GROWN = auto()  # it starts with all of the entry's text
    CHANGED = auto()  # it is none of these, and has taken the entry's path


class Finding(NamedTuple):
    status: Status
    number: int = -1  # of the entry


def _stem(path: str) -> str:
    return os.path.basename(path).partition(".")[0]


def _is_out_of_reach(entry: Entry, beside: str) -> bool:
    """Object storage is asked only by a run that reads from it."""
    return entry.piped or (is_remote(entry.path) and not is_remote(beside))


@dataclass
class Classifier:
    """Entries go by their numbers in the ledger, and `beside` is always a path that this run reads.

    `listed` holds the files that are known to exist now, by path. `missing` are entries whose files have left.
    """

    ledger: Ledger
    reader: Reader
    count_duplicates: bool = False
    listed: Mapping[str, File] = field(default_factory=dict)
    missing: Collection[int] = ()

    def classify(self, found: Fingerprint) -> Finding:
        """A rewritten file is recognised only once its rows have been read."""
        entries, owner = self.ledger.numbered, self._owner_of(found.path)
        if found.in_table:  # the table's log vouches that each of its files holds rows of its own
            if owner is None:
                return Finding(Status.NEW)
            return Finding(Status.COUNTED if entries[owner].digest == found.digest else Status.CHANGED, owner)
        alike = self._starting_like(found)
        grown = next((number for number in alike if self._has_grown(found, number)), None)  # first, to hash in one pass
        if finding := self._with_same_bytes(found, starts_alike=bool(alike)):
            return finding
        if grown is not None:
            return Finding(Status.GROWN, grown)
        for number in alike:
            if self._is_start_of(found, number):
                return Finding(Status.OLDER, number)
        for number in self._with_same_rows(found):
            return Finding(Status.REWRITTEN, number)
        return Finding(Status.NEW) if owner is None or entries[owner].is_blank else Finding(Status.CHANGED, owner)

    # Where an entry's file is

    def own_file(self, number: int, beside: str) -> File | None:
        """The file at an entry's own path, unless that has been touched or has held another entry since."""
        entry = self.ledger.numbered[number]
        if self.ledger.number_at(entry.path) != number:
            return None
        file = self._at_path(entry, beside)
        return file if file and self.ledger.has_unchanged(file) else None

    def has_left(self, number: int, beside: str) -> bool:
        """Whether an entry's file is no longer at its path."""
        entry = self.ledger.numbered[number]
        if _is_out_of_reach(entry, beside):
            return False
        is_just_found_there = entry.path in self.listed and self.ledger.paths.get(entry.path) == ("", number)
        return not is_just_found_there and self.own_file(number, beside) is None

    def _owner_of(self, path: str) -> int | None:
        """The entry that was counted at this path, as opposed to one of which the path held a copy."""
        number = self.ledger.number_at(path)
        return number if number is not None and self.ledger.numbered[number].path == path else None

    def _at_path(self, entry: Entry, beside: str) -> File | None:
        if entry.path in self.listed:
            return self.listed[entry.path]
        if entry.kept or _is_out_of_reach(entry, beside):
            return None
        try:
            return self.reader.file_of(entry)
        except Unreadable:
            return None

    def _looks_moved(self, found: Fingerprint, number: int) -> bool:
        """Whether the paths alone suggest it, as they do when a log is rotated or packed, or a folder is moved."""
        entry = self.ledger.numbered[number]
        is_suggested = entry.path in self.listed or _stem(entry.path) == _stem(found.path)
        is_given_up = entry.kept or entry.path not in self.ledger.paths
        return is_suggested and not is_given_up and self.has_left(number, found.path)

    def _may_match(self, found: Fingerprint, number: int) -> bool:
        entry = self.ledger.numbered[number]
        if entry.is_blank:
            return False
        if self._owner_of(found.path) == number:
            return True
        if entry.partition != found.partition:
            # Equal bytes in two partitions are different rows, unless one file left its partition behind.
            differing = {key for key, _ in set(entry.partition) ^ set(found.partition)}
            used = list(self.reader.design.columns)
            if (entry.partition and found.partition) or any(matches(key, used) for key in differing):
                return False
        return not self.count_duplicates or self._looks_moved(found, number)

    # The same bytes

    def _with_same_bytes(self, found: Fingerprint, *, starts_alike: bool) -> Finding | None:
        """As an entry has now, or had before it grew. A file is hashed only if something hints at a match."""
        entries, here = self.ledger.numbered, self.ledger.number_at(found.path)
        if not (found.is_hashed or starts_alike or self.ledger.has_size(found.size) or here is not None):
            return None
        if here is not None and entries[here].is_blank and entries[here].digest == found.digest:
            return Finding(Status.COUNTED, here)
        digests = {found.digest, found.text[0]} if self.ledger.has_text and found.is_text else {found.digest}
        numbers = [number for number in self.ledger.found_by(*digests) if self._may_match(found, number)]
        if same := [number for number in numbers if not digests.isdisjoint(entries[number].digests)]:
            # Among twins that were all counted, it is the one that was here, or else one that has left its path.
            moved = (number for number in same[:-1] if self.has_left(number, found.path))
            return Finding(Status.COUNTED, here if here in same else next(moved, same[-1]))
        cut_back = self._owner_of(found.path) if found.path in self.listed else None  # that file has lost rows
        for number in numbers:
            if number != cut_back and not digests.isdisjoint(entries[number].earlier):
                return Finding(Status.OLDER, number)
        return None

    # One text at the start of another

    def _starting_like(self, found: Fingerprint) -> list[int]:
        """The text entries of which either this text or theirs may be the start, the longest first."""
        if not (self.ledger.has_text and found.is_text):
            return []
        entries, here = self.ledger.numbered, self.ledger.number_at(found.path)

        def starts_alike(entry: Entry) -> bool:
            return bool(entry.end) and all(a == b for a, b in zip(found.probes, entry.probes, strict=False))

        numbers = {*self.ledger.found_by(found.opening, *found.probes), *self.missing, here} & entries.keys()
        alike = [n for n in numbers if n is not None and starts_alike(entries[n]) and self._may_match(found, n)]
        return sorted(alike, key=lambda number: (-entries[number].length, number != here, number))

    def _has_grown(self, found: Fingerprint, number: int) -> bool:
        entry = self._with_text_digest(found, number)
        if entry.lacks_text_digest:
            return found.size > entry.size and starts_with(found, entry)
        if not starts_with(found, entry) or found.text[1] <= entry.text_size:
            return False
        if self._owner_of(found.path) == number or found.file is None or self._looks_moved(found, number):
            return True
        return found.is_distinctive(entry.text_size)  # a few coarse rows may start two unrelated files

    def _is_start_of(self, found: Fingerprint, number: int) -> bool:
        """As a backup is of its log. Only the longer file can show that."""
        entry, size = self.ledger.numbered[number], found.text[1]
        if size >= entry.text_size or (file := self._at_path(entry, found.path)) is None:
            return False
        longer = Fingerprint(file)
        try:
            if entry.path != found.path and not longer.is_distinctive(size):
                return False
            if longer.text_up_to(size) != found.text:
                return False
            return self.own_file(number, found.path) is not None or starts_with(longer, entry)
        except Unreadable:
            return False

    # The same rows

    def _with_same_rows(self, found: Fingerprint) -> Iterator[int]:
        if (digest := found.row_digest) is None or not digest.rows:
            return
        entries, design, open_file = self.ledger.numbered, self.reader.design, self.reader.open
        self._add_row_digests(found, digest.rows)
        numbers = [
            number
            for number in self.ledger.found_by(digest[:2])
            if (theirs := entries[number].row_digest) and theirs.agrees(digest) and self._may_match(found, number)
        ]
        here = self.ledger.number_at(found.path)
        numbers.sort(key=lambda number: (number != here, _stem(entries[number].path) != _stem(found.path)))
        for number in numbers[:_MOST_TWINS]:
            files = [file for file in (self.own_file(number, found.path), found.file) if file]
            if len(files) == 2:
                is_sure = likeness.are_twins(design, files[0], files[1], open_file)
            else:
                is_sure = bool(files) and not likeness.could_be_chance(design, files, open_file)
            if is_sure:
                yield number

    # Entries from format 1, which has no digest of rows or of a packed file's text

    def _add_row_digests(self, found: Fingerprint, rows: int) -> None:
        """To those with so many rows, where their files are still there."""
        for number in self.ledger.found_by(row_count_key(rows)):
            entry = self.ledger.numbered[number]
            if entry.row_digest is None and (file := self.own_file(number, found.path)):
                with suppress(DataError):
                    if (digest := self.reader.row_digest(file)) and digest.rows == entry.rows:
                        self.ledger.put(replace(entry, row_digest=digest), number)

    def _with_text_digest(self, found: Fingerprint, number: int) -> Entry:
        """From the packed file if it is still there, or else from a text that is evidently its own, unpacked."""
        entry = self.ledger.numbered[number]
        if not entry.lacks_text_digest:
            return entry
        is_unpacked = os.path.splitext(entry.path)[0] == found.path and self._looks_moved(found, number)
        if file := self.own_file(number, found.path):
            entry = replace(entry, text=Fingerprint(file).text)
        elif found.text[1] == entry.length and (entry.probes or is_unpacked):
            entry = replace(entry, text=found.text)
        elif found.text[1] > entry.length and entry.probes and is_unpacked and found.file:
            entry = replace(entry, text=found.text_up_to(entry.length))
        self.ledger.put(entry, number)
        return entry
