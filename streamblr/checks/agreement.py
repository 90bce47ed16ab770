"""How closely a model agrees with the batch: first its summary of the rows, and then its posterior.

The summary is compared as moments, which no prior and no collinearity can blur. So other rows show there, even where
the coefficients are too poorly determined to show them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from streamblr.checks.batch import Batch
from streamblr.design.columns import listing
from streamblr.inference.centring import centred
from streamblr.inference.layout import NUMERIC, Layout
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array, Mask
from streamblr.summaries.summary import Summary

_EPSILON = np.finfo(float).eps
# Rounding errors' worth of difference that two sound routes may show.
TOLERANCE = 1000 * _EPSILON
# The same for a moment, relative to its column's SD. Millions of updates each add their rounding.
MOMENT_TOLERANCE = 1e-11
# Below this an SD's square underflows, as it does once forgetting has all but erased a column.
_SMALLEST_SD = 1e-140
# A perfect fit's noise is rounding error, and has no digits. So noise counts as at least these shares of the
# target's norm, about its mean and about zero.
_LEAST_NOISE, _LEAST_NOISE_OF_OFFSET = 1e-6, 1e-10
# Columns with a smaller condition number are not collinear.
_COLLINEAR = 1e10


class Agreement(NamedTuple):
    mean_digits: float
    se_digits: float
    within_rounding: bool


def same_counts(summary: Summary, batch: Batch) -> bool:
    mine, theirs = [summary.count, summary.weight], [batch.count, batch.weight]
    return bool(summary.rows == batch.rows and np.allclose(mine, theirs, rtol=MOMENT_TOLERANCE, atol=0))


def differing_columns(summary: Summary, batch: Batch, layout: Layout) -> Mask:
    """The features and targets whose own moments differ or, if none does, whose covariances do."""
    mean, cov = batch.mean, batch.cov
    is_level = np.append(layout.families != NUMERIC, [False] * layout.targets)
    sd = np.sqrt(cov.diagonal() + is_level * mean**2)  # levels are summed as they stand, and not about their means
    slack = MOMENT_TOLERANCE * sd + 16 * _EPSILON * np.abs(mean) + _SMALLEST_SD
    cov_slack = np.outer(slack, sd + slack) + np.outer(sd, slack)
    apart = ~(np.abs(summary.products() / summary.weight - cov) <= cov_slack)
    own = ~(np.abs(summary.mean - mean) <= slack) | apart.diagonal()
    return np.asarray(own if own.any() else apart.any(axis=0))


def differing_rows(summary: Summary, batch: Batch, layout: Layout, names: list[str]) -> str | None:
    """How the sources differ from a summary with columns of these names, if they do."""
    if not same_counts(summary, batch):
        return "the sources' rows differ from the model's in their number, weights or times"
    if (columns := np.flatnonzero(differing_columns(summary, batch, layout))).size:
        differing = list(dict.fromkeys(names[column] for column in columns))
        return f"the sources' values differ from the model's in {listing(differing, 5)}"
    return None


def least_noise(target: Array) -> float:
    """From the target's column in the factor of [1, X, y]."""
    return float(_LEAST_NOISE * np.linalg.norm(target[1:]) + _LEAST_NOISE_OF_OFFSET * np.linalg.norm(target))


def is_collinear(posterior: Posterior, member: int, batch: Batch) -> bool:
    """Whether the batch formula also finds the regression undetermined."""
    try:
        with np.errstate(all="ignore"):
            return not batch.solve(posterior, member).condition < _COLLINEAR
    except np.linalg.LinAlgError:
        return True


def relative_error(found: Array | float, expected: Array | float, scale: Array | float) -> float:
    """The largest error. Equal values have none, though they be infinite, and NaN is wholly wrong."""
    errors = np.where(found == expected, 0.0, np.abs(found - expected) / scale)
    return float(np.max(np.where(np.isnan(errors), np.inf, errors), initial=0.0))


def digits(error: float) -> float:
    return -math.log10(max(error, 1e-16)) if error < 1 else 0.0


@np.errstate(all="ignore")
def agreement(posterior: Posterior, member: int, batch: Batch) -> Agreement:
    """For one determined regression of a stack, as users read it."""
    try:
        expected = batch.solve(posterior, member)
    except np.linalg.LinAlgError:
        return Agreement(0.0, 0.0, False)
    layout, shown, data = posterior.penalty.layout, posterior.shown[member], batch.unshifted
    both = centred(np.column_stack([expected.mean, expected.root])[None], layout.centred, shown[None])[0, shown]
    mean, spread = both[:, 0], np.linalg.norm(both[:, 1:], axis=1)
    target = data[:, len(shown) + member % layout.targets]
    noise = max(expected.noise_sd if expected.noise_sd < np.inf else 0.0, least_noise(target))
    # An effect that constraints hold at zero has no spread, and is judged by the least that its column could have.
    unit = np.maximum(spread, np.where(expected.sizes > 0, 1 / expected.sizes, 0.0)[shown])

    # A coefficient that is zero within its error has no digits of its own to get right.
    found_mean = posterior.mean[member, shown]
    mean_error = relative_error(found_mean, mean, np.maximum(np.abs(mean), noise * unit))
    noise_error = relative_error(posterior.noise_sd[member], expected.noise_sd, noise)
    if expected.noise_sd < np.inf:
        se_error = relative_error(posterior.se[member, shown], expected.noise_sd * spread, noise * unit)
    else:  # the standard errors are infinite, so they are compared per unit of noise
        variance = np.einsum("ij,ij->i", posterior.slope_root[member], posterior.slope_root[member])
        variance[0] += posterior.level_variance[member]
        se_error = relative_error(np.sqrt(variance[shown]), spread, unit)
    se_error = max(se_error, noise_error)

    # First-order bounds on what one rounding error in each value of the data can do.
    reach = np.linalg.norm(target) + np.abs(expected.mean) @ expected.sizes
    fit_slack = TOLERANCE * (reach + expected.condition * expected.residual)
    uncentred_unit = np.maximum(unit, np.linalg.norm(expected.root[shown], axis=1))
    if layout.intercept:  # it is a difference from the target's mean, and has that one's rounding under any prior
        uncentred_unit[0] = max(uncentred_unit[0], batch.weight**-0.5)
    fitted_error = np.linalg.norm(data[:, : len(shown)][:, shown] @ (found_mean - expected.mean[shown]))
    within_rounding = (
        relative_error(found_mean, mean, uncentred_unit) <= fit_slack
        and fitted_error <= fit_slack
        and se_error <= TOLERANCE * (expected.condition + (reach / noise if noise else 0.0))
        and relative_error(posterior.dof[member], expected.dof, batch.count) <= MOMENT_TOLERANCE
    )
    return Agreement(digits(mean_error), digits(se_error), bool(within_rounding))
