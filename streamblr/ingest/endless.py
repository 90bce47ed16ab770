"""Learning from a pipe that may never end, and saving as it goes."""

from __future__ import annotations

import io
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from streamblr.errors import DataError, UsageError
from streamblr.ingest.checkpointer import Checkpointer, Stopped
from streamblr.ingest.intake import Intake, Next
from streamblr.io.arrivals import GATHERING_SECONDS, Arrivals, Arrived, Interrupted
from streamblr.io.arrow import Batches
from streamblr.io.compression import codec_of
from streamblr.io.opening import open_table
from streamblr.io.pipes import Pipe
from streamblr.io.table import Selection, Table, Unit, held, rows_from
from streamblr.io.text.arriving import ArrivingText
from streamblr.io.text.stream import PIECE_BYTES
from streamblr.io.unreadable import reading
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.threads import default_threads

# Arrow's batches can be far wider than the columns in use.
_MOST_HELD_BYTES = 32 << 20


@serial_blas
def follow(checkpointer: Checkpointer, pipe: Pipe, threads: int | None) -> None:
    """Until the pipe ends, or else raises Stopped. Whatever came whole before a stop or a bad row is counted."""
    arrivals, threads = Arrivals(pipe.stream, checkpointer.stop), threads or default_threads()
    checkpointer.counts.read, is_stopped = 1, False
    with ThreadPoolExecutor(threads, "streamblr") as pool, reading(pipe.path):
        intake = Intake(checkpointer, pipe, pool, threads)
        try:
            if _is_arrow(pipe.path, arrivals.peek(4)):
                _ArrowFollower(pipe.path, arrivals, intake).run()
            else:
                _follow_text(pipe.path, arrivals, intake)
        except Interrupted:
            is_stopped = True
        finally:
            intake.flush()
    if is_stopped:
        checkpointer.refuse_mostly_missing()  # which would otherwise keep the rows from being saved, in silence
        raise Stopped
    counts = checkpointer.counts
    checkpointer.refuse_mostly_bad(pipe.path, counts.bad, counts.rows + counts.skipped + counts.filtered, is_whole=True)


def _is_arrow(name: str, start: bytes) -> bool:
    if not start:
        raise DataError(f"Nothing came through {name}. Check the command that feeds it.")
    if start.startswith((b"PAR1", b"ARROW1")) or codec_of(Pipe(name, io.BytesIO(start))):
        raise UsageError(
            f"`watch=True` follows plain text or an Arrow stream, and {name} is compressed or a whole file. Unpack it "
            f"on the way, or leave that option out."
        )
    return start.startswith(b"\xff\xff\xff\xff")


def _follow_text(name: str, arrivals: Arrivals, intake: Intake) -> None:
    text, is_ready = ArrivingText(name, intake.options), False
    while not text.ended:
        block = arrivals.some(PIECE_BYTES)
        if text.extend(block, is_last=arrivals.ended):
            step = Next.GO_ON
            if not intake.is_settled:
                step = intake.judge_head(text.head, text.head_lines, is_final=text.head_is_full or text.ended)
            if step is Next.START_AGAIN:
                text.rewind()
            if is_ready := step is not Next.WAIT:
                text.read_as(intake.design.columns, intake.design.filter)
        while is_ready and (arrived := text.take()):
            intake.submit(arrived)
        intake.pause(is_idle=len(block) < PIECE_BYTES)


class _ArrowFollower:
    """Arrow's reader blocks until a batch is whole, so the pauses come from within it."""

    def __init__(self, name: str, arrivals: Arrivals, intake: Intake) -> None:
        self._name, self._arrivals, self._intake = name, arrivals, intake
        self._selection: Selection
        self._pipe = Pipe(name, arrivals)
        self._table = Batches.ipc_stream(self._pipe)
        self._head: list[pa.RecordBatch] = []
        self._held: list[pa.RecordBatch] = []
        self._first_row = self._held_rows = self._held_from = 0
        self._due = 0.0

    def run(self) -> None:
        self._arrivals.on_wait = lambda: self._pause(is_idle=True)
        try:
            for batch in self._table.batches():
                self._held.append(batch)
                self._held_rows += batch.num_rows
                if self._is_enough() or time.monotonic() > self._due:
                    self._pause(is_idle=False)
        finally:
            self._submit()

    def _is_enough(self) -> bool:
        is_large = self._pipe.position - self._held_from > _MOST_HELD_BYTES
        return is_large or (self._intake.is_settled and self._held_rows >= self._intake.design.chunk_rows)

    def _pause(self, *, is_idle: bool) -> None:
        self._submit()
        self._intake.pause(is_idle=is_idle)
        self._due = time.monotonic() + GATHERING_SECONDS

    def _open_head(self, options: Mapping[str, Any], hints: Sequence[str]) -> Table:
        table = open_table(pa.Table.from_batches(self._head, self._table.schema), options, hints)
        table.name = self._name
        return table

    def _submit(self) -> None:
        intake, batches, count = self._intake, self._held, self._held_rows
        self._held, self._held_rows, self._held_from = [], 0, self._pipe.position
        if not count:
            return
        if not intake.is_settled:
            self._head += batches
            is_final = self._pipe.position > _MOST_HELD_BYTES
            # The schema names every column, so there is nothing to wait for.
            step = intake.judge_head(self._open_head, self._first_row + count, is_final=is_final, may_wait=False)
            if step is Next.START_AGAIN:
                batches, self._first_row = self._head, 0
            design = intake.design
            self._selection = self._open_head(intake.options, ()).select(design.columns, design.filter)[0]
            self._head = [] if intake.is_settled else self._head
        rows, size = pa.Table.from_batches(batches), intake.design.chunk_rows
        for start in range(0, rows.num_rows, size):
            intake.submit(_arrived(self._selection, rows.slice(start, size), self._first_row + start))
        self._first_row += rows.num_rows


def _arrived(selection: Selection, rows: pa.Table, first_row: int) -> Arrived:
    def halves() -> list[Arrived]:
        if not (middle := rows.num_rows // 2):
            return []
        return [_arrived(selection, rows[:middle], first_row), _arrived(selection, rows[middle:], first_row + middle)]

    return Arrived(Unit(selection, held(rows, rows_from(first_row)), ()), halves)
