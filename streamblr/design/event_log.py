"""Events as they came, until there are enough of them to summarise at once, at a small share of their own cost."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from streamblr.design import key_labels
from streamblr.design.chunks import Encoded
from streamblr.design.events import Event, Row
from streamblr.design.keyed_rows import labels_of
from streamblr.design.keys import keys_of
from streamblr.design.labels import label
from streamblr.design.named_summary import NamedSummary
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design, Level, in_order
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.gram import Indicators
from streamblr.summaries.blocks import Block

# An event's numbers, levels and key, and then its time and its levels' values; its targets; and its weight.
Logged = tuple[Sequence[Any], Any, Any]
_MOST_ROWS, _MOST_CELLS = 4_096, 2_000_000
_CELLS_AT_ONCE = 2_000
_SOURCE = "The events"


def _text(value: Any) -> str:
    return value if type(value) is str else str(label(value))


def _coded(values: Sequence[Any], name: Callable[[Any], Any], order: Callable[[Any], Any]) -> tuple[Indices, Any]:
    names = {value: name(value) for value in set(values)}
    places = {own: i for i, own in enumerate(order(set(names.values())))}
    codes = {value: places[own] for value, own in names.items()}
    return np.fromiter(map(codes.__getitem__, values), np.intp, len(values)), list(places)


def _level(value: Any) -> Level:
    return value if type(value) is tuple else (_text(value),)


class EventLog:
    """A log that `is_short` holds the GIL only briefly at each step of its summary."""

    def __init__(self, design: Design, *, is_short: bool) -> None:
        self.design, self.events = design, list[Logged]()
        self.length = min(
            _MOST_ROWS // 4 if is_short else _MOST_ROWS,
            _MOST_CELLS // (1 + design.dense_width + len(design.sparse)) + 1,
        )
        by = design.settings.by
        names = [term.name for term in (*design.dense, *design.sparse)] + ([] if by is None else [by])
        # For a row that takes the quick route, whose values need no conversion.
        self.values_of: Callable[[Row], Sequence[Any]] = (
            itemgetter(*names) if len(names) > 1 else lambda row: [row[name] for name in names]
        )

    def add(self, events: Sequence[Event]) -> None:
        self.events += [
            ((*numbers, *(level for level, _ in levels), key, time, *(value for _, value in levels)), targets, weight)
            for key, numbers, levels, targets, weight, time in events
            if weight > 0
        ]

    def copy(self) -> EventLog:
        other = copy.copy(self)
        other.events = self.events[:]
        return other


def summary_of(design: Design, events: Sequence[Logged]) -> SteppedSummary:
    if (window := design.settings.window) is None:
        return SteppedSummary.whole(_named(design, events))
    place, by_step = design.dense_width + len(design.sparse) + 1, dict[int, list[Logged]]()
    for event in events:
        by_step.setdefault(int(window.steps_of(event[0][place])), []).append(event)
    steps = {step: _named(design, own) for step, own in by_step.items()}
    return SteppedSummary(steps, len(events), latest=max(event[0][place] for event in events))


def _named(design: Design, events: Sequence[Logged]) -> NamedSummary:
    settings, numeric = design.settings, design.dense_width
    values, targets, weights = zip(*events, strict=True)
    columns, at_key = list(zip(*(own[numeric:] for own in values), strict=False)), len(design.sparse)
    if len(design.targets) == 1:
        targets = tuple([own[0] if type(own) is list else own for own in targets])
    features, step = np.ones((1 + numeric, len(events))), _CELLS_AT_ONCE // (1 + numeric) + 1
    for start in range(0, len(events) if numeric else 0, step):  # NumPy holds the GIL while it converts
        features[1:, start : start + step] = np.array([own[:numeric] for own in values[start : start + step]], float).T
    outcomes = np.array(targets, float).reshape(len(events), -1).T
    block = Block(np.vstack([features, outcomes]), None if set(weights) == {1} else np.array(weights, float))
    block.times = np.array(columns[at_key + 1], float) if settings.time is not None else None

    def multiplier(term: int) -> Array:
        return np.array(columns[at_key + 2 + term], float)

    is_keyed = design.needs_keys([len(set(map(_level, set(column)))) for column in columns[:at_key]])
    coded = [_coded(column, _level, sorted if is_keyed else in_order) for column in columns[:at_key]]
    rows = Encoded(block, [levels for _, levels in coded], [""], None, None, 0, {})
    if is_keyed:
        keys = keys_of(design)
        block.values = np.vstack([features, *map(multiplier, keys.slopes), outcomes])
        rows.keyed = []
        for terms in keys.terms:
            codes, labels = key_labels.encoded(labels_of(coded[terms[0]][1]))
            rows.keyed.append((codes[coded[terms[0]][0]], labels))
    elif coded:
        for i, (term, (codes, levels)) in enumerate(zip(design.sparse, coded, strict=True)):
            block.sparse.append(Indicators(codes, len(levels), multiplier(i) if term.numeric else None))
        block.order = design.order(rows.levels, len(design.targets))
    if settings.by is not None:
        rows.groups, rows.keys = _coded(columns[at_key], _text, sorted)
    return NamedSummary.of(design, rows, _SOURCE)
