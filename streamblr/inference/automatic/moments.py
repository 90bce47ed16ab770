"""What the rule reads from a summary, and how it prepares the columns."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from streamblr.inference.layout import Layout
from streamblr.linalg.arrays import Array, Mask
from streamblr.linalg.block_update import block_update, retriangulated
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.summary import Summary

# The shares of a column's sum of squares, about its mean and about zero, that may be rounding error.
_ROUNDING, _OFFSET_ROUNDING = 1e-24, 1e-30
# The same for a slope by level once its origin has been subtracted.
_SLOPE_ROUNDING = 1e-26


@dataclass(frozen=True, eq=False)
class Moments:
    """Of q features and one target."""

    factor: Array  # (b, q + 1, q + 1): the upper factor of the centred columns
    mean: Array  # (b, q + 1)
    weight: Array  # (b,)
    count: Array  # (b,): the rows, after forgetting

    @classmethod
    def of(cls, summary: Summary) -> Moments:
        return cls(summary.factor.triangle, summary.mean, summary.weight, summary.count)

    @cached_property
    def squares(self) -> Array:
        return np.asarray(np.einsum("bij,bij->bj", self.factor, self.factor))

    @cached_property
    def raw_squares(self) -> Array:
        return self.squares + self.weight[:, None] * self.mean**2

    @cached_property
    def rounding(self) -> Array:
        """The sum of squares that rounding alone can give each column."""
        return _ROUNDING * self.squares + _OFFSET_ROUNDING * self.weight[:, None] * self.mean**2

    def about_zero(self) -> Moments:
        """For a model with no intercept: the factor of the raw columns. `mean` still tells the rounding."""
        first_row = np.sqrt(self.weight)[:, None, None] * self.mean[:, None]
        return replace(self, factor=block_update(self.factor, first_row))

    def without_spread(self, members: Mask) -> Moments:
        """With the target's rounding error cleared in some `members`, so that nothing is fitted to it."""
        if not members.any():
            return self
        factor = self.factor.copy()
        factor[members, :, -1] = 0.0
        return replace(self, factor=factor)


def constant_target(now: Moments, ever: Moments) -> Array:
    """(b,): the value of a target that differs between the rows by no more than rounding, and otherwise NaN."""
    faded, value = _ROUNDING * ever.squares[:, -1], now.mean[:, -1]
    value = np.where(now.weight * value**2 > faded, value, 0.0)
    return np.where(now.squares[:, -1] > now.rounding[:, -1] + faded, np.nan, value)


def centre_slopes(data: Moments, layout: Layout) -> tuple[Moments, Array]:
    """Replace each column level * t by level * (t - mean t), where the level has an effect of its own.

    Also returns those means for each family, as (b, 1 + categorical terms).
    """
    origins = np.zeros((len(data.count), 1 + len(layout.categorical)))
    if not layout.anchors:
        return data, origins
    factor, mean = data.factor.copy(), data.mean.copy()
    for family, levels in layout.anchors.items():
        slopes = np.flatnonzero(layout.families == family)
        origins[:, family] = mean[:, slopes].sum(axis=1)
        factor[:, :, slopes] -= origins[:, family, None, None] * factor[:, :, levels]
        mean[:, slopes] -= origins[:, family, None] * mean[:, levels]
    real = replace(data, factor=factor, mean=mean).raw_squares > _SLOPE_ROUNDING * data.raw_squares
    return replace(data, factor=retriangulated(factor * real[:, None]), mean=mean * real), origins


def only(factor: Array, features: Mask) -> Array:
    """The factor with every feature zeroed but `features`, which is (b, q)."""
    if features.all():
        return factor
    return np.asarray(factor * np.column_stack([features, np.ones(len(features), bool)])[:, None])
