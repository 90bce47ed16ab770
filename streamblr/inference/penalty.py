"""A prior laid over particular columns, as made-up rows to fold into a summary's factor."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from streamblr.inference.layout import NUMERIC, Layout
from streamblr.inference.priors import Prior
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask, times
from streamblr.linalg.block_update import block_update, retriangulated
from streamblr.linalg.cholesky import Cholesky, cell_count
from streamblr.runtime.lazy import cached_property


class Tuning(NamedTuple):
    """What turns a `Penalty` into a prior relative to the noise, for a stack of b regressions."""

    noise_sd: Array  # (b,), NaN where the noise is integrated out
    scales: Array  # (b, 1 + features): multiplies each coefficient's root
    family_scales: Array  # (b, 1 + categorical terms): the same for a new coefficient of each family
    origins: Array  # (b, 1 + categorical terms): for slopes by level, where on them the levels' effects are pooled
    dof_cost: Array  # (b,): the degrees of freedom that the tuned coefficients use. Infinite if the noise is unknown.
    noise_cost: Array  # (b,): what they take from the number that divides the misfit to give the noise variance
    constant: Array  # (b,): the value of a target that has not varied, and otherwise NaN
    due: Array  # (b,): the count at which the automatic prior must be tuned again. NaN under a stated prior.
    made_up: Array  # (b, cells): the whole prior as a `Cholesky`, if it comes from a population. Otherwise (b, 0).
    made_up_dof: Array  # (b,): how many rows the misfit in that factor stands for

    @classmethod
    def stated(cls, noise_sd: Array, scales: Array, family_scales: Array) -> Tuning:
        """For a prior whose strengths were not learned, and so use no degrees of freedom."""
        zero, unset = np.zeros(noise_sd.shape), np.full(noise_sd.shape, np.nan)
        origins, made_up = np.zeros(family_scales.shape), np.zeros((*noise_sd.shape, 0))
        return cls(noise_sd, scales, family_scales, origins, zero, zero, unset, unset, made_up, zero)

    @classmethod
    def blank(cls, penalty: Penalty, *shape: int) -> Tuning:
        layout = penalty.layout
        features, families = (1 + layout.features,), (1 + len(layout.categorical),)
        made_up = (cell_count(1 + layout.features) if penalty.pooled else 0,)
        sizes = (), features, families, families, (), (), (), (), made_up, ()
        return cls(*(np.zeros((*shape, *size)) for size in sizes))

    def each(self, change: Callable[[Array], Array]) -> Tuning:
        return Tuning(*map(change, self))


class Unseen(NamedTuple):
    """A column that has no coefficient yet, such as a new level's, and its value at one row or at several."""

    name: str
    value: Any
    term: str = ""
    family: int = NUMERIC
    present: Any = 1.0  # 1 for a row that has the level, and 0 for one that has another


