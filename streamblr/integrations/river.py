"""A River regressor, whose features may come and go."""

from __future__ import annotations

import copy
import math
import struct
import warnings
from collections.abc import Hashable, Mapping
from contextlib import suppress
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from river import base, proba

from streamblr import DataError, Prediction, SequentialPosterior, Stated, UndeterminedError, UsageError

Features = Mapping[Any, Any]
# A block makes the prior tune again, which costs more than this many rows do one by one.
_SMALLEST_BLOCK = 256


def _number(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, str | bytes) and math.isfinite(number := float(value)):
            return number
    raise DataError(f"{name} is {value!r:.60}, and must be a finite number. Encode or drop it.")


class BayesianRegressor(base.Regressor):  # type: ignore[misc]
    """Exact Bayesian linear regression on dicts of numbers. A feature that a row lacks is 0 there.

    The arguments are those of `streamblr.SequentialPosterior`, with `half_life` in rows. Features have names
    and no order, so a prior is a number or a dict by name, with '*' for every other. `w` is a precision weight.
    """

    def __init__(
        self,
        intercept: bool = True,
        prior_mean: Stated = None,
        prior_precision: Stated = None,
        prior_cov: Stated = None,
        ridge: Stated = None,
        noise_precision: float | None = None,
        ard: bool = False,
        half_life: float | None = None,
    ) -> None:
        self.intercept = intercept
        self.prior_mean = prior_mean
        self.prior_precision = prior_precision
        self.prior_cov = prior_cov
        self.ridge = ridge
        self.noise_precision = noise_precision
        self.ard = ard
        self.half_life = half_life
        prior: dict[str, Any] = {
            "prior_mean": prior_mean,
            "prior_precision": prior_precision,
            "prior_cov": prior_cov,
            "ridge": ridge,
        }
        if vectors := [name for name, value in prior.items() if not isinstance(value, Mapping) and np.ndim(value)]:
            raise UsageError(f"`{vectors[0]}=` cannot be a vector while features can be added. Give it by name.")
        posterior = SequentialPosterior(
            0, intercept=intercept, noise_precision=noise_precision, ard=ard, half_life=half_life, **prior
        )
        if posterior.forgetting.timed:
            raise UsageError("`half_life=` must be a number of rows here, since River's events carry no time.")
        self._adopt([], posterior)

    def _adopt(self, features: list[Hashable], posterior: SequentialPosterior) -> None:
        self._places, self._posterior = {name: i for i, name in enumerate(features)}, posterior
        self._x, self._format = np.zeros(len(features)), f"{len(features)}d"
        self._values = itemgetter(*features) if len(features) > 1 else None

    def _fill(self, x: Features) -> dict[Hashable, float]:
        """Write the known features into `_x`, and return the others that are not 0."""
        if self._values is not None and len(x) == len(self._x) and type(x) is dict:
            try:
                struct.pack_into(self._format, self._x.data, 0, *self._values(x))
                return {}
            except (KeyError, OverflowError, struct.error):
                pass
        self._x.fill(0.0)
        places, unseen = self._places, {}
        for name, value in x.items():
            if type(value) is not float or not math.isfinite(value):
                value = _number(value, f"Feature {name!r}")
            if name in places:
                self._x[places[name]] = value
            elif value:
                unseen[name] = value
        return unseen

    def _name_fault(self, x: Features) -> None:
        for name, value in x.items():
            _number(value, f"Feature {name!r}")

    def learn_one(self, x: Features, y: float, w: float = 1.0) -> None:
        """Learn from one row in O(d^2). A bad row raises DataError and changes nothing."""
        unseen, y, w = self._fill(x), _number(y, "The target"), _number(w, "The weight")
        try:
            if unseen and w > 0:
                new = sorted(unseen, key=repr)  # so that the order of a dict's keys is irrelevant
                wider = self._posterior.with_features(list(map(str, new)))
                wider.update(np.append(self._x, [unseen[name] for name in new]), y, w)
                self._adopt([*self._places, *new], wider)
            else:
                self._posterior.update(self._x, y, w)
        except DataError:
            self._name_fault(x)
            raise

    def prediction_one(self, x: Features) -> Prediction:
        """The exact predictive distribution, which is Student's t where the noise is integrated out."""
        unseen, posterior = self._fill(x), self._posterior
        try:
            return posterior.predict(self._x, [(str(name), value) for name, value in unseen.items()] if unseen else ())
        except DataError as error:
            self._name_fault(x)
            if not isinstance(error, UndeterminedError):
                raise
            # River predicts before it learns, so a flat prior must answer from the first row on.
            if posterior.n_rows > len(posterior.names):
                warnings.warn(f"Predicting the mean of the target: {error}", stacklevel=2)
            return Prediction(float(posterior.column_means[-1]), math.inf, math.inf, 0.0)

    def predict_one(self, x: Features, with_dist: bool = False) -> Any:
        """The predictive mean. `with_dist` is how earlier versions of River ask for `predict_dist_one`."""
        return self.predict_dist_one(x) if with_dist else self.prediction_one(x).mean

    def predict_dist_one(self, x: Features) -> Any:
        """A River Gaussian whose sigma is the standard error for a new observation."""
        mean, se, _, _ = self.prediction_one(x)
        return proba.Gaussian._from_state(1, mean, se * se, 0)

    def _known(self, names: list[Hashable], values: NDArray[Any], features: list[Hashable]) -> NDArray[Any]:
        """The columns of `values` for these features, with 0 for one that it lacks."""
        places = {name: i for i, name in enumerate(names)}
        return np.pad(values, [(0, 0), (0, 1)])[:, [places.get(name, -1) for name in features]]

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn from a pandas or Polars frame: from all of its rows, or from none if one is bad."""
        names, values = _columns(X)
        y, w = np.asarray(y), np.asarray(1.0 if w is None else w)
        w = w if w.ndim else np.full(len(values), w)
        if len(values) < _SMALLEST_BLOCK:
            SequentialPosterior(len(names)).update_batch(values, y, w)  # refuses bad rows
            for row, target, weight in zip(values.tolist(), y.ravel(), w.ravel(), strict=True):
                self.learn_one(dict(zip(names, row, strict=True)), target, weight)
            return
        used = values[w.ravel() > 0].any(axis=0) if w.size == len(values) else np.ones(len(names), bool)
        new = sorted(
            (name for name, some in zip(names, used, strict=True) if some and name not in self._places), key=repr
        )
        features = [*self._places, *new]
        posterior = self._posterior.with_features(list(map(str, new))) if new else self._posterior
        posterior.update_batch(values if names == features else self._known(names, values, features), y, w)
        self._adopt(features, posterior)

    def predict_many(self, X: Any) -> Any:
        """The predictive means, as a series of the frame's own kind."""
        names, values = _columns(X)
        unseen = [(str(name), column) for name, column in zip(names, values.T, strict=True) if name not in self._places]
        try:
            means = self._posterior.predict(self._known(names, values, self.features), unseen).mean
        except UndeterminedError:
            means = np.full(len(values), self.predict_one({}))
        if hasattr(X, "iloc"):
            return type(X)({0: means}, index=X.index)[0].rename(None)
        return type(X)({"prediction": means})["prediction"]

    @property
    def features(self) -> list[Hashable]:
        """The features that have a coefficient, in the order of `posterior`'s after its intercept."""
        return list(self._places)

    @property
    def posterior(self) -> SequentialPosterior:
        """A copy of the posterior as it is now, for its `names`, `mean`, `cov` and draws."""
        return copy.copy(self._posterior)


def _columns(frame: Any) -> tuple[list[Hashable], NDArray[np.float64]]:
    if len(set(names := list(frame.columns))) < len(names):
        raise DataError(f"X has two columns named {max(names, key=names.count)!r}.")
    try:
        return names, np.asarray(frame.to_numpy(), float)
    except (TypeError, ValueError):
        raise DataError("X must hold numbers only. Encode or drop the other columns.") from None
