"""The posterior of a keyed summary, for all its targets. It answers as a dense `Posterior` does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamblr.errors import UndeterminedError, UsageError
from streamblr.inference.mixed import reml
from streamblr.inference.mixed.layout import NUMERIC_PART, MixedLayout
from streamblr.inference.mixed.problem import Crossing, Problem
from streamblr.inference.mixed.solution import Coefficients, Solution
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.inference.mixed.tuning import Folded, MixedTuning
from streamblr.inference.prediction import noise_draws
from streamblr.linalg.arrays import Array, Indices, Mask, times
from streamblr.linalg.block_arrow import Unknowns
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.summary import FADED

# Sigma_N is formed in full for up to so many coefficients, which takes 800 MB.
MOST_COVARIANCES = 10_000


@serial_blas
def solve(
    summary: KeyedSummary, layout: MixedLayout, stated: StatedPrior, tunings: Sequence[MixedTuning] | None = None
) -> list[Solution]:
    """For each target, under its tuning or else the best one. Raises UndeterminedError."""
    crossing = Crossing(summary)
    problems = [Problem(summary, crossing, layout, stated, target) for target in range(layout.numeric.targets)]
    if tunings is None:
        return [Solution(reml.tune(problem)) for problem in problems]
    return [Solution(Folded(*pair)) for pair in zip(problems, tunings, strict=True)]


def noise_of(misfit: float, spare: float, stated: float, varied: bool) -> tuple[float, float]:
    """The noise SD and Student's degrees of freedom. While the target has not varied, the noise is unknown."""
    if stated == stated:
        return stated, np.inf
    return ((misfit / spare) ** 0.5, spare) if spare > 0 and varied else (np.inf, 0.0)


