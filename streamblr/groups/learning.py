"""Events into a store: all of them, or none."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from streamblr.design.events import Event, require_few_new, require_no_measurement
from streamblr.design.named_summary import require_groups, require_memory, trimmed
from streamblr.design.spellings import BY, respelled
from streamblr.design.terms import Level
from streamblr.groups.stack import Stack
from streamblr.groups.store import GroupStore, Place
from streamblr.runtime.interrupts import finish


def _is_new(store: GroupStore, event: Event, term: int, factor: int) -> bool:
    key = store.key(event.key)
    if term == BY:
        return key not in store.places
    return not store.find(key)[0].features.has_label(term, factor, event.levels[term][0][factor])


def _require_room(store: GroupStore, keys: list[str], events: Sequence[Event], max_new: int | None) -> bool:
    """Refuse events that would pass a limit. Returns whether they bring any new level or group."""
    design = store.design
    added: dict[str, set[tuple[int, Level]]] = defaultdict(set)
    for key, event in zip(keys, events, strict=True) if design.sparse else ():
        features = store.find(key)[0].features
        for term, (level, _) in enumerate(event.levels):
            if features.code(term, level) < 0:
                added[key].add((term, features.identify(term, level)))
    new_keys = {key for key in keys if key not in store.places}
    require_few_new(len(new_keys) + len(set().union(*added.values())), max_new)
    for key, more in added.items():
        known = enumerate(store.find(key)[0].features.spelled)
        design.require_room([[*own, *(new for t, new in more if t == term)] for term, own in known], "The update")
    if new_keys:
        require_groups(design, len(store.places) + len(new_keys))
        require_memory(design, len(store.places) + len(new_keys), design.no_levels())
    return bool(added or new_keys)


def _undoing(store: GroupStore, keys: list[str], brought: Sequence[tuple[str, str]]) -> Callable[[], None]:
    """A function that takes back whatever events with these keys do to the store from now on."""
    count, places = len(store.stacks), {key: store.places.get(key) for key in keys}
    groups = defaultdict(list)
    for place in filter(None, places.values()):
        groups[place.stack].append(place.group)
    stacks = {number: store.stacks[number] for number in groups}
    restorers = [stacks[number].posterior.undoing(own) for number, own in groups.items()]

    def undo() -> None:
        for key, before in places.items():
            if before is not None:
                store.places[key] = before
            elif (place := store.places.get(key)) is not None:
                store.stacks[place.stack].posterior.clear(place.group)
                store.spellings.pop(key, None)
                del store.places[key]
        del store.stacks[count:]
        for number, stack in stacks.items():
            store.stacks[number] = stack
        for restore in restorers:
            restore()
        for value in brought:
            store.from_events.pop(value, None)

    return undo


def _add_group(store: GroupStore, key: str, text: str) -> None:
    """Groups can share a stack for good only if they have no levels."""
    spellings = store.respelled([text])
    if store.design.sparse:
        store.stacks.append(Stack.empty(store.design, store.apart, 1))
        store.places[key] = Place(len(store.stacks) - 1, 0)
    else:
        store.places[key] = Place(0, store.stacks[0].posterior.add_groups(1)[0])
    store.spellings.update(spellings)


def _add_levels(store: GroupStore, key: str, event: Event) -> None:
    stack, group = store.find(key)
    if stack.posterior.n_groups > 1:
        summary = stack.posterior.summary(slice(group, group + 1))
        store.give_own_stack(key, *trimmed(store.design, summary, stack.features.spelled))
        stack, group = store.find(key)
    new = [[level] if stack.features.code(term, level) < 0 else [] for term, (level, _) in enumerate(event.levels)]
    store.stacks[store.places[key].stack] = stack.with_levels(new, hold=True)


def _learn_one(store: GroupStore, key: str, event: Event) -> None:
    if key not in store.places:
        _add_group(store, key, event.key)
    stack, group = store.find(key)
    x, unseen = stack.encoder.encode(event)
    if unseen:
        _add_levels(store, key, event)
        stack, group = store.find(key)
        x, _ = stack.encoder.encode(event)
    y = event.targets[0] if len(event.targets) == 1 else event.targets
    stack.posterior.update(x, y, event.weight, None if math.isnan(event.time) else event.time, group)


def require_no_measurements(store: GroupStore, events: Sequence[Event]) -> None:
    """A number with a fraction does not become a level of a column that was only guessed to be a category."""
    for event in events if store.design.taken_for_text else ():
        features = store.find(store.key(event.key))[0].features
        for term, (level, _) in enumerate(event.levels):
            if features.code(term, level) < 0:
                require_no_measurement(store.design, term, level, features.levels[term])


def learn(store: GroupStore, events: Sequence[Event], max_new: int | None) -> GroupStore:
    """The store with the events in it: the same one, unless they set spellings apart.

    `max_new` limits the levels and groups that they may add.
    """
    events = [event for event in events if event.weight > 0]
    apart, brought = respelled(store.design, events, store.from_events, partial(_is_new, store))
    store = store.keeping_apart(apart)
    keys = [store.key(event.key) for event in events]
    if not _require_room(store, keys, events, max_new) and len(events) == 1:
        _learn_one(store, keys[0], events[0])  # a single update cannot be split
        return store
    undo = _undoing(store, keys, list(brought))
    try:
        store.from_events.update(brought)
        for key, event in zip(keys, events, strict=True):
            _learn_one(store, key, event)
    except BaseException:
        finish(undo)
        raise
    return store
