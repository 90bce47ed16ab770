"""A keyed model from one tuning of its prior to the next: the rows up to it, and the events since.

Those two are all of the state. The rest is worked out from them when it is asked for, so reading or saving a model
changes no later result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from streamblr.design.directory import Directory, tied
from streamblr.design.events import Event
from streamblr.design.key_labels import encoded
from streamblr.design.keyed_rows import KeyedRows, Parts, appended, labels_of
from streamblr.design.keys import keys_of
from streamblr.design.labels import Apart
from streamblr.design.terms import Design, Level
from streamblr.errors import UndeterminedError
from streamblr.inference.mixed.posterior import solve
from streamblr.inference.mixed.problem import largest_key
from streamblr.inference.mixed.solution import UNSEEN, Solution
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.inference.mixed.tuning import MixedTuning
from streamblr.keyed.live import room_for_levels
from streamblr.results.keyed import KeyedFit
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.blocks import Block
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.summary import FADED

# Up to so many rows, the prior is tuned to all of them whenever the model is read.
_YOUNG = 256
# After that it is tuned again once the rows have grown, or aged by a half-life, by one part in so many.
_LAG = 8
_LEAST_WAIT = 2_048


class KeyedEvent(NamedTuple):
    values: list[float]  # the summary's columns, as they were given
    levels: list[Level]  # of each key
    weight: float
    time: float

    @classmethod
    def of(cls, design: Design, event: Event) -> KeyedEvent:
        keys = keys_of(design)
        slopes = [event.levels[term][1] for term in keys.slopes]
        values = [1.0, *event.numbers, *slopes, *(event.targets or [0.0] * len(design.targets))]
        return cls(values, [event.levels[terms[0]][0] for terms in keys.terms], event.weight, event.time)


class Epoch:
    def __init__(self, design: Design, apart: Apart, parts: Parts, events: Sequence[KeyedEvent] = ()) -> None:
        self.design, self.apart, self.parts, self.events = design, apart, parts, list[KeyedEvent]()
        self._keys, self._rows_before = keys_of(design), sum(part.summary.rows for part in parts)
        # For each key, the levels that the events have brought, by what their spellings have in common.
        self.new_levels: list[dict[Level, Level]] = [{} for _ in self._keys.terms]
        self.clock = self._clock_before = max((float(part.summary.tally.clock[FADED]) for part in parts), default=0.0)
        self.tunings: list[MixedTuning] | None = None  # to the rows before the events
        self._fit: tuple[int, KeyedFit] | None = None
        for event in events:
            self.add(event)

    def to_state(self) -> dict[str, Any]:
        events = None
        if self.events:
            values, levels, weights, times = zip(*self.events, strict=True)
            events = {"numbers": np.column_stack([weights, times, values]), "levels": levels}
        tunings = [tuning.to_state() for tuning in self.tunings or ()]
        return {"parts": [part.to_state() for part in self.parts], "events": events, "tunings": tunings}

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design, apart: Apart) -> Epoch:
        stored = state["events"] or {"numbers": np.empty(0), "levels": []}
        each = zip(stored["numbers"].tolist(), stored["levels"], strict=True)
        events = [
            KeyedEvent(values, list(map(tuple, levels)), weight, time) for (weight, time, *values), levels in each
        ]
        epoch = cls(design, apart, tuple(map(KeyedRows.from_state, state["parts"])), events)
        epoch.tunings = [MixedTuning(**tuning) for tuning in state["tunings"]] or None
        return epoch

    def up_to(self, count: int | None = None) -> Epoch:
        """A copy with only the first so many events."""
        epoch = Epoch(self.design, self.apart, self.parts)
        epoch.tunings = self.tunings
        if "_before" in vars(self):
            epoch._before = self._before
        for event in self.events[:count]:
            epoch.add(event)
        return epoch

    @property
    def rows(self) -> int:
        return self._rows_before + len(self.events)

    @cached_property
    def _before(self) -> tuple[KeyedSummary, list[Directory]] | None:
        return tied(self.design, self.parts, self.apart) if self.parts else None

    @cached_property
    def directories(self) -> list[Directory]:
        """Of the levels before the events."""
        if self._before:
            return self._before[1]
        factors = [[factor.name for factor in self._keys.factors(i)] for i in range(len(self._keys.terms))]
        return [Directory.empty(names, self.apart) for names in factors]

    @cached_property
    def stated(self) -> StatedPrior:
        return StatedPrior.of(self.design.settings.prior, self._keys.layout)

    # Events

    def known(self, key: int, level: Level) -> Level | None:
        """A level as it is held, however it is spelled, or None if it is new."""
        directory = self.directories[key]
        if (found := self.new_levels[key].get(shared := directory.identify(level))) is not None:
            return found
        code = directory.code(shared)
        return None if code == UNSEEN else directory.name(code) if directory.is_respelled else shared

    def add(self, event: KeyedEvent) -> None:
        levels = []
        for key, level in enumerate(event.levels):
            if (held := self.known(key, level)) is None:
                held = self.new_levels[key][self.directories[key].identify(level)] = level
            levels.append(held)
        self.events.append(KeyedEvent(event.values, levels, event.weight, event.time))
        self.clock = max(self.clock, event.time) if self.design.settings.forgetting.timed else 0.0

    @property
    def half_lives(self) -> float:
        """Those that have passed during the events."""
        forgetting = self.design.settings.forgetting
        return (self.clock - self._clock_before if forgetting.timed else len(self.events)) / forgetting.half_life

    def growth(self, index: int) -> float:
        """An event's weight beside a row that was the latest before the events."""
        forgetting = self.design.settings.forgetting
        age = self.events[index].time - self._clock_before if forgetting.timed else index + 1
        return float(2.0 ** (age / forgetting.half_life))

    @cached_property
    def _schedule(self) -> tuple[int, list[float]]:
        """The events until the next tuning, and the new levels of each key that bring it forward.

        A tuning costs as much as the summary's size, so waiting for a share of that keeps an event's cost level.
        """
        if self._before is None or self._rows_before < _YOUNG:
            return _YOUNG - self._rows_before, [math.inf] * len(self.new_levels)
        summary, room = self._before[0], list[float]()
        for i, (key, flat) in enumerate(zip(summary.keys, self.stated.flat, strict=True)):
            fits_a_block = i == largest_key(summary.keys) and not (flat.any() and len(flat) > 1)
            room.append(math.inf if fits_a_block else room_for_levels(len(key), flat))
        return min(self._rows_before // _LAG, max(_LEAST_WAIT, summary.size // _LAG)), room

    @property
    def is_over(self) -> bool:
        wait, room = self._schedule
        if len(self.events) >= wait or (self._rows_before >= _YOUNG and self.half_lives > 1 / _LAG):
            return True
        return any(len(new) > most for new, most in zip(self.new_levels, room, strict=True))

    def all_parts(self) -> Parts:
        """With the events among them."""
        if not self.events:
            return self.parts
        values, levels, weights, times = zip(*self.events, strict=True)
        block = Block(np.transpose(values).copy(), None if set(weights) == {1.0} else np.array(weights))
        block.times = np.array(times) if self.design.settings.forgetting.timed else None
        keys = [encoded(labels_of(own)) for own in zip(*levels, strict=True)]
        return appended(self.design, self.parts, KeyedRows.of(self.design, block, keys))

    # Reading

    def _solved(
        self, summary: KeyedSummary, directories: list[Directory], tunings: list[MixedTuning] | None
    ) -> KeyedFit:
        solutions, failure = list[Solution](), None
        try:
            solutions = solve(summary, self._keys.layout, self.stated, tunings)
        except UndeterminedError as error:
            failure = str(error)
        return KeyedFit.of(self._keys, summary, directories, solutions, failure)

    @cached_property
    def fit_before(self) -> KeyedFit:
        """To the rows before the events."""
        assert self._before is not None
        fit = self._solved(*self._before, self.tunings)
        self.tunings = [solution.tuning for solution in fit.posterior.solutions] or None
        return fit

    @property
    def holds_tuning(self) -> bool:
        """Whether the events come under the prior that was tuned to the rows before them."""
        return self._rows_before >= _YOUNG and (self.tunings is not None or not self.fit_before.posterior.failure)

    def fit(self) -> KeyedFit:
        """To all the rows."""
        if not self.events:
            return self.fit_before
        if self._fit is None or self._fit[0] != len(self.events):
            self._fit, tunings = None, None
            if self.holds_tuning and self.tunings:
                tunings = [tuning.faded(2.0**-self.half_lives, self.stated) for tuning in self.tunings]
            self._fit = len(self.events), self._solved(*tied(self.design, self.all_parts(), self.apart), tunings)
        return self._fit[1]
