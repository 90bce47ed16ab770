"""A keyed model from one tuning of its prior to the next: the rows up to it, and the events since.

Those two, and the event at which the next tuning began, are all of the state. The rest is worked out from them, so
reading or saving a model changes no later result.
"""

from __future__ import annotations

import copy
from array import array
from operator import gt
from typing import Any

from streamblr.design.keyed_rows import KeyedRows, Parts, appended
from streamblr.design.labels import Apart
from streamblr.design.terms import Design, Level
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.inference.mixed.tuning import MixedTuning
from streamblr.keyed.base import Base
from streamblr.keyed.events import KeyedEvent, KeyedEvents


class Epoch:
    def __init__(self, design: Design, base: Base) -> None:
        """`design` may have other limits than the base's."""
        self.design, self.base, self.events = design, base, KeyedEvents(base.keys)
        self.cut: int | None = None  # how many of the events the next tuning takes in, once it has begun
        self.codes = array("q")  # of each event's level of each key
        # For each key, the codes of the levels that the events have brought, by what their spellings have in common.
        self.new_levels: list[dict[Level, int]] = [{} for _ in base.keys.terms]
        self._new_names: list[list[Level]] = [[] for _ in base.keys.terms]
        self._forgetting, self.clock = design.settings.forgetting, base.clock
        self.half_lives = 0.0  # those that have passed during the events
        # For each key, the last search of its directory, since a prediction and an event need the same one thrice.
        self._searches: list[tuple[Level, int, Level]] = [((), UNSEEN, ())] * len(self.new_levels)
        self._whole: Base | None = None

    @classmethod
    def after(cls, design: Design, apart: Apart, parts: Parts) -> Epoch:
        return cls(design, Base(design, apart, parts))

    def to_state(self) -> dict[str, Any]:
        return {
            "parts": [part.to_state() for part in self.base.parts],
            "events": self.events.to_state() if self.events.count else None,
            "tunings": [tuning.to_state() for tuning in self.base.tunings or ()],
            "cut": self.cut,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design, apart: Apart) -> Epoch:
        tunings = [MixedTuning(**tuning) for tuning in state["tunings"]] or None
        epoch = cls(design, Base(design, apart, tuple(map(KeyedRows.from_state, state["parts"])), tunings))
        if state["events"]:
            events = KeyedEvents.from_state(state["events"], epoch.base.keys)
            epoch.add_from(events, 0, events.count)
        epoch.cut = state["cut"]
        if epoch.cut is not None and not 0 < epoch.cut <= epoch.events.count:
            raise ValueError("a tuning takes in more events than there are")
        return epoch

    def copy(self) -> Epoch:
        epoch = copy.copy(self)
        epoch.events, epoch.codes = self.events.first(self.events.count), self.codes[:]
        epoch.new_levels, epoch._new_names = list(map(dict, self.new_levels)), list(map(list, self._new_names))
        epoch._searches = self._searches.copy()
        return epoch

    def up_to(self, count: int) -> Epoch:
        """As it was after so many events, whatever an interrupt has left of later ones."""
        epoch = Epoch(self.design, self.base)
        epoch.add_from(self.events, 0, count)
        epoch.cut = self.cut if self.cut and self.cut <= count else None
        return epoch

    @property
    def rows(self) -> int:
        return self.base.rows + self.events.count

    # Events

    def find(self, key: int, level: Level) -> tuple[int, Level]:
        """A level's code or UNSEEN, however it is spelled, and what all its spellings have in common."""
        sought, code, shared = self._searches[key]
        if sought != level:
            directory = self.base.directories[key]
            code = directory.code(shared := directory.identify(level))
            self._searches[key] = level, code, shared
        return self.new_levels[key].get(shared, UNSEEN) if code == UNSEEN else code, shared

    def add(self, event: KeyedEvent) -> None:
        """Each level is kept as it is held, however the event spells it."""
        self._whole, names = None, []
        for key, level in enumerate(event.levels):
            directory, new_names = self.base.directories[key], self._new_names[key]
            code, shared = self.find(key, level)
            if code == UNSEEN:
                code = self.new_levels[key][shared] = directory.size + len(new_names)
                new_names.append(tuple(map(str, level)))
            if code >= directory.size:
                names.append(new_names[code - directory.size])
            else:
                names.append(directory.name(code) if directory.is_respelled else shared)
            self.codes.append(code)
        if self._forgetting.timed:
            self.clock = max(self.clock, event.time)
        self.half_lives = self.age(self.events.count, self.clock)
        self.events.append(event, names)

    def add_from(self, events: KeyedEvents, start: int, stop: int) -> None:
        for index in range(start, stop):
            self.add(events[index])

    def age(self, index: int, time: float) -> float:
        """The half-lives from the base's latest row to an event."""
        forgetting = self._forgetting
        return (time - self.base.clock if forgetting.timed else index + 1) / forgetting.half_life

    @property
    def is_due(self) -> bool:
        """Whether the next tuning should begin."""
        schedule = self.base.schedule
        if self.events.count >= schedule.events or self.half_lives > schedule.half_lives:
            return True
        return any(map(gt, map(len, self.new_levels), schedule.new_levels))

    @property
    def is_spent(self) -> bool:
        """Whether the next tuning cannot wait, and must take in all the events."""
        schedule = self.base.schedule
        if self.half_lives > schedule.most_half_lives or (not schedule.delay and self.is_due):
            return True
        return any(map(self.new_levels.__getitem__, schedule.rigid_keys))

    # Reading

    def all_parts(self) -> Parts:
        """With the events among them."""
        return (
            appended(self.design, self.base.parts, self.events.summarised()) if self.events.count else self.base.parts
        )

    def whole(self) -> Base:
        """All the rows, under the prior that holds for them."""
        base = self.base
        if not self.events.count:
            return base
        if self._whole is None:
            tunings = None
            if base.holds_tuning and base.tunings:
                tunings = [tuning.faded(2.0**-self.half_lives, base.stated) for tuning in base.tunings]
            self._whole = Base(self.design, base.apart, self.all_parts(), tunings)
        return self._whole
