"""Model: a design of named columns over SequentialPosterior, learned from dicts and tables."""

from __future__ import annotations

import copy
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from streamblr import checkpoint
from streamblr.checkpoint import metadata as stored_metadata
from streamblr.contents import removal, union
from streamblr.contents.contents import Contents
from streamblr.contents.removal import Paths
from streamblr.design import events
from streamblr.design.columns import Column, columns_from_state, columns_to_state, listing
from streamblr.design.events import Row
from streamblr.design.named_summary import Skipped
from streamblr.design.rows import NOT_PLAIN
from streamblr.design.settings import (
    MAX_COEFFICIENTS,
    MAX_GROUPS,
    MAX_LEVELS,
    MissingWords,
    Names,
    Settings,
    missing_words,
)
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.errors import UsageError, names_unknown_arguments
from streamblr.groups import answers
from streamblr.groups.store import GroupStore
from streamblr.groups.views import Group, Groups
from streamblr.inference.mixed.posterior import MixedPosterior
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import Prediction
from streamblr.inference.priors import Prior, Stated
from streamblr.inference.results import Results, Seed, by_target, generator
from streamblr.io import frames
from streamblr.io.arrow import Batches, is_table
from streamblr.io.prior_file import PriorFile, prior_arguments
from streamblr.io.scan import Scan
from streamblr.io.sources import Sources
from streamblr.keyed import forms
from streamblr.keyed.forms import Store
from streamblr.keyed.store import KeyedStore
from streamblr.ledger import history, overlap
from streamblr.ledger.arrays import ArrayLedger
from streamblr.ledger.entries import Ledger
from streamblr.ledger.history import process
from streamblr.ledger.rereading import Reader
from streamblr.linalg.arrays import Array
from streamblr.results.coefficients import Coefficients
from streamblr.results.components import Component, components, keyed_components
from streamblr.results.keyed import AnySnapshot
from streamblr.results.level_effects import LevelEffects, level_effects
from streamblr.results.population import population_components
from streamblr.results.predictions import predict_table
from streamblr.results.unseen import UnseenLevels
from streamblr.runtime.lazy import needing_extra
from streamblr.runtime.locks import fork_safe_lock
from streamblr.summaries.forgetting import HalfLife
from streamblr.summaries.window import Duration

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from streamblr.checks.scores import Scores
    from streamblr.sequential import SequentialPosterior

log = logging.getLogger("streamblr")

# With whether it came from a SequentialPosterior, and its metadata.
_State = tuple[Settings, Store | None, Ledger, bool, dict[str, Any]]


