"""Two models as one: the union of their parts, so that what they share counts once.

A file that one copy has taken out, or replaced, stays out.
"""

from __future__ import annotations

import math
from dataclasses import replace

from streamblr.contents.contents import Contents
from streamblr.contents.files import under_other_names
from streamblr.contents.packing import bounds_of, unpacked
from streamblr.contents.rebuilding import rebuilt
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.groups import merging
from streamblr.groups.store import GroupStore
from streamblr.keyed import forms
from streamblr.keyed.forms import Store
from streamblr.ledger import history, overlap, union
from streamblr.ledger.entries import JournalPosition, Ledger
from streamblr.ledger.matching import Status
from streamblr.ledger.parts import Packed, Parts, members_of
from streamblr.ledger.rereading import Reader


def _in_terms_of(design: Design, theirs: Contents) -> None:
    """Give the other model's summaries this design's order of terms."""
    assert theirs.store is not None
    own, parts = theirs.store.design, list(theirs.ledger.parts)
    if theirs.store.rows:
        merging.require_same_columns(design, own)
    for i, part in enumerate(parts) if [t.name for t in own.terms] != [t.name for t in design.terms] else ():
        if part.steps:
            steps = {step: forms.reordered(unpacked(own, packed), own, design) for step, packed in part.steps.items()}
            parts[i] = replace(part, steps={step: Packed.of(rows.to_state()) for step, rows in steps.items()})
    theirs.ledger.parts = tuple(parts)


def _twice(mine: str, theirs: str) -> DataError:
    again = "" if mine == theirs else f" (the other read it as {theirs})"
    return DataError(
        f"Both models hold the rows of {mine}{again}, so merging would count them twice. Take that file out of one of "
        f"them with `remove()`."
    )


def _resolve_files(mine: Ledger, theirs: Ledger, reader: Reader) -> set[str]:
    """Give files that both have read one set of marks, and return the marks that no longer count."""
    are_copies = history.are_copies(mine.history, theirs.history)
    outdated = overlap.taken_out(mine, theirs) | overlap.taken_out(theirs, mine)
    members = members_of((*mine.parts, *theirs.parts))
    for status, own, other in overlap.read_by_both(mine, theirs, reader):
        a, b = [mine.numbered[number] for number in own], [theirs.numbered[number] for number in other]
        if status is Status.CHANGED:
            raise DataError(
                f"These copies of one model have read different versions of {a[0].path}. Take it out of one of them "
                f"with `remove()`."
            )
        if not are_copies:
            raise _twice(a[0].path, b[0].path)
        if status in (Status.GROWN, Status.OLDER):
            outdated.add((a if status is Status.GROWN else b)[0].mark)
            continue
        # Whichever copy merges, the same marks must win, or a later merge would take both for removed.
        mine_win = min(entry.mark for entry in a) < min(entry.mark for entry in b)
        winner, winning, loser, losing = (mine, own, theirs, other) if mine_win else (theirs, other, mine, own)
        names = {name for number in losing for name in loser.numbered[number].members}
        instead = {name: members[name] for number in winning for name in winner.numbered[number].members}
        loser.parts = under_other_names(loser.parts, reader.design, names, instead)
        loser.forget(losing)
    return outdated


def _united_ledger(mine: Ledger, theirs: Ledger, outdated: set[str]) -> Ledger:
    ledger = mine.copy()
    ledger.forget([number for number, entry in mine.numbered.items() if entry.mark in outdated])
    outdated = outdated | {entry.mark for entry in ledger.numbered.values()}
    numbers = {old: ledger.put(entry) for old, entry in theirs.numbered.items() if entry.mark not in outdated}
    ledger.paths |= {path: (stamp, numbers[old]) for path, (stamp, old) in theirs.paths.items() if old in numbers}
    ledger.options, ledger.history = theirs.options | mine.options, history.united(mine.history, theirs.history)
    if "time_limit" in theirs.options:  # the earlier one holds for the files of both
        ledger.options["time_limit"] = min(ledger.options["time_limit"], theirs.options["time_limit"])
    ledger.journal = _later_position(mine, theirs)
    return ledger


def _later_position(mine: Ledger, theirs: Ledger) -> JournalPosition | None:
    are_copies = history.are_copies(mine.history, theirs.history)
    if mine.journal and theirs.journal and mine.journal.id == theirs.journal.id:
        if not are_copies:
            raise DataError("Both models hold rows from the same server, so merging would count them twice. Keep one.")
        return max(mine.journal, theirs.journal)
    return mine.journal or (theirs.journal if are_copies else None)


def _assembled(sides: list[tuple[Store, Parts]], ledger: Ledger, reader: Reader) -> tuple[Store, Parts]:
    (mine, my_parts), (theirs, their_parts) = sides
    design, window = reader.design, reader.design.settings.window
    counted = {name for entry in ledger.numbered.values() for name in entry.members}
    if (plan := union.plan(my_parts, their_parts, ledger.history, counted, whole=window is None)) is None:
        return forms.merged(mine, theirs), (*my_parts, *their_parts)
    start, parts = None, () if plan.start is None else sides[plan.start][1]
    if plan.start is not None:
        start = mine.copy() if plan.start == 0 else forms.merged(GroupStore.empty(design), theirs)
    latest = max((part.latest for part in plan.rest), default=-math.inf)
    store, rest = rebuilt(ledger, reader, plan.rest, window.first_step(latest) if window else -math.inf, start)
    store.from_events = theirs.from_events | mine.from_events
    return store, (*parts, *rest)


def merge(mine: Contents, theirs: Contents) -> None:
    """`theirs` is a copy, which is used up."""
    mine.seal()
    ours = mine.ledger.copy()
    if not theirs.ledger.parts and not overlap.taken_out(ours, theirs.ledger):
        mine.become(mine.store, ours.parts, _united_ledger(ours, theirs.ledger, set()))
        return
    assert theirs.store is not None
    store = mine.learned or mine.store_for(theirs.store.design)
    reader = replace(theirs.reader(), design=store.design)
    _later_position(ours, theirs.ledger)
    ours.parts, theirs.ledger.parts = mine.spelled_out(), theirs.spelled_out()
    _in_terms_of(store.design, theirs)
    ledger = _united_ledger(ours, theirs.ledger, _resolve_files(ours, theirs.ledger, reader))
    store, parts = _assembled([(store, ours.parts), (theirs.store, theirs.ledger.parts)], ledger, reader)
    united = Contents(mine.settings, store, ledger)
    united.become(store, bounds_of(store.design).applied(parts))
    if any(part.left >= united.first_step > -math.inf for part in parts):  # a file that stays out held the latest time
        united.fall_behind(united.ledger.parts)
        united.catch_up(reader)
    mine.become(united.store, united.ledger.parts, united.ledger)
