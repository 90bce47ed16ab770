"""Events into a store: all of them, or none."""

from __future__ import annotations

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
    return not store.features_of(key).has_label(term, factor, event.levels[term][0][factor])


def _require_room(store: GroupStore, keys: list[str], events: Sequence[Event], max_new: int | None) -> bool:
    """Refuse events that would pass a limit. Returns whether they bring any new level or group."""
    design = store.design
    added: dict[str, set[tuple[int, Level]]] = defaultdict(set)
    for key, event in zip(keys, events, strict=True) if design.sparse else ():
        features = store.features_of(key)
        for term, (level, _) in enumerate(event.levels):
            if features.code(term, level) < 0:
                added["" if store.pools else key].add((term, features.identify(term, level)))
    new_keys = {key for key in keys if key not in store.places}
    require_few_new(len(new_keys) + len(set().union(*added.values())), max_new)
    shared = store.stacks[0].features.spelled if store.pools else design.no_levels()
    for key, more in added.items():
        known = enumerate(store.features_of(key).known)
        levels = [[*own, *(new for t, new in more if t == term)] for term, own in known]
        design.require_room(levels, "The update")
        shared = levels if store.pools else shared
    if new_keys or added:
        require_groups(design, len(store.places) + len(new_keys))
        require_memory(design, len(store.places) + len(new_keys), shared)
    return bool(added or new_keys)


def _undoing(store: GroupStore, keys: list[str], brought: Sequence[tuple[str, str]]) -> Callable[[], None]:
    """A function that takes back whatever events with these keys do to the store from now on."""
    count, places = len(store.stacks), {key: store.places.get(key) for key in keys}
    groups: dict[int, list[int]] = defaultdict(list, {0: []} if store.pools else {})
    for place in filter(None, places.values()):
        groups[place.stack].append(place.group)
    stacks = {number: store.stacks[number] for number in groups}
    restorers = [stacks[number].posterior.undoing(own) for number, own in groups.items()]
    restorers += [stack.undoing_admissions() for stack in stacks.values()]

    def undo() -> None:
        for number, stack in stacks.items():
            store.stacks[number] = stack
        for restore in restorers:
            restore()
        for key, before in places.items():
            if before is not None:
                store.places[key] = before
            elif (place := store.places.get(key)) is not None:
                if place.group < (posterior := store.stacks[place.stack].posterior).n_groups:
                    posterior.clear(place.group)
                store.spellings.pop(key, None)
                del store.places[key]
        del store.stacks[count:]
        for value in brought:
            store.from_events.pop(value, None)

    return undo


def _undoing_levels(store: GroupStore, brought: Sequence[tuple[str, str]]) -> Callable[[], None]:
    """The same for one event without groups, with no copy of the summaries: a row that is in stays in."""
    stack, rows = store.stacks[0], store.rows
    free = stack.undoing_admissions()

    def undo() -> None:
        if store.rows == rows:
            store.stacks[0] = stack
            free()
            for value in brought:
                store.from_events.pop(value, None)

    return undo


def _add_group(store: GroupStore, key: str, text: str) -> None:
    """Groups can share a stack for good only if they have no levels, or are pooled."""
    spellings = store.respelled([text])
    if store.design.sparse and not store.pools:
        store.stacks.append(Stack.empty(store.design, store.apart, 1))
        store.places[key] = Place(len(store.stacks) - 1, 0)
    else:
        store.places[key] = Place(0, store.stacks[0].posterior.add_groups(1)[0])
    store.spellings.update(spellings)


def _add_levels(store: GroupStore, key: str, event: Event) -> None:
    stack, group = store.find(key)
    if stack.posterior.n_groups > 1 and not store.pools:
        summary = stack.posterior.summary(slice(group, group + 1))
        store.give_own_stack(key, *trimmed(store.design, summary, stack.features.spelled))
        stack, group = store.find(key)
    new = {term: level for term, (level, _) in enumerate(event.levels) if stack.features.code(term, level) < 0}
    store.stacks[store.places[key].stack] = stack.admitting(new)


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
    stack.posterior.update(x, y, event.weight, event.time if store.design.settings.forgetting.timed else None, group)


def require_no_measurements(store: GroupStore, events: Sequence[Event]) -> None:
    """A number with a fraction does not become a level of a column that was only guessed to be a category."""
    for event in events if store.design.taken_for_text else ():
        features = store.features_of(store.key(event.key))
        for term, (level, _) in enumerate(event.levels):
            if features.code(term, level) < 0:
                require_no_measurement(store.design, term, level, features.known[term])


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
    is_alone = len(events) == 1 and store.design.settings.by is None
    undo = _undoing_levels(store, list(brought)) if is_alone else _undoing(store, keys, list(brought))
    try:
        store.from_events.update(brought)
        for key, event in zip(keys, events, strict=True):
            _learn_one(store, key, event)
    except BaseException:
        finish(undo)
        raise
    return store
