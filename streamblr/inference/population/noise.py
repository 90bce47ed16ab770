"""How the noise variance differs between groups."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from streamblr.linalg.arrays import Array

# Relative to the target's variance. A perfect fit stops here, far above underflow.
LEAST_VARIANCE = 1e-24
_LEAST_DOF, _MOST_DOF = 0.2, 1e5
# With nothing to go on, the groups' noise is as alike as so many rows would make it.
_USUAL_DOF = 8.0
_LONGEST_STEP, _DIFFERENCE = 1.5, 0.1


class Noise(NamedTuple):
    """A scaled inverse chi-square: each group starts as if `dof` rows had shown it this `variance`."""

    variance: float
    dof: float

    def of_groups(self, squares: Array, dof: Array) -> Array:
        """Each group's variance, from its residual sum of squares and their degrees of freedom."""
        if self.dof == math.inf:
            return np.full(len(squares), self.variance)
        return np.asarray((self.dof * self.variance + squares) / (self.dof + dof))

    def _log_posterior(self, squares: Array, dof: Array) -> float:
        """Each mean square is the variance times an F. The variance is integrated out by Laplace's method.

        The hyperprior falls off like the SD of the log variances, so equal noise is approached but never reached.
        """
        from scipy.special import gammaln

        own, both = self.dof / 2, (self.dof + dof) / 2
        size = self.dof * self.variance
        each = gammaln(both) - math.lgamma(own) - both * np.log1p(squares / size) - dof / 2 * math.log(size)
        hyperprior = math.log(self.dof) - 1.5 * math.log(self.dof + _USUAL_DOF / 2)
        return float(each.sum() - math.log(self._information(dof)) / 2 + hyperprior)

    def _information(self, dof: Array) -> float:
        """Fisher's, for the log variance."""
        return float(np.sum(self.dof * dof / (2 * (self.dof + dof + 2)))) + 1e-9

    def _with_better_variance(self, squares: Array, dof: Array) -> Noise:
        """Where the likelihood is highest, the two parts of its slope are equal."""
        variance = self.variance
        for _ in range(3):
            shares = squares / (self.dof * variance + squares)
            found = np.sum((self.dof + dof) * shares) / np.sum(dof) / max(1 - shares.mean(), 1e-3)
            expected = 1 / max(1 - np.mean(dof / (self.dof + dof)), 1e-3)
            variance = max(variance * found / expected, LEAST_VARIANCE)
        return self._replace(variance=float(variance))

    def improved(self, squares: Array, dof: Array) -> Noise:
        """One round for the variance, and one Newton step in log dof."""
        if self.dof == math.inf:
            return self
        noise = self._with_better_variance(squares, dof)
        near = (noise._replace(dof=noise.dof * math.exp(step)) for step in (-_DIFFERENCE, 0.0, _DIFFERENCE))
        below, here, above = (one._log_posterior(squares, dof) for one in near)
        slope, curvature = (above - below) / (2 * _DIFFERENCE), (2 * here - above - below) / _DIFFERENCE**2
        step = slope / max(curvature, abs(slope) / _LONGEST_STEP, 1e-9)
        return noise._replace(dof=min(max(noise.dof * math.exp(step), _LEAST_DOF), _MOST_DOF))

    @classmethod
    def usual(cls, variance: float) -> Noise:
        return cls(max(variance, LEAST_VARIANCE), _USUAL_DOF)
