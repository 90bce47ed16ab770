"""A prior laid over particular columns, as made-up rows to fold into a summary."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from streamblr.inference.layout import Layout
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Mask
from streamblr.linalg.block_update import block_update
from streamblr.summaries.dense import Summary

if TYPE_CHECKING:
    from streamblr.inference.priors import Prior


@dataclass(frozen=True, eq=False)
class Tuning:
    """What turns a `Penalty` into a prior relative to the noise, for a stack of b regressions."""

    noise_sd: Array  # (b,), NaN where the noise is integrated out
    scales: Array  # (b, 1 + features): multiplies each coefficient's root
    level_scales: Array  # (b, categorical terms): the same for a level not yet seen


@dataclass(frozen=True, eq=False)
class Penalty:
    """The misfit gains |root (w - mean)|^2, scaled by a `Tuning`."""

    prior: Prior
    layout: Layout
    means: Array  # (targets, 1 + features)
    root: Array  # a diagonal (1 + features,), or an upper triangle
    noise_sd: Array  # (targets,), NaN unless stated

    @cached_property
    def pivots(self) -> Array:
        return self.root if self.root.ndim == 1 else self.root.diagonal()

    @cached_property
    def flat(self) -> Mask:
        """The coefficients that have no prior."""
        flat: Mask = self.pivots == 0
        flat[0] &= self.layout.intercept
        return flat

    @cached_property
    def constraints(self) -> Array:
        """(c, features): orthonormal combinations of flat level effects that are held at zero."""
        sets = [own for own, other in self.layout.contrasts if self.flat[own].all() and self.flat[other].all()]
        sums = np.zeros((len(sets), self.layout.features))
        if not sets:
            return sums
        for row, own in zip(sums, sets, strict=True):
            row[own - 1] = 1.0
        _, sizes, directions = np.linalg.svd(sums, full_matrices=False)
        directions = directions[sizes > 1e-8]
        return np.asarray(np.where(np.abs(directions) > 1e-13, directions, 0.0))

    @cached_property
    def free(self) -> int:
        """The degrees of freedom that the flat coefficients use."""
        return int(self.flat.sum()) - len(self.constraints)

    def constraint_rows(self, data: Summary) -> Array:
        """(b, c, features): the constraints at about the size of their columns.

        They act only where the data say nothing, so any positive size gives the same results.
        """
        squares = data.squares(centred=False)[:, :-1] @ (self.constraints**2).T
        rows: Array = np.sqrt(np.where(squares > 0, squares, 1.0))[:, :, None] * self.constraints
        return rows

    def tiled(self, values: Array, count: int) -> Array:
        """One of `values` for each target, repeated for a stack of `count` regressions."""
        return values[np.arange(count) % self.layout.targets]

    def as_rows(self, tuning: Tuning, data: Summary | None) -> Summary:
        """The prior as a summary of made-up rows. Merged with `data`, it gives the posterior.

        The constraints take their size from `data`, and are left out without it.
        """
        count, size = tuning.scales.shape
        means = self.tiled(self.means, count)
        prior = Summary.empty(size, count)
        prior.count[...] = -self.free
        prior.weight[...] = (self.pivots[0] * tuning.scales[:, 0]) ** 2 if self.layout.intercept else np.inf
        slopes = prior.factor[:, :-1, :-1]
        if self.root.ndim == 1:
            triangles.diagonal(slopes)[...] = self.root[1:] * tuning.scales[:, 1:]
        else:
            slopes[...] = self.root[1:, 1:] * tuning.scales[:, 1:, None]
        if self.root.ndim == 2 and self.pivots[0]:
            prior.mean[:, :-1] = self.root[0, 1:] / self.pivots[0]
        if means.any():
            prior.factor[:, :-1, -1] = np.einsum("bij,bj->bi", slopes, means[:, 1:])
            if self.pivots[0]:
                prior.mean[:, -1] = means[:, 0] + np.einsum("bj,bj->b", prior.mean[:, :-1], means[:, 1:])
        if data is not None and len(self.constraints):
            rows = np.pad(self.constraint_rows(data), [(0, 0), (0, 0), (0, 1)])
            prior.factor[...] = block_update(prior.factor, rows)
        return prior