class Model(Results):
    """Bayesian linear regression on named columns. Safe to share between threads.

    Name a `target` and `features` (by default every other column), or give a `formula`. Text columns are
    categorical, and `categorical` names others. `weight` names a column of precision weights, and `by` one
    whose every value gets a model of its own, which under the automatic prior borrows from the others.
    `half_life` is a number of rows, or a duration such as '7d' on the column `time`, and a `window` such as '90d'
    keeps only the rows that near to the latest time. The prior arguments are
    those of `SequentialPosterior`, and also take dicts by column or coefficient name; `prior` is a file of
    means and SDs. `where` is a condition, such as 'price > 0', that a row must meet to be learned from. The first
    data fix each column's kind. A time so far ahead that it would erase the other rows is refused without
    `allow_future`.

    `metadata` is a small JSON object of your own, which is saved, loaded and copied with the model.
    """

    metadata: dict[str, Any]

    @names_unknown_arguments
    def __init__(
        self,
        target: Names = None,
        features: Names = None,
        *,
        formula: str | None = None,
        categorical: Names = None,
        weight: str | None = None,
        by: str | None = None,
        where: str | None = None,
        intercept: bool = True,
        prior: PriorFile = None,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: Stated = None,
        ard: bool = False,
        half_life: HalfLife = None,
        window: Duration = None,
        time: str | None = None,
        allow_future: bool = False,
        missing_values: MissingWords = None,
        max_coefficients: int = MAX_COEFFICIENTS,
        max_levels: int = MAX_LEVELS,
        max_groups: int = MAX_GROUPS,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self.__setstate__((Settings.of(**prior_arguments(options)), None, Ledger(), False, {}))

    # Learning

    def update(self, row: Row, y: Any = None, weight: float | None = None) -> None:
        """Learn from one dict in O(d^2). The target is `y`, before any transform, or else is in the row.

        A bad row raises DataError and changes nothing.
        """
        with self._lock:
            held = self.contents
            try:
                stack, group = (held.stacks[0], 0) if held.by is None else held.find_plain(row[held.by])
                given = weight if weight is not None else 1.0 if held.weight is None else row[held.weight]
                if held.filter is None or events.passes(held.filter, events.completed(held.settings, row, y, weight)):
                    x, target = stack.plain(row), row[held.target] if y is None else y
                    if (
                        stack.posterior.update_if_plain(x, target, given, group)
                        if held.unlogged is process[0]
                        else held.learn_plain(stack.posterior, x, row, target, given, group)
                    ):
                        return
            except NOT_PLAIN:
                pass
            self._learn([events.completed(self.settings, row, y, weight)], weight, None)

    def update_many(
        self, rows: Iterable[Row], *, max_new_levels: int | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        """Learn from dicts that hold their targets: from all of them, or from none if one is bad.

        The keys of `metadata` are set in the same step, so a save from any thread has both or neither.
        """
        if (rows := list(rows)) and metadata is None:
            with self._lock:
                self._learn(rows, None, max_new_levels)
        elif metadata is not None:
            with self._setting(metadata):
                if rows:
                    self._learn(rows, None, max_new_levels)

    @contextmanager
    def _setting(self, metadata: dict[str, Any]) -> Iterator[None]:
        """Holds the lock. Even an interrupt sets the keys exactly if the block's rows have been counted."""
        changes = stored_metadata.checked(metadata)
        with self._lock:
            before = self.n_rows
            try:
                yield
                self.metadata.update(changes)
            except BaseException:
                if self.n_rows != before:
                    self.metadata.update(changes)
                raise

    def _learn(self, rows: list[Row], weight: Any, max_new: int | None) -> None:
        store = self._store_for(rows)
        parsed, filtered = events.to_learn(store.design, rows, weight)
        if self.settings.time is not None and (leap := self.contents.leap_among(store.design, parsed)):
            raise events.refusal_of_time(store.design, rows, weight, leap.first)
        self.contents.learn(store, parsed, filtered, max_new, judge=True)

    def replay(self, rows: list[Row]) -> None:
        """Learn from rows that a server has accepted, without judging again whether their levels are meant as such."""
        with self._lock:
            store = self._store_for(rows)
            settings = replace(
                store.design.settings, categorical=(*self.settings.categorical, *store.design.taken_for_text)
            )
            parsed, filtered = events.to_learn(Design(settings, store.design.columns), rows)
            self.contents.learn(store, parsed, filtered, None, judge=False)

    def update_table(self, table: Any, *, metadata: dict[str, Any] | None = None) -> None:
        """Learn from an Arrow, pandas, Polars or DuckDB table, or a dict of columns, wholly or not at all.

        It is read in flat memory. Rows with a null or NaN in a column that the model uses are skipped and counted.
        `metadata` is as in `update_many`.
        """
        batches = Batches.of(table, self.settings.missing_values)
        design = self.design or Design.resolve(self.settings, batches.features(), batches.describe)
        rows = frames.summarise(design, batches)
        with nullcontext() if metadata is None else self._setting(metadata):
            self.absorb(design, rows, batches.name)

    def absorb(self, design: Design, rows: SteppedSummary, source: str) -> None:
        """Add one table's rows, summarised under `design`, which becomes the model's if it has none yet."""
        with self._lock:
            self.contents.require_no_leap(design, rows.stretches)
            self.contents.absorb(design, rows, source)

    def merge(self, other: Model) -> None:
        """Add the rows that `other` has seen. Columns and levels align by name, and the prior counts once.

        So do the rows that copies of one model share, and a file that either has taken out stays out.
        The `metadata` keeps its values, and gains the keys that only `other` has.
        """
        if not isinstance(other, Model) or other is self:
            raise UsageError("merge takes another Model.")
        settings, store, ledger, _, metadata = other.__getstate__()
        theirs = Contents(settings, store, ledger)
        with self._lock:
            self.settings.forgetting.require_mergeable()
            self.settings.require_same_model(theirs.settings)
            union.merge(self.contents, theirs)
            self.metadata.update(metadata | self.metadata)

    def remove(self, paths: Paths, *, threads: int | None = None) -> list[str]:
        """Take out the counted files at these paths, or in these folders or globs, whether or not they still exist.

        The result is the fit on the other rows. Some other files may have to be read again, and if one of those is
        gone, nothing changes. Returns the paths of the files that were taken out.
        """
        with self._lock:
            return removal.remove_paths(self.contents, paths, threads)

    @names_unknown_arguments
    def tune(
        self,
        *,
        prior: PriorFile = None,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: Stated = None,
        ard: bool = False,
    ) -> None:
        """Swap the prior for the one these arguments state, without reading any data.

        With no argument it becomes the automatic prior, and with `ard=True` that has a strength for each column.
        """
        stated = Prior(**prior_arguments({name: value for name, value in locals().items() if name != "self"}))
        with self._lock:
            if self._store is not None:
                stated.require_fitting(forms.layout_of(self._store))
            self.restate(replace(self.settings, prior=stated), retune=True)
        self.report_unused_prior()

    def restate(self, settings: Settings, *, retune: bool = False) -> None:
        """Go on under settings that differ only in the prior, the limits or the missing values."""
        with self._lock:
            store = self._store and self._store.under(Design(settings, self._store.design.columns), retune=retune)
            self.contents.restate(settings, store)

    def report_unused_prior(self) -> None:
        """A level in the prior that no row has had may be yet to come, or may be misspelt."""
        with self._lock:
            if self._learned and (names := self.settings.prior.unmatched(forms.layout_of(self._learned))):
                log.warning(f"The prior names levels that no row has had: {listing(names, 5)}. Check their spelling.")

    # Predicting

    def predict(self, data: Any) -> Prediction:
        """The predictive distribution for a dict, a list of dicts or a table, on the scale of the target.

        In a table, a row that lacks a feature, or whose group has no answer, gets NaN.
        """
        if type(data) is dict or isinstance(data, Mapping):
            with self._lock:
                try:
                    held = self.contents
                    stack, group = (held.stacks[0], 0) if held.by is None else held.find_plain(data[held.by])
                    return stack.posterior.predict_plain(stack.plain(data), group)
                except NOT_PLAIN:
                    if not self._holds_columns(data):
                        return self._predict([data], warn=False)[0]
        elif isinstance(data, list | tuple):
            return self.predict_rows(data, warn=True)
        batches = Batches.of(data, self.settings.missing_values)
        with self._lock:
            snapshot = (
                self._learned or self.contents.store_for(frames.design_for_features(self.settings, batches))
            ).snapshot()
        return predict_table(snapshot, batches)

    def predict_rows(self, rows: Sequence[Row], *, warn: bool) -> Prediction:
        """`predict` for a list of dicts. To a server unseen levels are routine, so it does not `warn` of them."""
        with self._lock:
            each = self._predict(list(rows), warn=warn)
        mean, se, se_mean, dof = (np.array([one[i] for one in each], float) for i in range(4))
        return Prediction(mean, se, se_mean, dof if dof.ndim == mean.ndim else dof[:, None])

    def _holds_columns(self, data: Row) -> bool:
        """Whether a dict is a table. A list of numbers under a vector's name is one row's value."""
        vectors = [name for name, column in self._current().design.inputs.items() if column.width and name in data]
        return is_table(data) and not any(np.ndim(data[name][:1]) == 1 for name in vectors if len(data[name]))

    def _predict(self, rows: list[Row], *, warn: bool) -> list[Prediction]:
        store = self._store_for(rows)
        predict = store.predict if isinstance(store, KeyedStore) else partial(answers.predict, store)
        each = list(map(predict, parsed := events.parse_all(store.design, rows, learning=False)))
        if warn:
            levels = store.unseen_levels if isinstance(store, KeyedStore) else partial(answers.unseen_levels, store)
            if unseen := UnseenLevels.of(map(levels, parsed)):
                log.warning(str(unseen))
        return each

    def sample(self, n: int = 1, seed: Seed = None, at: Row | Sequence[Row] | None = None) -> Array:
        """`n` draws of the coefficients, of shape (n, p).

        With `at`, Thompson draws of the mean at that dict, (n,), or jointly at each of a list, (n, rows).
        """
        if at is None:
            return super().sample(n, seed)
        random, rows = generator(n, seed), [at] if isinstance(at, Mapping) else list(at)
        with self._lock:
            store = self._store_for(rows)
            means = forms.draw(store, rows, n, random)
        return np.asarray(by_target(means[:, :, 0] if isinstance(at, Mapping) else means))

    # Reading

    @property
    def design(self) -> Design | None:
        """The terms and the kinds of their columns, or None before the first row."""
        return None if (store := self._learned) is None else store.design

    @property
    def columns(self) -> dict[str, Column]:
        """The kind of each column. Until a row counts, that is only a guess."""
        return {} if self._store is None else self._store.design.columns

    @property
    def names(self) -> list[str]:
        """`intercept`, then the features in order, with `column=level` for each level of a category."""
        with self._lock:
            if isinstance(store := self._current(), KeyedStore):
                return super().names
            layout = store.features().layout
        return layout.names[layout.shown]

    @property
    def n_rows(self) -> int:
        """Rows used so far, in all groups."""
        with self._lock:
            return 0 if self._store is None else self._store.rows

    @property
    def n_skipped(self) -> int:
        """Rows of tables that were skipped for a missing value."""
        return self.contents.skipped.rows

    @property
    def n_filtered(self) -> int:
        """Rows and events that `where` left out, not counting files that were passed over for their folders."""
        return self.contents.skipped.filtered

    @property
    def n_bad(self) -> int:
        """Rows that a fit left out under `skip_bad_rows`."""
        return self.contents.skipped.bad

    @property
    def missing(self) -> dict[str, int]:
        """For each column, the rows that lacked it."""
        return dict(self.contents.skipped.by_column)

    @property
    def groups(self) -> Groups:
        return Groups(self._lock, self._grouped)

    def _grouped(self) -> GroupStore:
        if isinstance(store := self._current(), KeyedStore):
            raise UsageError("This model has no `by=`, and so no groups. Read a key's levels with `effects()`.")
        return store

    def posterior(self) -> Posterior | MixedPosterior:
        if self.settings.by is not None:
            raise UsageError(
                f"This model has a posterior for each {self.settings.by!r}. Read one from model.groups[key]."
            )
        with self._lock:
            if isinstance(store := self._current(), KeyedStore):
                return store.snapshot().fit.posterior
            return Group(self._lock, self._grouped, "").posterior()

    def snapshot(self, *, summaries: bool = False, missing_values: MissingWords = None) -> AnySnapshot:
        """The model as it is now, and perhaps its `summaries`. Other `missing_values` apply to what it then reads."""
        with self._lock:
            store = self._current()
            if missing_values is not None:
                settings = replace(store.design.settings, missing_values=missing_words(missing_values))
                store = store.under(Design(settings, store.design.columns), retune=False)
            return store.snapshot(summaries=summaries)

    def summary(self, level: float = 0.95) -> Coefficients:
        """The coefficients with central intervals. It prints as a table, and has `to_pandas` and `to_dict`."""
        return Coefficients(self.snapshot().require_determined(), level)

    @property
    def components(self) -> dict[str, Component]:
        """For each column whose levels are pooled: the `names`, `sd` and `correlation` of what varies with it."""
        with self._lock:
            if isinstance(store := self._current(), KeyedStore):
                return keyed_components(store.snapshot().require_determined().fit)
            if population := store.stacks[0].posterior.population:
                return population_components(store.stacks[0].features, population)
            posterior = self.posterior().require_determined()
            assert isinstance(posterior, Posterior)
            return components(store.design, posterior)[0]

    def effects(self, column: str) -> LevelEffects:
        """Each level of a category, with its rows and effects. It has `to_pandas` and `to_arrow`."""
        return level_effects(self.snapshot(summaries=True).require_determined(), column)

    def __repr__(self) -> str:
        return f"<Model of {', '.join(self.settings.target_names)}, {self.n_rows:,} rows>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @names_unknown_arguments
    def evaluate(
        self,
        sources: Sources,
        *,
        by: str | None = None,
        where: str | None = None,
        progressive: bool = False,
        warm: bool = False,
        threads: int | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        missing_values: MissingWords = None,
    ) -> Scores:
        """Score predictions on files or a table, overall and for each level of the column `by`.

        `where` chooses the rows to score, in place of the model's own filter.
        `progressive` scores each chunk before a copy of the model learns from it. That copy starts from the prior,
        unless the ledger proves the sources new or `warm` vouches for that. The last five arguments are `fit`'s.
        """
        from streamblr.checks import evaluate

        if self.design is None:
            raise UsageError("The model has no rows yet, so there is nothing to evaluate. Fit it first.")
        text = {"encoding": encoding, "delimiter": delimiter, "decimal": decimal, "date_format": date_format}
        snapshot = self.snapshot(missing_values=missing_values)
        design = snapshot.design
        scan = Scan.of(sources, design, self.ledger.options, text, threads).filtered(design, where)
        if not progressive:
            return evaluate.score(snapshot, scan, by)
        if warm or evaluate.are_new(scan.inputs, self.sealed_ledger(), Reader(design, scan.options)):
            learner = copy.copy(self)
            learner.restate(design.settings)
        else:
            log.info("The model may have learned from these rows, so the score starts from its prior. See `warm=True`.")
            learner = self._of(design.settings, GroupStore.empty(design, Skipped()))
        return evaluate.score_progressively(learner, design, scan, by)

    @names_unknown_arguments
    def plot(self, *, level: float = 0.95, most: int = 30, target: str | None = None, group: object = None) -> Figure:
        """The effects with their intervals: a panel of numeric columns, per SD, and one for each categorical term.

        A panel holds its `most` largest effects. `target` picks one of several. A model with groups shows how the
        estimates spread over them, unless `group` picks one. With a bar or a large category, a panel also gives its
        term's SD and correlations, and a histogram of all its levels.
        """
        with needing_extra("report"):
            from streamblr.plots import charts
        if group is not None and (self.settings.by is None or group not in self.groups):
            raise UsageError(f"The model has no group {group!r}.")
        key = None if group is None else self.groups[group].key
        return charts.plot(self.snapshot(summaries=True), level, most, target, key)

    # Copying and storing

    def save(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write a checkpoint atomically. `streamblr.load` reads it.

        If another copy of this model has saved rows there that this one lacks, it is refused unless `force` is set.
        """
        checkpoint.save(path, self.to_checkpoint, None if force else self.lacks_of_copy)

    def sealed_ledger(self) -> Ledger:
        """The ledger, with the latest events and tables among its parts too."""
        with self._lock:
            return self.contents.sealed()

    def lacks(self, saved: Ledger) -> str | None:
        """What would be lost if this model replaced one with that ledger, if anything."""
        with self._lock:
            return overlap.lacked_by(self.contents.sealed(), saved, self.contents.reader() if self._store else None)

    def lacks_of_copy(self, saved: Ledger) -> str | None:
        return self.lacks(saved) if history.are_copies(self.ledger.history, saved.history) else None

    def to_checkpoint(self) -> checkpoint.Checkpoint:
        """While events are coming, the work is done on a copy, so that they wait only for that."""
        with self._lock:
            if not self.contents.has_open_run:
                return self._checkpoint()
            now = self.__copy__()
        return now._checkpoint()

    def _checkpoint(self) -> checkpoint.Checkpoint:
        snapshot, store, ledger = self._current().snapshot(), self._store, self.contents.sealed()
        state = {
            "settings": self.settings.to_state(),
            "columns": columns_to_state(self.columns),
            "groups": store.to_state() if isinstance(store, GroupStore) else None,
            "keyed": store.to_state() if isinstance(store, KeyedStore) else None,
            "ledger": ledger.to_state(),
            "arrays": self._of_arrays,
            "metadata": stored_metadata.as_text(self.metadata),
        }
        return checkpoint.Checkpoint(state, snapshot.table(with_cov=True), ledger.journal)

    @classmethod
    def from_checkpoint(cls, stored: checkpoint.Stored) -> Model:
        """With the rows that a server's journal holds beyond it."""
        with stored.interpreting() as state:
            settings, store = Settings.from_state(state["settings"]), None
            for name, form in ("groups", GroupStore), ("keyed", KeyedStore):
                if state.get(name) is not None:
                    store = form.from_state(state[name], Design(settings, columns_from_state(state["columns"])))
            model = cls._of(settings, store, Ledger.from_state(state["ledger"], stored.journal), state["arrays"])
            model.metadata = dict(json.loads(state.get("metadata", "{}")))
        if stored.requests:
            model.contents.resume_run()
            stored.replay(model.replay)
            model.contents.leave_run()
        return model

    def as_arrays(self) -> SequentialPosterior | None:
        """The engine itself, if this model was loaded from the checkpoint of a SequentialPosterior."""
        if not self._of_arrays:
            return None
        posterior, ledger = self._grouped().stacks[0].posterior, self.sealed_ledger()
        posterior.ledger = ArrayLedger(posterior.forgetting, ledger.history, ledger.parts)
        if ledger.numbered:  # it cannot carry files along, so to its copies all its rows are one run
            posterior.ledger = ArrayLedger.of_rows(posterior.forgetting, self.n_rows, history.name_of(ledger.history))
        return posterior

    @classmethod
    def _of(
        cls, settings: Settings, store: Store | None, ledger: Ledger | None = None, of_arrays: bool = False
    ) -> Model:
        model = cls.__new__(cls)
        model.__setstate__((settings, store, ledger or Ledger(), of_arrays, {}))
        return model

    def __copy__(self) -> Model:
        other = self._of(self.settings, None, of_arrays=self._of_arrays)
        with self._lock:
            other.contents, other.metadata = self.contents.copy(), copy.deepcopy(copy.copy(self.metadata))
        return other

    def __getstate__(self) -> _State:
        (now := self.__copy__()).contents.seal()
        return now.settings, now._store, now.ledger, self._of_arrays, now.metadata

    def __setstate__(self, state: _State) -> None:
        self._lock, self.contents, self._of_arrays = fork_safe_lock(), Contents(*state[:3]), state[3]
        self.metadata = state[4]

    @property
    def settings(self) -> Settings:
        return self.contents.settings

    @property
    def ledger(self) -> Ledger:
        return self.contents.ledger

    @property
    def _store(self) -> Store | None:
        return self.contents.store

    @property
    def _learned(self) -> Store | None:
        return self.contents.learned

    def _store_for(self, rows: list[Row]) -> Store:
        """The store or, before any data, an empty one with the kinds that these rows imply."""
        return self._learned or (
            self.contents.store_for(events.design_for(self.settings, rows)) if rows else self._current()
        )

    def _current(self) -> Store:
        """The store or, before any data, an empty one with numbers for the features that are known."""
        if self._store is not None:
            return self._store
        settings = self.settings
        if settings.terms is None:
            prior = Prior() if settings.prior.has_vectors else settings.prior
            settings = replace(settings, categorical=(), terms=(), intercept=True, prior=prior)
        return GroupStore.empty(events.design_for(settings, []), Skipped())
