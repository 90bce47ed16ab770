"""A posterior's successor, built on another thread while single rows go on under the old tuning.

Settling the rows, tuning the prior and folding it in cost O(d^3). The successor does all that for the rows up to the
start of the renewal, then learns the later ones, and takes over at a row that was fixed at the start. So neither timing
nor a save changes a result. Where rows come faster than the work goes, each waits a little, so that none waits long.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from streamblr.linalg.arrays import Array
from streamblr.runtime.background import Background
from streamblr.summaries.store import SummaryStore

# The features and any targets but the last, the last target, the weight and the time.
Row = tuple[Array, float, float, float]

# The work takes about as long as so many rows for each column. A row waits its share of that, but no more than so many
# times its own time, and within these bounds in seconds.
_ROWS_FOR_A_COLUMN, _PATIENCE = 1.5, 12
_SHORTEST_WAIT, _LONGEST_WAIT = 0.0004, 0.2
# The successor learns up to so many rows with each new one.
_CATCHING_UP = 3


class Successor(Protocol):
    @property
    def n_rows(self) -> int: ...

    def follow(self, row: Row) -> None: ...


S = TypeVar("S", bound=Successor)


class Renewal(Generic[S]):
    """`build` gives a successor with the first `start` rows of the `store`. It takes over once there are `end`."""

    def __init__(
        self, build: Callable[[SummaryStore], S], store: SummaryStore, start: int, end: int, rows: Sequence[Row] = ()
    ) -> None:
        self.build, self._store, self.start, self.end, self.rows = build, store, start, end, list(rows)
        self._job = Background(partial(build, store))
        self._row_seconds = math.inf  # the least that a row has taken

    def __reduce__(self) -> tuple[Any, ...]:
        return Renewal, (self.build, self._store, self.start, self.end, self.rows)

    @contextmanager
    def timing(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._row_seconds = min(self._row_seconds, time.perf_counter() - started)

    def keep_pace(self) -> None:
        """Before each row."""
        length, learned = self.end - self.start, len(self.rows)
        # The work has to be done with a third of the rows to go, which is what catching up takes.
        slack = length * (1 - 1 / _CATCHING_UP) - learned
        share = min(_PATIENCE, _ROWS_FOR_A_COLUMN * len(self._store.ties) / max(length, 1))
        wait = 0.0 if math.isinf(self._row_seconds) else max(_SHORTEST_WAIT, share * self._row_seconds)
        if self._job.wait(min(wait * max(1.0, (length / 8 / max(slack, 1)) ** 3), _LONGEST_WAIT)):
            behind = learned - (self._job.result().n_rows - self.start)
            self.caught_up(max(2, math.ceil(behind / max(length - learned, 1)) + 1))

    def caught_up(self, most: int | None = None) -> S:
        """The successor, with up to so many more of the rows."""
        successor = self._job.result()
        for row in self.rows[successor.n_rows - self.start :][:most]:
            successor.follow(row)
        return successor
