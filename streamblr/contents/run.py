"""What one copy of a model learns from events and tables, summarised apart from the rows that it started with."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from streamblr.contents.packing import bounds_of, part_of
from streamblr.design.event_log import EventLog
from streamblr.design.named_summary import NamedSummary, Skipped
from streamblr.design.steps import SteppedSummary
from streamblr.errors import DataError
from streamblr.keyed.forms import Store
from streamblr.ledger import history
from streamblr.ledger.parts import Member, Part, Parts


def _changes(store: Store) -> int:
    return store.rows + store.skipped.rows + store.skipped.filtered + store.skipped.bad


class Run:
    """A run that is the whole model needs no summary of its own, and has no `log`.

    Otherwise an event enters the log before the store, and `reconcile` takes it out again if the store refused it.
    """

    def __init__(self, store: Store, branch: str, count: int, *, is_whole: bool) -> None:
        self.design, self.branch, self.process = store.design, branch, history.process[0]
        self.log = None if is_whole else EventLog(store.design)
        self._offset, self._apart = count - _changes(store), store.apart
        # Summaries of the rows before the log, each less than half the size of the one before, and the store's counts
        # once it had them.
        self._summarised: tuple[Parts, int, Skipped] = (), store.rows, store.skipped

    def count(self, store: Store) -> int:
        return self._offset + _changes(store)

    def reconcile(self, store: Store) -> None:
        if self.log is not None:
            del self.log.events[store.rows - self._summarised[1] :]

    def _followed_by(self, pieces: Parts, rows: SteppedSummary) -> Parts:
        join = bounds_of(self.design).join
        pieces = (*pieces, part_of(self.design, {self.branch: Member(0, rows.latest)}, rows, frozenset(), False))
        while len(pieces) > 1 and 2 * pieces[-1].nbytes >= pieces[-2].nbytes:
            pieces = (*pieces[:-2], pieces[-2].followed_by(pieces[-1], join))
        return pieces

    def _with_log(self, store: Store) -> Parts:
        assert self.log is not None
        pieces, rows_before, skipped_before = self._summarised
        events, skipped = self.log.events, store.skipped - skipped_before
        if store.rows == rows_before and skipped == Skipped():
            return pieces
        try:
            rows = self.log.summary() if events else SteppedSummary()
        except DataError:  # see `packing._joined`
            if self.design.settings.window:
                raise
            return (Part({self.branch: Member(0)}, None, False),)
        if rows.steps or not self.design.settings.window:
            step = max(rows.steps, default=0)
            rows.steps.setdefault(step, NamedSummary.empty(self.design)).skipped += skipped
        return self._followed_by(pieces, rows)

    def staged(self, store: Store, table: SteppedSummary | None = None) -> tuple[Parts, int, Skipped]:
        """For `commit`, once the store has the rows of any table too."""
        pieces, rows, skipped = self._with_log(store), store.rows, store.skipped
        if table is not None:
            pieces = self._followed_by(pieces, table)
            for own in table.steps.values():
                rows, skipped = rows + own.rows, skipped + own.skipped
        return pieces, rows, skipped

    def commit(self, summarised: tuple[Parts, int, Skipped]) -> None:
        assert self.log is not None
        self._summarised = summarised
        self.log.events.clear()

    def part(self, store: Store) -> Part:
        """As it is now. The run goes on unchanged."""
        pieces = () if self.log is None else self._with_log(store)
        member = Member(self.count(store), max((piece.latest for piece in pieces), default=-math.inf))
        if not pieces:
            return Part({self.branch: member}, None if self.log is None else {}, False)
        join = bounds_of(self.design).join
        whole = reduce(lambda part, later: part.followed_by(later, join), pieces)
        return replace(whole, members={self.branch: member}, apart=store.apart - self._apart)
