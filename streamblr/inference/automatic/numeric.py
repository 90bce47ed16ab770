"""The strengths of the numeric columns: a shared one while the rows are few, which fades into least squares."""

from __future__ import annotations

from dataclasses import dataclass, fields

import numpy as np

from streamblr.inference.automatic.hyperprior import Hyperprior, most_probable
from streamblr.inference.automatic.moments import Moments, only
from streamblr.inference.automatic.search import with_prior
from streamblr.inference.automatic.shared import shared_strength
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask

# The rows for each numeric column at which the shared strength starts to fade, and at which it is gone.
_FADE_FROM, LEAST_SQUARES_FROM = 6.0, 10.0
# A vanishing strength's share of what the rows say, at which only the seventh digit of a result moves.
_NEGLIGIBLE = 1e-6
# The least share of the target's variance that is taken for noise, which keeps a perfect fit clear of rounding.
_LEAST_NOISE = 1e-20
# A constant column has no scale. It counts as if one row in so many differed by 1.
_CONSTANT_ROWS = 100.0


@dataclass(frozen=True, eq=False)
class NumericColumns:
    """What is known of d numeric columns and the target beside their factor. Each is (b, d) or (b,)."""

    units: Array  # each column's variance over every row ever seen
    varied: Mask  # whether it ever differed between rows
    faded: Mask  # whether forgetting has left less than one row's worth of it
    rounding: Array  # the sum of squares that rounding alone can give it
    target_variance: Array  # over every row ever seen, or 0
    count: Array  # the rows, after forgetting
    kish: Array  # roughly the effective sample size over the count: 1 with no forgetting, and 2 once it is steady

    @classmethod
    def of(cls, now: Moments, ever: Moments, numeric: Indices) -> NumericColumns:
        """From the moments after forgetting and without it, among whose features these are `numeric`."""
        rows = np.maximum(ever.count, 1.0)
        varied = ever.squares > ever.rounding
        variances = varied * ever.squares / rows[:, None]
        constant = np.where(ever.weight > 0, ever.weight, 1.0) / rows / np.minimum(rows, _CONSTANT_ROWS)
        units = np.where(varied, variances, constant[:, None])[:, numeric]
        kish = 2 - np.clip(np.maximum(now.count, 1.0) / rows, 0.0, 1.0)
        faded, varied = now.squares[:, numeric] < units, varied[:, numeric]
        return cls(units, varied, faded, now.rounding[:, numeric] * varied, variances[:, -1], now.count, kish)

    def take(self, which: Indices) -> NumericColumns:
        if len(which) == len(self.count):
            return self
        return NumericColumns(*(getattr(self, field.name)[which] for field in fields(self)))

    @property
    def width(self) -> Array:
        """(b,): how many have varied."""
        return np.asarray(self.varied.sum(axis=1), float)


def _least_squares(factor: Array, rounding: Array) -> tuple[Array, Array, Mask, Array]:
    """The coefficients, the diagonal of (X'X)^-1, the columns that repeat each other, and the residual squares."""
    root = np.sqrt(np.where(rounding > 0, rounding, 1.0))
    joint = with_prior(factor, root)
    inverse = triangles.invert(joint[:, :-1, :-1])
    # Where a prior as weak as the rounding decides a column, the earlier columns give it.
    repeated = dependent = np.einsum("bj,bjk,bjk->bk", root**2, inverse, inverse) > 0.25
    if dependent.any():
        parts = np.abs(inverse) * np.linalg.norm(factor[:, :, :-1], axis=1)[:, :, None]
        involved = (parts > 1e-4 * parts.max(axis=1, keepdims=True)) & dependent[:, None]
        repeated = dependent | involved.any(axis=2)
        joint = with_prior(only(factor, ~dependent), root)
        inverse = triangles.invert(joint[:, :-1, :-1]) * ~dependent[:, None]
    w = np.einsum("bij,bj->bi", inverse, joint[:, :-1, -1])
    return w, np.einsum("bij,bij->bi", inverse, inverse), repeated, joint[:, -1, -1] ** 2


def _vanishing_strengths(factor: Array, columns: NumericColumns, free: Array, noise_sd: Array | None) -> Array:
    """A negligible strength for each column that the rows determine, and a wide proper prior for the others."""
    w, variances, repeated, residual = _least_squares(factor, columns.rounding)
    if noise_sd is None:
        spread = np.where(columns.target_variance > 0, columns.target_variance, 1.0)
        noise = np.maximum(residual / np.maximum(columns.count - free - columns.width, 1), _LEAST_NOISE * spread)
        noise = np.where(factor[:, :, -1].any(axis=1), noise, spread)
    else:
        spread, noise = columns.target_variance + noise_sd**2, noise_sd**2
    # These are prior variances over the noise variance. The first lets one column explain the whole target.
    wide, effect = (spread / noise)[:, None] / columns.units, w**2 / noise[:, None]
    determined = (wide + effect + variances) / _NEGLIGIBLE
    silent = columns.faded & (repeated | (effect < 3.0**2 * variances))
    # Copies get one width in standard units, so that they share their effect equally.
    copies = repeated & ~silent
    shared = (copies * (wide + effect + 1e4 * variances) * columns.units).max(axis=1, keepdims=True) / columns.units
    return np.asarray(1 / np.where(silent, wide, np.where(copies, shared, determined)))


def kept_share(count: Array, width: Array) -> Array:
    """How much of the shared strength has not yet faded."""
    rows_per_column = np.where(width > 0, count / np.maximum(width, 1), np.inf)
    return np.asarray(np.clip((LEAST_SQUARES_FROM - rows_per_column) / (LEAST_SQUARES_FROM - _FADE_FROM), 0, 1) ** 2)


def numeric_strengths(
    factor: Array, columns: NumericColumns, free: Array, noise_sd: Array | None, *, fade: bool = True
) -> Array:
    """(b, d), from the factor of [numeric columns, y] once every level's effect has been integrated out.

    `free` is (b,), and counts the flat coefficients.
    """
    factor, strengths = only(factor, columns.varied), np.zeros(columns.units.shape)
    share = kept_share(columns.count, columns.width) if fade else np.ones(len(factor))
    if len(many := np.flatnonzero(share < 1)):
        stated = None if noise_sd is None else noise_sd[many]
        vanishing = _vanishing_strengths(factor[many], columns.take(many), free[many], stated)
        strengths[many] = (1 - share[many, None]) * vanishing
    if len(few := np.flatnonzero(share > 0)):
        some, stated = columns.take(few), None if noise_sd is None else noise_sd[few]
        # Faded rows say more than their count, so the evidence is that of Kish's effective sample.
        effective, dof = factor[few] * np.sqrt(some.kish)[:, None, None], some.kish * some.count - free[few]
        shared = shared_strength(effective, some.units, np.maximum(some.width, 1), np.maximum(dof, 1e-3), stated)
        strengths[few] += (share[few] * shared / some.kish)[:, None] * some.units
    return strengths


def one_for_each(factor: Array, strengths: Array, width: Array, dof: Array, noise_sd: Array | None) -> Array:
    """For `ard`: each column's strength leaves the shared one, the more freely the more rows there are for each."""
    start = np.zeros(strengths.shape)
    caution = start + np.clip((3 * width / dof) ** 2, 0.25, 100.0)[:, None]
    prior = Hyperprior(caution, start - 30, start + 60)
    return strengths * np.exp(most_probable(factor, strengths, np.eye(strengths.shape[1]), start, prior, dof, noise_sd))
