"""Predictions and Thompson draws at events, in a time that does not depend on the number of levels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from streamblr.design.terms import Level
from streamblr.errors import UndeterminedError
from streamblr.inference import first_draws
from streamblr.inference.mixed.posterior import noise_of
from streamblr.inference.mixed.solution import UNSEEN
from streamblr.inference.prediction import NoScaleError, Prediction, noise_draws
from streamblr.keyed.base import Base
from streamblr.keyed.epoch import Epoch
from streamblr.keyed.events import KeyedEvent
from streamblr.keyed.live import LiveFactor
from streamblr.linalg.arrays import Array
from streamblr.results.keyed import KeyedFit
from streamblr.summaries.summary import FADED


def can_follow(base: Base) -> bool:
    """Whether a factor of these rows, if they determine one, can take in later events.

    Under forgetting it stays as it is and later rows weigh more, so the prior fades with the rows until the next
    tuning. A stated prior must not.
    """
    return not (base.design.settings.forgetting and base.stated.has_widths)


class Answers:
    """Live factors that start as the `fit` to an epoch's base. If it `follows`, they take in its events."""

    def __init__(self, epoch: Epoch, fit: KeyedFit, *, follows: bool) -> None:
        self.epoch, self.follows, self._learned = epoch, follows, 0
        posterior = fit.posterior.require_determined()
        self._origin, self._total = posterior.summary.origin, posterior.summary.total
        self._count = float(self._total.count[FADED])
        self._factors = list(map(LiveFactor, posterior.solutions))
        self._stated_noise = [solution.tuning.noise_sd for solution in posterior.solutions]
        # The targets that have not varied, each with its value.
        self._constants = {i: y for i, y in enumerate(posterior.constants.tolist()) if not math.isnan(y)}

    @classmethod
    def of(cls, epoch: Epoch) -> Answers:
        """If the events cannot be followed, these answers are from all the rows, and last only until the next."""
        if can_follow(epoch.base) and epoch.base.holds_tuning:
            answers = cls(epoch, epoch.base.fit, follows=True)
            answers.catch_up()
            return answers
        whole = epoch.whole()
        return cls(Epoch(epoch.design, whole), whole.fit, follows=False)

    def catch_up(self) -> None:
        """With every event of the epoch. An interrupt here spoils this object, and nothing else."""
        epoch, keys, count = self.epoch, len(self.epoch.new_levels), self.epoch.events.count
        for index in range(self._learned, count):
            numbers = epoch.events.numbers_of(index)
            weight, time, values = numbers[0], numbers[1], numbers[2:]
            growth, about_origin = 2.0 ** epoch.age(index, time), np.frombuffer(values) - self._origin
            for factor in self._factors:
                factor.learn(about_origin, epoch.codes[index * keys : (index + 1) * keys], weight * growth)
            if self._constants:
                targets, each = values[-len(self._factors) :], self._constants.items()
                self._constants = {i: targets[i] for i, y in each if math.isclose(y, targets[i], rel_tol=1e-14)}
            self._count += growth
        self._learned = count

    def _codes(self, event: KeyedEvent, strangers: dict[Level, int]) -> list[int]:
        """Each unseen level gets a negative code of its own, so that the rows of one draw can share it."""
        found = [self.epoch.find(key, level) for key, level in enumerate(event.levels)]
        return [strangers.setdefault(shared, -1 - len(strangers)) if code == UNSEEN else code for code, shared in found]

    def _noise(self) -> tuple[float, list[tuple[float, float]]]:
        """What forgetting has left of the factors' weights, and each target's noise SD and degrees of freedom."""
        keep = 2.0**-self.epoch.half_lives
        return keep, [
            noise_of(keep * one.misfit, keep * self._count - one.free, self._stated_noise[i], i not in self._constants)
            for i, one in enumerate(self._factors)
        ]

    def predict(self, event: KeyedEvent) -> Prediction:
        values, codes = np.array(event.values) - self._origin, self._codes(event, {})
        (keep, noises), moments = self._noise(), []
        for factor, (noise_sd, dof) in zip(self._factors, noises, strict=True):
            mean, variance = factor.predict(values, codes)
            se_mean = noise_sd * math.sqrt(variance / keep) if variance else 0.0
            moments.append((mean, math.hypot(noise_sd, se_mean), se_mean, dof))
        if len(moments) == 1:
            return Prediction(*moments[0])
        means, se, se_means, dofs = np.transpose(moments)
        return Prediction(means, se, se_means, float(dofs[0]) if (dofs == dofs[0]).all() else dofs)

    def draw(self, events: Sequence[KeyedEvent], count: int, random: np.random.Generator) -> Array:
        """(targets, count, rows). Rows share each draw, also of a level that has only its prior."""
        strangers: dict[Level, int] = {}
        values = np.reshape([event.values for event in events], (-1, len(self._origin))) - self._origin
        codes, (keep, noises) = [self._codes(event, strangers) for event in events], self._noise()
        if any(self._factors[0].predict(*row)[1] == math.inf for row in zip(values, codes, strict=True)):
            raise UndeterminedError("No row has had one of these levels, and a flat prior gives nothing to draw from.")
        noise_sd, dof = np.transpose(noises)
        spare = np.array([keep * self._count - factor.free for factor in self._factors])
        constants = np.array([self._constants.get(i, math.nan) for i in range(len(spare))])
        try:
            noise = noise_draws(noise_sd, dof, constants, spare, count, random) / math.sqrt(keep)
        except NoScaleError:
            if not self.epoch.design.settings.prior.automatic:
                raise
            mean, sd = first_draws.target_moments(self._total[None, FADED], len(noises))
            rows = [(*own, *row) for own, row in zip(codes, values.tolist(), strict=True)]
            return mean[:, None, None] + sd[:, None, None] * first_draws.standard_draws(rows, len(mean), count, random)
        return np.array([one.draw(values, codes, own, random) for one, own in zip(self._factors, noise, strict=True)])
