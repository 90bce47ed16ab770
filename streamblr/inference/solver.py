"""Keeping posteriors current as rows arrive.

Reading a posterior off a summary costs O(d^3): tune the prior, and fold it in. So the solver keeps that folded
factor, and each row updates it in O(d^2) beside the summary, until the prior is due to be tuned again.

Once a row has gone into it, the factor and its tuning are `HELD`: they are state, and go into checkpoints. Until
then they are a pure function of the summary, so building them early, as reading does, changes no later result.

Groups that are pooled take their priors from a `population`. A solver has one population for all its life, until the
groups together have the rows at which another is `due`. A large model starts `relearning` then, and takes the result
at a later `due`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamblr.inference import evidence
from streamblr.inference.cells import (
    AT_ONCE,
    CONSTANT,
    COUNT,
    CURRENT,
    DETERMINED,
    DOF_USED,
    DORMANT,
    DUE,
    FACTOR,
    HELD,
    LEFT,
    NOISE_SD,
    NOISE_USED,
    ON_REQUEST,
    PRIOR_LEFT,
    QUICK,
    RENEWAL,
    STALE,
    STATUS,
    WIDENED_AT,
)
from streamblr.inference.layout import NUMERIC
from streamblr.inference.penalty import Penalty, Tuning, Unseen
from streamblr.inference.population import relearning
from streamblr.inference.population.learning import learn
from streamblr.inference.population.population import Population, tuning_of_groups
from streamblr.inference.population.relearning import Relearning
from streamblr.inference.posterior import Posterior
from streamblr.inference.schedule import (
    MATURE,
    is_wide,
    renews_in_background,
    rows_after_new_column,
    rows_after_new_level,
    rows_between_populations,
    rows_between_tunings,
)
from streamblr.linalg import room, triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.cholesky import Cholesky, cell_count
from streamblr.linalg.thresholds import SMALL_TRIANGLE
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.lazy import LazyModule
from streamblr.summaries.store import SummaryStore, Which
from streamblr.summaries.summary import FADED, LIFETIME, Summary

_NO_PRIORS = np.empty((0, 0))

if TYPE_CHECKING:
    from streamblr.inference import row_prediction
    from streamblr.inference.population import one_group
else:
    one_group = LazyModule("streamblr.inference.population.one_group")
    row_prediction = LazyModule("streamblr.inference.row_prediction")


def _as_stack(tuning: Tuning) -> Tuning:
    """From the shape (groups, targets) to one axis."""
    return tuning.each(lambda values: values.reshape(len(values) * values.shape[1], *values.shape[2:]))


def _for_columns(penalty: Penalty, views: Summary) -> Penalty:
    return penalty.for_columns(views.used()) if penalty.layout.may_lack_levels else penalty


@serial_blas
def solve(penalty: Penalty, views: Summary, tuning: Tuning) -> Posterior:
    """The posteriors for summaries of shape (groups, views). Each group's targets are neighbours in the stack."""
    penalty, data = _for_columns(penalty, views), views[:, FADED].per_target(penalty.layout.targets)
    factor = data.factor.merged(penalty.factor(tuning, data.factor))
    return Posterior(penalty, tuning, factor, data.rows.copy(), data.count.copy(), data.log_weight.copy())


