"""Whether a file repeats or continues one that the ledger has counted."""

from __future__ import annotations

import os
from enum import Enum, auto

from streamblr.design.columns import matches
from streamblr.design.terms import Design
from streamblr.io.compression import codec_of
from streamblr.io.files import File
from streamblr.io.unreadable import Unreadable, reading
from streamblr.ledger import fingerprint
from streamblr.ledger.entries import Entry, Ledger


class Match(Enum):
    DUPLICATE = auto()  # all of its rows are in the entry
    GROWN = auto()  # it starts with the entry's content


def has_moved(ledger: Ledger, entry: Entry, file: File) -> bool:
    """Whether `file` is the entry's own file under a new name, and not a copy of it."""
    if not (entry.inode and file.inode) or entry.path == file.path:
        return False
    try:
        return entry.inode == file.inode != os.stat(entry.path).st_ino
    except OSError:  # a move to another disk keeps only the size and the time
        return entry.inode == file.inode or ledger.paths.get(entry.path, ("", 0))[0] == file.stamp


def continues(file: File, entry: Entry) -> bool:
    """Whether the file, as it is or unpacked, starts with the entry's bytes."""
    if not entry.end:
        return False
    if entry.size <= file.size and fingerprint.digests(file, entry.size)[0] == entry.digest:
        return True
    with reading(file.path):
        return codec_of(file) is not None and fingerprint.unpacked_digest(file, entry.size) == entry.digest


def is_start_of(file: File, digest: str, entry: Entry) -> bool:
    """Whether the entry's file, if it is still there, starts with all of this one, as a log does with its backup."""
    if not entry.end or file.size >= entry.size or file.path == entry.path:
        return False
    try:
        return fingerprint.digests(File(entry.path, entry.size, "", query=file.query), file.size)[0] == digest
    except Unreadable:
        return False


def find_match(
    ledger: Ledger, design: Design, file: File, found: Entry, count_duplicates: bool
) -> tuple[Match, int] | None:
    """The entry that a file at a new path, just read as `found`, is related to."""

    def may_match(number: int) -> bool:
        entry = ledger.entries[number]
        moved = has_moved(ledger, entry, file)
        differing = {key for key, _ in set(entry.partition) ^ set(file.partition)}
        # Equal bytes in two partitions are different rows, unless one file left its partition behind.
        apart = any(matches(key, list(design.columns)) for key in differing) or (entry.partition and file.partition)
        return moved or not (count_duplicates or (differing and apart))

    if not found.rows + found.skipped:  # files without a row, such as fresh logs, are alike without being the same
        return None
    if same := list(filter(may_match, ledger.holding(found.digest))):
        return Match.DUPLICATE, max(same, key=lambda number: has_moved(ledger, ledger.entries[number], file))
    for number in filter(may_match, ledger.starting_like(found)):
        entry = ledger.entries[number]
        if continues(file, entry):
            return Match.GROWN, number
        # The packed file may be gone, so an unpacked one is known by its start, its length and its rows.
        alike = (entry.probes, entry.length, entry.rows) == (found.probes, file.size, found.rows)
        if (alike and entry.size < entry.length) or is_start_of(file, found.digest, entry):
            return Match.DUPLICATE, number
    return None
