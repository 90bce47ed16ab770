"""Between a model's parts and its store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from streamblr.design.labels import Apart
from streamblr.design.named_summary import NamedSummary, Skipped, levels_from_state
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.groups.store import GroupStore
from streamblr.keyed import forms
from streamblr.keyed.forms import Store
from streamblr.ledger.parts import LARGEST_FOR_FILES, MOST_BYTES, Bounds, Member, Packed, Part
from streamblr.summaries import large
from streamblr.summaries.summary import Summary

WHOLE = "The model"
_MOST_BYTES_AT_ONCE, _NONE = 1 << 20, Skipped().to_state()


def unpacked(design: Design, packed: Packed) -> NamedSummary:
    """Rows that were all skipped may have been read before the columns' kinds were settled."""
    rows = NamedSummary.from_state(packed.state)
    return rows if rows.rows else NamedSummary.empty(design, rows.skipped)


def _at_once(design: Design, each: Sequence[Packed]) -> NamedSummary | None:
    """Many small summaries of one regression over the same columns, which take one factorisation together."""
    first, states = each[0].state, [packed.state for packed in each]
    is_small = len(each) > 2 and sum(packed.nbytes for packed in each) <= _MOST_BYTES_AT_ONCE
    if (
        not is_small
        or design.settings.forgetting
        or any(s["keys"] != [""] or s["levels"] != first["levels"] for s in states)
    ):
        return None
    stack = Summary.stack([Summary.from_state(state["summary"])[0] for state in states])
    skipped = sum((Skipped.from_state(state["skipped"]) for state in states if state["skipped"] != _NONE), Skipped())
    return NamedSummary([""], levels_from_state(first["levels"]), stack.total(), skipped)


def _joined(design: Design, each: Sequence[Packed]) -> Packed | None:
    if (rows := _at_once(design, each)) is not None:
        return Packed.of(rows.to_state())
    rows = unpacked(design, each[0])
    try:
        for later in each[1:]:
            rows.absorb(design, unpacked(design, later), WHOLE)
    except DataError:  # groups that events have given levels of their own may not fit over the levels of them all
        if design.settings.window:
            raise
        return None
    return Packed.of(rows.to_state())


def bounds_of(design: Design) -> Bounds:
    settings = design.settings
    return Bounds(partial(_joined, design), settings.forgetting.counts_rows, settings.window is not None)


def part_of(design: Design, members: Mapping[str, Member], rows: SteppedSummary, apart: Apart, of_files: bool) -> Part:
    """`rows` stay as they are."""
    steps = None
    is_needed = design.settings.window is not None or not of_files
    if is_needed or all(own.dense_bytes <= LARGEST_FOR_FILES for own in rows.steps.values()):
        steps = {step: Packed.of(own.to_state()) for step, own in rows.steps.items()}
        if not is_needed and sum(packed.nbytes for packed in steps.values()) > LARGEST_FOR_FILES:
            steps = None
    return Part(members, steps, of_files, apart, rows.left)


def spelled_out(part: Part, store: Store) -> Part:
    """A model's only part, with the summary that it had no need of while it was the only one."""
    design, rows = store.design, NamedSummary.empty(store.design, store.skipped)
    if isinstance(store, GroupStore) and store.dense_bytes > (LARGEST_FOR_FILES if part.of_files else MOST_BYTES):
        return part
    try:
        if isinstance(store, GroupStore):
            for some in store.named_summaries():
                rows.absorb(design, some, WHOLE)
        else:
            rows.parts = store.epoch.all_parts()
    except DataError:
        return part
    return part_of(design, part.members, SteppedSummary.whole(rows), store.apart, part.of_files)


def _with_distinct_keys(store: GroupStore, rows: NamedSummary) -> Iterator[NamedSummary]:
    """The members of a part may spell one key in several ways, and a store takes each group once at a time."""
    waiting, skipped = list(range(len(rows.keys))), rows.skipped
    while len(first := {store.key(rows.keys[i]): i for i in reversed(waiting)}) < len(waiting):
        some = sorted(first.values())
        yield NamedSummary([rows.keys[i] for i in some], rows.levels, large.taken(rows.summary, np.array(some)))
        waiting = sorted(set(waiting) - set(some))
    if len(waiting) < len(rows.keys):
        keys = [rows.keys[i] for i in waiting]
        rows = NamedSummary(keys, rows.levels, large.taken(rows.summary, np.array(waiting)), skipped)
    yield rows


def absorbed(store: Store, rows: NamedSummary, apart: Apart, source: str) -> Store:
    """The store with these rows too: the same one, unless it has to take another form."""
    store = forms.for_rows(store, rows).keeping_apart(apart)
    store.absorb(rows, source)
    return store


def with_part(store: Store, part: Part) -> Store:
    assert part.steps is not None
    store = store.keeping_apart(part.apart)
    for _, packed in sorted(part.steps.items()):
        rows = unpacked(store.design, packed)
        for some in _with_distinct_keys(store, rows) if isinstance(store, GroupStore) else [rows]:
            store = absorbed(store, some, part.apart, WHOLE)
    return store
