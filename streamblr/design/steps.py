"""What a pass over some rows gives: a summary for each step of the model's window, and a digest of the rows."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamblr.design import buffers, future
from streamblr.design.bad_rows import MOST_NAMED
from streamblr.design.chunks import Chunk, Encoded, encode
from streamblr.design.labels import Apart
from streamblr.design.named_summary import NamedSummary, Skipped
from streamblr.design.row_digest import RowDigest
from streamblr.design.terms import Design
from streamblr.linalg.arrays import Array
from streamblr.runtime.threads import thread_map


@dataclass
class SteppedSummary:
    """Without a window, all rows are in step 0. The counts and the digest include rows that have left the window."""

    steps: dict[int, NamedSummary] = field(default_factory=dict)
    rows: int = 0
    skipped: Skipped = field(default_factory=Skipped)
    digest: RowDigest | None = field(default_factory=RowDigest)  # None where it was not taken
    latest: float = -math.inf  # of the rows' times, under a window
    left: float = -math.inf  # the latest step that has been left out
    stretches: future.Stretches = ()  # of the rows' times
    bad_rows: tuple[str, ...] = ()  # what is wrong with the first few that were left out

    @classmethod
    def whole(cls, rows: NamedSummary, digest: RowDigest | None = None) -> SteppedSummary:
        return cls({0: rows}, rows.rows, rows.skipped, digest)

    @classmethod
    def of(
        cls, design: Design, chunks: Iterable[Chunk], threads: int | None = 1, *, digest: bool = False
    ) -> SteppedSummary:
        """Each chunk is let go before the next is read, so that one piece of memory stays in cache for all."""

        def of_chunk(chunk: Chunk) -> tuple[SteppedSummary, str]:
            encoded = encode(design, chunk, learning=True, digest=digest)
            stretches = _stretches_of(design, chunk, encoded)
            if design.settings.window and encoded.keys:
                rows = cls._by_step(design, chunk, encoded)
            else:
                rows = cls.whole(NamedSummary.of(design, encoded, chunk.source), encoded.digest if digest else None)
                if design.settings.window:  # no row tells a time, so the skipped ones belong to no step
                    rows.steps = {}
            rows.stretches, rows.bad_rows = stretches, encoded.bad.named
            return rows, chunk.source

        total = cls()
        for later, source in thread_map(of_chunk, chunks, threads):
            total.absorb(design, later, source)
        for rows in total.steps.values():
            if rows.parts:
                rows.parts = rows.as_keyed(design)  # while this is still a worker's job
                if rows.rows > 3 * rows.parts[0].summary.size:  # the pages that Arrow keeps would outweigh the summary
                    buffers.release_after(rows.rows)
        return total

    @classmethod
    def _by_step(cls, design: Design, chunk: Chunk, encoded: Encoded) -> SteppedSummary:
        window, times = design.settings.window, encoded.block.times
        assert window is not None
        assert times is not None
        total = cls({}, len(times), Skipped.of(encoded), encoded.digest, float(times.max()))
        steps, first = steps_of_rows(design, chunk, encoded), window.first_step(total.latest)
        total.left = float(steps.max(where=steps < first, initial=-math.inf))
        if steps.min() == steps.max():
            total.steps[int(steps[0])] = NamedSummary.of(design, encoded, chunk.source)
            return total
        order = np.flatnonzero(steps >= first)
        order = order[
            np.argsort((steps[order] - first).astype(np.min_scalar_type(int(steps.max() - first))), kind="stable")
        ]
        ordered, ends = chunk.taken(order), np.append(np.flatnonzero(np.diff(steps[order])) + 1, len(order)).tolist()
        for start, end in zip([0, *ends], ends, strict=False):
            some = encode(design, ordered.part(start, end - start), learning=True)
            total.steps[int(steps[order[start]])] = NamedSummary.of(design, some, chunk.source)
        total.steps[max(total.steps)].skipped += Skipped(bad=chunk.bad.total)  # lines that gave no row have no time
        return total

    def absorb(self, design: Design, later: SteppedSummary, source: str) -> None:
        """Add the rows that follow, taking over `later`'s memory."""
        for step, rows in later.steps.items():
            if step in self.steps:
                self.steps[step].absorb(design, rows, source)
            else:
                self.steps[step] = rows
        self.rows, self.skipped = self.rows + later.rows, self.skipped + later.skipped
        self.digest = None if self.digest is None or later.digest is None else self.digest.plus(later.digest)
        self.bad_rows = (self.bad_rows + later.bad_rows)[:MOST_NAMED]
        if later.stretches:
            self.stretches = future.joined(design, self.stretches + later.stretches)
        if window := design.settings.window:
            self.latest, self.left = max(self.latest, later.latest), max(self.left, later.left)
            self.keep_from(window.first_step(self.latest))

    def keep_from(self, first_step: float) -> None:
        for step in [step for step in self.steps if step < first_step]:
            self.left = max(self.left, step)
            del self.steps[step]

    @property
    def nbytes(self) -> int:
        return sum(rows.nbytes for rows in self.steps.values())

    def kept_apart(self, design: Design) -> Apart:
        return frozenset().union(*(rows.kept_apart(design) for rows in self.steps.values()))

    def to_state(self) -> dict[str, Any]:
        steps = [[step, rows.to_state()] for step, rows in self.steps.items()]
        return vars(self) | {"steps": steps, "skipped": self.skipped.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> SteppedSummary:
        steps = {step: NamedSummary.from_state(rows) for step, rows in state["steps"]}
        digest = state["digest"] and RowDigest(*state["digest"])
        times = state.get("latest", -math.inf), state.get("left", -math.inf)
        stretches = tuple(map(future.Stretch._make, state.get("stretches", ())))
        skipped, bad_rows = Skipped.from_state(state["skipped"]), tuple(state.get("bad_rows", ()))
        return cls(steps, state["rows"], skipped, digest, *times, stretches, bad_rows)


def _stretches_of(design: Design, chunk: Chunk, encoded: Encoded) -> future.Stretches:
    def where(row: int) -> str:
        return f"{chunk.source}, {chunk.locate(row if encoded.kept is None else int(encoded.kept[row]))}"

    return () if encoded.block.times is None else future.stretches_of(design, encoded.block.times, where)


def steps_of_rows(design: Design, chunk: Chunk, encoded: Encoded) -> Array:
    """For each row of the chunk. One that the model does not use goes with the last one before it that it does."""
    window, times = design.settings.window, encoded.block.times
    assert window is not None
    assert times is not None
    if encoded.kept is None:
        return window.steps_of(times)
    before = np.searchsorted(encoded.kept, np.arange(chunk.table.num_rows), "right") - 1
    return window.steps_of(times)[np.maximum(before, 0)]
