"""Whether a file is new, counted, grown or changed. Only its bytes and its rows decide, never the clock."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from streamblr.design.columns import matches
from streamblr.io.files import File
from streamblr.io.unreadable import Unreadable
from streamblr.io.uris import is_remote
from streamblr.ledger import likeness
from streamblr.ledger.entries import Entry, Ledger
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


@dataclass
class Classifier:
    """`listed` holds the files that are known to exist now, by path. `missing` are entries whose files have left."""

    ledger: Ledger
    reader: Reader
    count_duplicates: bool = False
    listed: Mapping[str, File] = field(default_factory=dict)
    missing: Collection[int] = ()

    def classify(self, found: Fingerprint) -> Finding:
        """A rewritten file is recognised only once its rows have been read."""
        entries, here = self.ledger.numbered, self.ledger.number_at(found.path)
        own = here if here is not None and entries[here].path == found.path else None
        if found.in_table:  # the table's log vouches that each of its files holds rows of its own
            same = own is not None and entries[own].digest == found.digest
            return Finding(Status.NEW) if own is None else Finding(Status.COUNTED if same else Status.CHANGED, own)
        alike = self._starting_like(found, here)
        grown = next((number for number in alike if self._has_grown(found, number)), None)  # first, to hash in one pass
        if finding := self._same_bytes(found, here, bool(alike)):
            return finding
        if grown is not None:
            return Finding(Status.GROWN, grown)
        for number in alike:
            if status := self._within(found, number):
                return Finding(status, number)
        for number in self._with_same_rows(found, here):
            return Finding(Status.REWRITTEN, number)
        return Finding(Status.NEW) if own is None or entries[own].is_blank else Finding(Status.CHANGED, own)

    def own_file(self, number: int, beside: str) -> File | None:
        """The file at an entry's own path, unless that has been touched or has held another entry since."""
        file = self._at_path(entry := self.ledger.numbered[number], beside)
        return (
            file if file and self.ledger.number_at(entry.path) == number and self.ledger.has_unchanged(file) else None
        )

    def has_left(self, number: int, beside: str) -> bool:
        """Whether an entry's file is no longer at its path. `beside` is a path that this run reads."""
        entry = self.ledger.numbered[number]
        if entry.piped or (is_remote(entry.path) and not is_remote(beside)):
            return False
        is_followed = entry.path in self.listed and self.ledger.paths.get(entry.path) == ("", number)
        return not is_followed and self.own_file(number, beside) is None

    def _at_path(self, entry: Entry, beside: str) -> File | None:
        """Object storage is asked only by a run that reads from it."""
        if entry.path in self.listed:
            return self.listed[entry.path]
        if entry.kept or (is_remote(entry.path) and not is_remote(beside)):
            return None
        try:
            return self.reader.file_of(entry)
        except Unreadable:
            return None

    def _may_match(self, found: Fingerprint, number: int) -> bool:
        entry = self.ledger.numbered[number]
        if entry.is_blank:
            return False
        if entry.path == found.path and self.ledger.number_at(found.path) == number:
            return True
        if entry.partition != found.partition:
            # Equal bytes in two partitions are different rows, unless one file left its partition behind.
            differing = {key for key, _ in set(entry.partition) ^ set(found.partition)}
            used = list(self.reader.design.columns)
            if (entry.partition and found.partition) or any(matches(key, used) for key in differing):
                return False
        return not self.count_duplicates or self.has_left(number, found.path)

    def _same_bytes(self, found: Fingerprint, here: int | None, starts_alike: bool) -> Finding | None:
        if not (found.is_hashed or starts_alike or self.ledger.has_size(found.size) or here is not None):
            return None
        digests = {found.digest, found.text[0]} if self.ledger.has_text and found.is_text else {found.digest}
        entries = self.ledger.numbered
        if here is not None and entries[here].is_blank and entries[here].digest == found.digest:
            return Finding(Status.COUNTED, here)
        numbers = [number for number in self.ledger.found_by(*digests) if self._may_match(found, number)]
        if same := [number for number in numbers if digests & {*entries[number].digests}]:
            moved = (number for number in same[:-1] if self.has_left(number, found.path))
            return Finding(Status.COUNTED, here if here in same else next(moved, same[-1]))
        in_place = here if found.path in self.listed and here is not None and entries[here].path == found.path else None
        older = (number for number in numbers if digests & {*entries[number].earlier} and number != in_place)
        return next((Finding(Status.OLDER, number) for number in older), None)

    def _starting_like(self, found: Fingerprint, here: int | None) -> list[int]:
        """The text entries of which either this text or theirs may be the start, the longest first."""
        if not (self.ledger.has_text and found.is_text):
            return []
        entries = self.ledger.numbered
        numbers = {*self.ledger.found_by(found.opening, *found.probes), here, *self.missing}
        alike = [
            number
            for number in numbers
            if number is not None and (entry := entries.get(number)) and entry.end
            if all(map(str.__eq__, found.probes, entry.probes)) and self._may_match(found, number)
        ]
        return sorted(alike, key=lambda number: (-entries[number].length, number != here, number))

    def _with_text(self, number: int, beside: str) -> Entry:
        """Format 1 has no digest of a packed file's text, but the file may still be there."""
        entry = self.ledger.numbered[number]
        if entry.text and not entry.text[0] and (file := self.own_file(number, beside)):
            self.ledger.put(entry := replace(entry, text=Fingerprint(file).text), number)
        return entry

    def _has_grown(self, found: Fingerprint, number: int) -> bool:
        """A few coarse rows may start two unrelated files that lie side by side."""
        entry = self._with_text(number, found.path)
        if not starts_with(found, entry):
            return False
        if entry.text and not entry.text[0]:
            return found.size > entry.size
        size = (entry.text or ("", entry.size))[1]
        is_sure = entry.path == found.path or found.file is None or self.has_left(number, found.path)
        return found.text[1] > size and (is_sure or found.is_distinctive(size))

    def _within(self, found: Fingerprint, number: int) -> Status | None:
        """As a backup is within its log. Only the longer file can show that."""
        entry = self.ledger.numbered[number]
        if entry.text and not entry.text[0] and (entry.probes, entry.length) == (found.probes, found.text[1]):
            return Status.COUNTED if entry.probes else None  # a packed file of format 1, which has been unpacked
        if found.text[1] >= (entry.text or ("", entry.size))[1]:
            return None
        if (file := self._at_path(entry, found.path)) is None:
            return None
        try:
            longer, size = Fingerprint(file), found.text[1]
            is_start = (entry.path == found.path or longer.is_distinctive(size)) and longer.text_up_to(
                size
            ) == found.text
            return (
                Status.OLDER if is_start and (self.own_file(number, found.path) or starts_with(longer, entry)) else None
            )
        except Unreadable:
            return None

    def _with_same_rows(self, found: Fingerprint, here: int | None) -> Iterator[int]:
        if (digest := found.row_digest) is None or not digest.rows:
            return
        entries, design, open_file = self.ledger.numbered, self.reader.design, self.reader.open
        numbers = [
            number
            for number in self.ledger.found_by(digest[:2])
            if (theirs := entries[number].row_digest) and theirs.agrees(digest) and self._may_match(found, number)
        ]
        numbers.sort(key=lambda number: (number != here, _stem(entries[number].path) != _stem(found.path)))
        for number in numbers[:_MOST_TWINS]:
            files = [file for file in (self.own_file(number, found.path), found.file) if file]
            if len(files) == 2:
                is_sure = likeness.are_twins(design, files[0], files[1], open_file)
            else:
                is_sure = bool(files) and not likeness.could_be_chance(design, files, open_file)
            if is_sure:
                yield number
