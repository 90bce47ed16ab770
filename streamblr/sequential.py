"""SequentialPosterior: Bayesian linear regression on arrays, each posterior the next prior.

It is the library's one stateful engine. `Model`, `fit`, the server and the adapters all learn through it.
"""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Sequence
from functools import partial, reduce
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from streamblr.errors import UsageError, names_unknown_arguments
from streamblr.inference import matrices
from streamblr.inference.abridged import Abridged
from streamblr.inference.cells import DONE, UNPREPARED
from streamblr.inference.layout import NUMERIC, Layout
from streamblr.inference.learner import Learner
from streamblr.inference.mixed.kernels import load_kernels
from streamblr.inference.penalty import Penalty, Unseen
from streamblr.inference.population.population import Population
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import Prediction
from streamblr.inference.priors import Prior, Stated
from streamblr.inference.renewal import Row
from streamblr.inference.results import Results, Seed, by_target, generator
from streamblr.inference.solver import Solver
from streamblr.ledger.arrays import ArrayLedger
from streamblr.ledger.history import process
from streamblr.linalg.arrays import Array, Indices, Mask, floats
from streamblr.linalg.thresholds import slices_of_stack
from streamblr.runtime.interrupts import finish
from streamblr.runtime.lazy import LazyModule
from streamblr.runtime.locks import fork_safe_lock
from streamblr.summaries.blocks import summarise
from streamblr.summaries.forgetting import Forgetting, HalfLife
from streamblr.summaries.store import SummaryStore, Which
from streamblr.summaries.summary import FADED, Summary

if TYPE_CHECKING:
    from streamblr.inference import row_learning, row_prediction
else:  # they load Numba, which a fit on blocks does without
    row_learning = LazyModule("streamblr.inference.row_learning")
    row_prediction = LazyModule("streamblr.inference.row_prediction")

_ARRAY, _FLOAT, _NO_TIME = np.ndarray, np.dtype(np.float64), math.nan
_PLAIN = frozenset([float, int, bool, np.float64, np.float32, np.int64])
_MOST_FEATURES = 32_768
_MOST_SPARE_GROUPS = 1_024
_FIRST = slice(0, 1)
_EVERY = -1
_new = tuple.__new__
State = tuple[Learner, int, ArrayLedger | None]


