"""The posterior as users read it, shared by every class that holds one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from itertools import compress
from typing import Any

import numpy as np

from streamblr.errors import UsageError
from streamblr.inference.mixed.posterior import MixedPosterior
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array, Indices

Seed = int | np.random.Generator | None


def by_target(values: Array) -> Any:
    """From (targets, ...): a copy with the targets last, or with no such axis when there is one target."""
    if len(values) > 1:
        return np.moveaxis(values, 0, -1).copy()
    return float(values[0]) if values.ndim == 1 else values[0].copy()


def generator(count: int, seed: Seed) -> np.random.Generator:
    if not isinstance(count, int | np.integer) or count < 1:
        raise UsageError(f"The number of draws must be a positive integer, not {count!r}.")
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise UsageError(f"The seed must be a non-negative integer or a NumPy Generator, not {seed!r}.") from None


def _shown(posterior: Posterior | MixedPosterior) -> Indices:
    return np.flatnonzero(posterior.shown[0])


class Results(ABC):
    """With p coefficients and t > 1 targets, vectors are (p, t), `cov` is (t, p, p) and numbers are (t,)."""

    @abstractmethod
    def posterior(self) -> Posterior | MixedPosterior:
        """The posterior as it is now. Later updates do not change it."""

    def _coefficients(self, name: str) -> Array:
        posterior = self.posterior().require_determined()
        values: Array = by_target(getattr(posterior, name)[:, _shown(posterior)])
        return values

    @property
    def names(self) -> list[str]:
        """The coefficients' names, the intercept first."""
        posterior = self.posterior()
        return list(compress(posterior.names, posterior.shown[0].tolist()))

    @property
    def mean(self) -> Array:
        """mu_N, of shape (p,)."""
        return self._coefficients("mean")

    @property
    def map_estimate(self) -> Array:
        """The posterior's mode. It is the mean: ridge regression's estimate for `strengths`, before any centring."""
        return self.mean

    @property
    def se(self) -> Array:
        """The root of `cov`'s diagonal."""
        return self._coefficients("se")

    @property
    def strengths(self) -> Array:
        """Each coefficient's prior precision over the noise precision: its ridge penalty, stated or learned."""
        return self._coefficients("strengths")

    @property
    def cov(self) -> Array:
        """Sigma_N, of shape (p, p). Where the noise is integrated out, the Student-t scale matrix."""
        posterior = self.posterior().require_determined()
        shown = _shown(posterior)
        cov = posterior.cov[:, shown[:, None], shown]
        return cov if len(cov) > 1 else cov[0]

    @property
    def noise_sd(self) -> Any:
        """Sigma, stated or learned. Infinite while the rows cannot tell."""
        return by_target(self.posterior().require_determined().noise_sd)

    @property
    def dof(self) -> Any:
        """Student's degrees of freedom, or None when the intervals are Gaussian.

        Under the automatic prior there is one number for each target.
        """
        posterior = self.posterior()
        return None if posterior.gaussian else posterior.reported_dof

    def sample(self, n: int = 1, seed: Seed = None) -> Array:
        """`n` draws of the coefficients, of shape (n, p). The same seed gives the same draws."""
        random, posterior = generator(n, seed), self.posterior().require_determined()
        draws = posterior.sample(n, random)
        return np.asarray(by_target(draws[:, _shown(posterior)].transpose(0, 2, 1)))

    @property
    def log_evidence(self) -> Any:
        """The log marginal likelihood of the targets."""
        return by_target(self.posterior().require_determined().log_evidence)
