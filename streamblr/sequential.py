"""SequentialPosterior: Bayesian linear regression on arrays, each posterior the next prior."""

from __future__ import annotations

import math
import os
import threading
from operator import attrgetter
from typing import Any

import numpy as np

from streamblr import seam
from streamblr.core import matrices
from streamblr.core.live import NOT_PLAIN, Live
from streamblr.errors import DataError, UsageError
from streamblr.inference.layout import Layout
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import Prediction
from streamblr.inference.priors import Prior, Stated
from streamblr.inference.results import Results, Seed, by_target
from streamblr.linalg.arrays import UNUSABLE, Array, floats, unusable
from streamblr.summaries.forgetting import Forgetting, HalfLife

_FLOAT = np.dtype(np.float64)
_MOST_FEATURES = 32_768
_new = tuple.__new__


class SequentialPosterior(Results):
    """The posterior of w in y = w'x + noise, updated by rows or blocks. Safe to share between threads.

    State a prior with `prior_precision` or `prior_cov` (a number, vector or matrix over the coefficients, the
    intercept first) or with `ridge`, centred on `prior_mean`; or state none, and it is learned. The noise is
    learned unless `noise_precision` is given. `half_life` is a number of rows, or a duration, in which case
    updates take times in seconds.
    """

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
        for name, value, least in ("n_features", n_features, not intercept), ("n_targets", n_targets, 1):
            if not isinstance(value, int | np.integer) or not least <= value <= _MOST_FEATURES:
                raise UsageError(f"{name} must be an integer from {least:d} to {_MOST_FEATURES:,}, not {value!r}.")
        prior = Prior(prior_mean, prior_precision, prior_cov, ridge, noise_precision, ard)
        forgetting = Forgetting.parse(half_life)
        penalty = prior.expand(Layout.plain(n_features, bool(intercept), int(n_targets)))
        self.__setstate__(Live(penalty, forgetting))

    @classmethod
    def of(cls, live: Live) -> SequentialPosterior:
        posterior = cls.__new__(cls)
        posterior.__setstate__(live)
        return posterior

    def __getstate__(self) -> Live:
        with self._lock:
            return self._live.copy()

    def __setstate__(self, live: Live) -> None:
        self._live = live
        self._lock = threading.Lock()
        self._simple = live.penalty.layout.targets == 1 and not live.forgetting.timed

    def __repr__(self) -> str:
        return f"<SequentialPosterior of {self._live.penalty.layout.features} features, {self.n_rows:,} rows>"

    def snapshot(self) -> Posterior:
        with self._lock:
            return self._live.snapshot()

    @property
    def n_rows(self) -> int:
        """Rows of positive weight so far."""
        with self._lock:
            return self._live.rows

    def update(self, x: Any, y: Any, weight: float = 1.0, time: float | None = None) -> None:
        """Learn from one row `x` of shape (n_features,), by a rank-one Cholesky update in O(d^2)."""
        if self._simple and time is None and type(x) is np.ndarray and x.dtype is _FLOAT:
            try:
                with self._lock:
                    if self._live.update(x, y, weight, math.nan):
                        return
            except NOT_PLAIN:
                pass
        self._require_times(time)
        layout = self._live.penalty.layout
        x, y = self._row(x, "x", layout.features), self._row(y, "y", layout.targets)
        weight = float(self._row(weight, "weight", 1)[0])
        time = math.nan if time is None else float(self._row(time, "time", 1)[0])
        with self._lock:
            if not self._live.update(np.append(x, y[:-1]), y[-1], weight, time):
                raise DataError(f"The weight must be 0 or more, not {weight:g}.")

    @staticmethod
    def _row(values: Any, name: str, size: int) -> Array:
        row = floats(values, name)
        if row.size != size or row.ndim > 1:
            raise DataError(f"{name} must hold {size} number{'s' * (size != 1)}, not an array of shape {row.shape}.")
        if unusable(row) is not None:
            raise DataError(f"{name} holds a value that is {UNUSABLE}. Correct the row or leave it out.")
        return row.reshape(size)

    def _require_times(self, times: Any) -> None:
        if self._live.forgetting.timed != (times is not None):
            raise UsageError("Give times, in seconds, exactly when half_life is a duration.")

    def update_batch(self, X: Any, y: Any, weights: Any = None, times: Any = None) -> None:
        """Learn from `X` of shape (rows, n_features): the same update, blocked. Bad input changes nothing."""
        self._require_times(times)
        live = self._live
        if weights is None and not live.forgetting and (few := matrices.few_rows(live.penalty.layout, X, y)):
            with self._lock:
                self._live.absorb_few(few)
            return
        views = matrices.summarise_matrix(live.penalty.layout, live.forgetting, X, y, weights, times)
        with self._lock:
            self._live.absorb(views)

    def predict(self, x: Any) -> Prediction:
        """The predictive distribution at one row, or at each row of a matrix."""
        if type(x) is not np.ndarray or (x.dtype is not _FLOAT and x.ndim < 2):
            x = floats(x, "x")
        if x.ndim > 1:
            return matrices.predict_matrix(self.snapshot().require_determined(), x)
        with self._lock:
            moments = self._live.predict(x if x.ndim else x[None])
        if moments[3] < 0:
            self._row(x, "x", self._live.penalty.layout.features)  # raises, and names the fault
        return _new(Prediction, moments)

    def sample(self, n: int = 1, seed: Seed = None, at: Any = None) -> Array:
        """`n` draws of the coefficients, of shape (n, p).

        With `at`, Thompson draws of the mean at that row, (n,), or jointly at each row of a matrix, (n, rows).
        """
        if at is None:
            return super().sample(n, seed)
        layout, at = self._live.penalty.layout, floats(at, "at")
        rows = matrices.matrix(np.atleast_2d(at), "at", layout.features)
        matrices.require_usable(rows.T, "at")
        draws = super().sample(n, seed).reshape(n, -1, layout.targets).transpose(2, 0, 1)
        means = draws[:, :, :1] * layout.intercept + draws[:, :, layout.intercept :] @ rows.T
        return np.asarray(by_target(means if at.ndim == 2 else means[:, :, 0]))

    def merge(self, other: SequentialPosterior) -> None:
        """Add the rows that `other` has seen. The settings must agree, and the prior counts once."""
        if not isinstance(other, SequentialPosterior) or other is self:
            raise UsageError("merge takes another SequentialPosterior.")
        mine, theirs = self._live, other.__getstate__()
        mine.forgetting.require_mergeable()
        for name in ("layout.features", "layout.targets", "layout.intercept", "prior"):
            a, b = (attrgetter(name)(live.penalty) for live in (mine, theirs))
            if a != b:
                raise UsageError(f"Cannot merge posteriors that differ in {name.split('.')[-1]}: {a} and {b}.")
        if mine.forgetting != theirs.forgetting:
            raise UsageError("Cannot merge posteriors that differ in half_life.")
        with self._lock:
            self._live.absorb(theirs.views())

    def tune(self, **prior: Stated) -> None:
        """Swap the prior for the one these arguments state, or with none for the automatic one."""
        penalty = Prior.of(prior).expand(self._live.penalty.layout)
        with self._lock:
            self._live = self._live.under(penalty)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint atomically. `streamblr.load` reads it."""
        seam.save(self, path)


def warm_up() -> None:
    """Compile or load the row kernels now, so that the first event does not wait for them."""
    posterior = SequentialPosterior(1)
    for value in (0.0, 1.0, 3.0):
        posterior.update(np.array([value]), value**2)
    posterior.predict(np.zeros(1)).interval()
