"""From a dict or a parsed event to a row of features."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from streamblr.design.events import Event, Row
from streamblr.design.features import Features
from streamblr.design.labels import identity, label
from streamblr.design.terms import Level
from streamblr.inference.penalty import Unseen
from streamblr.linalg.arrays import Array

# What the quick route raises for a row that needs the careful one, which converts it or names its fault.
NOT_PLAIN = (KeyError, TypeError, ValueError, IndexError, OverflowError, struct.error)


def never_plain(_: Row) -> Array:
    raise TypeError


class RowEncoder:
    """Every row is written into the same memory, so it lasts until the next.

    `plain(row)` is the quick route, for a dict of numbers and known levels. It raises NOT_PLAIN on any other.
    """

    def __init__(self, features: Features) -> None:
        self._features, self._x = features, np.zeros(features.count)
        self._memory: Any = self._x.data
        spans = zip(features.design.terms, features.design.spans(features.levels), strict=True)
        # One call writes the numbers and, as padding, zeros over the indicators.
        runs = groupby(spans, lambda pair: bool(pair[0].categorical))
        sizes = [(are_levels, sum(len(span) for _, span in run)) for are_levels, run in runs]
        codes = "".join(f"{8 * size}x" if are_levels else f"{size}d" for are_levels, size in sizes)
        self._pack = struct.Struct("=" + codes).pack_into
        self._known: list[dict[Any, int]] = []
        self.plain = self._plain_reader() if features.design.has_plain_rows else never_plain

    def _places(self, term: int, levels: Sequence[Level]) -> dict[Any, int]:
        """The values that are known to find a level, each put to the same rule as on the careful route."""
        features, name = self._features, self._features.design.sparse[term].name
        values: list[Any] = [text for (text,) in levels]
        # Python takes 1, 1.0 and True for one key, so they are listed only where they are one level.
        whole = (shared for text in values if (shared := identity(text)).removeprefix("-").isdecimal())
        numbers = [int(shared) for shared in whole if (name, shared) not in features.apart]
        codes = {value: features.code(term, (str(label(value)),)) for value in values + numbers}
        return {value: features.starts[term] + code for value, code in codes.items() if code >= 0}

    def _plain_reader(self) -> Callable[[Row], Array]:
        design, pack, memory, x = self._features.design, self._pack, self._memory, self._x
        names = [term.name for term in design.dense]
        numbers = itemgetter(*names) if len(names) > 1 else lambda row: [row[name] for name in names]
        self._known = [self._places(*pair) for pair in enumerate(self._features.known)]
        places = [(term.name, known) for term, known in zip(design.sparse, self._known, strict=True)]

        def read(row: Row) -> Array:
            pack(memory, 0, *numbers(row))
            for name, place in places:
                memory[place[row[name]]] = 1.0
            return x

        return read

    def admit(self, term: int, level: Level) -> None:
        """A level that has just been given a column."""
        if self._known:
            self._known[term].update(self._places(term, [level]))

    def encode(self, event: Event) -> tuple[Array, list[Unseen]]:
        """The features, and the event's levels that have no coefficient."""
        features, unseen = self._features, []
        self._pack(self._memory, 0, *event.numbers)
        for term, (level, value) in enumerate(event.levels):
            if (code := features.code(term, level)) < 0:
                unseen.append(features.unseen(term, level, value))
            else:
                self._x[features.starts[term] + code] = value
        return self._x, unseen
