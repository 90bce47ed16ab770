"""Files enter a model, grow, take other names, and leave it."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from streamblr.contents.contents import Contents
from streamblr.contents.packing import absorbed, bounds_of, part_of
from streamblr.contents.rebuilding import rebuilt, without
from streamblr.design.row_digest import RowDigest
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.tail import Tail
from streamblr.ledger.entries import Entry
from streamblr.ledger.parts import Member, Part, Parts, fused, members_of
from streamblr.ledger.rereading import Counted, Reader

# Of all the bytes. Taking a file out of a part below this size is quick enough.
_LARGE_SHARE = 0.04


class Read(NamedTuple):
    """A file, or what has been added to one, as it was just read. The entry counts the rows of both summaries."""

    entry: Entry
    stamp: str
    rows: SteppedSummary
    last_line: SteppedSummary | None = None  # if that has no line end

    def members(self, mark: str) -> dict[str, Member]:
        members = {mark: Member(self.entry.size, self.rows.latest)}
        return members | {f"{mark}+": Member(0, self.last_line.latest)} if self.last_line else members


class Renaming(NamedTuple):
    """Some entries, and the files that now hold just their rows."""

    numbers: list[int]
    reads: list[Read]


def _parts_of(design: Design, read: Read, mark: str) -> Parts:
    """Afterwards `read.rows` holds the last line too, since the spellings of one source are judged together."""
    (_, body), *last = read.members(mark).items()
    parts = [part_of(design, {mark: body}, read.rows, read.rows.kept_apart(design), not read.entry.piped)]
    if read.last_line:
        part = part_of(design, dict(last), read.last_line, frozenset(), True)
        read.rows.absorb(design, read.last_line, read.entry.path)
        parts.append(replace(part, apart=read.rows.kept_apart(design)))
    return tuple(parts)


def _place(parts: Parts, name: str) -> int:
    return next(i for i in reversed(range(len(parts))) if name in parts[i].members)


def _renamed(parts: Parts, place: int, names: Collection[str], members: dict[str, Member]) -> Parts:
    others = {name: member for name, member in parts[place].members.items() if name not in names}
    return (*parts[:place], replace(parts[place], members=others | members), *parts[place + 1 :])


def add(contents: Contents, design: Design, read: Read, growing: int | None = None) -> None:
    """The rows of a new file, or those that have been added to the entry `growing`."""
    contents.seal()
    ledger, windowed, bounds = contents.ledger, design.settings.window is not None, bounds_of(design)
    store, entry = contents.store_for(design), replace(read.entry, mark=contents.new_mark())
    before = None if growing is None else ledger.numbered[growing]
    is_only = len(ledger.parts) == (0 if before is None else 1) and not any(part.steps for part in ledger.parts)
    new: Parts
    if is_only and not windowed and read.last_line is None:
        parts, new = ledger.parts, (Part(read.members(entry.mark), None, not entry.piped),)
        apart = read.rows.kept_apart(design)
    else:
        parts, new = contents.spelled_out(), _parts_of(design, read, entry.mark)
        apart = new[-1].apart
    if before is not None:
        place = _place(parts, before.mark)
        member = Member(entry.size, max(new[0].latest, parts[place].members[before.mark].latest))
        parts = fused((*parts, new[0]), [place, len(parts)], bounds.join)
        parts, new = _renamed(parts, place, [before.mark], {entry.mark: member}), new[1:]
    if windowed:
        contents.fall_behind((*parts, *new))
        ledger.parts = bounds.applied(ledger.parts)
    else:
        for rows in read.rows.steps.values():
            store = absorbed(store, rows, apart, entry.path)
        contents.become(store, bounds.applied((*parts, *new)))
    if entry.piped:
        ledger.put(entry)
    else:
        ledger.record(entry, read.stamp, growing)


def settle_last_line(contents: Contents, reader: Reader, number: int, file: File, *, stands: bool) -> SteppedSummary:
    """Before a file whose unended last line was counted grows. That row `stands`, or else it is taken back.

    Returns the rows that were taken back.
    """
    contents.seal()
    ledger, entry = contents.ledger, contents.ledger.numbered[number]
    if stands:
        places = sorted({_place(ledger.parts, name) for name in entry.members})
        latest = max(ledger.parts[_place(ledger.parts, name)].members[name].latest for name in entry.members)
        parts = fused(ledger.parts, places, bounds_of(reader.design).join)
        ledger.parts = _renamed(parts, places[0], entry.members, {entry.mark: Member(entry.size, latest)})
        ledger.put(replace(entry, end=(entry.length, entry.end[1]), tail=Tail.NONE), number)
        return SteppedSummary()
    (row,) = reader.reread([Counted(entry, file, is_last_line=True)])
    digest = entry.row_digest and row.digest and entry.row_digest.plus(RowDigest(*(-value for value in row.digest)))
    counts = entry.rows - row.rows, entry.skipped - row.skipped.rows, entry.filtered - row.skipped.filtered
    _take_out(contents, reader, {entry.last_line})
    ledger.put(
        replace(entry, rows=counts[0], skipped=counts[1], filtered=counts[2], row_digest=digest, tail=Tail.CUT), number
    )
    return row


def bytes_to_reread(contents: Contents, numbers: Collection[int]) -> float:
    """If these entries were removed. Infinite if that takes more than files."""
    names = {name for number in numbers for name in contents.ledger.numbered[number].members}
    parts = without(contents.sealed().parts, names)
    return sum(part.size if part.of_files else float("inf") for part in parts if part.steps is None)


def _take_out(contents: Contents, reader: Reader, names: set[str]) -> None:
    """Rows that return to a window wait for `catch_up`, since the next file may move it forward again."""
    contents.rebuild(without(contents.ledger.parts, names), reader)
    if reader.design.settings.window:
        contents.fall_behind(contents.ledger.parts)


def remove(contents: Contents, reader: Reader, numbers: Collection[int]) -> None:
    if not numbers:
        return
    contents.seal()
    ledger, members, first = contents.ledger, members_of(contents.ledger.parts), contents.first_step
    entries = [ledger.numbered[number] for number in numbers]
    names = {name for entry in entries for name in entry.members}
    blank = {name for entry in entries if entry.is_blank for name in entry.members}
    idle = blank | {name for name in names if members[name].is_before(reader.design.settings.window, first)}
    before, ledger.parts = ledger.parts, without(ledger.parts, idle, held_nothing=True)
    try:
        if names - idle:
            _take_out(contents, reader, names - idle)
    except BaseException:
        ledger.parts = before if any(names - idle & part.members.keys() for part in ledger.parts) else ledger.parts
        raise
    ledger.forget(numbers)
    if names - blank:
        contents.new_mark()


def rename(contents: Contents, reader: Reader, renamings: Sequence[Renaming], summarised: Container[str] = ()) -> None:
    """Entries give way to files that hold the same rows, and the store stays as it is.

    The reads of the `summarised` paths still have their summaries, and so can be parts of their own.
    """
    if not renamings:
        return
    contents.seal()
    ledger, design, bounds = contents.ledger, reader.design, bounds_of(reader.design)
    parts, marked, regrouped = ledger.parts, dict[str, Read](), set[str]()
    for renaming in renamings:
        reads = {contents.new_mark(): read for read in renaming.reads}
        names = {name for number in renaming.numbers for name in ledger.numbered[number].members}
        holders = [part for part in parts if not part.members.keys().isdisjoint(names)]
        hold_nothing_else = all(part.members.keys() <= names for part in holders)
        if hold_nothing_else and not bounds.ordered and all(read.entry.path in summarised for read in reads.values()):
            new = [part for mark, read in reads.items() for part in _parts_of(design, read, mark)]
            parts = (*without(parts, names), *(part.from_step(contents.first_step) for part in new))
        else:
            members = {name: own for mark, read in reads.items() for name, own in read.members(mark).items()}
            parts = under_other_names(parts, design, names, members)
            if len(holders) + len(reads) > 2 and not bounds.ordered:
                regrouped.update(reads)
        marked |= reads
    ledger.parts = bounds.applied(parts)
    ledger.forget(number for renaming in renamings for number in renaming.numbers)
    for mark, read in marked.items():
        ledger.record(replace(read.entry, mark=mark), read.stamp)
    if regrouped:
        ledger.parts = bounds.applied(_split_again(contents, reader, regrouped))


def _split_again(contents: Contents, reader: Reader, marks: set[str]) -> Parts:
    """The parts, with the large ones that hold these marks read again file by file, where the files are all there.

    A compaction fuses the parts of its sources. Where each shares a part with the next, they would all become one.
    """
    parts, done = contents.ledger.parts, list[Part]()
    large = _LARGE_SHARE * sum(part.size for part in parts)
    for part in parts:
        pieces: Parts = (part,)
        if part.steps and part.of_files and part.size > large and len(part.members) > 1 and marks & part.members.keys():
            with suppress(DataError):
                pieces = rebuilt(contents.ledger, reader, (replace(part, steps=None),), contents.first_step)[1]
        done += pieces
    return tuple(done)


def under_other_names(parts: Parts, design: Design, names: set[str], members: dict[str, Member]) -> Parts:
    """The parts that hold `names` as one, in which `members` stand for the same rows."""
    places = [i for i, part in enumerate(parts) if not names.isdisjoint(part.members)]
    return _renamed(fused(parts, places, bounds_of(design).join), places[0], names, members)
