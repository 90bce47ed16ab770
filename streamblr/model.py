"""Model: a posterior over named columns, learned from dicts and tables."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from streamblr import seam
from streamblr.core.live import NOT_PLAIN
from streamblr.design import events
from streamblr.design.events import Row
from streamblr.design.settings import Settings
from streamblr.design.terms import Design
from streamblr.errors import UsageError
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import Prediction
from streamblr.inference.priors import Prior, Stated
from streamblr.inference.results import Results, Seed, by_target, generator
from streamblr.ledger.entries import Ledger
from streamblr.linalg.arrays import Array
from streamblr.tables import frames
from streamblr.tables.coefficients import Coefficients
from streamblr.tables.draws import thompson
from streamblr.tables.fits import Predictor
from streamblr.tables.groups import Group, Groups
from streamblr.tables.state import State
from streamblr.tables.tally import Tally

_new = tuple.__new__


class Model(Results):
    """Bayesian linear regression on named columns. Safe to share between threads.

    Name a `target` and `features` (by default every other column), or give a `formula`. Text columns are
    categorical, and `categorical` names others. `weight` names a column of precision weights, and `by` one
    whose every value gets a model of its own. `half_life` is a number of rows, or a duration such as '7d' on
    the column `time`. The prior arguments are those of `SequentialPosterior`, and also take dicts by column
    or coefficient name. `max_coefficients` and `max_groups` are limits. The first data fix each column's kind.
    """

    def __init__(
        self, target: str | Sequence[str] | None = None, features: Sequence[str] | None = None, **options: Any
    ) -> None:
        self.__setstate__((Settings.of(target, features, **options), None, Ledger()))

    @classmethod
    def of(cls, settings: Settings, state: State | None, ledger: Ledger) -> Model:
        model = cls.__new__(cls)
        model.__setstate__((settings, state, ledger))
        return model

    def __getstate__(self) -> tuple[Settings, State | None, Ledger]:
        """A copy that later updates leave alone. The state is None before any data."""
        with self._lock:
            return self.settings, None if self._state is None else self._state.copy(), self.ledger.copy()

    def frozen(self) -> tuple[Settings, State | None, Ledger, Coefficients]:
        """The state and its posteriors at one moment, for a checkpoint."""
        with self._lock:
            table = self._coefficients_now(0.95)
            return (
                self.settings,
                None if self._state is None else self._state.copy(),
                self.ledger.copy(),
                table,
            )

    def __setstate__(self, parts: tuple[Settings, State | None, Ledger]) -> None:
        self.settings, state, self.ledger = parts
        self._lock, self._fixed = threading.Lock(), False
        self._adopt(state)

    def _adopt(self, state: State | None) -> None:
        self._state = state
        # A column without a single value says nothing of its kind, so the design is open until a row counts.
        self._fixed = state is not None and (self._fixed or state.rows > 0)
        self._members = state.members if state is not None and self._fixed else {}
        self.settings = self.settings if state is None else state.design.settings
        self._by, self._weight, self._target = (
            self.settings.by,
            self.settings.weight,
            self.settings.targets[0][0],
        )

    def _current(self, row: Row | list[Row] | None = None) -> State:
        """The state or, before any data, an empty one for a first `row` or with numbers for every feature."""
        if self._state is not None and (self._fixed or row is None):
            return self._state
        if row is not None:
            return self._fresh(events.design_for(self.settings, row))
        settings = self.settings
        if settings.terms is None:
            settings = replace(settings, categorical=(), terms=(), intercept=True)
        if settings.prior.by_name or self.settings.terms is None:  # it cannot be laid out without the real columns
            with suppress(UsageError):
                return State(events.design_for(settings, {}))
            settings = replace(settings, prior=Prior())
        return State(events.design_for(settings, {}))

    @contextmanager
    def _locked(self) -> Iterator[State]:
        with self._lock:
            yield self._current()

    def _fresh(self, design: Design) -> State:
        return State(design, None if self._state is None else Tally.empty(design).counting(self._state.stacked))

    @property
    def design(self) -> Design | None:
        """The terms and the kinds of their columns, or None before the first row."""
        return self._state.design if self._state is not None and self._fixed else None

    def __repr__(self) -> str:
        return f"<Model of {', '.join(self.settings.target_names)}, {self.n_rows:,} rows>"

    def snapshot(self) -> Posterior:
        if self._by is not None:
            raise UsageError(f"This model has a posterior for each {self._by!r}. Read one from model.groups[key].")
        return Group(self._locked, "").snapshot()

    @property
    def names(self) -> list[str]:
        """`intercept`, then the features in order, with `column=level` for each level of a category."""
        with self._locked() as state:
            layout = state.design.layout(state.levels())
        return layout.names[layout.shown]

    @property
    def n_rows(self) -> int:
        """Rows used so far, in all groups."""
        with self._lock:
            return 0 if self._state is None else self._state.rows

    @property
    def n_skipped(self) -> int:
        """Rows of tables that were skipped for a missing value."""
        return 0 if self._state is None else self._state.stacked.skipped

    @property
    def missing(self) -> dict[str, int]:
        """For each column, the rows that lacked it."""
        with self._lock:
            return {} if self._state is None else dict(self._state.stacked.missing)

    @property
    def groups(self) -> Groups:
        return Groups(self._locked)

    def update(self, row: Row, y: Any = None, weight: float | None = None) -> None:
        """Learn from one dict in O(d^2). The target is `y`, before any transform, or else is in the row.

        A bad row raises DataError and changes nothing.
        """
        with self._lock:
            try:
                member = self._members["" if self._by is None else row[self._by]]
                member.read(row)
                given = weight if weight is not None else 1.0 if self._weight is None else row[self._weight]
                if member.live.update(member.x, row[self._target] if y is None else y, given, math.nan):
                    return
            except NOT_PLAIN:
                pass
            self._learn([events.completed(self.settings, row, y, weight)], weight, None)

    def update_many(self, rows: Iterable[Row], *, max_new_levels: int | None = None) -> None:
        """Learn from dicts that hold their targets: from all of them, or from none if one is bad."""
        rows = list(rows)
        with self._lock:
            self._learn(rows, None, max_new_levels)

    def _learn(self, rows: list[Row], weight: Any, max_new: int | None) -> None:
        if rows:
            state = self._current(rows)
            state.learn(events.parse_all(state.design, rows, learning=True, weight=weight), max_new)
            if state is not self._state:
                self._adopt(state)

    def update_table(self, table: Any) -> None:
        """Learn from anything with `__arrow_c_stream__`, in flat memory, wholly or not at all.

        Rows with a null or NaN in a column that the model uses are skipped and counted.
        """
        self.absorb(*frames.tally(self.settings, self.design, table), "The table")

    def absorb(self, design: Design, tally: Tally, source: str) -> None:
        """Add rows that were tallied under `design`, which becomes the model's if it has none yet."""
        with self._lock:
            state = self._state if self._state is not None and self._fixed else self._fresh(design)
            if design is not state.design and design.columns != state.design.columns:
                raise UsageError("Another thread gave this model columns of other kinds. Try again.")
            state.absorb(tally, source)
            self._adopt(state)

    def retract(self, row: Tally) -> None:
        """Take back one row that was absorbed."""
        with self._locked() as state:
            state.retract(row)

    def predict(self, data: Any) -> Prediction:
        """The predictive distribution for a dict, a list of dicts or a table, on the scale of the target.

        In a table, a row that lacks a feature, or whose group has no answer, gets NaN.
        """
        if type(data) is dict or isinstance(data, Mapping):
            with self._lock:
                try:
                    member = self._members["" if self._by is None else data[self._by]]
                    member.read(data)
                    if (moments := member.live.predict(member.x))[3] >= 0:
                        return _new(Prediction, moments)
                except NOT_PLAIN:
                    pass
                return self._predict([data])[0]
        if not isinstance(data, list | tuple):
            return frames.predict(self.predictor, data)
        with self._lock:
            each = self._predict(list(data))
        mean, se, se_mean, dof = (np.array([one[i] for one in each], float) for i in range(4))
        return Prediction(mean, se, se_mean, dof if mean.ndim == 1 else dof[:, None])

    def _predict(self, rows: list[Row]) -> list[Prediction]:
        state = self._current(rows[0] if rows else None)
        parsed = events.parse_all(state.design, rows, learning=False)
        return [state.answering(event.key).predict(event) for event in parsed]

    def predictor(self, resolve: frames.Resolve | None = None) -> Predictor:
        """The model as it is now, for predicting chunks. Before any data, `resolve` supplies a design."""
        with self._lock:
            return (State(resolve(self.settings)) if resolve and not self._fixed else self._current()).predictor()

    def sample(self, n: int = 1, seed: Seed = None, at: Row | Sequence[Row] | None = None) -> Array:
        """`n` draws of the coefficients, of shape (n, p).

        With `at`, Thompson draws of the mean at that dict, (n,), or jointly at each of a list, (n, rows).
        """
        if at is None:
            return super().sample(n, seed)
        random, rows = generator(n, seed), [at] if isinstance(at, Mapping) else list(at)
        with self._lock:
            state = self._current(rows[0] if rows else None)
            means = thompson(state, events.parse_all(state.design, rows, learning=False), n, random)
        return np.asarray(by_target(means[:, :, 0] if isinstance(at, Mapping) else means))

    def summary(self, level: float = 0.95) -> Coefficients:
        """The coefficients with central intervals. It prints as a table, and has `to_pandas` and `to_dict`."""
        with self._lock:
            table = self._coefficients_now(level)
        if self._by is None:
            table.fits[0].posterior.require_determined()
        return table

    def _coefficients_now(self, level: float) -> Coefficients:
        state = self._current()
        return Coefficients(state.design, state.fits(), state.rows, self.n_skipped, dict(state.stacked.missing), level)

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def merge(self, other: Model) -> None:
        """Add the rows that `other` has seen. Columns and levels align by name, and the prior counts once."""
        if not isinstance(other, Model) or other is self:
            raise UsageError("merge takes another Model.")
        settings, theirs, ledger = other.__getstate__()
        with self._lock:
            self.settings.forgetting.require_mergeable()
            self.settings.require_same_model(settings)
            self.ledger.require_disjoint(ledger)
            if theirs is not None:
                mine = self._state if self._state is not None and self._fixed else self._fresh(theirs.design)
                self._adopt(mine.merged(theirs))
            self.ledger.unite(ledger)

    def tune(self, **prior: Stated) -> None:
        """Swap the prior for the one these arguments state, without reading any data.

        With no argument it becomes the automatic prior, and with `ard=True` that has a strength for each column.
        """
        self.restate(replace(self.settings, prior=Prior.of(prior)), retune=True)

    def restate(self, settings: Settings, *, retune: bool = False) -> None:
        """Go on under settings that differ only in the prior or the limits."""
        with self._lock:
            if self._state is None:
                self.settings = settings
            else:
                self._adopt(self._state.under(Design(settings, self._state.design.columns), retune))

    def evaluate(self, sources: Any, **options: Any) -> Any:
        """Score predictions on files or a table. See `streamblr.checks.evaluate.evaluate` for the options."""
        return seam.evaluate(self, sources, **options)

    def plot(self, **options: Any) -> Any:
        """A matplotlib figure of the coefficients and their intervals."""
        return seam.plot(self, **options)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically. `streamblr.load` reads it."""
        seam.save(self, path)
