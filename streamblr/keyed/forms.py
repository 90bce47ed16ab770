"""Choosing between the dense form and the keyed one. The choice depends on the levels alone, and never goes back."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from streamblr.design.events import Event, Row, parse_all
from streamblr.design.keyed_rows import KeyedRows
from streamblr.design.keys import keys_of
from streamblr.design.named_summary import NamedSummary, Skipped, needs_keys
from streamblr.design.terms import Design
from streamblr.groups import draws, learning, merging
from streamblr.groups.store import GroupStore
from streamblr.inference.layout import Layout
from streamblr.keyed.store import KeyedStore
from streamblr.linalg.arrays import Array

Store = GroupStore | KeyedStore


def for_rows(store: Store, rows: NamedSummary) -> Store:
    """The store, in the form that it needs for these rows too."""
    if isinstance(store, KeyedStore) or not rows.rows or store.design.dense_because:
        return store
    return (
        KeyedStore.of(store) if rows.parts or needs_keys(store.design, store.features().spelled, rows.levels) else store
    )


def _for_events(store: Store, events: Sequence[Event]) -> Store:
    if isinstance(store, KeyedStore) or not store.design.sparse or store.design.dense_because:
        return store
    design, features = store.design, store.stacks[0].features
    if not design.needs_keys([len(own) + len(events) for own in features.known]):
        return store
    if not (events := [event for event in events if event.weight > 0]):
        return store
    brought = ([event.levels[term][0] for event in events] for term in range(len(design.sparse)))
    new = [[level for level in own if features.code(term, level) < 0] for term, own in enumerate(brought)]
    return KeyedStore.of(store) if needs_keys(design, features.known, new) else store


def learn(store: Store, events: Sequence[Event], max_new: int | None, *, judge: bool, filtered: int = 0) -> Store:
    """The store with the events in it. `judge` asks whether their new levels are meant as levels.

    So many `filtered` events came with them, and are only counted.
    """
    if events and isinstance(store := _for_events(store, events), KeyedStore):
        store = store.learn(events, max_new, judge=judge)
    elif events and isinstance(store, GroupStore):
        if judge:
            learning.require_no_measurements(store, events)
        store = learning.learn(store, events, max_new)
    if filtered:
        store.skipped += Skipped(filtered=filtered)
    return store


def draw(store: Store, rows: list[Row], count: int, random: np.random.Generator) -> Array:
    """(targets, count, rows): Thompson draws of the mean."""
    if isinstance(store, KeyedStore):
        return store.draw(parse_all(store.design, rows, learning=False), count, random)
    return draws.draw(store, rows, count, random)


def layout_of(store: Store) -> Layout:
    """For checking a prior's names. The keyed form leaves out its levels."""
    return keys_of(store.design).layout.numeric if isinstance(store, KeyedStore) else store.features().layout


def _fit_densely(mine: GroupStore, theirs: GroupStore) -> bool:
    by_name = dict(zip((term.name for term in theirs.design.sparse), theirs.features().spelled, strict=True))
    more = [by_name.get(term.name, []) for term in mine.design.sparse]
    return not theirs.rows or not needs_keys(mine.design, mine.features().spelled, more)


def _reordered(rows: KeyedRows, theirs: Design, mine: Design) -> KeyedRows:
    """Only the numeric features follow the formula's order."""
    spans = dict(zip((term.name for term in theirs.terms), theirs.spans(theirs.no_levels()), strict=True))
    columns = np.arange(len(rows.summary.origin))
    columns[1 : 1 + mine.dense_width] = [1 + i for term in mine.dense for i in spans[term.name]]
    return rows if (np.diff(columns) > 0).all() else KeyedRows(rows.labels, rows.summary.reordered(columns))


def reordered(rows: NamedSummary, theirs: Design, mine: Design) -> NamedSummary:
    """Rows that were summarised under `theirs`, with the terms in the order of `mine`."""
    if rows.keys:
        return merging.reordered(rows, theirs, mine)
    result = NamedSummary.empty(mine, rows.skipped)
    result.parts = tuple(_reordered(part, theirs, mine) for part in rows.parts)
    return result


def merged(mine: Store, theirs: Store) -> Store:
    """Two models' rows in one store."""
    if theirs.rows:
        merging.require_same_columns(mine.design, theirs.design)
    if isinstance(mine, GroupStore) and isinstance(theirs, GroupStore) and _fit_densely(mine, theirs):
        return merging.merged(mine, theirs)
    store, theirs = KeyedStore.of(mine).copy().keeping_apart(theirs.apart), KeyedStore.of(theirs)
    parts = tuple(_reordered(part, theirs.design, mine.design) for part in theirs.epoch.all_parts())
    store.add_parts(parts, theirs.skipped, "The merged model")
    store.from_events = theirs.from_events | store.from_events
    return store
