"""Predictions and Thompson draws at events, in a time that does not depend on the number of levels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from streamblr.design.terms import Level
from streamblr.errors import UndeterminedError
from streamblr.inference.mixed.posterior import noise_of
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.inference.prediction import Prediction, noise_draws
from streamblr.keyed.epoch import Epoch, KeyedEvent
from streamblr.keyed.live import LiveFactor, Point
from streamblr.linalg.arrays import Array
from streamblr.summaries.summary import FADED


class Answers:
    """A fit, and the epoch's later events in its live factors.

    Under forgetting the factors stay as they are and later rows weigh more, so the prior fades with the rows until
    the next tuning. A stated prior must not, so there the fit is to all the rows, and lasts only until the next.
    """

    def __init__(self, epoch: Epoch) -> None:
        self.epoch = epoch
        self._follows = epoch.holds_tuning and not (epoch.design.settings.forgetting and epoch.stated.has_widths)
        self._fit = epoch.fit_before if self._follows else epoch.fit()
        self._learned = 0 if self._follows else len(epoch.events)
        posterior = self._fit.posterior.require_determined()
        self._origin, self._count = posterior.summary.origin, float(posterior.summary.total.count[FADED])
        self._factors = list(map(LiveFactor, posterior.solutions))
        self._stated_noise = [solution.tuning.noise_sd for solution in posterior.solutions]
        self._constants = posterior.constants.tolist()
        self._new_codes: list[dict[Level, int]] = [{} for _ in self._fit.directories]

    def caught_up(self) -> Answers:
        """With every event of the epoch. An interrupt here spoils this object, and nothing else."""
        events = self.epoch.events
        if not self._follows:
            return self if self._learned == len(events) else Answers(self.epoch)
        for index in range(self._learned, len(events)):
            event, growth = events[index], self.epoch.growth(index)
            point = self._point_to_learn(event)
            for factor in self._factors:
                factor.learn(point, event.weight * growth)
            each = zip(self._constants, event.values[-len(self._factors) :], strict=True)
            self._constants = [y if math.isclose(y, constant, rel_tol=1e-14) else math.nan for constant, y in each]
            self._count += growth
        self._learned = len(events)
        return self

    def _point(self, event: KeyedEvent, strangers: dict[tuple[int, Level], int]) -> Point:
        """Each unseen level gets a number of its own in `strangers`, so that the rows of one draw can share it."""
        codes, unseen = [], []
        for key, (directory, level) in enumerate(zip(self._fit.directories, event.levels, strict=True)):
            if (code := directory.code(shared := directory.identify(level))) == UNSEEN:
                code = self._new_codes[key].get(shared, UNSEEN)
            unseen.append(code == UNSEEN)
            codes.append(-1 - strangers.setdefault((key, shared), len(strangers)) if code == UNSEEN else code)
        return Point(np.subtract(event.values, self._origin), codes, unseen)

    def _point_to_learn(self, event: KeyedEvent) -> Point:
        """Its new levels get the next codes."""
        strangers: dict[tuple[int, Level], int] = {}
        point = self._point(event, strangers)
        for key, shared in strangers:
            new = self._new_codes[key]
            point.codes[key] = new[shared] = len(self._fit.directories[key]) + len(new)
            point.unseen[key] = False
        return point

    def _noise(self) -> tuple[float, list[tuple[float, float]]]:
        """What forgetting has left of the factors' weights, and each target's noise SD and degrees of freedom."""
        keep = 2.0**-self.epoch.half_lives if self._follows else 1.0
        each = zip(self._factors, self._stated_noise, self._constants, strict=True)
        return keep, [noise_of(keep * f.misfit, keep * self._count - f.free, sd, math.isnan(y)) for f, sd, y in each]

    def predict(self, event: KeyedEvent) -> Prediction:
        point, (keep, noises), moments = self._point(event, {}), self._noise(), []
        for factor, (noise_sd, dof) in zip(self._factors, noises, strict=True):
            mean, variance = factor.predict(point)
            se_mean = noise_sd * math.sqrt(variance / keep) if variance else 0.0
            moments.append((mean, math.hypot(noise_sd, se_mean), se_mean, dof))
        if len(moments) == 1:
            return Prediction(*moments[0])
        means, se, se_means, dofs = np.transpose(moments)
        return Prediction(means, se, se_means, float(dofs[0]) if (dofs == dofs[0]).all() else dofs)

    def draw(self, events: Sequence[KeyedEvent], count: int, random: np.random.Generator) -> Array:
        """(targets, count, rows). Rows share each draw, also of a level that has only its prior."""
        strangers: dict[tuple[int, Level], int] = {}
        points, (keep, noises) = [self._point(event, strangers) for event in events], self._noise()
        for point in points:
            if self._factors[0].predict(point)[1] == math.inf:
                raise UndeterminedError(
                    "No row has had one of these levels, and a flat prior gives nothing to draw from."
                )
        noise_sd, dof = np.transpose(noises)
        spare = np.array([keep * self._count - factor.free for factor in self._factors])
        noise = noise_draws(noise_sd, dof, np.array(self._constants), spare, count, random) / math.sqrt(keep)
        return np.array([factor.draw(points, own, random) for factor, own in zip(self._factors, noise, strict=True)])