class SequentialPosterior(Results):
    """The posterior of w in y = w'x + noise, updated by rows or blocks. Safe to share between threads.

    State a prior with `prior_precision` or `prior_cov` (a number, vector or matrix over the coefficients, the
    intercept first) or with `ridge`, centred on `prior_mean`; or state none, and it is learned. The noise is
    learned unless `noise_precision` is given. `half_life` is a number of rows, or a duration, in which case
    updates take times in seconds.

    It can hold several independent regressions over the same columns, called groups. There is one to begin with.
    """

    n_groups: int
    pools: bool
    ledger: ArrayLedger | None  # the engine within a Model leaves that to it
    _rows_left: float
    _newcomer: SequentialPosterior | None
    _read_together: Indices

    @names_unknown_arguments
    def __init__(
        self,
        n_features: int,
        *,
        intercept: bool = True,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: Stated = None,
        ard: bool = False,
        half_life: HalfLife = None,
        n_targets: int = 1,
    ) -> None:
        for name, value, least in ("n_features", n_features, 0), ("n_targets", n_targets, 1):
            if not isinstance(value, int | np.integer) or not least <= value <= _MOST_FEATURES:
                raise UsageError(f"`{name}=` must be an integer from {least} to {_MOST_FEATURES:,}, not {value!r}.")
        prior = Prior(prior_mean, prior_precision, prior_cov, ridge, noise_precision, ard)
        layout, forgetting = Layout.numeric(n_features, bool(intercept), int(n_targets)), Forgetting.parse(half_life)
        if n_features:  # otherwise its features are still to come
            prior.require_fitting(layout)
        store = SummaryStore.of(forgetting, Summary.empty(n_features + n_targets, 1, forgetting.views))
        self.__setstate__((Learner(store, Solver.of(Penalty.of(prior, layout), 1)), 1, ArrayLedger(forgetting)))

    # Learning

    def update(
        self, x: ArrayLike, y: ArrayLike, weight: float = 1.0, time: float | None = None, group: int = 0
    ) -> None:
        """Learn from one row `x` of shape (n_features,), by a rank-one Cholesky update in O(d^2)."""
        with self._lock:
            if self._read:
                self._read.pop(group, None)
                self._read.pop(_EVERY, None)
            if self.pools:
                self._count_row()
            if (ledger := self.ledger) is not None and ledger.unlogged is not process[0]:
                self._open_run()
            else:
                ledger = None
            plain = type(x) is _ARRAY and x.dtype is _FLOAT and x.ndim == 1 and time is None and type(group) is int
            try:
                plain = plain and self._simple and type(y) in _PLAIN and type(weight) in _PLAIN
                done = plain and row_learning.learn_checked_row(*self._buffers, group, x, y, weight, _NO_TIME) == DONE  # type: ignore[arg-type]
            except OverflowError:
                done = False
            if not done:
                x, y, weight, time = self._update_with_care(x, y, weight, time, group)
            if ledger is not None and group == 0:
                ledger.add_row(x, y, weight, time)

    def _open_run(self) -> None:
        if self.ledger is not None:
            self.ledger.open_run(lambda: self.n_rows, lambda: self.summary(_FIRST) if self.n_groups == 1 else None)

    def update_if_plain(self, x: Array, y: Any, weight: Any, group: int) -> bool:
        """`update` with no lock and a trusted `x`, for an owner that has its own lock. False if nothing was done."""
        if self._read:
            self._read.pop(group, None)
            self._read.pop(_EVERY, None)
        if not (self._simple and type(y) in _PLAIN and type(weight) in _PLAIN):
            return False
        if self.pools:
            self._count_row()
        status = row_learning.learn_checked_row(*self._buffers, group, x, y, weight, _NO_TIME)
        if status == UNPREPARED and self.pools:  # as at most events, when the groups are many
            self._solver.prepare(self._store, group)
            status = row_learning.learn_checked_row(*self._buffers, group, x, y, weight, _NO_TIME)
        if status != DONE:
            self._update_with_care(x, y, weight, None, group)
        return True

    def _count_row(self) -> None:
        """Before a row that may be learned. Counting too many only makes `_keep_population` look sooner.

        Nothing may call that again until the row is in, or the row would go uncounted.
        """
        if self._rows_left <= 0:
            self._keep_population()
        self._rows_left -= 1

    def _keep_population(self) -> None:
        """Learn the groups' population if it is due. Reading does so at the same rows as the next update would."""
        if self._rows_left <= 0:
            if (rows := self.n_rows) >= self._solver.due:
                finish(self._adopt, self._store, self._solver.with_new_population(self._store))
            left = self._solver.due - rows
            if (relearning := self._solver.relearning) is not None:
                left = min(left, relearning.give_time(rows, self._solver.due))
            self._rows_left = left

    def _update_with_care(self, x: Any, y: Any, weight: Any, time: Any, group: int) -> Row:
        """Convert the row or name its fault, and do whatever the kernel asks for before it will take the row.

        Returns the row as the kernel took it.
        """
        self._require_times(time)
        x, y = matrices.vector(x, "x", self.layout.features), matrices.vector(y, "y", self.layout.targets)
        weight = matrices.number(weight, "weight")
        time = _NO_TIME if time is None else matrices.number(time, "time")
        x = np.append(x, y[:-1]) if len(y) > 1 else x
        self._learner.learn(row := (x, y[-1], weight, time), self._group(group), self._go_on_with)
        return row

    def update_batch(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None, times: ArrayLike | None = None
    ) -> None:
        """Learn from `X` of shape (rows, n_features): the same update, blocked. Bad input changes nothing."""
        self._require_times(times)
        layout, forgetting = self.layout, self.forgetting
        if weights is None and not forgetting and (few := matrices.few_rows(layout, X, y)):
            with self._lock:
                self._open_run()
                kept = few.values[1:].T.copy() if self.ledger is not None and self.ledger.unlogged is None else None
                # For so few rows a summary of their own would cost most, unless it must give them an origin.
                if (store := self._store).recent_rows(0) >= len(few) / 4:
                    self._committing(store.staged(_FIRST, store.followed_by_rows(0, few.values)), _FIRST)()
                    if self.ledger is not None and kept is not None:
                        self.ledger.add_rows(kept)
                else:
                    self._add_block(summarise(few, forgetting))
        elif (summary := matrices.summarise_matrix(layout, forgetting, X, y, weights, times)).rows[FADED]:
            with self._lock:
                self._open_run()
                self._add_block(summary[None])

    def _add_block(self, summary: Summary) -> None:
        self.staged(summary, _FIRST)()
        if self.ledger is not None:
            self.ledger.add_block(summary)

    def staged(self, later: Summary, groups: Which) -> Callable[[], None]:
        """Do the work of adding some groups' later rows, and return the function that makes it count.

        That function is uninterruptible and may be repeated. Nothing else may change this posterior before it.
        """
        if (store := self._store).packed:
            self._read.clear()  # for its memory
            return self._committing(store.staged_packed(groups, later), groups)
        return self._committing(store.staged(groups, store.followed_by(groups, later)), groups)

    def _committing(self, take_block: Callable[[], None], groups: Which) -> Callable[[], None]:
        def commit() -> None:
            self._read.clear()
            self._learner.renewal = None
            take_block()
            if self.pools:
                self._adopt(self._store, self._solver.without_population())
            else:
                self._solver.release(groups)

        return partial(finish, commit)

    def merge(self, other: SequentialPosterior) -> None:
        """Add the rows that `other` has seen. The settings must agree.

        The prior counts once, and so do the rows that copies of one posterior share.
        """
        if not isinstance(other, SequentialPosterior) or other is self:
            raise UsageError("merge takes another SequentialPosterior.")
        self.forgetting.require_mergeable()
        for name, mine, theirs in [
            ("features", self.layout.features, other.layout.features),
            ("targets", self.layout.targets, other.layout.targets),
            ("intercept", self.layout.intercept, other.layout.intercept),
            ("prior", self.prior, other.prior),
            ("half_life", self.forgetting, other.forgetting),
            ("groups", self.n_groups, other.n_groups),
        ]:
            if mine != theirs:
                raise UsageError(f"Cannot merge posteriors that differ in {name}: {mine} and {theirs}.")
        every = slice(self.n_groups)
        with other._lock:
            summary, ledger = other.summary(every), other._ledger_now()
        with self._lock:
            united, start, later = self._ledger_now().merged(ledger, (self.summary(every), summary))
            if start == 0:
                total = self
                later = [reduce(self.forgetting.joined, later)] if later else []
            else:
                total = self._of(
                    self._empty_group().padded(len(self._store)), self._solver.blank(len(self._store)), self.n_groups
                )
                later = [reduce(self.forgetting.joined, later if start is None else [summary, *later])]
            commits = [total.staged(one, every) for one in later if one.rows.any()]

            def commit() -> None:
                for step in commits:
                    step()
                self._adopt(total._store, total._solver)
                self.ledger = united

            finish(commit)

    def _ledger_now(self) -> ArrayLedger:
        """A copy. The engine within a Model has no ledger, so its rows are a stranger's to every other posterior."""
        return (
            ArrayLedger.of_rows(self.forgetting, self.n_rows) if self.ledger is None else self.ledger.copy(self.n_rows)
        )

    @names_unknown_arguments
    def tune(
        self,
        *,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: Stated = None,
        ard: bool = False,
    ) -> None:
        """Swap the prior for the one these arguments state, or with none for the automatic one."""
        prior = Prior(prior_mean, prior_precision, prior_cov, ridge, noise_precision, ard)
        prior.require_fitting(self.layout)
        with self._lock:
            finish(self._adopt, self._store, self._solver.under(Penalty.of(prior, self.layout)))

    # Reading

    @property
    def layout(self) -> Layout:
        return self._solver.penalty.layout

    @property
    def prior(self) -> Prior:
        return self._solver.penalty.prior

    @property
    def forgetting(self) -> Forgetting:
        return self._store.forgetting

    @property
    def n_rows(self) -> int:
        """Rows of positive weight so far, in all groups."""
        return self.rows_in(slice(None))

    def rows_in(self, groups: Which) -> int:
        with self._lock:
            return int(self._store.rows(groups).sum())

    @property
    def latest_time(self) -> float:
        """Of any group, under a half-life that is a duration."""
        with self._lock:
            return float(self._store.clocks().max(initial=-math.inf))

    @property
    def column_means(self) -> Array:
        """The weighted mean of each feature and then of each target, after forgetting."""
        with self._lock:
            return np.array(self._store.read(_FIRST).mean[0, FADED])

    def summary(self, groups: Which, *, tied: bool = False) -> Summary:
        """A copy of some groups' summaries: as they are stored, or `tied` into this posterior's columns."""
        with self._lock:
            return (self._store.read(groups) if tied else self._store.stored(groups)).copy()

    @property
    def population(self) -> tuple[Population, ...]:
        """What the groups of a `Model` with `by=` have in common: one for each target, or none."""
        with self._lock:
            self._keep_population()
            return self._solver.population

    def newcomer(self) -> SequentialPosterior | None:
        """The population's own posterior, which answers for a group without rows."""
        with self._lock:
            if self.population and self._newcomer is None:
                self._newcomer = self._of(self._empty_group(), self._solver.for_newcomer(), 1)
            return self._newcomer

    def posterior(self, group: int = 0) -> Posterior:
        with self._lock:
            self._keep_population()
            if group not in self._read:
                self._read[group] = [self._solver.posterior(self._store, self._group(group))]
            return self._read[group][0]

    def posteriors(self, groups: Indices, *, whole: bool) -> list[Posterior]:
        """For some ascending groups, in one stack. Thousands of wide groups come in several, each `Abridged` unless
        they are wanted `whole`."""
        with self._lock:
            self._keep_population()
            if len(groups) == 1:
                return [self.posterior(int(groups[0]))]
            if whole and self._store.packed:
                return [solve() for solve in self._solves(groups)]
            if _EVERY not in self._read or not np.array_equal(groups, self._read_together):
                self._read.pop(_EVERY, None)
                if self._store.packed:
                    found: list[Posterior] = list(map(Abridged, self._solves(groups)))
                else:
                    found = [self._solver.posteriors(self._store, groups)]
                self._read_together, self._read[_EVERY] = groups, found
            return self._read[_EVERY]

    def _solves(self, groups: Indices) -> list[Callable[[], Posterior]]:
        """For each slice of the groups, a function that gives its posteriors as they are now."""
        store, solver = (now := self._learner.copy()).store, now.solver
        return [
            partial(solver.posteriors, store, groups[some]) for some in slices_of_stack(len(groups), len(store.ties))
        ]

    def predict(self, x: ArrayLike, unseen: Sequence[tuple[Any, ...]] = (), group: int = 0) -> Prediction:
        """The predictive distribution at one row, or at each row of a matrix.

        `unseen` holds the name and the value of each feature that has no coefficient yet, and so only its prior.
        """
        if type(x) is not np.ndarray or (x.dtype is not _FLOAT and x.ndim < 2):
            x = floats(x, "x")
        if x.ndim > 1:
            posterior = self.posterior(group).require_determined()
            return matrices.predict_matrix(posterior, x, [Unseen(*column) for column in unseen])
        with self._lock:
            self._keep_population()
            if self._quick and x.ndim and not unseen and type(group) is int and 0 <= group < self.n_groups:
                moments = row_prediction.predict_quickly(self._cells, self._scratch, group, x)
                if moments[3] >= 0:
                    return _new(Prediction, moments)
            columns = [Unseen(*column) for column in unseen]
            each = self._solver.predict(self._store, self._group(group), x if x.ndim else x[None], columns)
        if each[0][3] < 0:
            matrices.vector(x, "x", self.layout.features)  # raises, and names the fault
        if len(each) == 1:
            return _new(Prediction, each[0])
        mean, se, se_mean, dof = np.transpose(each)
        return Prediction(mean, se, se_mean, self._solver.penalty.reported_dof(dof))

    def constant_targets(self, groups: Indices) -> tuple[Array, Mask]:
        """Each group's rows, and (targets, groups): whether they have all had the same value of a target."""
        with self._lock:
            constants = self._store.constants(groups, centred=True)[:, self.layout.features :]
            return self._store.rows(groups), ~np.isnan(constants.T)

    def lacks(self, group: int, feature: int) -> bool:
        """Whether a group that has just predicted is without a coefficient for one of the others' levels."""
        with self._lock:
            return self._solver.lacks(group, feature)

    def predict_plain(self, x: Array, group: int) -> Prediction:
        """`predict` with no lock and a trusted row `x`, for an owner that has its own lock."""
        if self._rows_left <= 0:
            self._keep_population()
        if self._quick and (moments := row_prediction.predict_quickly(self._cells, self._scratch, group, x))[3] >= 0:
            return _new(Prediction, moments)
        if self._quick and self._solver.population:
            self._solver.prepare(self._store, group)
            if (moments := row_prediction.predict_quickly(self._cells, self._scratch, group, x))[3] >= 0:
                return _new(Prediction, moments)
        return self.predict(x, (), group)

    def sample(self, n: int = 1, seed: Seed = None, at: ArrayLike | None = None) -> Array:
        """`n` draws of the coefficients, of shape (n, p).

        With `at`, Thompson draws of the mean at that row, (n,), or jointly at each row of a matrix, (n, rows).
        """
        if at is None:
            return super().sample(n, seed)
        random, at = generator(n, seed), floats(at, "at")
        rows = matrices.matrix(np.atleast_2d(at), "at", self.layout.features)
        matrices.require_usable(rows.T, "at")
        means = self.posterior().require_determined().draw_lines(rows, (), n, random)
        return np.asarray(by_target(means if at.ndim == 2 else means[:, :, 0]))

    def __repr__(self) -> str:
        return f"<SequentialPosterior of {self.layout.features} features, {self.n_rows:,} rows>"

    # Growing

    def with_features(self, names: Sequence[str]) -> SequentialPosterior:
        """A copy with these features after the others. It is exact if they were 0 in every row so far."""
        before = self.layout
        layout = Layout.numeric([*before.names[1:], *names], before.intercept, before.targets)
        positions = np.append(np.arange(before.features), layout.features + np.arange(before.targets))
        with self._lock:
            wider = self.extended(layout, positions, np.arange(layout.features + layout.targets), hold=False)
            wider.ledger = self._ledger_now().widened()
        return wider

    def extended(self, layout: Layout, positions: Indices, ties: Indices, *, hold: bool) -> SequentialPosterior:
        """A copy over new columns, among which the stored ones lie at `positions`. See `SummaryStore` for `ties`.

        Rows go on under the present tuning, and so ask to `hold` it. New levels then cost O(d^2).
        """
        with self._lock:
            if hold:
                self._keep_population()
            store, solver = self._store, self._solver
            for group in range(self.n_groups if hold and not self.pools else 0):
                solver.hold(store, group)
            places = _new_places(store.ties, ties[positions])
            only_levels = (layout.families == NUMERIC).sum() == (self.layout.families == NUMERIC).sum()
            features = places[: self.layout.features] if places is not None and only_levels else None
            if self.pools and not hold:
                features = None
            solver = solver.extended(Penalty.of(self.prior, layout), features, store)
            return self._of(store.extended(positions, ties), solver, self.n_groups)

    def rearranged(self, layout: Layout, kept: Indices, positions: Indices, ties: Indices) -> SequentialPosterior:
        """A copy of one group with only the `kept` stored columns, at `positions`, under any tuning that it holds."""
        with self._lock:
            summary = self.summary(_FIRST).selected(kept).extended(positions, len(ties))
            other, sources = self.over(layout, self.prior, self.forgetting, summary, ties), np.empty(len(ties), np.intp)
            sources[ties[positions]] = self._store.ties[kept]
            other._solver.take_tuning(self._solver, sources[: layout.features])
        return other

    def under(self, prior: Prior, layout: Layout) -> SequentialPosterior:
        """A copy under another prior."""
        now = copy.copy(self)
        return self._of(now._store, now._solver.under(Penalty.of(prior, layout)), now.n_groups)

    def add_groups(self, count: int) -> range:
        """The numbers of so many new groups."""
        with self._lock:
            if (total := self.n_groups + count) > len(self._store):
                room = total + min(self.n_groups // 2, _MOST_SPARE_GROUPS)
                finish(self._adopt, self._store.padded(room), self._solver.padded(room))
            self.n_groups = total
            return range(total - count, total)

    def clear(self, group: int) -> None:
        """Forget one group's rows."""
        with self._lock:
            finish(self._put, np.array([group]), self._empty_group(), self._solver.blank(1))

    def _empty_group(self) -> SummaryStore:
        ties = self._store.ties
        return SummaryStore.of(self.forgetting, Summary.empty(len(ties), 1, self.forgetting.views), ties)

    def undoing(self, groups: Sequence[int]) -> Callable[[], None]:
        """A function that puts these groups back as they are now, and the population too."""
        with self._lock:
            chosen, whole = np.array(groups, np.intp), self._solver
            before = (self._store[chosen], whole[chosen]) if groups else None

        def undo() -> None:
            if self._solver is not whole:
                self._adopt(self._store, whole.padded(len(self._store)))
            if before is not None:
                self._put(chosen, *before)

        return partial(finish, undo)

    def _put(self, groups: Indices, store: SummaryStore, solver: Solver) -> None:
        self._read.clear()
        self._rows_left, self._learner.renewal = 0.0 if self.pools else math.inf, None
        self._store[groups], self._solver[groups] = store, solver

    # Copying and storing

    @classmethod
    def over(
        cls, layout: Layout, prior: Prior, forgetting: Forgetting, summary: Summary, ties: Indices | None = None
    ) -> SequentialPosterior:
        """For columns that may hold levels, starting from a summary of shape (groups, views), which it takes over."""
        store = SummaryStore.of(forgetting, summary, ties)
        return cls._of(store, Solver.of(Penalty.of(prior, layout), len(store)), len(store))

    def to_state(self) -> dict[str, Any]:
        """What has been learned, as plain values and arrays that later updates leave alone."""
        with self._lock:
            return {"groups": self.n_groups} | self._learner.to_state()

    @classmethod
    def from_state(
        cls, state: dict[str, Any], layout: Layout, prior: Prior, forgetting: Forgetting, ties: Indices
    ) -> SequentialPosterior:
        learner = Learner.from_state(state, Penalty.of(prior, layout), forgetting, ties)
        if not 0 <= state["groups"] <= len(learner.store):
            raise ValueError("there are more groups than summaries")
        return cls._with(learner, state["groups"], None)

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a checkpoint atomically. `streamblr.load` reads it.

        If another copy of this posterior has saved rows there that this one lacks, it is refused unless `force` is set.
        """
        from streamblr import checkpoint

        def contents() -> checkpoint.Checkpoint:
            now = copy.copy(self)  # so that updates wait only for that
            return checkpoint.of_arrays(now.posterior(), now.forgetting, now.to_state(), now._ledger_now().to_state())

        checkpoint.save(path, contents, None if force else lambda saved: self._ledger_now().lacks(saved.history))

    @classmethod
    def _of(cls, store: SummaryStore, solver: Solver, groups: int) -> SequentialPosterior:
        return cls._with(Learner(store, solver), groups, None)

    @classmethod
    def _with(cls, learner: Learner, groups: int, ledger: ArrayLedger | None) -> SequentialPosterior:
        posterior = cls.__new__(cls)
        posterior.__setstate__((learner, groups, ledger))
        return posterior

    def __copy__(self) -> SequentialPosterior:
        with self._lock:
            return self._with(self._learner.copy(), self.n_groups, self.ledger and self.ledger.frozen())

    def __getstate__(self) -> State:
        now = copy.copy(self)
        return now._learner, now.n_groups, now.ledger and now._ledger_now()

    def __setstate__(self, state: State) -> None:
        learner, self.n_groups, self.ledger = state
        self._lock = fork_safe_lock()
        # joblib can load arrays as read-only maps of a file.
        self._go_on_with(learner if learner.store.blocks.flags.writeable else learner.copy())

    def _adopt(self, store: SummaryStore, solver: Solver) -> None:
        self._go_on_with(Learner(store, solver))

    def _go_on_with(self, learner: Learner) -> None:
        self._learner = learner
        self._store, self._solver = store, solver = learner.store, learner.solver
        self._read: dict[int, list[Posterior]] = {}  # by group, until it changes
        self._read_together = np.empty(0, np.intp)
        self.pools = solver.penalty.pools_groups
        self._rows_left = 0.0 if self.pools else math.inf  # at most the rows until the population is due
        self._newcomer = None
        # What the kernels take is gathered once, because an event has only microseconds.
        self._scratch, self._buffers = learner.scratch, learner.buffers
        self._cells = solver.buffers()[0]
        self._simple = self.layout.targets == 1 and not store.forgetting.timed
        self._quick = self.layout.targets == 1 and not store.forgetting

    def _group(self, group: int) -> int:
        if not (isinstance(group, int | np.integer) and 0 <= group < self.n_groups):
            raise UsageError(f"`group=` must be an integer from 0 to {self.n_groups - 1}, not {group!r}.")
        return group

    def _require_times(self, times: object) -> None:
        if self._store.forgetting.timed != (times is not None):
            raise UsageError("Give times, in seconds, exactly when `half_life=` is a duration.")


def _new_places(before: Indices, after: Indices) -> Indices | None:
    """Where each column goes, from the stored columns' ties. None unless they stay whole, apart and in order."""
    places = np.empty(before.max() + 1, np.intp)
    places[before] = after
    return places if np.array_equal(places[before], after) and (np.diff(places) > 0).all() else None


def warm_up(*, groups: bool = True) -> None:
    """Compile or load the row kernels now, so that the first event does not wait for them.

    Only models with `by=` need those for `groups`.
    """
    if groups:
        import_module("streamblr.inference.population.one_group")
    posterior = SequentialPosterior(1)
    for value in (0.0, 1.0, 3.0):
        posterior.update(np.array([value]), value**2)
    posterior.predict(np.zeros(1)).interval()
    load_kernels()
