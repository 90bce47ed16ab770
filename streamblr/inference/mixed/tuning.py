"""What is learned about a mixed model's prior, and the factor under it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamblr.inference.mixed.problem import Problem
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.linalg.arrays import Array
from streamblr.linalg.block_arrow import BlockArrow
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.summary import FADED


@dataclass(frozen=True, eq=False)
class MixedTuning:
    """For one target. Everything is relative to the noise."""

    roots: list[Array]  # for each key, of the covariance of a level's effects. A flat effect has a unit column.
    widenings: list[Array]  # what each column of a root is multiplied by for an unseen level
    numeric_root: Array  # of the numeric coefficients' precision
    flat_numeric: int
    noise_sd: float  # NaN where the noise is integrated out

    def faded(self, keep: float, stated: StatedPrior) -> MixedTuning:
        """With what was learned fading as the rows do, so that forgetting alone changes no estimate."""
        each = zip(self.roots, stated.level_sds, strict=True)
        roots = [root / np.where(np.isnan(sds), math.sqrt(keep), 1.0) for root, sds in each]
        numeric_root = self.numeric_root * (math.sqrt(keep) if stated.prior.automatic else 1.0)
        return replace(self, roots=roots, numeric_root=numeric_root)

    def to_state(self) -> dict[str, Any]:
        return dict(vars(self))


class Folded:
    """A problem with its prior folded in. Raises UndeterminedError."""

    def __init__(self, problem: Problem, tuning: MixedTuning) -> None:
        self.problem, self.tuning = problem, tuning
        self.factor: BlockArrow = problem.factor(tuning.roots, tuning.numeric_root)
        self.free = tuning.flat_numeric + problem.flat_effects
        self.spare = float(problem.summary.total.count[FADED]) - self.free

    @property
    def gaussian(self) -> bool:
        return not math.isnan(self.tuning.noise_sd)

    @property
    def precision(self) -> float:
        """Of the noise."""
        return self.tuning.noise_sd**-2 if self.gaussian else self.spare / self.factor.misfit

    @cached_property
    def log_evidence(self) -> float:
        """With density 1 for a flat coefficient and, where it is integrated out, for log sigma^2."""
        problem, misfit, pivots = self.problem, self.factor.misfit, self.tuning.numeric_root.diagonal()
        value = np.log(pivots[pivots > 0]).sum() + problem.pin_logs - self.factor.log_determinant
        value += problem.summary.total.log_weight[FADED] / 2
        if self.gaussian:
            return float(value + (self.spare * math.log(self.precision / (2 * np.pi)) - misfit * self.precision) / 2)
        if not (self.spare > 0 and misfit > 0):
            return math.nan
        return float(value + math.lgamma(self.spare / 2) - self.spare / 2 * math.log(np.pi * misfit))

    @cached_property
    def effects(self) -> list[Array]:
        """For each key, the mean of u, as (q, levels)."""
        return [one[0] for one in self.problem.crossing.by_key(self.factor.mean)]

    @property
    def covariances(self) -> list[Array]:
        """For each key, the covariance of each level's u, as (q, q, levels)."""
        largest, *others = self.factor.level_covariances
        others.insert(self.problem.crossing.largest, largest)
        return others
