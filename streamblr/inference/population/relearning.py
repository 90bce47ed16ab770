"""Learning the next population of a large model on another thread, while events go on under the present one."""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from streamblr.inference.penalty import Penalty, Tuning
from streamblr.inference.population.learning import learn
from streamblr.inference.population.population import Population, tuning_of_groups
from streamblr.inference.schedule import rows_between_populations
from streamblr.linalg.arrays import Indices
from streamblr.linalg.thresholds import slices_of_stack
from streamblr.runtime.background import Background
from streamblr.summaries.store import SummaryStore
from streamblr.summaries.summary import FADED, Summary

# With fewer cells in the groups' triangles, a population is learned within some tens of milliseconds.
_FEWEST_CELLS = 1 << 16
_LONGEST_LAG = 32_768
# Events that come back to back leave the other thread little time. So now and then one gives it this long.
_WAIT_SECONDS = 0.1
_FEWEST_ROWS_BETWEEN_WAITS, _MOST_ROWS_BETWEEN_WAITS = 64, 2_048


class Relearned(NamedTuple):
    population: tuple[Population, ...]
    tuning: Tuning  # for each group that was counted and, last, for one without rows
    rows: float


def lag(store: SummaryStore, rows: float, present: Population) -> float:
    """The rows that pass while a population is learned. With none, the event that is due learns it."""
    if store.packed or np.count_nonzero(store.rows(slice(None))) * len(store.ties) ** 2 < _FEWEST_CELLS:
        return 0.0
    return min(rows_between_populations(present, rows, len(present.constants)) // 2, _LONGEST_LAG)


def _relearn(penalty: Penalty, counted: SummaryStore) -> Relearned:
    population, rows, layout = learn(penalty, counted), counted.rows(slice(None)), penalty.layout
    pooled, groups = penalty.from_population(), np.flatnonzero(rows)
    tuning = Tuning.blank(pooled, len(counted) + 1, layout.targets)

    def tune(places: Indices, data: Summary, numbers: Indices) -> None:
        found = tuning_of_groups(population, pooled, data.per_target(layout.targets), numbers, counted.forgetting)
        for mine, values in zip(tuning, found, strict=True):
            mine[places] = values

    tune(np.flatnonzero(np.append(rows, 0) == 0), Summary.empty(layout.features + layout.targets, 1), groups[:1])
    for some in slices_of_stack(len(groups), len(counted.ties)):
        tune(groups[some], counted.read(groups[some])[:, FADED], groups[some])
    return Relearned(population, tuning, float(rows.sum()))


class Relearning:
    """`counted` is a copy of the summaries as they were when it began, which is all the state that it has."""

    def __init__(self, counted: SummaryStore, penalty: Penalty, rows: float) -> None:
        self._counted, self._penalty, self._waited_at = counted, penalty, rows
        self.job = Background(partial(_relearn, penalty, counted))

    def __reduce__(self) -> tuple[Any, ...]:
        return Relearning, (self._counted, self._penalty, self._waited_at)

    def give_time(self, rows: float, due: float) -> float:
        """Spread any wait for the result over the rows before it is `due`. Returns the rows until the next call."""
        if rows >= self._next_wait(due):
            self._waited_at = rows
            self.job.wait(_WAIT_SECONDS)
        return self._next_wait(due) - rows

    def _next_wait(self, due: float) -> float:
        halfway = (due - self._waited_at) // 2
        return self._waited_at + min(max(halfway, _FEWEST_ROWS_BETWEEN_WAITS), _MOST_ROWS_BETWEEN_WAITS)

    def changed(self, store: SummaryStore) -> Indices:
        """The groups that have had rows since it began."""
        since, shared = store.rows(slice(None)), slice(min(len(store), len(self._counted)))
        since[shared] -= self._counted.rows(shared)
        return np.flatnonzero(since)

    def to_state(self, store: SummaryStore) -> dict[str, Any]:
        """Only what differs from `store`."""
        changed = self.changed(store)
        changed = changed[changed < len(self._counted)]
        return {"length": len(self._counted), "changed": changed, "counted": self._counted[changed].to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], store: SummaryStore, penalty: Penalty) -> Relearning:
        counted = store[np.arange(state["length"])]
        if len(changed := np.array(state["changed"], np.intp)):
            counted[changed] = SummaryStore.from_state(state["counted"], store.forgetting, store.ties)
        return cls(counted, penalty, float(store.rows(slice(None)).sum()))
