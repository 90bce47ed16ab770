"""A River regressor, whose features may come and go."""

from __future__ import annotations

import math
import struct
import warnings
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
from river import base, proba

from streamblr.core import matrices
from streamblr.core.live import NOT_PLAIN, Live
from streamblr.errors import DataError, UndeterminedError, UsageError
from streamblr.inference.layout import INTERCEPT, Layout
from streamblr.inference.penalty import Penalty
from streamblr.inference.prediction import Prediction
from streamblr.inference.priors import EVERY_OTHER, Prior, Stated
from streamblr.linalg.arrays import LARGEST, UNUSABLE, Array, floats
from streamblr.sequential import SequentialPosterior
from streamblr.summaries.forgetting import FADED, Forgetting

Features = Mapping[Any, Any]
# A block makes the prior tune again, which costs more than this many rows do one by one.
_SMALLEST_BLOCK = 256


def _number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, str | bytes) and abs(number := float(value)) <= LARGEST:
            return number
    except NOT_PLAIN:
        pass
    raise DataError(f"{name} is {value!r:.60}, and must be a number that is not {UNUSABLE}. Encode or drop it.")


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
        self._prior = Prior(prior_mean, prior_precision, prior_cov, ridge, noise_precision, ard)
        if vectors := [name for name, value in self._prior.arguments().items() if isinstance(value, list)]:
            raise UsageError(f"{vectors[0]} cannot be a vector while features can be added. Give it by name.")
        if (forgetting := Forgetting.parse(half_life)).timed:
            raise UsageError("half_life must be a number of rows here, since River's events carry no time.")
        self._adopt([], Live(self._penalty([]), forgetting))

    def _penalty(self, features: list[Hashable]) -> Penalty:
        """The prior, without what it says of features that have not come yet."""
        names = [INTERCEPT, *map(str, features)]
        layout = replace(Layout.plain(len(features), bool(self.intercept), 1), names=names, terms=names)
        known = {EVERY_OTHER, *names[layout.shown]}
        stated = {name: value for name, value in self._prior.arguments().items() if isinstance(value, dict)}
        so_far: Stated = {name: {key: value[key] for key in value if key in known} for name, value in stated.items()}
        return replace(self._prior, **so_far).expand(layout)

    def _adopt(self, features: list[Hashable], live: Live) -> None:
        self._places, self._live = {name: i for i, name in enumerate(features)}, live
        self._x, self._format = np.zeros(len(features)), f"{len(features)}d"
        self._values = itemgetter(*features) if len(features) > 1 else None

    def _widen(self, new: Iterable[Hashable]) -> None:
        """Exact, because every earlier row held 0 there. Sorting makes the order of a dict's keys irrelevant."""
        if added := sorted(new, key=repr):
            features = [*self._places, *added]
            self._adopt(features, self._live.widened(self._penalty(features), np.arange(len(self._x)), carried=False))

    def _fill(self, x: Features) -> dict[Hashable, float]:
        """Write the known features into `_x`, and return the others that are not 0."""
        if self._values is not None and len(x) == len(self._x) and type(x) is dict:
            try:
                struct.pack_into(self._format, self._x.data, 0, *self._values(x))
                return {}
            except NOT_PLAIN:
                pass
        self._x.fill(0.0)
        places, unseen = self._places, {}
        for name, value in x.items():
            if type(value) is not float or not abs(value) <= LARGEST:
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
        if unseen and w > 0:
            self._widen(unseen)
            self._fill(x)
        if not self._live.update(self._x, y, w, math.nan):
            self._name_fault(x)
            raise DataError(f"The weight must be 0 or more, not {w:g}.")

    def _moments(self, x: Features) -> tuple[Any, ...]:
        unseen, live = self._fill(x), self._live
        try:
            moments = live.predict(self._x)
        except UndeterminedError as error:
            # River predicts before it learns, so a flat prior must answer from the first row on.
            self._name_fault(x)
            if live.rows > live.penalty.free:
                warnings.warn(f"Predicting the mean of the target: {error}", stacklevel=3)
            return float(live.views()[FADED].mean[-1]), math.inf, math.inf, 0.0
        if moments[3] < 0:
            self._name_fault(x)
        # The automatic prior takes its scale from a feature's values, so it says nothing of one that had none.
        if not unseen or self._prior.automatic:
            return moments
        mean, se, se_mean, dof = moments
        unit = 1.0 if self._prior.absolute else float(live.snapshot().noise_sd[0])
        for name, value in unseen.items():
            centre, root = self._prior.of_level(str(name), str(name))
            spread = abs(value) * unit / root if root else math.inf
            mean, se, se_mean = mean + centre * value, math.hypot(se, spread), math.hypot(se_mean, spread)
        return mean, se, se_mean, dof

    def predict_one(self, x: Features, with_dist: bool = False) -> Any:
        """The predictive mean. `with_dist` is how earlier versions of River ask for `predict_dist_one`."""
        return self.predict_dist_one(x) if with_dist else self._moments(x)[0]

    def predict_dist_one(self, x: Features) -> Any:
        """A River Gaussian whose sigma is the standard error for a new observation."""
        mean, se, _, _ = self._moments(x)
        return proba.Gaussian._from_state(1, mean, se * se, 0)

    def prediction_one(self, x: Features) -> Prediction:
        """The exact predictive distribution, which is Student's t where the noise is integrated out."""
        return Prediction(*self._moments(x))

    def learn_many(self, X: Any, y: Any, w: Any = None) -> None:
        """Learn from a pandas or Polars frame: from all of its rows, or from none if one is bad."""
        names, values = _columns(X)
        y, w = floats(np.asarray(y), "y"), np.ones(len(values)) if w is None else floats(np.asarray(w), "w")
        w = w if w.ndim else np.full(len(values), w)
        layout = Layout.plain(len(names), True, 1)
        views = matrices.summarise_matrix(layout, self._live.forgetting, values, y, w, None)  # refuses bad rows
        if len(values) < _SMALLEST_BLOCK:
            for row, target, weight in zip(values.tolist(), y.ravel(), w.ravel(), strict=True):
                self.learn_one(dict(zip(names, row, strict=True)), target, weight)
            return
        used = values[w.ravel() > 0].any(axis=0)
        self._widen(name for name, some in zip(names, used, strict=True) if some and name not in self._places)
        places = np.array([*(self._places.get(name, -1) for name in names), len(self._x)])
        order = np.argsort(places)[(places < 0).sum() :]
        ordered = views.reordered(np.append(order, np.flatnonzero(places < 0))).selected(np.arange(len(order)))
        self._live.absorb(ordered.widened(places[order], len(self._x) + 1))

    def predict_many(self, X: Any) -> Any:
        """The predictive means, as a series of the frame's own kind."""
        names, values = _columns(X)
        matrices.require_usable(values.T, "X")
        posterior = self._live.snapshot()
        if posterior.determined.all():
            intercept, *slopes = posterior.mean[0]
            known = dict(zip(self._places, slopes, strict=True))
            means = intercept + values @ [known.get(n, self._prior.of_level(str(n), str(n))[0]) for n in names]
        else:
            means = np.full(len(values), self._moments({})[0])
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
        return SequentialPosterior.of(self._live.copy())


def _columns(frame: Any) -> tuple[list[Hashable], Array]:
    if len(set(names := list(frame.columns))) < len(names):
        raise DataError(f"X has two columns named {max(names, key=names.count)!r}.")
    return names, floats(frame.to_numpy(), "X")
