"""What two ledgers have in common, for merging one model into another or saving it in the other's place."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from streamblr.io.files import File
from streamblr.io.unreadable import Unreadable
from streamblr.ledger import history, likeness
from streamblr.ledger.entries import Ledger
from streamblr.ledger.fingerprint import Fingerprint
from streamblr.ledger.matching import Classifier, Status
from streamblr.ledger.parts import members_of
from streamblr.ledger.rereading import Reader
from streamblr.ledger.rewrites import rewrites


class Shared(NamedTuple):
    """How some entries of the second ledger stand to some of the first."""

    status: Status
    first: list[int]
    second: list[int]


def taken_out(ledger: Ledger, other: Ledger) -> set[str]:
    """The marks in a ledger that the other has had, and has removed or replaced."""
    held = {entry.mark for entry in other.numbered.values()}
    marks = (entry.mark for entry in ledger.numbered.values())
    return {mark for mark in marks if mark not in held and history.knows(other.history, mark)}


def unknown_to(ledger: Ledger, other: Ledger) -> list[int]:
    """The entries with rows that the other's past knows nothing of."""
    entries = ledger.numbered.items()
    return [number for number, entry in entries if entry.rows and not history.knows(other.history, entry.mark)]


def _file_of(ledger: Ledger, reader: Reader, number: int) -> File | None:
    """A shard may come from another machine, so only what is at hand is used."""
    try:
        file = None if "://" in ledger.numbered[number].path else reader.locate(ledger, number)
    except Unreadable:
        return None
    return file


def read_by_both(first: Ledger, second: Ledger, reader: Reader) -> list[Shared]:
    """The files that each has read for itself, at any length and under any name."""
    own, others = unknown_to(first, second), unknown_to(second, first)
    if not (own and others):
        return []
    rest = first.copy()
    rest.forget(first.numbered.keys() - set(own))
    for path, number in list(rest.copies()):
        rest.release(path, number)
    share_rows = any(min(count, second.history.get(branch, 0)) for branch, count in first.history.items())
    classifier, found = Classifier(rest, reader), list[Shared]()
    for number in others:
        entry = second.numbered[number]
        status, mine = classifier.classify(Fingerprint.of_entry(entry, partial(_file_of, second, reader, number)))
        # Shards from several machines may well have different files at one path.
        if status is not Status.NEW and (status is not Status.CHANGED or share_rows):
            found.append(Shared(status, [mine], [number]))
            if status is not Status.CHANGED:
                rest.release(rest.numbered.pop(mine).path, mine)
    matched = {number for shared in found for number in shared.second}
    return found + list(_rewritten(first, list(rest.numbered), second, [n for n in others if n not in matched], reader))


def _rewritten(first: Ledger, own: list[int], second: Ledger, others: list[int], reader: Reader) -> Iterator[Shared]:
    """One has read a compaction of files that the other has read."""
    own = sorted((n for n in own if first.numbered[n].row_digest), key=lambda n: first.numbered[n].path)
    others = sorted((n for n in others if second.numbered[n].row_digest), key=lambda n: second.numbered[n].path)
    digests = [[ledger.numbered[n].row_digest for n in numbers] for ledger, numbers in ((first, own), (second, others))]
    for old, new in rewrites(list(filter(None, digests[0])), list(filter(None, digests[1]))):
        shared = Shared(Status.REWRITTEN, [own[i] for i in old], [others[i] for i in new])
        sides = (first, shared.first), (second, shared.second)
        for ledger, numbers in sides if len(old) + len(new) > 2 else ():
            files = [file for number in numbers if (file := _file_of(ledger, reader, number))]
            if len(files) == len(numbers) and not likeness.could_be_chance(reader.design, files, reader.open):
                yield shared
                break


def lacked_by(model: Ledger, saved: Ledger, reader: Reader | None) -> str | None:
    """What saving the model in the other's place would lose, if anything."""
    runs = members_of(saved.parts).items()
    if any(not history.is_mark(name) and own.amount > model.history.get(name, 0) for name, own in runs):
        return "rows from events or tables"
    shared = [] if reader is None else read_by_both(model, saved, reader)
    held = {number for one in shared if one.status not in (Status.GROWN, Status.CHANGED) for number in one.second}
    if lacking := [number for number in unknown_to(saved, model) if number not in held]:
        return f"the rows of {saved.numbered[lacking[0]].path}"
    held_by = {model.numbered[number].mark for one in shared for number in one.first}
    removed = taken_out(model, saved) - held_by
    path = next((entry.path for entry in model.numbered.values() if entry.mark in removed and entry.rows), None)
    return path and f"the removal of {path}"
