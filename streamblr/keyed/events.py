"""A keyed model's latest events, as raw rows."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from streamblr.design import key_labels
from streamblr.design.events import Event
from streamblr.design.keyed_rows import KeyedRows
from streamblr.design.keys import Keys
from streamblr.design.terms import Level
from streamblr.summaries.blocks import Block


class KeyedEvent(NamedTuple):
    values: list[float]  # the summary's columns, as they were given
    levels: list[Level]  # of each key
    weight: float
    time: float

    @classmethod
    def of(cls, keys: Keys, event: Event) -> KeyedEvent:
        slopes = [event.levels[term][1] for term in keys.slopes]
        values = [1.0, *event.numbers, *slopes, *(event.targets or [0.0] * len(keys.design.targets))]
        return cls(values, [event.levels[terms[0]][0] for terms in keys.terms], event.weight, event.time)


@dataclass(eq=False)
class KeyedEvents:
    """They lie end to end in two flat sequences, which are quick to copy and give the garbage collector no work."""

    keys: Keys
    numbers: array[float] = field(default_factory=lambda: array("d"))  # each one's weight, time and values
    texts: list[str] = field(default_factory=list)  # each one's label for every factor of every key

    def __post_init__(self) -> None:
        keys, numeric = self.keys, self.keys.layout.numeric
        self._width = 3 + numeric.features + len(keys.slopes) + numeric.targets
        self._spans = list(pairwise(accumulate((len(keys.factors(i)) for i in range(len(keys.terms))), initial=0)))
        self._factors, self.count = self._spans[-1][1], len(self.numbers) // self._width

    def append(self, event: KeyedEvent, names: list[Level]) -> None:
        """With its levels under these names."""
        self.numbers.fromlist([event.weight, event.time, *event.values])
        for name in names:
            self.texts += name
        self.count += 1

    def numbers_of(self, index: int) -> array[float]:
        return self.numbers[index * self._width : (index + 1) * self._width]

    def __getitem__(self, index: int) -> KeyedEvent:
        weight, time, *values = self.numbers_of(index)
        at = index * self._factors
        return KeyedEvent(values, [tuple(self.texts[at + a : at + b]) for a, b in self._spans], weight, time)

    def first(self, count: int) -> KeyedEvents:
        return KeyedEvents(self.keys, self.numbers[: count * self._width], self.texts[: count * self._factors])

    def summarised(self) -> KeyedRows:
        design, columns = self.keys.design, np.array(self.numbers).reshape(-1, self._width).T.copy()
        block = Block(columns[2:], None if (columns[0] == 1).all() else columns[0])
        block.times = columns[1] if design.settings.forgetting.timed else None
        labels = [key_labels.of_texts(self.texts[i :: self._factors]) for i in range(self._factors)]
        return KeyedRows.of(design, block, [key_labels.encoded(labels[a:b]) for a, b in self._spans])

    def to_state(self) -> dict[str, Any]:
        numbers = np.array(self.numbers).reshape(-1, self._width)
        return {"numbers": numbers, "levels": key_labels.to_state(key_labels.of_texts(self.texts))}

    @classmethod
    def from_state(cls, state: dict[str, Any], keys: Keys) -> KeyedEvents:
        texts = key_labels.texts_from_state(state["levels"])
        events = cls(keys, array("d", state["numbers"].astype(float).tobytes()), texts)
        if len(texts) != events.count * events._factors:
            raise ValueError("the events' levels do not fit their numbers")
        return events
