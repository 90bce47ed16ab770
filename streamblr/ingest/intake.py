"""Rows of an endless pipe on their way into the model. They enter as tables do, so no ledger grows with them."""

from __future__ import annotations

import copy
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, Future
from enum import Enum, auto
from typing import Any

from streamblr.design import future
from streamblr.design.bad_rows import BadRowError
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import DataError, UsageError
from streamblr.ingest import restart
from streamblr.ingest.checkpointer import Checkpointer, Counts, log
from streamblr.ingest.streams import before_time, summary_of
from streamblr.io.arrivals import Arrived
from streamblr.io.opening import first_design, text_options
from streamblr.io.pipes import Pipe
from streamblr.io.table import Table
from streamblr.runtime.blas import serial_blas

# Until so many rows have come, a missing column or an unclear date may yet be cleared up by the next.
_ROWS_TO_WAIT_FOR = 20
# Until so many have, a new model starts again if later rows show that its columns are of other kinds.
_ROWS_TO_SETTLE = 100
# So many must have come before a run stops because most of them lack a value.
_ROWS_TO_JUDGE = 1_000
# Rows are gathered for at most this long, since a large model takes a while over any that it is given.
_SECONDS_GATHERED = 1.0

# The rows so far as a table, under these options and with these hints of its columns.
OpenHead = Callable[[Mapping[str, Any], Sequence[str]], Table]


class Next(Enum):
    WAIT = auto()
    GO_ON = auto()
    START_AGAIN = auto()


class Intake:
    def __init__(self, checkpointer: Checkpointer, pipe: Pipe, pool: Executor, threads: int) -> None:
        self._checkpointer, self._model, self._pipe = checkpointer, checkpointer.model, pipe
        self._pool, self._most_pending = pool, 2 * threads
        self.options = text_options(self._model.ledger.options, {}, self._model.settings.missing_values)
        self._untouched = copy.copy(self._model) if self._model.design is None else None
        self._design, self.is_settled, self._has_warned = self._model.design, False, False
        self._pending: deque[tuple[Arrived, Future[SteppedSummary]]] = deque()
        self._gathered, self._enter_at = SteppedSummary(), 0.0

    @property
    def design(self) -> Design:
        assert self._design is not None
        return self._design

    def judge_head(self, open_head: OpenHead, rows: int, *, is_final: bool, may_wait: bool = True) -> Next:
        """Whenever more of the first rows have come, until `is_settled`. A `final` head will not grow."""
        self.flush()
        try:
            design, head = self._trial(open_head)
        except (DataError, UsageError) as error:
            if isinstance(error, BadRowError) or is_final or not may_wait or rows > _ROWS_TO_WAIT_FOR:
                raise
            if not self._has_warned:
                log.warning(f"Waiting for more rows. So far: {error}")
            self._has_warned = True
            return Next.WAIT
        self.is_settled = is_final or (rows > _ROWS_TO_SETTLE and bool(head.rows or not self._untouched))
        if not (self._untouched and self._design):
            self._design = design
            return Next.GO_ON
        if design.columns == self._design.columns and not future.first_leap(design, float("-inf"), head.stretches):
            return Next.GO_ON
        self._design, self._model.contents = design, copy.copy(self._untouched).contents
        vars(self._checkpointer.counts).update(vars(Counts(read=1)))
        self._checkpointer.changed = True
        return Next.START_AGAIN

    def _trial(self, open_head: OpenHead) -> tuple[Design, SteppedSummary]:
        """The design that the head implies, and its rows. Bad ones are left for the real reading to find."""
        heads: list[Table] = []

        def opened(_: object, hints: Sequence[str]) -> Table:
            if not self.options.get("skip_bad_rows"):
                open_head(self.options, hints)  # a first line that is bad shows here
            heads.append(open_head({**self.options, "skip_bad_rows": True}, hints))
            return heads[0]

        design = first_design(self._untouched.settings, [self._pipe], opened) if self._untouched else self._design
        assert design is not None
        head = heads[0] if heads else opened(None, list(design.columns))
        units = head.units(design.columns, design.chunk_rows, (), design.filter)
        return design, SteppedSummary.of(design, (chunk for unit in units for chunk in unit.chunks()))

    def submit(self, arrived: Arrived) -> None:
        self._pending.append((arrived, self._pool.submit(serial_blas(summary_of), self.design, arrived.unit)))
        self._gather_pending(leaving=self._most_pending)

    def _gather_pending(self, leaving: int) -> None:
        try:
            while len(self._pending) > leaving:
                arrived, result = self._pending.popleft()
                self._gather(arrived, result.result)
        except DataError:
            self._pending.clear()  # nothing after a bad row counts
            raise

    def _gather(self, arrived: Arrived, result: Callable[[], SteppedSummary], limit: float | None = None) -> None:
        """The pipe cannot be read again, so the rows before a bad one are found by halving, and count."""
        try:
            rows = result()
        except BadRowError:
            if not (halves := arrived.halves()):
                raise
            for half in halves:
                self._gather_again(half, limit)
            return
        gathered, self._gathered = self._gathered, SteppedSummary()  # after an error, it is of no more use
        leap = self._model.contents.first_leap(self.design, gathered.stretches + rows.stretches)
        if leap and leap.first == limit:  # it lies among the rows that are gathered already
            raise future.refusal(self.design, leap)
        if not leap:
            self._checkpointer.name_bad_rows(rows)
            gathered.absorb(self.design, rows, self._pipe.path)
        self._gathered = gathered
        if leap:
            self._gather_again(arrived, leap.first)

    def _gather_again(self, arrived: Arrived, limit: float | None) -> None:
        unit = arrived.unit if limit is None else before_time(arrived.unit, limit)
        self._gather(arrived, lambda: summary_of(self.design, unit), limit)

    def flush(self) -> None:
        """Everything that was submitted enters the model."""
        try:
            self._gather_pending(leaving=0)
        finally:
            rows, self._gathered = self._gathered, SteppedSummary()
            count, skipped = rows.rows, rows.skipped
            if count or skipped.rows or skipped.filtered or skipped.bad:
                self._model.contents.absorb(self.design, rows, self._pipe.path)
                self._checkpointer.counts.add(count, skipped)
                self._checkpointer.entered(0)
            self._enter_at = time.monotonic() + _SECONDS_GATHERED

    def pause(self, *, is_idle: bool) -> None:
        """Between any two arrivals, and while nothing arrives."""
        checkpointer, counts = self._checkpointer, self._checkpointer.counts
        if is_idle:
            self._gather_pending(leaving=0)
        if not checkpointer.is_save_due and time.monotonic() < self._enter_at:
            return
        self.flush()
        checkpointer.refuse_mostly_bad(self._pipe.path, counts.bad, counts.rows + counts.skipped + counts.filtered)
        if counts.rows + counts.skipped > _ROWS_TO_JUDGE:
            checkpointer.refuse_mostly_missing()
        checkpointer.report_progress()
        # An unfinished restart could never be resumed, so it replaces the checkpoint with its first rows.
        if (is_restart := restart.is_staged(self._model)) and not self._model.n_rows:
            return
        if is_restart or checkpointer.is_save_due:
            checkpointer.save(finished=True)
