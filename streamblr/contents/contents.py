"""A model's store and its ledger, changed together. Not thread-safe: the Model holds the lock.

Each method changes them wholly or not at all.
"""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from streamblr.contents.packing import absorbed, bounds_of, spelled_out
from streamblr.contents.rebuilding import rebuilt
from streamblr.contents.run import Run
from streamblr.design import future
from streamblr.design.events import Event, Row
from streamblr.design.named_summary import Skipped
from streamblr.design.settings import Settings
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError, UsageError
from streamblr.groups.store import GroupStore
from streamblr.io.opening import text_options
from streamblr.keyed import forms
from streamblr.keyed.forms import Store
from streamblr.ledger import history
from streamblr.ledger.entries import Ledger
from streamblr.ledger.parts import Member, Part, Parts, as_one
from streamblr.ledger.rereading import Reader
from streamblr.linalg.arrays import Array
from streamblr.runtime.interrupts import finish
from streamblr.sequential import SequentialPosterior

log = logging.getLogger("streamblr")

_MOST_WINDOW_BYTES = 2 << 30


class Contents:
    """The parts in `ledger` lack the open run, which `sealed` adds."""

    def __init__(self, settings: Settings, store: Store | None, ledger: Ledger) -> None:
        self.settings, self.ledger = settings, ledger
        self._run: Run | None = None
        # This process, while events may go straight into the store because the open run is the whole model.
        self.unlogged: object = None
        self._branches: tuple[object, str, str | None] | None = None  # a process, its branch for files and its run's
        self._behind = False  # whether the store of a windowed model has yet to follow the parts
        self.latest = max((part.latest for part in ledger.parts), default=-math.inf)
        self._reach = -math.inf  # up to which times are known to be no leap into the future
        self._adopt(store)

    def _adopt(self, store: Store | None) -> None:
        self.store, self.settings = store, self.settings if store is None else store.design.settings
        # A column without a single value says nothing of its kind, so the design is open until a row counts.
        self.learned = store if store is not None and store.rows else None
        # What the quick route needs is gathered once, because an event has only microseconds.
        dense = self.learned if isinstance(self.learned, GroupStore) else None
        self.stacks = [] if dense is None else dense.stacks
        self.find_plain = {}.__getitem__ if dense is None else dense.find_plain
        self.by, self.weight, self.target = self.settings.by, self.settings.weight, self.settings.targets[0][0]
        self.filter = None if store is None else store.design.filter

    def go_on_with(self, store: Store | None) -> None:
        """A store with the same rows as the parts and the run."""
        if store is not self.learned or store is None:
            finish(self._adopt, store)

    def restate(self, settings: Settings, store: Store | None) -> None:
        """The same rows, under settings that leave their summaries as they are."""
        self.seal()
        if store is None:
            self.settings = settings
        self.go_on_with(store)

    def become(self, store: Store | None, parts: Parts, ledger: Ledger | None = None) -> None:
        """With no run open."""

        def assign() -> None:
            self.ledger, self._reach = ledger or self.ledger, -math.inf
            self.ledger.parts = parts
            if self.settings.window:
                self.latest = max([part.latest for part in parts], default=-math.inf)
            self._adopt(store)

        finish(assign)

    @property
    def skipped(self) -> Skipped:
        return Skipped() if self.store is None else self.store.skipped

    def store_for(self, design: Design) -> Store:
        """The store or, until a row counts, an empty one with this design."""
        if (store := self.learned) is None:
            if self.store is not None and self.store.design is design:
                return self.store
            store = GroupStore.empty(design, self.skipped)
            design.settings.prior.require_fitting(store.features().layout)
        elif design is not store.design and design.columns != store.design.columns:
            raise UsageError("Another thread gave this model columns of other kinds. Try again.")
        return store

    def reader(self, threads: int | None = None, query: str = "") -> Reader:
        assert self.store is not None
        options = text_options(self.ledger.options, {}, self.settings.missing_values)
        return Reader(self.store.design, options, threads, query)

    # Branches and runs

    def _own_branches(self) -> tuple[object, str, str | None]:
        if self._branches is None or self._branches[0] is not history.process[0]:
            self._branches = history.process[0], history.new_branch(), None
        return self._branches

    def new_mark(self) -> str:
        """For a change to the files that are counted."""
        branch = self._own_branches()[1]
        self.ledger.history = {**self.ledger.history, branch: self.ledger.history.get(branch, 0) + 1}
        return history.mark_of(branch, self.ledger.history[branch])

    def start_run(self) -> None:
        """Choose the next run's branch now, so that whoever replays a journal after this state uses the same."""
        self.seal()
        self.ledger.running = history.new_branch()
        self.resume_run()

    def resume_run(self) -> None:
        """Go on with the run that was open when this state was saved. Only a journal's rows may."""
        self._branches = *self._own_branches()[:2], self.ledger.running

    def leave_run(self) -> None:
        self.seal()
        self._branches = None

    def spelled_out(self) -> Parts:
        """The parts, ready to be followed by another."""
        parts = self.ledger.parts
        if len(parts) == 1 and parts[0].steps is None and self.store is not None:
            return (spelled_out(parts[0], self.store),)
        return parts

    def _open_run(self, store: Store) -> Run:
        if (run := self._run) and run.process is history.process[0] and run.design is store.design:
            return run
        self.seal()
        ledger, (process, for_files, branch) = self.ledger, self._own_branches()
        is_last = not any(branch in part.members for part in ledger.parts[:-1])
        if branch is None or (self.settings.forgetting.counts_rows and not is_last):
            branch = history.new_branch()
        alone = all(branch in part.members and part.steps is None for part in ledger.parts) and len(ledger.parts) < 2
        is_whole = alone and self.settings.window is None
        parts = ledger.parts if is_whole else self.spelled_out()
        run = Run(store, branch, ledger.history.get(branch, 0), is_whole=is_whole)

        def assign() -> None:
            ledger.parts, ledger.running, self._branches = parts, run.branch, (process, for_files, run.branch)
            self._run, self.unlogged = run, process if is_whole else None

        finish(assign)
        return run

    def sealed(self) -> Ledger:
        """The ledger with the open run among its parts, to be read and not changed."""
        ledger, run, store = self.ledger, self._run, self.store
        if run is None or store is None or (count := run.count(store)) <= ledger.history.get(run.branch, 0):
            return ledger
        own, bounds, parts = run.part(store), bounds_of(run.design), ledger.parts
        place = next((i for i, part in enumerate(parts) if run.branch in part.members), None)
        if place is not None:
            member = Member(count, max(own.latest, parts[place].members[run.branch].latest))
            own = as_one((parts[place], replace(own, members={run.branch: member})), bounds.join)
            parts = parts[:place] + parts[place + 1 :]
        ledger = copy.copy(ledger)
        ledger.parts, ledger.history = bounds.with_run(parts, own), {**ledger.history, run.branch: count}
        return ledger

    @property
    def has_open_run(self) -> bool:
        return self._run is not None and self._run.process is history.process[0]

    def copy(self) -> Contents:
        """It costs no more than copying the store: the copy seals its run when it needs to."""
        other = Contents(self.settings, self.store and self.store.copy(), self.ledger.copy())
        other._run, other.latest = self._run and self._run.frozen(), self.latest
        return other

    def seal(self) -> None:
        sealed = self.sealed()

        def assign() -> None:
            self.unlogged = self._run = None
            self.ledger.parts, self.ledger.history = sealed.parts, sealed.history

        finish(assign)

    # Events and tables

    def learn_plain(self, posterior: SequentialPosterior, x: Array, row: Row, y: Any, weight: Any, group: int) -> bool:
        """`update_if_plain` for a model that is not `unlogged`."""
        run, store = self._run, self.store
        assert store is not None
        if run is None or run.process is not history.process[0]:
            run = self._open_run(store)
        if (events := run.log) is None or not weight > 0:
            return posterior.update_if_plain(x, y, weight, group)
        if len(events.events) >= events.length or run.is_busy:
            run.make_room(store)
        try:
            events.events.append((events.values_of(row), y, weight))
            if posterior.update_if_plain(x, y, weight, group):
                return True
            events.events.pop()
        except BaseException:
            finish(run.reconcile, store)
            raise
        return False

    def learn(self, store: Store, events: Sequence[Event], filtered: int, max_new: int | None, *, judge: bool) -> None:
        latest = self.latest
        if window := self.settings.window:
            latest = max([latest, *(event.time for event in events if event.weight > 0)])
            events = [event for event in events if window.steps_of(event.time) >= window.first_step(latest)]
        run = self._open_run(store)
        run.make_room(store)
        try:
            if run.log is not None:
                run.log.add(events)
            self.go_on_with(forms.learn(store, events, max_new, judge=judge, filtered=filtered))
        except BaseException:
            finish(run.reconcile, self.store or store)
            raise
        if latest > self.latest:
            finish(self._advance, latest)

    def absorb(self, design: Design, rows: SteppedSummary, source: str) -> None:
        """Rows from a table in memory."""
        store, apart, latest = self.store_for(design), rows.kept_apart(design), max(self.latest, rows.latest)
        if window := self.settings.window:
            rows.keep_from(window.first_step(latest))
        run, before = self._open_run(store), store.rows
        staged = None if run.log is None else run.staged(store, rows)
        store = store.copy() if len(rows.steps) > 1 else store
        try:
            for own in rows.steps.values():
                store = absorbed(store, own, apart, source)
            self.go_on_with(store)
        except BaseException:
            if staged and self.store is not None and self.store.rows > before:
                finish(run.commit, staged)
            raise
        if staged:
            finish(run.commit, staged)
        if latest > self.latest:
            finish(self._advance, latest)

    # Times in the future

    def first_leap(self, design: Design, stretches: future.Stretches) -> future.Stretch | None:
        """The first of these times that would erase the model, or the rows that come with it."""
        if not stretches or self.settings.allow_future:
            return None
        self._reach = max(self._reach, future.reach(design))
        if max(stretch.last for stretch in stretches) <= self._reach:
            return None
        # That takes a look at every group, so it is left until a time is in doubt.
        latest = self.latest if self.settings.window or self.learned is None else self.learned.latest_time
        self._reach = future.reach(design, latest)
        return future.first_leap(design, latest, stretches)

    def leap_among(self, design: Design, events: Sequence[Event]) -> future.Stretch | None:
        for event in events:
            if event.time > self._reach:
                times = {event.time for event in events if event.weight > 0}
                return self.first_leap(design, tuple(future.Stretch(time, time) for time in times))
        return None

    def require_no_leap(self, design: Design, stretches: future.Stretches) -> None:
        if leap := self.first_leap(design, stretches):
            raise future.refusal(design, leap)

    # The window

    @property
    def first_step(self) -> float:
        return -math.inf if self.settings.window is None else self.settings.window.first_step(self.latest)

    def _advance(self, latest: float) -> None:
        window = self.settings.window
        if window and self.latest > -math.inf and window.first_step(latest) > self.first_step:
            self.seal()
            self.fall_behind(self.ledger.parts)
        self.latest = latest
        self.catch_up()

    def fall_behind(self, parts: Parts) -> None:
        """Take other parts under a window, and leave the store to `catch_up`, which is then due before any reading."""
        self._behind, self.latest = True, max([part.latest for part in parts], default=-math.inf)
        first = self.first_step
        self.ledger.parts = tuple(part.from_step(first) for part in parts)

    def catch_up(self, reader: Reader | None = None) -> None:
        """Where the latest rows have been taken out, the window moves back, and rows that had left it return."""
        if not self._behind:
            return
        first, parts = self.first_step, list(self.ledger.parts)
        if sum(part.nbytes for part in parts) > _MOST_WINDOW_BYTES:
            raise DataError(
                f"The steps of the window exceed the limit of {_MOST_WINDOW_BYTES >> 30} GiB of summaries. Choose a "
                f"shorter `window=`, or `half_life=` instead."
            )
        for i, part in enumerate(parts):
            if part.left >= first > -math.inf and part.of_files:
                parts[i] = Part(part.members, None, True)
            elif part.left >= first > -math.inf:
                log.warning("The window has moved back, but events and piped rows that had left it cannot return.")
                parts[i] = replace(part, left=first - 1)
        self.rebuild(tuple(parts), reader or self.reader())
        self._behind = False

    def rebuild(self, parts: Parts, reader: Reader) -> None:
        """Become the merge of these parts."""
        assert self.store is not None
        store, parts = rebuilt(self.ledger, reader, parts, self.first_step)
        store.from_events = dict(self.store.from_events) if not all(part.of_files for part in parts) else {}
        self.become(store, parts)