@dataclass(frozen=True, eq=False)
class Solver:
    """The posteriors for each group of a `SummaryStore`, which the methods that need it are given."""

    penalty: Penalty
    tuning: Tuning  # of shape (groups, targets)
    cells: Array  # (groups, targets, FACTOR + those of a factor)
    schedules: Array  # (groups, DORMANT + features)
    population: tuple[Population, ...]  # one for each target, or none
    due: float
    relearning: Relearning | None = None
    _faded_priors: dict[int, Array] = field(default_factory=dict)
    _preparers: dict[int, tuple[SummaryStore, Callable[[int], None] | None]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, penalty: Penalty, groups: int, population: tuple[Population, ...] = (), due: float = 0.0) -> Solver:
        """Memory that is never written costs nothing, so neither does a group that only ever sees blocks."""
        layout, penalty = penalty.layout, penalty.from_population() if population else penalty
        zeros = partial(room.zeros_like, length=groups)
        cells = zeros(np.empty((0, layout.targets, FACTOR + cell_count(1 + layout.features))))
        schedules = zeros(np.empty((0, DORMANT + layout.features)))
        tuning = Tuning.blank(penalty, 0, layout.targets).each(zeros)
        return cls(penalty, tuning, cells, schedules, population, due if penalty.pools_groups else math.inf)

    def blank(self, groups: int) -> Solver:
        """For so many groups that hold nothing, under the same prior and population."""
        return replace(Solver.of(self.penalty, groups, self.population, self.due), relearning=self.relearning)

    def without_population(self) -> Solver:
        return Solver.of(Penalty.of(self.penalty.prior, self.penalty.layout), len(self.cells))

    def with_new_population(self, store: SummaryStore) -> Solver:
        """Once the rows are `due`: the solver with the next population, or one that has started to learn it."""
        penalty, rows = Penalty.of(self.penalty.prior, self.penalty.layout), float(store.rows(slice(None)).sum())
        if self.relearning is not None:
            return self._succeeded(self.relearning, penalty, store, rows)
        if self.population and (lag := relearning.lag(store, rows, self.population[0])):
            begun = Relearning(store[np.arange(len(store))], penalty, rows)
            begun.job.start()
            return replace(self, due=rows + lag, relearning=begun)
        population = learn(penalty, store)
        left = rows_between_populations(population[0] if population else None, rows, penalty.layout.features)
        return Solver.of(penalty, len(self.cells), population, rows + left)

    def _succeeded(self, done: Relearning, penalty: Penalty, store: SummaryStore, rows: float) -> Solver:
        """The groups that have had rows meanwhile hold the tuning for the rows that the population counted."""
        population, tuning, then = done.job.result()
        left = rows_between_populations(population[0] if population else None, then, penalty.layout.features)
        solver = Solver.of(penalty, len(self.cells), population, max(then + left, rows + 1))
        if population:
            changed = done.changed(store)
            for mine, values in zip(solver.tuning, tuning, strict=True):
                mine[changed] = values[np.minimum(changed, len(values) - 1)]
            solver.schedules[changed, HELD], solver.schedules[changed, LEFT] = 1.0, math.inf
        return solver

    def for_newcomer(self) -> Solver:
        """For one group that will never have a row."""
        return Solver.of(self.penalty, 1, tuple(one.for_newcomers() for one in self.population), math.inf)

    def to_state(self, store: SummaryStore) -> dict[str, Any]:
        held = self._held(slice(None))
        tuning = self.tuning.each(lambda values: values[held])
        if self.population:
            tuning = tuning._replace(made_up=Cholesky(tuning.made_up, 1 + self.penalty.layout.features).packed())
        current = held[self.cells[held, 0, STATUS] != STALE]
        return {
            "widened_at": self.schedules[:, WIDENED_AT].copy(),
            "held": held,
            "left": self.schedules[held, LEFT],
            "renewal": self.schedules[held, RENEWAL],
            "tuning": tuning._asdict(),
            "current": current,
            "figures": self.cells[current, :, COUNT:FACTOR],
            "factors": self._factors()[current].packed(),
            "population": [one.to_state() for one in self.population],
            "relearning": self.relearning and self.relearning.to_state(store),
            "due": self.due if self.penalty.pools_groups else 0.0,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], penalty: Penalty, store: SummaryStore) -> Solver:
        population = tuple(map(Population.from_state, state.get("population", ())))
        solver = cls.of(penalty, len(store), population, state.get("due", 0.0))
        if begun := state.get("relearning"):
            solver = replace(solver, relearning=Relearning.from_state(begun, store, penalty))
        held, current = (np.array(state[name], np.intp) for name in ("held", "current"))
        solver.schedules[:, WIDENED_AT] = state["widened_at"]
        solver.schedules[held, HELD], solver.schedules[held, LEFT] = 1.0, state["left"]
        solver.schedules[held, RENEWAL] = state.get("renewal", AT_ONCE)
        for name, values in solver.tuning._asdict().items() if len(held) else ():
            stored = state["tuning"][name]
            is_packed = name == "made_up" and population
            values[held] = Cholesky.unpacked(stored, 1 + penalty.layout.features).cells if is_packed else stored
        if len(current):
            status = QUICK if population and not store.forgetting and penalty.layout.targets == 1 else CURRENT
            solver.cells[current, 0, STATUS], solver.cells[current, :, COUNT:FACTOR] = status, state["figures"]
            solver._factors()[current] = Cholesky.unpacked(state["factors"], 1 + penalty.layout.features)
            solver.schedules[current, DORMANT:] = solver._dormant(store, current)
        return solver

    def __getitem__(self, groups: Indices) -> Solver:
        """A copy of some groups."""
        some = self.blank(len(groups))
        some._copy(np.arange(len(groups)), self, groups)
        return some

    def __setitem__(self, groups: Indices, other: Solver) -> None:
        self._copy(groups, other, np.arange(len(groups)))

    def _copy(self, groups: Indices, other: Solver, theirs: Indices) -> None:
        self._faded_priors.clear()
        self.schedules[groups] = other.schedules[theirs]
        current = other.cells[theirs, 0, STATUS] != STALE
        tuned = current | (other.schedules[theirs, HELD] > 0)
        for mine, values in zip(self.tuning, other.tuning, strict=True):
            mine[groups[tuned]] = values[theirs[tuned]]
        self._make_stale(groups[~current])
        if len(groups) == 1 and current[0]:  # one pass over a wide factor, where a list of groups takes two
            self.cells[groups[0]] = other.cells[theirs[0]]
        else:
            self.cells[groups[current]] = other.cells[theirs[current]]

    def _make_stale(self, groups: Indices) -> None:
        """Writing a zero over a zero would make the group's memory real."""
        self.cells[groups[self.cells[groups, 0, STATUS] != STALE], 0, STATUS] = STALE

    def padded(self, length: int) -> Solver:
        """With new groups at the end. It may share this solver's memory, and so must take its place."""
        if all(room.has_room(array, length) for array in (self.cells, self.schedules, *self.tuning)):
            grown = partial(room.lengthened, length=length)
            return replace(
                self, cells=grown(self.cells), schedules=grown(self.schedules), tuning=self.tuning.each(grown)
            )
        longer = self.blank(length)
        longer[np.arange(len(self.cells))] = self
        return longer

    def under(self, penalty: Penalty) -> Solver:
        """For the same rows under another prior."""
        solver = Solver.of(penalty, len(self.cells))
        solver.schedules[:, WIDENED_AT] = self.schedules[:, WIDENED_AT]
        return solver

    def extended(self, penalty: Penalty, positions: Indices | None, store: SummaryStore) -> Solver:
        """For a layout with more features, among which the present ones lie at `positions`.

        New levels join each held factor in O(d^2). Without `positions`, nothing is held any longer.
        """
        if self.relearning is not None and positions is not None:  # its result would lack the new levels
            return self.with_new_population(store).extended(penalty, positions, store)
        solver, layout = Solver.of(penalty, len(self.cells)), penalty.layout
        if positions is not None:
            population = tuple(one.extended(layout, positions) for one in self.population)
            solver = Solver.of(penalty, len(self.cells), population, self.due)
        solver.schedules[:, WIDENED_AT] = store.rows(slice(None))
        if positions is None or not len(held := self._held(slice(None))):
            return solver
        new = np.setdiff1d(np.arange(layout.features), positions)
        solver.schedules[held, :WIDENED_AT] = self.schedules[held, :WIDENED_AT]
        solver.schedules[held[:, None], DORMANT + positions] = self.schedules[held, DORMANT:]
        scales = np.empty((len(held), layout.targets, 1 + layout.features))
        scales[..., np.append(0, 1 + positions)] = self.tuning.scales[held]
        scales[..., 1 + new] = self.tuning.family_scales[held][..., layout.families[new]]
        tuning = self.tuning.each(lambda values: values[held])._replace(scales=scales)
        if self.population:
            made_up = solver.penalty.made_up_with_levels(_as_stack(tuning), positions)
            tuning = tuning._replace(made_up=made_up.reshape(len(held), layout.targets, -1))
        for mine, values in zip(solver.tuning, tuning, strict=True):
            mine[held] = values
        # A flat level changes the constraints, and an anchored one has a longer prior row. Those are built afresh.
        if not (penalty.flat[1 + new].any() or penalty.anchors or self.population):
            held = slice(None) if len(held) == len(self.cells) else held  # type: ignore[assignment]
            factors = self._factors()[held].extended(np.append(positions, layout.features), 1 + layout.features)
            roots = penalty.root[1 + new] * scales[..., 1 + new] * np.exp2(self.cells[held, :, PRIOR_LEFT, None] / 2)
            factors.triangle[..., new, new] = roots
            factors.triangle[..., new, -1] = roots * penalty.means[:, 1 + new]
            solver.cells[held, :, :FACTOR], solver._factors()[held] = self.cells[held, :, :FACTOR], factors
        return solver

    def buffers(self) -> tuple[Array, Array]:
        """For the row kernels."""
        return self.cells, self.schedules

    def _factors(self) -> Cholesky:
        return Cholesky(self.cells[..., FACTOR:], 1 + self.penalty.layout.features)

    def _held(self, groups: Which) -> Indices:
        return np.flatnonzero(self.schedules[groups, HELD])

    def _tuning_of(self, group: int) -> Tuning:
        return self.tuning.each(lambda values: values[group].copy())

    def _dormant(self, store: SummaryStore, groups: Which) -> Array:
        """Levels without a row, and numeric columns that give the automatic prior no scale yet."""
        layout = self.penalty.layout
        if self.population:
            return np.tile(self.population[0].constants, (len(store.rows(groups)), 1))
        constants = store.constants(groups, centred=layout.intercept)[:, : layout.features]
        scaled = self.penalty.prior.automatic & (store.rows(groups) > 0)[:, None]
        return np.where(np.where(layout.families == NUMERIC, scaled, constants == 0), constants, np.nan)

    def _penalty_of(self, group: int) -> Penalty:
        return self.penalty.for_columns(self.schedules[group, None, DORMANT:] != 0)

    def lacks(self, group: int, feature: int) -> bool:
        return bool(self._penalty_of(group).absent[0, feature])

    def release(self, groups: Which) -> None:
        """After a block: the prior will be tuned to all the rows."""
        if isinstance(groups, slice):
            self.cells[groups, 0, STATUS] = STALE
        else:
            self._make_stale(groups)
        self.schedules[groups, HELD] = 0.0

    def refresh(self, group: int) -> None:
        """Have the factor built again under the same tuning, which clears the rounding that it has gathered."""
        self.cells[group, 0, STATUS] = STALE

    def hold(self, store: SummaryStore, group: int) -> None:
        self.prepare(store, group)
        self.schedules[group, HELD] = 1.0

    @serial_blas
    def _tune(self, store: SummaryStore, views: Summary, groups: Indices) -> Tuning:
        """For groups that hold no tuning, from their summaries. Each group's targets are neighbours in the stack."""
        layout = self.penalty.layout
        data = views[:, FADED].per_target(layout.targets)
        if not self.population:
            lifetime = views[:, LIFETIME].per_target(layout.targets) if store.forgetting else data
            return evidence.tune(_for_columns(self.penalty, views), data, lifetime)
        return _as_stack(tuning_of_groups(self.population, self.penalty, data, groups, store.forgetting))

    def preparer(self, store: SummaryStore) -> Callable[[int], None] | None:
        """The compiled form of `prepare` for a stale group, if there is one."""
        if id(store) not in self._preparers:
            layout, found = self.penalty.layout, None
            is_plain = np.array_equal(store.ties, np.arange(layout.features + 1))  # one target, and no ties
            if is_plain and len(store.ties) <= SMALL_TRIANGLE:
                found = one_group.preparer(store, *self.buffers(), self.tuning, self.population[0], layout.families)
            self._preparers[id(store)] = store, found
        return self._preparers[id(store)][1]

    def prepare(self, store: SummaryStore, group: int) -> Posterior | None:
        """Build the group's factor if it is stale, and return its posterior if that comes with it."""
        cells, schedule, one = self.cells[group], self.schedules[group], slice(group, group + 1)
        if cells[0, STATUS] != STALE:
            return None
        if self.population and (compiled := self.preparer(store)):
            self._faded_priors.pop(group, None)
            compiled(group)
            return None
        views = store.read(one)
        tuning = self._tuning_of(group) if schedule[HELD] else self._tune(store, views, np.array([group]))
        posterior = solve(self.penalty, views, tuning)
        schedule[DORMANT:] = self._dormant(store, one)[0]
        if not schedule[HELD]:
            for mine, values in zip(self.tuning, posterior.tuning, strict=True):
                mine[group] = values
            varied = int(np.isnan(schedule[DORMANT:][self.penalty.layout.families == NUMERIC]).sum())
            age = posterior.rows[0] - schedule[WIDENED_AT]
            schedule[LEFT] = rows_between_tunings(posterior, age, varied, store.forgetting)
            renews = len(self.cells) == 1 and renews_in_background(posterior, schedule[LEFT], store.forgetting)
            schedule[RENEWAL] = ON_REQUEST if renews else AT_ONCE
        self._faded_priors.pop(group, None)
        self._factors()[group] = posterior.factor
        tuning, free = posterior.tuning, posterior.penalty.free
        cells[:, COUNT], cells[:, NOISE_SD], cells[:, PRIOR_LEFT] = posterior.count, tuning.noise_sd, 0.0
        cells[:, DOF_USED], cells[:, NOISE_USED] = free + tuning.dof_cost, free + tuning.noise_cost
        cells[:, CONSTANT], cells[:, DUE] = tuning.constant, tuning.due
        cells[0, STATUS] = CURRENT  # last, so that an interrupt leaves it stale
        return posterior

    def wake(self, store: SummaryStore, group: int, x: Array) -> Solver:
        """The solver that is ready for the first row with a level, or that differs in a column that was constant."""
        layout, schedule = self.penalty.layout, self.schedules[group]
        gap = np.abs(x[: layout.features] - schedule[DORMANT:])
        numeric, levels = (gap > 0) & (layout.families == NUMERIC), (gap > 0) & (layout.families != NUMERIC)
        schedule[DORMANT:][gap > 0] = np.nan
        self._faded_priors.pop(group, None)
        if self.population:  # it has no scale for the column
            due = float(store.rows(slice(None)).sum()) + rows_after_new_column(layout.features)
            return replace(self, due=min(self.due, due))
        if numeric.any():  # the row gives the column's prior its scale
            sizes = np.where(numeric, gap, 1.0)
            triangles.diagonal(self._factors()[group].triangle)[:, :-1] *= sizes
            self.tuning.scales[group, :, 1:] *= sizes
            schedule[LEFT] = min(schedule[LEFT], rows_after_new_column(layout.features))
            schedule[RENEWAL] = schedule[RENEWAL] if is_wide(layout.features) else AT_ONCE
        if levels.any():  # the tuning knew nothing of this level, so its schedule starts again
            schedule[WIDENED_AT] = store.rows(slice(group, group + 1))[0]
            if self.penalty.flat[1:][levels].any():
                schedule[LEFT], schedule[RENEWAL] = 1, AT_ONCE
            elif self.penalty.prior.tuned:
                count = 0.0 if layout.grouped else self.cells[group, 0, COUNT]
                schedule[LEFT] = min(schedule[LEFT], rows_after_new_level(count, layout.features))
                if count >= MATURE and not numeric.any():
                    schedule[RENEWAL] = max(schedule[RENEWAL], ON_REQUEST)
        return self

    def undoing_wake(self, group: int) -> Callable[[], None]:
        """A function that takes back a `wake` that no row has followed, in O(d)."""
        changed = self.schedules[group], self.tuning.scales[group], triangles.diagonal(self._factors()[group].triangle)
        before = [values.copy() for values in changed]

        def undo() -> None:
            for values, saved in zip(changed, before, strict=True):
                values[...] = saved

        return undo

    # Renewing in the background, for a solver of one group

    @property
    def renewal(self) -> float:
        return float(self.schedules[0, RENEWAL]) if self.schedules[0, HELD] else AT_ONCE

    @property
    def count(self) -> float:
        """The rows after forgetting, while the factor is current."""
        return float(self.cells[0, 0, COUNT])

    @property
    def settles_in_background(self) -> bool:
        return len(self.cells) == 1 and self.renewal == ON_REQUEST and is_wide(self.penalty.layout.features)

    def give_leave(self, rows: float, renewal: int) -> None:
        """For so many more rows under the present tuning."""
        self.schedules[0, LEFT], self.schedules[0, RENEWAL] = rows, renewal

    def take_tuning(self, other: Solver, features: Indices) -> None:
        """Hold any tuning that another holds, among whose features these lie at `features`."""
        self.schedules[0, WIDENED_AT] = other.schedules[0, WIDENED_AT]
        if other.schedules[0, HELD]:
            scales = other.tuning.scales[..., np.append(0, 1 + features)]
            for mine, values in zip(self.tuning, other.tuning._replace(scales=scales), strict=True):
                mine[...] = values
            self.schedules[0, :WIDENED_AT] = other.schedules[0, :WIDENED_AT]

    def posterior(self, store: SummaryStore, group: int) -> Posterior:
        """Without forgetting, this costs O(d^2) between tunings."""
        cells, one = self.cells[group], slice(group, group + 1)
        if self.population and not self.schedules[group, HELD]:  # this way, reading a fit loads no Numba
            return self.posteriors(store, np.array([group]))
        if (posterior := self.prepare(store, group)) is None:
            if store.forgetting:
                posterior = solve(self.penalty, store.read(one), self._tuning_of(group))
            else:
                rows, logs = (np.repeat(values, len(cells)) for values in (store.rows(one), store.log_weight(one)))
                parts = self._penalty_of(group), self._tuning_of(group), self._factors()[group].copy()
                posterior = Posterior(*parts, rows, rows, logs, checked=cells[0, STATUS] >= DETERMINED)
        if cells[0, STATUS] == CURRENT and posterior.determined.all():
            cells[0, STATUS] = DETERMINED
        return posterior

    def posteriors(self, store: SummaryStore, groups: Indices) -> Posterior:
        """Many groups at once, each under the tuning that it holds, if any."""
        views, held = store.read(slice(None) if len(groups) == len(store) else groups), self._held(groups)
        if not len(held):
            return solve(self.penalty, views, self._tune(store, views, groups))
        tuning = self.tuning.each(lambda values: values[groups])
        if len(others := np.delete(np.arange(len(groups)), held)):
            for mine, values in zip(tuning, self._tune(store, views[others], groups[others]), strict=True):
                mine[others] = values.reshape(mine[others].shape)
        return solve(self.penalty, views, _as_stack(tuning))

    def predict(self, store: SummaryStore, group: int, x: Array, unseen: Sequence[Unseen]) -> list[tuple[float, ...]]:
        """For each target the mean, se, se_mean and dof at one row. The last is negative if the row is unusable."""
        penalty, status, targets = self.penalty, self.cells[group, 0, STATUS], self.penalty.layout.targets
        if status < DETERMINED:
            if penalty.flat[1:].any():
                self.posterior(store, group).require_determined()
            self.prepare(store, group)
            self.cells[group, 0, STATUS] = DETERMINED
        shift, extra, priors = [0.0] * targets, [0.0] * targets, _NO_PRIORS
        if store.forgetting:
            if group not in self._faded_priors:
                self._faded_priors[group] = penalty.factor(self._tuning_of(group), None).cells
            priors = self._faded_priors[group]
        if penalty.layout.grouped and status < QUICK and (unknowable := self._penalty_of(group).unknowable[0]).any():
            layout, lacking = penalty.layout, np.flatnonzero(unknowable & (x != 0)) if len(x) == len(unknowable) else ()
            absent = [Unseen(layout.names[1 + j], x[j], layout.terms[1 + j], layout.families[j]) for j in lacking]
            unseen = [*unseen, *absent]
        elif targets == 1 and not store.forgetting:
            self.cells[group, 0, STATUS] = QUICK
        for column in unseen:
            if column.family in penalty.layout.fixed:  # its effect depends on the other levels'
                effect_for = partial(self.posterior(store, group).effect_of, column)
            else:
                effect_for = partial(penalty.effect_of, column, self.tuning.each(lambda values: values[group]))
            for target in range(targets):
                effect, sd = effect_for(target)
                shift[target], extra[target] = shift[target] + float(effect), extra[target] + float(sd) ** 2
        moments: list[tuple[float, ...]] = []
        for target in range(targets):
            mean, *rest = row_prediction.predict_row(
                self.cells, group, target, priors, penalty.diagonal, x, extra[target]
            )
            moments.append((mean + shift[target], *rest))
        return moments
