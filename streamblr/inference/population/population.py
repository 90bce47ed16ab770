"""A learned population, and the prior that it gives each group."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from streamblr.inference.layout import NUMERIC, Layout
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.inference.population.basis import Basis
from streamblr.inference.population.marginal import Marginal, mean_and_root
from streamblr.inference.population.noise import LEAST_VARIANCE, Noise
from streamblr.inference.prediction import student_scales
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.block_update import block_update
from streamblr.linalg.thresholds import slices_of_stack
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import Summary

# Taking a group out leaves at least this share of the mean's precision, which would otherwise be rounding error.
LEAST_SHARE = 1e-9
# No group is taken out if each is sure to have less than this share.
_NEGLIGIBLE_SHARE = 0.01
# A group whose rows have faded to less than this share of their weight says nothing of the population.
FADED_AWAY = 1e-100
# A key with so many rows may still have twice the variance that it has shown, if its target is a rare event.
_RARE_EVENT_ROWS = 200


def aged(data: Summary, forgetting: Forgetting, now: float) -> Summary:
    """Each group's summary stands at its own latest time, but the population's is that of them all."""
    if not forgetting.timed:
        return data
    return data.scaled(np.maximum(forgetting.keep(np.maximum(now - data.clock, 0.0)), FADED_AWAY))


def _what_is_left(shares: Array, least: float = LEAST_SHARE) -> Array:
    """The upper factors of I - shares."""
    try:
        return np.ascontiguousarray(np.linalg.cholesky((1 + least) * np.eye(shares.shape[1]) - shares).swapaxes(1, 2))
    except np.linalg.LinAlgError:  # nearly collinear columns magnify the rounding
        if least > 1:
            raise
        return _what_is_left(shares, 100 * least)


@dataclass(frozen=True, eq=False)
class Population:
    """For one target. All but the `basis`, `origins` and `constants` are in the basis' coordinates."""

    basis: Basis
    known: Array  # (p + 1, p + 1): the factor of what the groups and its own prior say of the mean
    spread: Array  # (p, p): a root of the covariance between groups
    noise: Noise
    variances: Array  # by group number: the noise variance with which it went into `known`
    groups: int  # how many had rows
    count: float  # their rows, after forgetting
    dof: float  # what the population adds to a group's degrees of freedom
    line_variance: float  # of a new group's line, averaged over the rows
    mean_square: float  # of all the groups' residuals
    varied: int  # how many groups have had more than one value of the target
    now: float  # the latest time of any group
    # For each family, with NUMERIC's place unused: what a level that no group has had yet would be given.
    level_units: Array  # its entry in the basis' matrix
    level_sds: Array  # (2, families): the SD of its common effect, and that of the groups about it
    common_sds: Array  # the SD of the known levels' common effects, which is less where they are few
    origins: Array
    constants: Array  # (features,): the value of each numeric column that had not varied, and NaN for the others

    def to_state(self) -> dict[str, Any]:
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"basis": vars(self.basis), "noise": np.array(self.noise), "now": np.array([self.now])}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Population:
        def copied(values: dict[str, Any]) -> dict[str, Any]:
            return {name: np.array(one) if isinstance(one, np.ndarray) else one for name, one in values.items()}

        parts: dict[str, Any] = {"basis": Basis(**copied(state["basis"])), "noise": Noise(*state["noise"].tolist())}
        parts["now"] = float(state["now"][0])
        return cls(**copied(state) | parts)

    def extended(self, layout: Layout, positions: Indices) -> Population:
        """With new levels, among which the present features lie at `positions`. It costs O(d^2)."""
        first, size = int(layout.intercept), layout.intercept + layout.features
        old = np.append(np.arange(first), first + positions)
        new = np.setdiff1d(np.arange(layout.features), positions)
        families, at = layout.families[new], first + new

        def widened(matrix: Array, places: Indices, entries: Array) -> Array:
            wider = np.zeros((len(matrix) + len(new),) * 2)
            wider[np.ix_(places, places)], wider[at, at] = matrix, entries
            return wider

        matrix = widened(self.basis.matrix, old, self.level_units[families])
        for family, levels in layout.anchors.items():
            slopes = np.flatnonzero(layout.families == family)
            matrix[first + levels, first + slopes] = -self.origins[family] * self.level_units[family]
        centre, constants = np.zeros(layout.features + 1), np.full(layout.features, np.nan)
        centre[np.append(positions, -1)], constants[positions] = self.basis.centre, self.constants
        return replace(
            self,
            basis=Basis(centre, matrix, self.basis.target_sd),
            known=widened(self.known, np.append(old, size), 1 / self.level_sds[0, families]),
            spread=widened(self.spread, old, self.level_sds[1, families]),
            constants=constants,
        )

    def spread_of_coefficients(self) -> Array:
        """(1 + features, p): a root of the covariance between groups, in the columns' own units."""
        root = self.basis.matrix @ self.spread * self.basis.target_sd
        if not self.basis.intercept:
            return np.pad(root, [(1, 0), (0, 0)])
        root[0] -= self.basis.centre[:-1] @ root[1:]
        return root

    def sds_of_levels(self) -> Array:
        """(2, categorical terms): the SD of the common effects and of the groups about them, in own units."""
        sds = np.array([self.common_sds, self.level_sds[1]])
        return np.asarray((sds * self.level_units * self.basis.target_sd)[:, 1:])

    def widenings(
        self, noise_sds: Array, rows: Array, is_constant: Mask, count: int, random: np.random.Generator
    ) -> Array:
        """(count, groups): what multiplies the deviations of Thompson draws, for groups that have shown little noise.

        A rare event that has not happened, or only once, shows too low a mean and too little noise together. A bandit
        would then never try that arm again. So a group's noise is raised toward that of all groups. If its target has
        not varied, it has that noise and their spread, with tails that are heavy while few groups tell them.
        """
        if self.noise.dof == math.inf:
            return np.ones((count, len(rows)))
        is_tied = is_constant & (rows > 1)
        usual = np.sqrt(self.mean_square + self.line_variance * is_tied) * self.basis.target_sd
        rows = np.maximum(rows, 1.0)
        usual /= np.where(is_tied, 1.0, 1 + np.sqrt(2 / rows))  # two standard errors, if the noise is normal
        most = np.where(is_tied, np.inf, np.sqrt(1 + _RARE_EVENT_ROWS / rows))
        ratios = np.clip(usual / np.maximum(noise_sds, math.sqrt(LEAST_VARIANCE) * usual), 1.0, most)
        return np.asarray(ratios * student_scales(np.where(is_tied, 1 + max(self.varied, 1), np.inf), count, random))

    def for_newcomers(self) -> Population:
        """For groups that will never have a row. Their tails lie between the noise's and the spread's."""
        if self.noise.dof == math.inf:
            return self
        share = self.noise.variance / (self.noise.variance + self.line_variance)
        return replace(self, dof=1 / (share / self.noise.dof + (1 - share) / self.groups))

    @cached_property
    @serial_blas
    def _mean_and_root(self) -> tuple[Array, Array]:
        return mean_and_root(self.known)

    @cached_property
    @serial_blas
    def in_own_units(self) -> tuple[Array, Array, Array]:
        """The mean, a root of its covariance and the spread, for the height at the centre and the slopes."""
        mean, root, spread = (self.basis.matrix @ np.ascontiguousarray(a) for a in (*self._mean_and_root, self.spread))
        return mean, root, spread

    @cached_property
    @serial_blas
    def is_settled(self) -> bool:
        """Whether the mean is known so well, beside the spread, that no one group can have moved it."""
        return bool(np.linalg.norm(np.linalg.solve(self.spread, self._mean_and_root[1]), 2) ** 2 < _NEGLIGIBLE_SHARE)

    def _from_the_others(self, rows: Array, variances: Array) -> tuple[Array, Array]:
        """For each group, what all the others say of the mean: its estimate, and a root of its covariance."""
        mean, root = self._mean_and_root
        marginal = Marginal.of(rows, self.spread, variances)
        leverage = marginal.rows[:, :, :-1] @ root
        widening = triangles.invert(_what_is_left(leverage.swapaxes(1, 2) @ leverage))
        pull = np.einsum("bki,bk->bi", leverage, marginal.residuals(mean))
        roots = root @ widening
        return mean - np.einsum("bij,bj->bi", roots, np.einsum("bij,bi->bj", widening, pull)), roots

    def tuning(self, data: Summary, groups: Indices, families: Indices, forgetting: Forgetting) -> Tuning:
        """The priors for groups that have had no row since the population was learned.

        A group's prior is what the other groups predict for it, so that none of its rows counts twice.
        """
        count, basis, noise = len(groups), self.basis, self.noise
        variances = np.full(count, noise.variance)
        variances[data.rows > 0] = self.variances[groups[data.rows > 0]]
        rows, (mean, root) = basis.rows(data.factor), (one[None] for one in self._mean_and_root)
        if not self.is_settled:
            as_counted = basis.rows(aged(data, forgetting, self.now).factor) if forgetting.timed else rows
            mean, root = self._from_the_others(as_counted, variances)
        root = np.concatenate([root, np.broadcast_to(self.spread, root.shape)], axis=2)
        root = block_update(np.zeros((len(root), *self.spread.shape)), root.swapaxes(1, 2)).swapaxes(1, 2)

        # The engine finds the noise by dividing the misfit, so it is told by what.
        stated = noise.dof == math.inf
        own, made_up_misfit = Marginal.of(rows, root, variances), 0.0 if stated else noise.dof * noise.variance
        left = np.maximum(data.count - own.trace(), 0.0)
        misfit = made_up_misfit + variances * np.sum(own.residuals(mean) ** 2, axis=1)
        divisor = misfit / noise.of_groups(own.squares(mean), left)
        # Real noise has heavy tails, which a few rows usually understate. So they count as one row less.
        divisor /= 1 + 1 / np.maximum(noise.dof + left, 2.0)

        noise_sd = np.sqrt(variances)
        made_up = basis.made_up_rows(mean, root, noise_sd, made_up_misfit)
        level_scales = noise_sd[:, None] / (self.level_units * np.hypot(*self.level_sds))
        level_scales[:, NUMERIC] = np.inf
        scales = np.where(families == NUMERIC, 1.0, level_scales[:, families])
        unset = np.full(count, np.nan)
        return Tuning(
            noise_sd=noise_sd * basis.target_sd if stated else unset,
            scales=np.column_stack([np.ones(count), scales]),
            family_scales=level_scales,
            origins=np.tile(self.origins, (count, 1)),
            dof_cost=data.count - left - self.dof,
            noise_cost=data.count - divisor,
            constant=unset,
            due=unset,
            made_up=made_up.cells,
            made_up_dof=np.full(count, 0.0 if stated else noise.dof),
        )


def tuning_of_groups(
    populations: tuple[Population, ...], penalty: Penalty, data: Summary, groups: Indices, forgetting: Forgetting
) -> Tuning:
    """Of shape (groups, targets), from a stack in which each group's targets are neighbours."""
    layout = penalty.layout
    tuning = Tuning.blank(penalty, len(groups), layout.targets)
    for target, population in enumerate(populations):
        own = data[target :: layout.targets]
        for some in slices_of_stack(len(groups), own.width):
            found = population.tuning(own[some], groups[some], layout.families, forgetting)
            for mine, values in zip(tuning, found, strict=True):
                mine[some, target] = values
    return tuning
