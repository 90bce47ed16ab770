"""What a model in the keyed form has learned. Not thread-safe: the Model holds the lock.

Each method changes the store wholly or not at all, even if it is interrupted.
"""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamblr.design import keyed_rows
from streamblr.design.events import Event, require_few_new, require_no_measurement
from streamblr.design.keyed_rows import KeyedRows, Parts, appended
from streamblr.design.keys import keys_of
from streamblr.design.labels import Apart
from streamblr.design.named_summary import NamedSummary, Skipped
from streamblr.design.spellings import EventSpellings, respelled
from streamblr.design.terms import Design, Level
from streamblr.groups.store import GroupStore
from streamblr.inference.prediction import Prediction
from streamblr.keyed.answers import Answers
from streamblr.keyed.epoch import Epoch, KeyedEvent
from streamblr.linalg.arrays import Array
from streamblr.results.keyed import KeyedSnapshot, names_of
from streamblr.runtime.interrupts import finish

# A column that nobody named is taken for an ID with so many levels, in this share of the rows.
_AN_ID = 4_096, 0.9
# From here, sorting and naming a key's levels takes as long as solving, so the two go side by side.
_MANY_LEVELS = 50_000


@dataclass(eq=False)
class KeyedStore:
    epoch: Epoch
    skipped: Skipped
    from_events: EventSpellings
    _answers: Answers | None = field(default=None, init=False)

    @classmethod
    def of(cls, store: GroupStore | KeyedStore) -> KeyedStore:
        """The same rows in the keyed form."""
        if isinstance(store, KeyedStore):
            return store
        parts = tuple(part for rows in store.named_summaries() for part in rows.as_keyed(store.design))
        return cls(Epoch(store.design, store.apart, parts), store.skipped, dict(store.from_events))

    def to_state(self) -> dict[str, Any]:
        return self.epoch.to_state() | {
            "skipped": self.skipped.to_state(),
            "apart": sorted(self.apart),
            "from_events": [[*number, text] for number, text in self.from_events.items()],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design) -> KeyedStore:
        epoch = Epoch.from_state(state, design, frozenset(map(tuple, state["apart"])))
        from_events = {(factor, shared): text for factor, shared, text in state["from_events"]}
        return cls(epoch, Skipped.from_state(state["skipped"]), from_events)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedStore.from_state, (self.to_state(), self.design)

    @property
    def design(self) -> Design:
        return self.epoch.design

    @property
    def apart(self) -> Apart:
        return self.epoch.apart

    @property
    def rows(self) -> int:
        return self.epoch.rows

    @property
    def latest_time(self) -> float:
        return self.epoch.clock

    def _with(self, epoch: Epoch) -> KeyedStore:
        return KeyedStore(epoch, self.skipped, dict(self.from_events))

    def copy(self) -> KeyedStore:
        return self._with(self.epoch.up_to())

    def under(self, design: Design, *, retune: bool) -> KeyedStore:
        """The same rows under other limits or, to `retune`, another prior."""
        if retune:
            design.require_keyable()
            return self._with(Epoch(design, self.apart, self.epoch.all_parts()))
        epoch = self.epoch.up_to()
        epoch.design = design
        return self._with(epoch)

    def keeping_apart(self, apart: Apart) -> KeyedStore:
        """This store, or a copy in which the spellings of these numbers are levels of their own too."""
        return (
            self if apart <= self.apart else self._with(Epoch(self.design, self.apart | apart, self.epoch.all_parts()))
        )

    # Learning

    def absorb(self, later: NamedSummary, source: str) -> None:
        """Add the rows that follow. What they keep apart must be apart already."""
        self.add_parts(later.as_keyed(self.design), later.skipped, source)

    def add_parts(self, later: Parts, skipped: Skipped, source: str) -> None:
        epoch = self.epoch
        if later:
            parts = appended(self.design, epoch.all_parts(), KeyedRows.merged(self.design, later))
            keyed_rows.require_room(self.design, parts, source, *_AN_ID)
            epoch = Epoch(self.design, self.apart, parts)
        finish(self._commit, epoch, self.skipped + skipped)

    def _commit(self, epoch: Epoch, skipped: Skipped) -> None:
        self.epoch, self.skipped, self._answers = epoch, skipped, None

    def _is_new(self, event: Event, term: int, factor: int) -> bool:
        key = next(i for i, terms in enumerate(keys_of(self.design).terms) if term in terms)
        directory, level = self.epoch.directories[key], event.levels[term][0]
        return self.epoch.known(key, level) is None and not directory.has_label(
            factor, directory.identify(level)[factor]
        )

    def _new_levels(self, events: Sequence[KeyedEvent]) -> list[dict[Level, Level]]:
        found: list[dict[Level, Level]] = [{} for _ in self.epoch.directories]
        for event in events:
            for key, level in enumerate(event.levels):
                if self.epoch.known(key, level) is None:
                    found[key].setdefault(self.epoch.directories[key].identify(level), level)
        return found

    def _require_room(self, events: Sequence[KeyedEvent], max_new: int | None, judge: bool) -> None:
        if not any(new := self._new_levels(events)):
            return
        design, epoch, keys = self.design, self.epoch, keys_of(self.design)
        require_few_new(sum(map(len, new)), max_new)
        counts = [len(a) + len(b) + len(c) for a, b, c in zip(epoch.directories, epoch.new_levels, new, strict=True)]
        design.require_room(keys.by_term(counts), "The update")
        if judge:
            keyed_rows.require_meant(design, counts, self.rows + len(events), *_AN_ID)
            for terms, directory, own in zip(keys.terms, epoch.directories, new, strict=True):
                for level in own.values() if design.taken_for_text else ():
                    require_no_measurement(design, terms[0], level, directory)

    def learn(self, events: Sequence[Event], max_new: int | None, *, judge: bool) -> KeyedStore:
        """The store with the events in it: the same one, unless they set spellings apart.

        `max_new` limits the levels that they may add, and `judge` asks whether those are meant as levels.
        """
        events = [event for event in events if event.weight > 0]
        apart, brought = respelled(self.design, events, self.from_events, self._is_new)
        store, rows = self.keeping_apart(apart), [KeyedEvent.of(self.design, event) for event in events]
        store._require_room(rows, max_new, judge)
        before, count = store.epoch, len(store.epoch.events)
        try:
            store.from_events.update(brought)
            for row in rows:
                store.epoch.add(row)
                if store.epoch.is_over:
                    store._commit(Epoch(store.design, store.apart, store.epoch.all_parts()), store.skipped)
        except BaseException:
            finish(store._undo, before, count, brought)
            raise
        return store

    def _undo(self, epoch: Epoch, count: int, brought: EventSpellings) -> None:
        self._commit(epoch.up_to(count), self.skipped)
        for value in brought:
            self.from_events.pop(value, None)

    # Reading

    def snapshot(self, *, summaries: bool = False) -> KeyedSnapshot:
        """It always has its summary."""
        epoch, names = self.epoch, None
        if not epoch.events and epoch.tunings is None and max(map(len, epoch.directories)) > _MANY_LEVELS:
            with ThreadPoolExecutor(1, "streamblr") as pool:
                naming = pool.submit(names_of, keys_of(self.design), epoch.directories)
                epoch.fit()
                names = naming.result()
        return KeyedSnapshot(self.design, epoch.fit(), self.rows, self.skipped, names)

    def _current(self) -> Answers:
        answers, self._answers = self._answers, None  # so that an interrupt leaves none half updated
        self._answers = (answers if answers and answers.epoch is self.epoch else Answers(self.epoch)).caught_up()
        return self._answers

    def predict(self, event: Event) -> Prediction:
        return self._current().predict(KeyedEvent.of(self.design, event))

    def unseen_levels(self, event: Event) -> dict[str, str]:
        each = enumerate(zip(keys_of(self.design).layout.keys, KeyedEvent.of(self.design, event).levels, strict=True))
        return {key.name: ":".join(level) for i, (key, level) in each if self.epoch.known(i, level) is None}

    def draw(self, events: Sequence[Event], count: int, random: np.random.Generator) -> Array:
        return self._current().draw([KeyedEvent.of(self.design, event) for event in events], count, random)