@dataclass(frozen=True, eq=False)
class Penalty:
    """The misfit gains |root (w - mean)|^2, scaled by a `Tuning`."""

    prior: Prior
    layout: Layout
    means: Array  # (targets, 1 + features)
    root: Array  # a diagonal (1 + features,), or an upper triangle
    noise_sd: Array  # (targets,), NaN unless stated
    absent: Mask  # (b or 1, features): the levels that each regression of a stack has never had
    pooled: bool = False  # whether each regression's prior comes from a population, as its tuning's `made_up`

    @classmethod
    def of(cls, prior: Prior, layout: Layout) -> Penalty:
        """The prior for these columns, before any tuning."""
        return cls(prior, layout, *prior.arrays(layout), np.zeros((1, layout.features), bool))

    @property
    def pools_groups(self) -> bool:
        """Whether the groups share a population, once they have the rows for one."""
        return self.layout.grouped and self.prior.automatic and not (self.prior.ard or self.layout.fixed)

    def from_population(self) -> Penalty:
        """No coefficient is flat then, and every group has every level."""
        return replace(self, root=np.append(float(self.layout.intercept), self.root[1:]), pooled=True)

    def for_columns(self, used: Mask) -> Penalty:
        """For a stack of groups, given the (groups, features or more) columns that each has used."""
        if self.pooled or not (self.layout.may_lack_levels and self.layout.categorical):
            return self
        absent = ~used[:, : self.layout.features] & (self.layout.families != NUMERIC)
        return replace(self, absent=np.repeat(absent, self.layout.targets, axis=0)) if absent.any() else self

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
    def unknowable(self) -> Mask:
        """(b or 1, features): levels with neither a prior nor a row. A pivot of 1 keeps each out of the way."""
        return self.absent & self.flat[1:]

    @cached_property
    def constraints(self) -> Array:
        """(b or 1, c, features): orthonormal combinations of flat level effects that are held at zero.

        A regression that lacks some levels may need fewer than c, and then has rows of zeros.
        """
        sets = [own for own, other in self.layout.contrasts if self.flat[own].all() and self.flat[other].all()]
        sums = np.zeros((len(sets), self.layout.features))
        if not sets:
            return sums[None]
        for row, own in zip(sums, sets, strict=True):
            row[own - 1] = 1.0
        _, sizes, directions = np.linalg.svd(sums * ~self.absent[:, None], full_matrices=False)
        directions = np.where((np.abs(directions) > 1e-13) & (sizes > 1e-8)[:, :, None], directions, 0.0)
        return np.asarray(directions[:, (sizes > 1e-8).any(axis=0)])

    @property
    def constrained(self) -> bool:
        return bool(self.constraints.shape[1])

    @cached_property
    def free(self) -> Array:
        """(b or 1,): the degrees of freedom that the flat coefficients use."""
        constraints = self.constraints.any(axis=2).sum(axis=1)
        return np.asarray(self.flat.sum() - self.unknowable.sum(axis=1) - constraints, float)

    @property
    def dof_by_target(self) -> bool:
        """Whether there are several targets, each with degrees of freedom of its own."""
        return self.layout.targets > 1 and self.prior.automatic and self.prior.noise_precision is None

    def reported_dof(self, dof: Array) -> Any:
        """From one for each target: a single number where they must all be the same."""
        return dof.copy() if self.dof_by_target else float(dof[0])

    def tiled(self, values: Array, count: int) -> Array:
        """One of `values` for each target, repeated for a stack of `count` regressions."""
        return values[np.arange(count) % self.layout.targets]

    def identifying_rows(self, data: Cholesky) -> Array:
        """(b, m, features): rows that settle what neither the data nor a flat prior can, the constraints first.

        They act only where the data say nothing, so any positive size gives the same results. The constraints
        get about the size of their columns.
        """
        squares = np.einsum("...j,...cj->...c", data.squares(centred=False)[:, :-1], self.constraints**2)
        rows = np.sqrt(np.where(squares > 0, squares, 1.0))[:, :, None] * self.constraints
        if not self.unknowable.any():
            return np.asarray(rows)
        return np.concatenate([rows, self.unknowable[:, :, None] * np.eye(self.layout.features)], axis=1)

    @property
    def anchors(self) -> Mapping[int, Indices]:
        """The layout's, where they bear on the prior."""
        return self.layout.anchors if self.prior.automatic else {}

    @cached_property
    def diagonal(self) -> bool:
        """Whether the coefficients are independent under the prior."""
        return self.root.ndim == 1 and not (self.anchors or self.pooled)

    def write_rows(self, tuning: Tuning, rows: Array) -> Array:
        """Fill in the zero `rows`, (b, features, features), with the tuned root for all but the intercept."""
        if self.root.ndim == 2:
            rows[...] = self.root[1:, 1:] * tuning.scales[:, 1:, None]
            return rows
        triangles.diagonal(rows)[...] = roots = self.root[1:] * tuning.scales[:, 1:]
        for family, levels in self.anchors.items():  # what is pooled is a level's effect plus origin times its slope
            slopes = np.flatnonzero(self.layout.families == family)
            rows[:, levels, slopes] = roots[:, levels] * tuning.origins[:, family, None]
        return rows

    def factor(self, tuning: Tuning, data: Cholesky | None) -> Cholesky:
        """The factor of the prior's made-up rows. Merged with `data`, it gives the posterior's.

        The identifying rows take their size from `data`, and are left out without it.
        """
        count, size = tuning.scales.shape
        if self.pooled:
            return Cholesky(tuning.made_up, size)
        means = self.tiled(self.means, count)
        prior = Cholesky.zeros(size, count)
        prior.weight[...] = (self.pivots[0] * tuning.scales[:, 0]) ** 2 if self.layout.intercept else np.inf
        slopes = self.write_rows(tuning, prior.triangle[:, :-1, :-1])
        if self.anchors:
            prior.triangle[...] = retriangulated(prior.triangle)
        if self.root.ndim == 2 and self.pivots[0]:
            prior.mean[:, :-1] = self.root[0, 1:] / self.pivots[0]
        if means.any():
            prior.triangle[:, :-1, -1] = np.einsum("bij,bj->bi", slopes, means[:, 1:])
            if self.pivots[0]:
                prior.mean[:, -1] = means[:, 0] + np.einsum("bj,bj->b", prior.mean[:, :-1], means[:, 1:])
        if data is not None and (self.constrained or self.unknowable.any()):
            rows = np.pad(self.identifying_rows(data), [(0, 0), (0, 0), (0, 1)])
            prior.triangle[...] = block_update(prior.triangle, rows)
        return prior

    def made_up_rows(self, tuning: Tuning, member: int, origin: Array) -> Array:
        """The prior that the other groups give one regression, as rows of [1, [X, y] - origin]."""
        prior = self.factor(tuning, None)[member]
        return prior.shifted(origin) if self.layout.intercept else np.pad(prior.triangle, [(0, 0), (1, 0)])

    def made_up_with_levels(self, tuning: Tuning, positions: Indices) -> Array:
        """A pooled tuning's `made_up`, which is over the features at `positions`, with a row for each other level."""
        count, size = tuning.scales.shape
        prior = Cholesky(tuning.made_up, 1 + len(positions)).extended(np.append(positions, size - 1), size)
        rows = np.delete(self.write_rows(tuning, np.zeros((count, size - 1, size - 1))), positions, axis=1)
        prior.triangle[...] = block_update(prior.triangle, np.pad(rows, [(0, 0), (0, 0), (0, 1)]))
        return prior.cells

    def effect_of(self, unseen: Unseen, tuning: Tuning, member: Any) -> tuple[Array, Array]:
        """What a column without a coefficient adds to the line, from its prior alone: a mean, and an SD.

        The SD is relative to the noise, has the sign of the column's value, and is infinite under a flat prior.
        `member` picks from the stack.
        """
        mean, root = self.prior.of_new(unseen.name, unseen.term, self.layout)
        with np.errstate(divide="ignore"):
            sd = 1.0 / (root * tuning.family_scales[member, unseen.family])
        reach = unseen.value - tuning.origins[member, unseen.family] * unseen.present
        return mean * unseen.value, times(np.asarray(sd), np.asarray(reach))
