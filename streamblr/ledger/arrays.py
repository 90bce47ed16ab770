"""The history and the parts of a SequentialPosterior, which has no files and no names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from streamblr.inference.schedule import is_wide
from streamblr.ledger import history, union
from streamblr.ledger.history import History
from streamblr.ledger.parts import MOST_BYTES, Bounds, Member, Packed, Part, Parts, members_of
from streamblr.linalg.arrays import Array
from streamblr.runtime.background import Background
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import FADED, Summary

_MOST_ROWS, _MOST_BYTES = 4_096, 16 << 20
# A wide row waits this long for the summary of the log before, so that a full log never has to.
_SECONDS_FOR_A_CELL = 2e-9


def _packed(summary: Summary) -> Packed:
    """As a model without groups or levels stores it."""
    return Packed.of(
        {"keys": [""], "levels": [], "summary": summary.to_state(), "skipped": {"rows": 0, "by_column": {}}}
    )


def _unpacked(packed: Packed) -> Summary:
    return Summary.from_state(packed.state["summary"])


def _joined(forgetting: Forgetting, each: Sequence[Packed]) -> Packed:
    some = [packed for packed in each if packed.state["keys"]]
    return _packed(reduce(forgetting.joined, map(_unpacked, some))) if some else each[0]


def _followed_by(
    forgetting: Forgetting, earlier: Summary | None, log: list[tuple[bytes, Any, Any, Any]]
) -> Summary | None:
    if not log:
        return earlier
    rows, targets, weights, times = zip(*log, strict=True)
    values = np.frombuffer(b"".join(rows)).reshape(len(rows), len(rows[0]) // 8).T
    block = Block(np.vstack([np.ones(len(rows)), values, np.array(targets, float)]))
    block.weights = None if set(weights) == {1} else np.array(weights, float)
    block.times = np.array(times) if forgetting.timed else None
    later = summarise(block, forgetting)
    return later if earlier is None else forgetting.joined(earlier, later)


class ArrayLedger:
    """`whole` gives the posterior's summary, or None if it has several groups, and `rows` counts its rows.

    A run that is not the whole posterior is told of each row and block once that has been learned. If it has missed
    any, as after an interrupt, its part has no summary.
    """

    def __init__(self, forgetting: Forgetting, past: History | None = None, parts: Parts = ()) -> None:
        self._forgetting, self._parts = forgetting, parts
        self._history = {history.new_branch(): 0} if past is None else past
        self._bounds = Bounds(partial(_joined, forgetting), forgetting.counts_rows)
        self._branch = ""
        self._process: object = None  # that of the open run
        self.unlogged: object = None  # the same, if that run is the whole posterior
        self._before = 0
        self._own: Background[Summary | None] = Background.done(None)  # the rows before the log
        self._log: list[tuple[bytes, Any, Any, Any]] = []

    @classmethod
    def of_rows(cls, forgetting: Forgetting, rows: int, branch: str | None = None) -> ArrayLedger:
        """For rows that are all one run."""
        branch = branch or history.new_branch()
        return cls(forgetting, {branch: rows}, (Part({branch: Member(rows)}, None, False),) if rows else ())

    def open_run(self, rows: Callable[[], int], whole: Callable[[], Summary | None]) -> None:
        """Before learning."""
        if self._process is not history.process[0]:
            self._history, parts = self.sealed(count := rows())
            self._parts, self._branch, self._before = _spelled_out(parts, whole), history.new_branch(), count
            self._own, self._log, self._process = Background.done(None), [], history.process[0]
            self.unlogged = None if count else self._process

    def add_row(self, x: Any, y: Any, weight: Any, time: Any) -> None:
        """`x` is an array of floats, which holds any targets but the last."""
        if self.unlogged is None and weight > 0:
            self._log.append((row := x.tobytes(), y, weight, time))
            if (count := len(self._log)) >= _MOST_ROWS or count * len(row) > _MOST_BYTES:
                own = Background(self._with_log())
                if not is_wide(len(x)):
                    own.result()
                self._own, self._log = own, []
            elif is_wide(len(x)):
                self._own.wait(_SECONDS_FOR_A_CELL * len(x) ** 2)

    def add_rows(self, rows: Array) -> None:
        """A few, of shape (rows, features + targets), without weights or times."""
        for row in rows:
            self.add_row(row[:-1], row[-1], 1.0, None)

    def add_block(self, summary: Summary) -> None:
        """Of shape (1, views)."""
        if self.unlogged is None:
            own = self._with_log()()
            own = summary.copy() if own is None else self._forgetting.joined(own, summary)
            self._own, self._log = Background.done(own), []

    def _with_log(self) -> Callable[[], Summary | None]:
        return partial(_followed_by, self._forgetting, self._own.result(), self._log[:])

    def sealed(self, rows: int) -> tuple[History, Parts]:
        """With the open run among the parts."""
        if not self._branch or rows <= self._before:
            return self._history, self._parts
        count, own = rows - self._before, self._with_log()()
        steps = {0: _packed(own)} if own is not None and own.rows[0, FADED] == count else None
        part = Part({self._branch: Member(count)}, steps, False)
        return {**self._history, self._branch: count}, self._bounds.with_run(self._parts, part)

    def copy(self, rows: int) -> ArrayLedger:
        """With the open run sealed."""
        return ArrayLedger(self._forgetting, *self.sealed(rows))

    def frozen(self) -> ArrayLedger:
        """A quick copy, which seals the open run when it needs to."""
        other = object.__new__(ArrayLedger)
        vars(other).update(vars(self))
        other._log, other._process, other.unlogged = self._log[:], None, None
        return other

    # For a fresh copy, which has no open run

    def widened(self) -> ArrayLedger:
        """For a posterior with more features, which the parts' summaries lack."""
        parts = (Part(members_of(self._parts), None, False),) if self._parts else ()
        return ArrayLedger(self._forgetting, self._history, parts)

    def lacks(self, saved: History) -> str | None:
        is_behind = history.are_copies(self._history, saved) and not history.has_seen(self._history, saved)
        return "rows from another copy" if is_behind else None

    def to_state(self) -> dict[str, Any]:
        """As that of a model's ledger."""
        return {"parts": [part.to_state() for part in self._parts], "history": self._history}

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayLedger, (self._forgetting, self._history, self._parts)

    def merged(
        self, other: ArrayLedger, wholes: tuple[Summary, Summary]
    ) -> tuple[ArrayLedger, int | None, list[Summary]]:
        """The union, which of the two summaries it starts from, and those that follow."""
        sides = [
            _spelled_out(one._parts, partial(_if_single, whole))
            for one, whole in zip((self, other), wholes, strict=True)
        ]
        past = history.united(self._history, other._history)
        if (plan := union.plan(sides[0], sides[1], past, ())) is None:
            start, parts, later = 0, (*sides[0], *sides[1]), [wholes[1]]
            return ArrayLedger(self._forgetting, past, self._bounds.applied(parts)), start, later
        parts = plan.rest if plan.start is None else (*sides[plan.start], *plan.rest)
        later = [
            _unpacked(packed) for part in plan.rest for packed in (part.steps or {}).values() if packed.state["keys"]
        ]
        return ArrayLedger(self._forgetting, past, self._bounds.applied(parts)), plan.start, later


def _if_single(summary: Summary) -> Summary | None:
    return summary if len(summary) == 1 else None


def _spelled_out(parts: Parts, whole: Callable[[], Summary | None]) -> Parts:
    """The only part needs no summary until another follows."""
    if len(parts) != 1 or parts[0].steps is not None or (summary := whole()) is None:
        return parts
    packed = _packed(summary)
    return (replace(parts[0], steps={0: packed}),) if packed.nbytes <= MOST_BYTES else parts
