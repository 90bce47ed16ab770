"""Single rows into a store and its solver, with whatever the row kernel asks for before it will take one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamblr.errors import DataError, UndeterminedError
from streamblr.inference.cells import EXPIRED, ON_REQUEST, REFUSED, UNDER_WAY, UNPREPARED, WOKEN
from streamblr.inference.penalty import Penalty
from streamblr.inference.renewal import Renewal, Row
from streamblr.inference.schedule import MATURE, rows_of_renewal
from streamblr.inference.solver import Solver
from streamblr.linalg.arrays import Indices
from streamblr.runtime.interrupts import finish
from streamblr.runtime.lazy import LazyModule
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.store import SummaryStore
from streamblr.summaries.summary import Summary

if TYPE_CHECKING:
    from streamblr.inference import row_learning
else:  # it loads Numba, which a fit on blocks does without
    row_learning = LazyModule("streamblr.inference.row_learning")

_SETTLINGS_BEFORE_REFRESHING = 4

# Makes another learner its owner's own, in this one's place.
Adopt = Callable[["Learner"], None]


class Learner:
    def __init__(self, store: SummaryStore, solver: Solver, renewal: Renewal[Learner] | None = None) -> None:
        self.store, self.solver, self.renewal = store, solver, renewal
        self.scratch = np.empty(len(store.ties))
        self.buffers = (*store.buffers(), *solver.buffers(), self.scratch)

    def __reduce__(self) -> tuple[Any, ...]:
        return Learner, (self.store, self.solver, self.renewal)

    @property
    def n_rows(self) -> int:
        return int(self.store.rows(slice(None)).sum())

    def learn(self, row: Row, group: int, adopt: Adopt | None = None) -> None:
        """Without `adopt`, no renewal starts or ends."""
        while status := row_learning.learn_row(*self.buffers, group, *row):
            if status == REFUSED:
                raise DataError(f"The weight must be 0 or more, not {row[2]:g}.")
            if status == UNPREPARED:
                self.solver.prepare(self.store, group)
            elif status == WOKEN:
                return self._wake(row, group, adopt)
            elif adopt and (status == EXPIRED or self.solver.settles_in_background):
                return self._learn_while_renewing(row, group, adopt)
            elif status == EXPIRED:
                self.solver.give_leave(1, ON_REQUEST)
            else:
                self._settle(group)
        return None

    def follow(self, row: Row) -> None:
        """As a successor, learn a row that came after its renewal began."""
        self.learn(row, 0)

    def _wake(self, row: Row, group: int, adopt: Adopt | None) -> None:
        """Learn the first row with a level, or that differs in a column that was constant."""
        rows, undo = self.store.rows(one := slice(group, group + 1))[0], self.solver.undoing_wake(group)
        woken = self.solver
        try:
            # A population that is now due sooner makes another solver, over the same arrays.
            if (woken := self.solver.wake(self.store, group, row[0])) is not self.solver and adopt:
                finish(adopt, Learner(self.store, woken))
            row_learning.learn_row(*self.buffers, group, *row)
        except BaseException:
            if self.store.rows(one)[0] == rows:
                finish(undo)
                if adopt and woken is not self.solver:
                    finish(adopt, self)
            raise

    def _settle(self, group: int) -> None:
        one, store = slice(group, group + 1), self.store
        settlings = store.rows(one)[0] // store.recent_rows(group)
        if store.forgetting or settlings % _SETTLINGS_BEFORE_REFRESHING == 0:
            self.solver.refresh(group)
        finish(store.__setitem__, one, store.after_settling(one))

    def _under_way(self) -> Renewal[Learner] | None:
        """Any renewal that has kept up with the rows. An interrupt may have come between its record and the store."""
        if (renewal := self.renewal) is None or self.solver.renewal != UNDER_WAY:
            return None
        del renewal.rows[(count := self.n_rows - renewal.start) :]
        return renewal if len(renewal.rows) == count else None

    def _learn_while_renewing(self, row: Row, group: int, adopt: Adopt) -> None:
        solver = self.solver
        if (renewal := self._under_way()) is None:
            if len(self.store) > 1 or solver.count < MATURE:
                solver.release(slice(group, group + 1))
                return self.learn(row, group)
            build, start = partial(_successor, self.store.recent.copy(), solver.under(solver.penalty)), self.n_rows
            end = start + rows_of_renewal(solver.count, solver.penalty.layout.features)
            self.renewal = renewal = Renewal(build, self.store, start, end)
        if renewal.start + len(renewal.rows) >= renewal.end:
            finish(adopt, successor := renewal.caught_up())
            return successor.learn(row, group, adopt)
        renewal.keep_pace()
        renewal.rows.append((row[0].copy(), *row[1:]))
        solver.give_leave(1, UNDER_WAY)
        with renewal.timing():
            self.learn(row, group)
        self.renewal = renewal if solver.renewal == UNDER_WAY else None
        return None

    def copy(self) -> Learner:
        """The copy does any renewal again for itself, if it comes to need it."""
        store, renewal = self.store.copy(), self._under_way()
        renewal = renewal and Renewal(renewal.build, store, renewal.start, renewal.end, renewal.rows)
        return Learner(store, self.solver[np.arange(len(store))], renewal)

    def to_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"store": self.store.to_state(), "solver": self.solver.to_state(self.store)}
        if renewal := self._under_way():
            state["renewal"] = {"successor": renewal.caught_up().to_state(), "end": renewal.end}
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], penalty: Penalty, forgetting: Forgetting, ties: Indices) -> Learner:
        store = SummaryStore.from_state(state["store"], forgetting, ties)
        learner = cls(store, Solver.from_state(state["solver"], penalty, store))
        if stored := state.get("renewal"):
            successor = cls.from_state(stored["successor"], penalty, forgetting, ties)
            learner.renewal = Renewal(partial(_ready, successor), store, successor.n_rows, stored["end"])
        return learner


def _successor(recent: Summary, solver: Solver, store: SummaryStore) -> Learner:
    """From the settled rows in `store`, which stay as they are during a renewal, and the `recent` ones at its start."""
    successor = Learner(store.settled_with(recent), solver[np.arange(1)])
    successor.store.recent.factor.cells.fill(0.0)  # so that no event has to wait for this memory
    successor.solver.hold(successor.store, 0)
    return _warmed(successor)


def _ready(successor: Learner, _: SummaryStore) -> Learner:
    return _warmed(successor.copy())


def _warmed(learner: Learner) -> Learner:
    """With whatever its first prediction has to work out, unless this process has never predicted."""
    if "streamblr.inference.row_prediction" in sys.modules:  # a fork during an import on this thread would hang
        with suppress(UndeterminedError):
            learner.solver.predict(learner.store, 0, np.zeros(learner.solver.penalty.layout.features), ())
    return learner
