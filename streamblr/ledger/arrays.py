"""The history and the parts of a SequentialPosterior, which has no files and no names."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from streamblr.ledger import history, union
from streamblr.ledger.history import History
from streamblr.ledger.parts import MOST_BYTES, Bounds, Member, Packed, Part, Parts, members_of
from streamblr.linalg.arrays import Array
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import FADED, Summary

_MOST_ROWS, _MOST_BYTES = 4_096, 16 << 20


def _packed(summary: Summary) -> Packed:
    """As a model without groups or levels stores it."""
    return Packed.of(
        {"keys": [""], "levels": [], "summary": summary.to_state(), "skipped": {"rows": 0, "by_column": {}}}
    )


def _unpacked(packed: Packed) -> Summary:
    return Summary.from_state(packed.state["summary"])


def _joined(forgetting: Forgetting, earlier: Packed, later: Packed) -> Packed:
    some = [packed for packed in (earlier, later) if packed.state["keys"]]
    return _packed(forgetting.joined(*map(_unpacked, some))) if len(some) == 2 else (*some, earlier)[0]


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
        self._own: Summary | None = None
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
            self._own, self._log, self._process = None, [], history.process[0]
            self.unlogged = None if count else self._process

    def add_row(self, x: Any, y: Any, weight: Any, time: Any) -> None:
        """`x` is an array of floats, which holds any targets but the last."""
        if self.unlogged is None and weight > 0:
            self._log.append((row := x.tobytes(), y, weight, time))
            if (count := len(self._log)) >= _MOST_ROWS or count * len(row) > _MOST_BYTES:
                self._own, self._log = self._with_log(), []

    def add_rows(self, rows: Array) -> None:
        """A few, of shape (rows, features + targets), without weights or times."""
        for row in rows:
            self.add_row(row[:-1], row[-1], 1.0, None)

    def add_block(self, summary: Summary) -> None:
        """Of shape (1, views)."""
        if self.unlogged is None:
            own, self._log = self._with_log(), []
            self._own = summary.copy() if own is None else self._forgetting.joined(own, summary)

    def _with_log(self) -> Summary | None:
        if not self._log:
            return self._own
        rows, targets, weights, times = zip(*self._log, strict=True)
        values = np.frombuffer(b"".join(rows)).reshape(len(rows), len(rows[0]) // 8).T
        block = Block(
            np.vstack([np.ones(len(rows)), values, np.array(targets, float)]),
            None if set(weights) == {1} else np.array(weights, float),
        )
        block.times = np.array(times) if self._forgetting.timed else None
        later = summarise(block, self._forgetting)
        return later if self._own is None else self._forgetting.joined(self._own, later)

    def sealed(self, rows: int) -> tuple[History, Parts]:
        """With the open run among the parts."""
        if not self._branch or rows <= self._before:
            return self._history, self._parts
        count, own = rows - self._before, self._with_log()
        steps = {0: _packed(own)} if own is not None and own.rows[0, FADED] == count else None
        part = Part({self._branch: Member(count)}, steps, False)
        return {**self._history, self._branch: count}, self._bounds.with_run(self._parts, part)

    def copy(self, rows: int) -> ArrayLedger:
        return ArrayLedger(self._forgetting, *self.sealed(rows))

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
