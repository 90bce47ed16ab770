"""A store from a model's parts. The files of a part without a summary are read again."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from streamblr.contents.packing import absorbed, bounds_of, part_of, with_part
from streamblr.design.columns import listing
from streamblr.design.named_summary import Skipped
from streamblr.design.steps import SteppedSummary
from streamblr.errors import DataError
from streamblr.groups.store import GroupStore
from streamblr.keyed.forms import Store
from streamblr.ledger.entries import Ledger
from streamblr.ledger.history import is_mark
from streamblr.ledger.parts import Part, Parts
from streamblr.ledger.rereading import Counted, Reader


def _to_read(ledger: Ledger, reader: Reader, parts: Parts, first_step: float) -> dict[str, Counted]:
    """Refuses before any reading if something that is needed is gone."""
    needed = [
        name
        for part in parts
        if part.steps is None
        for name, member in part.members.items()
        if not member.is_before(reader.design.settings.window, first_step)
    ]
    if not all(map(is_mark, needed)):
        raise DataError(
            "That takes rows from events or tables in memory to be read again, because the model holds no summary of "
            "them alone, so nothing was changed. Fit everything again with `restart=True`."
        )
    numbers = {name: number for number, entry in ledger.numbered.items() for name in entry.members} if needed else {}
    wanted = [name for name in needed if not ledger.numbered[numbers[name]].is_blank]
    files = {number: reader.locate(ledger, number) for number in dict.fromkeys(map(numbers.__getitem__, wanted))}
    if gone := [ledger.numbered[number].path for number, file in files.items() if file is None]:
        raise DataError(
            f"That takes {listing(gone, 5)} to be read again, which {'is' if len(gone) == 1 else 'are'} gone or "
            f"changed, so nothing was changed. Put back what is missing, take it out too with `remove()`, or fit "
            f"everything again with `restart=True`."
        )
    return {
        name: Counted(entry := ledger.numbered[numbers[name]], file, name == entry.last_line)
        for name in wanted
        if (file := files[numbers[name]])
    }


def rebuilt(
    ledger: Ledger, reader: Reader, parts: Parts, first_step: float = -math.inf, start: Store | None = None
) -> tuple[Store, Parts]:
    """The rows of `parts`, after any in `start`, and those parts as they then are. Nothing else changes."""
    design, bounds = reader.design, bounds_of(reader.design)
    to_read = _to_read(ledger, reader, parts, first_step)
    readings: Iterator[SteppedSummary] = reader.reread(list(to_read.values()))
    store, done = start or GroupStore.empty(design, Skipped()), tuple[Part, ...]()
    for part in parts:
        if part.steps is not None:
            store, done = with_part(store, part := part.from_step(first_step)), (*done, part)
            continue
        for name, member in part.members.items():
            if name not in to_read:
                window = design.settings.window
                left = window.steps_of(member.latest) if window and member.latest > -math.inf else -math.inf
                done = (*done, Part({name: member}, {}, part.of_files, left=left))
                continue
            rows, source = next(readings), to_read[name].file.path
            rows.keep_from(first_step)
            own = part_of(design, {name: member}, rows, rows.kept_apart(design), True)
            for step in rows.steps.values():
                store = absorbed(store, step, own.apart, source)
            done = bounds.applied((*done, own))
    return store, done


def without(parts: Parts, names: set[str], *, held_nothing: bool = False) -> Parts:
    """A part that loses some of its members loses its summary, unless they `held_nothing`."""
    rest = []
    for part in parts:
        if names.isdisjoint(part.members):
            rest.append(part)
        elif members := {name: member for name, member in part.members.items() if name not in names}:
            rest.append(replace(part, members=members, steps=part.steps if held_nothing else None))
    return tuple(rest)
