"""Which files hold the rows of counted files that have left, in another order, split or format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

from streamblr.contents.files import Read, Renaming
from streamblr.ledger import likeness
from streamblr.ledger.entries import Entry
from streamblr.ledger.rewrites import rewrites
from streamblr.ledger.survey import Survey

Old = TypeVar("Old")
New = TypeVar("New")


def _with_equal_rows(old: Mapping[Old, Entry], new: Mapping[New, Entry]) -> Iterator[tuple[list[Old], list[New]]]:
    """The keys of some old entries, and of the new ones that together hold the same rows."""
    old_keys = sorted((key for key in old if old[key].row_digest), key=lambda key: old[key].path)
    new_keys = sorted((key for key in new if new[key].row_digest), key=lambda key: new[key].path)
    old_digests = [digest for key in old_keys if (digest := old[key].row_digest)]
    new_digests = [digest for key in new_keys if (digest := new[key].row_digest)]
    for old_places, new_places in rewrites(old_digests, new_digests):
        yield [old_keys[i] for i in old_places], [new_keys[i] for i in new_places]


def _could_be_chance(survey: Survey, paths: Sequence[str]) -> bool:
    reader, listed = survey.classifier.reader, survey.classifier.listed
    return likeness.could_be_chance(reader.design, [listed[path] for path in paths], reader.open)


def among_arrivals(survey: Survey, numbers: Sequence[int], arrivals: Mapping[str, Read]) -> list[Renaming]:
    """Those of these entries whose rows are in files that have not been counted yet."""
    entries, found = survey.ledger.numbered, []
    old, new = {number: entries[number] for number in numbers}, {path: read.entry for path, read in arrivals.items()}
    for some, paths in _with_equal_rows(old, new):
        # Chance does not matter where the old rows would leave anyway, or where the two were compared side by side.
        was_twin = len(some) == len(paths) == 1 and survey.copies.get(paths[0]) == some[0]
        if was_twin or all(map(survey.is_mirrored, some)) or not _could_be_chance(survey, paths):
            found.append(Renaming(some, [arrivals[path] for path in paths]))
    return found


def counted_twice(survey: Survey, gone: Sequence[int]) -> list[int]:
    """The entries whose compaction or split was counted while they still lay beside it.

    The search finds more among fewer files, so it starts with the likeliest: the files that came after those that are
    `gone`. Then it takes in all that are there, and those that earlier runs found gone, since deleting takes time.
    """
    if not gone:
        return []
    entries, listed, first = survey.ledger.numbered, survey.classifier.listed, min(gone)
    left = {*survey.vanished, *survey.beside}
    kept = [number for number, entry in entries.items() if entry.kept and number not in left]
    old = {number: entries[number] for number in gone}
    there = {n: entry for n, entry in entries.items() if entry.path in listed and n not in left and not entry.kept}
    twice: list[int] = []

    def search(new: Mapping[int, Entry]) -> None:
        for sources, compacted in _with_equal_rows(old, new):
            # One file beside one other was compared when it came, and then counted on purpose.
            if len(sources) + len(compacted) > 2 and not _could_be_chance(survey, [new[n].path for n in compacted]):
                twice.extend(sources)
                for number in sources:
                    del old[number]
                for number in compacted:
                    del there[number]

    search({number: entry for number, entry in there.items() if number > first})
    if old:
        old |= {number: entries[number] for number in kept}
        search(dict(there))
    return twice
