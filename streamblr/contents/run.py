"""What one copy of a model learns from events and tables, summarised apart from the rows that it started with."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from streamblr.contents.packing import bounds_of, part_of
from streamblr.design.event_log import EventLog, Logged, summary_of
from streamblr.design.named_summary import NamedSummary, Skipped
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.groups.store import GroupStore
from streamblr.inference.schedule import is_wide
from streamblr.keyed.forms import Store
from streamblr.ledger import history
from streamblr.ledger.parts import Member, Part, Parts, as_one
from streamblr.runtime.background import Background
from streamblr.runtime.interrupts import finish

_SHORTEST_WAIT, _SECONDS_FOR_A_CELL = 0.0004, 3e-9


def _changes(store: Store) -> int:
    return store.rows + store.skipped.rows + store.skipped.filtered + store.skipped.bad


def _followed_by(design: Design, branch: str, pieces: Parts, rows: SteppedSummary) -> Parts:
    """Each piece is less than half the size of the one before, so merging costs in step with the new rows."""
    join = bounds_of(design).join
    pieces = (*pieces, part_of(design, {branch: Member(0, rows.latest)}, rows, frozenset(), False))
    while len(pieces) > 1 and 2 * pieces[-1].nbytes >= pieces[-2].nbytes:
        pieces = (*pieces[:-2], as_one(pieces[-2:], join))
    return pieces


def _with_events(design: Design, branch: str, pieces: Parts, events: Sequence[Logged], skipped: Skipped) -> Parts:
    if not events and skipped == Skipped():
        return pieces
    try:
        rows = summary_of(design, events) if events else SteppedSummary()
    except DataError:  # see `packing._joined`
        if design.settings.window:
            raise
        return (Part({branch: Member(0)}, None, False),)
    if rows.steps or not design.settings.window:
        rows.steps.setdefault(max(rows.steps, default=0), NamedSummary.empty(design)).skipped += skipped
    return _followed_by(design, branch, pieces, rows)


class Summarised(NamedTuple):
    """The rows before the log, perhaps still being worked out, and the store's counts once it had them."""

    pieces: Background[Parts]
    rows: int
    skipped: Skipped


class Run:
    """A run that is the whole model needs no summary of its own, and has no `log`.

    Otherwise an event enters the log before the store, and `reconcile` takes it out again if the store refused it.
    """

    def __init__(self, store: Store, branch: str, count: int, *, is_whole: bool) -> None:
        self.design, self.branch, self.process = store.design, branch, history.process[0]
        self.log = None if is_whole else EventLog(store.design, is_short=not isinstance(store, GroupStore))
        # The longest that an event waits for the summary of the log before, which is some ten times its own cost.
        self._patience = max(_SHORTEST_WAIT, _SECONDS_FOR_A_CELL * store.design.dense_width**2)
        self.is_busy = False  # whether that may still be under way
        self._offset, self._apart = count - _changes(store), store.apart
        self._summarised = Summarised(Background.done(()), store.rows, store.skipped)

    def frozen(self) -> Run:
        """A copy that can only be sealed."""
        other = copy.copy(self)
        other.process, other.log = None, self.log and self.log.copy()
        return other

    def count(self, store: Store) -> int:
        return self._offset + _changes(store)

    def reconcile(self, store: Store) -> None:
        if self.log is not None:
            del self.log.events[store.rows - self._summarised.rows :]

    def _with_log(self, store: Store) -> Callable[[], Parts]:
        assert self.log is not None
        pieces, _, skipped = self._summarised
        return partial(
            _with_events, self.design, self.branch, pieces.result(), self.log.events[:], store.skipped - skipped
        )

    def make_room(self, store: Store) -> None:
        """Before events. A full log is summarised, on another thread if that would be a pause."""
        if (log := self.log) is None:
            return
        if len(log.events) < log.length:
            self.is_busy = not self._summarised.pieces.wait(self._patience * len(log.events) / log.length)
            return
        pieces = Background(self._with_log(store))
        if (
            isinstance(store, GroupStore)
            and store.design.settings.by is None
            and not is_wide(store.stacks[0].features.count)
        ):
            pieces.result()
        finish(self.commit, Summarised(pieces, store.rows, store.skipped))
        self.is_busy = not pieces.wait(0)

    def staged(self, store: Store, table: SteppedSummary) -> Summarised:
        """For `commit`, once the store has the table's rows too."""
        pieces = _followed_by(self.design, self.branch, self._with_log(store)(), table)
        rows, skipped = store.rows, store.skipped
        for own in table.steps.values():
            rows, skipped = rows + own.rows, skipped + own.skipped
        return Summarised(Background.done(pieces), rows, skipped)

    def commit(self, summarised: Summarised) -> None:
        assert self.log is not None
        self._summarised = summarised
        self.log.events.clear()

    def part(self, store: Store) -> Part:
        """As it is now. The run goes on unchanged."""
        pieces = () if self.log is None else self._with_log(store)()
        member = Member(self.count(store), max((piece.latest for piece in pieces), default=-math.inf))
        if not pieces:
            return Part({self.branch: member}, None if self.log is None else {}, False)
        whole = as_one(pieces, bounds_of(self.design).join)
        return replace(whole, members={self.branch: member}, apart=store.apart - self._apart)
