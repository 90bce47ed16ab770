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
from streamblr.design.labels import Apart
from streamblr.design.named_summary import NamedSummary, Skipped
from streamblr.design.spellings import EventSpellings, respelled, spellings_from_state, spellings_to_state
from streamblr.design.terms import Design, Level
from streamblr.groups.store import GroupStore
from streamblr.inference.mixed.kernels import load_kernels
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.inference.prediction import Prediction
from streamblr.keyed.answers import Answers
from streamblr.keyed.epoch import Epoch
from streamblr.keyed.events import KeyedEvent
from streamblr.keyed.retuning import Retuning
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
    # These change no result, and can be dropped at any time.
    _answers: Answers | None = field(default=None, init=False)
    _retuning: Retuning | None = field(default=None, init=False)
    _is_answering: bool = field(default=False, init=False)  # whether a prediction has been asked for

    @classmethod
    def of(cls, store: GroupStore | KeyedStore) -> KeyedStore:
        """The same rows in the keyed form."""
        if isinstance(store, KeyedStore):
            return store
        parts = tuple(part for rows in store.named_summaries() for part in rows.as_keyed(store.design))
        return cls(Epoch.after(store.design, store.apart, parts), store.skipped, dict(store.from_events))

    def to_state(self) -> dict[str, Any]:
        return self.epoch.to_state() | {
            "skipped": self.skipped.to_state(),
            "apart": sorted(self.apart),
            "from_events": spellings_to_state(self.from_events),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design) -> KeyedStore:
        epoch = Epoch.from_state(state, design, frozenset(map(tuple, state["apart"])))
        return cls(epoch, Skipped.from_state(state["skipped"]), spellings_from_state(state["from_events"]))

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyedStore.from_state, (self.to_state(), self.design)

    @property
    def design(self) -> Design:
        return self.epoch.design

    @property
    def apart(self) -> Apart:
        return self.epoch.base.apart

    @property
    def rows(self) -> int:
        return self.epoch.rows

    @property
    def latest_time(self) -> float:
        return self.epoch.clock

    def _with(self, epoch: Epoch) -> KeyedStore:
        return KeyedStore(epoch, self.skipped, dict(self.from_events))

    def copy(self) -> KeyedStore:
        return self._with(self.epoch.copy())

    def under(self, design: Design, *, retune: bool) -> KeyedStore:
        """The same rows under other limits or, to `retune`, another prior."""
        if retune:
            design.require_keyable()
            return self._with(Epoch.after(design, self.apart, self.epoch.all_parts()))
        epoch = self.epoch.copy()
        epoch.design = design
        return self._with(epoch)

    def keeping_apart(self, apart: Apart) -> KeyedStore:
        """This store, or a copy in which the spellings of these numbers are levels of their own too."""
        return (
            self
            if apart <= self.apart
            else self._with(Epoch.after(self.design, self.apart | apart, self.epoch.all_parts()))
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
            epoch = Epoch.after(self.design, self.apart, parts)
        finish(self._commit, epoch, self.skipped + skipped)

    def _commit(self, epoch: Epoch, skipped: Skipped) -> None:
        if epoch is not self.epoch:
            self._answers = self._retuning = None
        self.epoch, self.skipped = epoch, skipped

    def _is_new(self, event: Event, term: int, factor: int) -> bool:
        base = self.epoch.base
        key = next(i for i, terms in enumerate(base.keys.terms) if term in terms)
        code, shared = self.epoch.find(key, event.levels[term][0])
        return code == UNSEEN and not base.directories[key].has_label(factor, shared[factor])

    def _new_levels(self, events: Sequence[KeyedEvent]) -> list[dict[Level, Level]]:
        found: list[dict[Level, Level]] = [{} for _ in self.epoch.new_levels]
        for event in events:
            for key, level in enumerate(event.levels):
                code, shared = self.epoch.find(key, level)
                if code == UNSEEN:
                    found[key].setdefault(shared, level)
        return found

    def _require_room(self, events: Sequence[KeyedEvent], max_new: int | None, judge: bool) -> None:
        if not any(new := self._new_levels(events)):
            return
        design, keys, directories = self.design, self.epoch.base.keys, self.epoch.base.directories
        require_few_new(sum(map(len, new)), max_new)
        counts = [len(a) + len(b) + len(c) for a, b, c in zip(directories, self.epoch.new_levels, new, strict=True)]
        design.require_room(keys.by_term(counts), "The update")
        if judge:
            keyed_rows.require_meant(design, counts, self.rows + len(events), *_AN_ID)
            for terms, directory, own in zip(keys.terms, directories, new, strict=True):
                for level in own.values() if design.taken_for_text else ():
                    require_no_measurement(design, terms[0], level, directory)

    def learn(self, events: Sequence[Event], max_new: int | None, *, judge: bool) -> KeyedStore:
        """The store with the events in it: the same one, unless they set spellings apart.

        `max_new` limits the levels that they may add, and `judge` asks whether those are meant as levels.
        """
        load_kernels()
        events = [event for event in events if event.weight > 0]
        apart, brought = respelled(self.design, events, self.from_events, self._is_new)
        store, rows = self.keeping_apart(apart), [KeyedEvent.of(self.epoch.base.keys, event) for event in events]
        store._require_room(rows, max_new, judge)
        before, count = store.epoch, store.epoch.events.count
        try:
            store.from_events.update(brought)
            for row in rows:
                store._add(row)
        except BaseException:
            finish(store._undo, before, count, brought)
            raise
        return store

    def _add(self, event: KeyedEvent) -> None:
        """If it is interrupted, `_undo` is due."""
        epoch = self.epoch
        epoch.add(event)
        if epoch.is_spent:
            return self._commit(Epoch.after(self.design, self.apart, epoch.all_parts()), self.skipped)
        if self._answers and self._answers.follows:
            self._answers.catch_up()
        else:
            self._answers = None
        if epoch.cut is not None:
            retuning = self._retuning = self._retuning or self._new_retuning()
            if retuning.events_left > 0:
                retuning.advance()
            else:
                (self.epoch, self._answers), self._retuning = retuning.caught_up(), None
        elif epoch.is_due:
            epoch.cut = epoch.events.count
            self._retuning = self._new_retuning()
            self._retuning.start()

    def _new_retuning(self) -> Retuning:
        return Retuning(self.epoch, answering=self._is_answering or self.epoch.base.schedule.anticipates)

    def _undo(self, epoch: Epoch, count: int, brought: EventSpellings) -> None:
        self._commit(epoch.up_to(count), self.skipped)
        for value in brought:
            self.from_events.pop(value, None)

    # Reading

    def snapshot(self, *, summaries: bool = False) -> KeyedSnapshot:
        """It always has its summary."""
        whole, names = self.epoch.whole(), None
        if whole.tunings is None and max(map(len, whole.directories)) > _MANY_LEVELS:
            with ThreadPoolExecutor(1, "streamblr") as pool:
                naming = pool.submit(names_of, whole.keys, whole.directories)
                fit, names = whole.fit, naming.result()
        else:
            fit = whole.fit
        return KeyedSnapshot(self.design, fit, self.rows, self.skipped, names)

    def _current(self) -> Answers:
        """Starting to answer takes a solve, so it also finishes a tuning that is under way, which may be due soon."""
        if self._answers is None:
            load_kernels()
            answers, self._is_answering = Answers.of(self.epoch), True
            if answers.follows and self.epoch.cut is not None:
                self._retuning, retuning = None, self._new_retuning()
                retuning.caught_up()
                self._retuning = retuning
            self._answers = answers
        return self._answers

    def predict(self, event: Event) -> Prediction:
        return self._current().predict(KeyedEvent.of(self.epoch.base.keys, event))

    def unseen_levels(self, event: Event) -> dict[str, str]:
        keys = self.epoch.base.keys
        each = enumerate(zip(keys.layout.keys, KeyedEvent.of(keys, event).levels, strict=True))
        return {key.name: ":".join(level) for i, (key, level) in each if self.epoch.find(i, level)[0] == UNSEEN}

    def draw(self, events: Sequence[Event], count: int, random: np.random.Generator) -> Array:
        return self._current().draw([KeyedEvent.of(self.epoch.base.keys, event) for event in events], count, random)
