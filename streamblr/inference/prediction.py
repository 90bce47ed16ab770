"""The predictive distribution."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from streamblr.errors import UndeterminedError, UsageError
from streamblr.linalg.arrays import Array

# With a small fraction of a degree of freedom, a chi-square draw can underflow.
_LEAST_SQUARE = 1e-100


class NoScaleError(UndeterminedError):
    """The rows do not tell the noise yet."""


def _quantiles(level: float, dof: Any) -> Any:
    from scipy import special

    if not 0 < level < 1:
        raise UsageError(f"The level must lie between 0 and 1, such as 0.95, not {level!r}.")
    # Without a degree of freedom the standard error is infinite, and any positive multiple will do.
    finite = special.stdtrit(np.where((dof > 0) & (dof < np.inf), dof, 1.0), (1 + level) / 2)
    return np.where(dof == np.inf, special.ndtri((1 + level) / 2), finite)


@lru_cache(maxsize=64)
def _quantile(level: float, dof: float) -> float:
    return float(_quantiles(level, dof))


def quantile(level: float, dof: Any) -> Any:
    """How many standard errors a central interval reaches, for Student's t with `dof` up to infinity."""
    if isinstance(dof, float):
        return _quantile(level, dof)
    if np.size(dof) and (highest := np.fmax.reduce(dof, None)) == np.fmin.reduce(dof, None):
        return _quantile(level, float(highest))
    distinct, index = np.unique(dof, return_inverse=True)
    return _quantiles(level, distinct)[index].reshape(np.shape(dof))


def noise_draws(
    noise_sd: Array, dof: Array, constants: Array, spare: Array, count: int, random: np.random.Generator
) -> Array:
    """(b, count) draws of sigma. `constants` holds the value of a target that has not varied, and otherwise NaN.

    Such a target gives no scale. Once there are `spare` rows its own size, or 1 if that is more, stands in, so that
    a bandit goes on exploring.
    """
    if (unvaried := ~np.isnan(constants) & (spare > 0) & (dof < np.inf)).any():
        noise_sd = np.where(unvaried, np.maximum(np.abs(constants), 1.0), noise_sd)
        dof = np.where(unvaried, np.maximum(spare, 1.0), dof)
    if not np.isfinite(noise_sd).all():
        raise NoScaleError(
            "There are too few rows to draw from: this prior learns its scale from the data. "
            "Add rows, or state `prior_precision=` and `noise_precision=`."
        )
    if np.isinf(dof).all():
        return noise_sd[:, None] * np.ones(count)
    return np.asarray(noise_sd[:, None] * np.sqrt(dof[:, None] / random.chisquare(dof[:, None], (len(dof), count))))


def student_scales(dof: Array, count: int, random: np.random.Generator) -> Array:
    """What turns standard normals into Student's t: for `dof` of shape (..., rows), draws of (..., count, rows)."""
    finite = np.where(dof < np.inf, dof, 1.0)[..., None, :]
    squares = random.chisquare(finite, (*dof.shape[:-1], count, dof.shape[-1]))
    return np.where(dof[..., None, :] < np.inf, np.sqrt(finite / np.maximum(squares, _LEAST_SQUARE)), 1.0)


class Prediction(NamedTuple):
    """Floats for one row, arrays of (rows,) for many, with a last axis for several targets.

    `se` is the scale for a new observation of weight 1, and `se_mean` for the regression line. The
    distribution is Student's t with `dof` degrees of freedom, or Gaussian where `dof` is infinite.
    """

    mean: Any
    se: Any
    se_mean: Any
    dof: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval for a new observation."""
        reach = quantile(level, self.dof) * self.se
        return self.mean - reach, self.mean + reach

    def interval_mean(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval for the regression line."""
        return self._replace(se=self.se_mean).interval(level)

    def log_density(self, y: Any) -> Any:
        """The log predictive density of a new observation `y`."""
        from scipy import special

        dof = np.where(self.dof < np.inf, self.dof, 1.0)
        with np.errstate(all="ignore"):
            squares = ((y - self.mean) / np.asarray(self.se)) ** 2
            student = -special.betaln(0.5, dof / 2) - (np.log(dof) + (dof + 1) * np.log1p(squares / dof)) / 2
            return np.where(self.dof < np.inf, student, -(np.log(2 * np.pi) + squares) / 2) - np.log(self.se)