@dataclass(frozen=True, eq=False)
class MixedPosterior:
    """Results have the targets as their first axis, and the coefficients include the intercept's place."""

    summary: KeyedSummary
    layout: MixedLayout
    solutions: list[Solution]
    failure: str | None  # why there are no solutions
    ordering: Callable[[], list[Indices]]
    naming: Callable[[], list[str]]

    @cached_property
    def orders(self) -> list[Indices]:
        """For each key, its levels in the order in which they are shown."""
        return self.ordering()

    @cached_property
    def names(self) -> list[str]:
        return self.naming()

    @property
    def size(self) -> int:
        return 1 + self.layout.numeric.features + sum(key.pivots.size for key in self.summary.keys)

    def _each(self, value: Any) -> Any:
        return np.full(self.layout.numeric.targets, value)

    @property
    def shown(self) -> Mask:
        return np.broadcast_to(np.arange(self.size) >= 1 - self.layout.numeric.intercept, (len(self.rows), self.size))

    @property
    def rows(self) -> Array:
        return np.asarray(self._each(float(self.summary.rows)))

    @property
    def determined(self) -> Mask:
        return np.asarray(self._each(self.failure is None))

    def require_determined(self) -> MixedPosterior:
        if self.failure is not None:
            raise UndeterminedError(self.failure)
        return self

    def in_order(self, values: Coefficients) -> Array:
        """(b, size)."""
        parts = [
            values.numeric[:, own, None] if key == NUMERIC_PART else values.keys[key][:, own].take(self.orders[key], 1)
            for key, own in self.layout.order
        ]
        return np.hstack(parts)

    def _by_coefficient(self, read: Callable[[Solution], Coefficients]) -> Array:
        if self.failure is not None:
            return np.full((len(self.rows), self.size), np.nan)
        return np.vstack([self.in_order(read(solution)) for solution in self.solutions])

    @cached_property
    @serial_blas
    def mean(self) -> Array:
        return self._by_coefficient(lambda solution: solution.mean)

    @cached_property
    @serial_blas
    def se(self) -> Array:
        def variances(solution: Solution) -> Coefficients:
            numeric, keys = solution.blocks
            return Coefficients(numeric.diagonal()[None], [np.einsum("iil->il", key)[None] for key in keys])

        return times(self.noise_sd[:, None], np.sqrt(np.maximum(self._by_coefficient(variances), 0.0)))

    @property
    def strengths(self) -> Array:
        def precisions(solution: Solution) -> Coefficients:
            keys = []
            for i, (key, flat) in enumerate(zip(self.summary.keys, solution.problem.stated.flat, strict=True)):
                own = np.where(flat, 0.0, _inverse_diagonal(solution.spread(i)))
                keys.append(np.broadcast_to(own[:, None], (1, *key.pivots.shape)))
            return Coefficients(solution.tuning.numeric_root.diagonal()[None] ** 2, keys)

        return self._by_coefficient(precisions)

    @cached_property
    @serial_blas
    def cov(self) -> Array:
        if self.size > MOST_COVARIANCES:
            raise UsageError(
                f"Sigma_N for {self.size:,} coefficients is too large to form: the limit is {MOST_COVARIANCES:,}. "
                f"Read `se`, or the blocks in the checkpoint, or draw from it with `sample()`."
            )
        covariances = []
        for solution, noise_sd in zip(self.solutions, self.noise_sd, strict=True):
            count = self.size - 1 + self.layout.numeric.intercept
            root = self._deviations(solution, np.eye(count))
            covariances.append(times(np.asarray(noise_sd**2), root.T @ root))
        return np.array(covariances)

    def _deviations(self, solution: Solution, whitened: Array) -> Array:
        shape, others = solution.factor.blocks.shape[1:], len(solution.factor.middle)
        largest, middle, numeric = np.split(whitened, np.cumsum([shape[0] * shape[1], others]), axis=1)
        return self.in_order(solution.deviations(Unknowns(largest.reshape(-1, *shape), middle, numeric)))

    @cached_property
    def constants(self) -> Array:
        """For each target, its value if it has not varied beyond rounding, and otherwise NaN."""
        total, targets = self.summary.total[FADED], slice(-len(self.rows), None)
        return np.where(total.squares(centred=True) > 1e-30 * total.squares(centred=False), np.nan, total.mean)[targets]

    @cached_property
    def _noise(self) -> Array:
        each = zip((solution.folded for solution in self.solutions), np.isnan(self.constants), strict=False)
        found = [noise_of(one.factor.misfit, one.spare, one.tuning.noise_sd, varied) for one, varied in each]
        return np.transpose(found) if found else np.full((2, len(self.rows)), np.nan)

    @property
    def noise_sd(self) -> Array:
        return np.asarray(self._noise[0])

    @property
    def dof(self) -> Array:
        return np.asarray(self._noise[1])

    @property
    def gaussian(self) -> bool:
        return bool(self.dof[0] == np.inf)

    @property
    def reported_dof(self) -> Any:
        return self.dof.copy() if len(self.dof) > 1 else float(self.dof[0])

    @property
    def log_evidence(self) -> Array:
        found = [solution.folded.log_evidence for solution in self.solutions] or np.nan
        return np.where(self.dof > 0, found, np.nan)

    def draw_noise(self, count: int, random: np.random.Generator) -> Array:
        spare = np.array([solution.folded.spare for solution in self.solutions])
        return noise_draws(self.noise_sd, self.dof, self.constants, spare, count, random)

    @serial_blas
    def sample(self, count: int, random: np.random.Generator) -> Array:
        """(targets, size, count)."""
        draws, unknowns = [], self.size - 1 + self.layout.numeric.intercept
        for solution, mean, noise in zip(self.solutions, self.mean, self.draw_noise(count, random), strict=True):
            draws.append(
                (mean + self._deviations(solution, random.standard_normal((count, unknowns)) * noise[:, None])).T
            )
        return np.array(draws)


def _inverse_diagonal(covariance: Array) -> Array:
    """Infinite where a column has no variance, given the others."""
    scale = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1.0))
    sizes, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    lost = sizes < 1e-14
    return np.where(
        (axes[:, lost] ** 2 > 1e-14).any(axis=1), np.inf, axes[:, ~lost] ** 2 @ (1 / sizes[~lost]) / scale**2
    )
