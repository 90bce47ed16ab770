"""The posterior for a stack of b regressions, read off the factor of the data and the prior together.

With R that factor for [1, X, y] and sigma the noise, Sigma_N = sigma^2 (R_xx' R_xx)^-1 and mu_N = R_xx^-1 R_xy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from streamblr.errors import UndeterminedError
from streamblr.inference.centring import centred
from streamblr.inference.penalty import Penalty, Tuning, Unseen
from streamblr.inference.prediction import noise_draws
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask, times
from streamblr.linalg.cholesky import Cholesky
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.blocks import Block

_PANEL = 48


def _triangular_product(matrix: Array, dense: Array) -> Array:
    """matrix' dense, for an upper triangle with one more column. Panels skip most of the zeros."""
    product = np.empty((matrix.shape[1], dense.shape[1]))
    cuts = [*range(0, max(len(matrix) - _PANEL // 2, 1), _PANEL), matrix.shape[1]]
    for start, stop in pairwise(cuts):
        np.matmul(matrix[:stop, start:stop].T, dense[:stop], out=product[start:stop])
    return product


def _log_integral(dof: Array, misfit: Array) -> Array:
    """Of a Gaussian likelihood over log sigma^2."""
    gamma = np.array([math.lgamma(half) if half > 0 else math.nan for half in (dof / 2).tolist()])
    return np.asarray(gamma - dof / 2 * np.log(np.pi * misfit))


def _nothing_to_draw_from(name: str) -> UndeterminedError:
    return UndeterminedError(f"No row has had {name!r}, and a flat prior gives nothing to draw from.")


@dataclass(frozen=True, eq=False)
class Posterior:
    """Results have the stack as their first axis, and include the intercept's place."""

    penalty: Penalty
    tuning: Tuning
    factor: Cholesky  # of the data and the prior together
    rows: Array
    count: Array  # the rows, after forgetting
    log_weight: Array
    checked: bool = False  # already known to be determined

    @cached_property
    def shown(self) -> Mask:
        """(b, 1 + features): the coefficients that each regression has."""
        shown = np.empty((len(self.rows), 1 + self.penalty.layout.features), bool)
        shown[:, 0], shown[:, 1:] = self.penalty.layout.intercept, ~self.penalty.absent
        return shown

    @property
    def names(self) -> list[str]:
        return self.penalty.layout.names

    @property
    def constants(self) -> Array:
        """Each target's value if it has not varied, and otherwise NaN."""
        return self.tuning.constant

    @property
    def reported_dof(self) -> Any:
        """For one group."""
        return self.penalty.reported_dof(self.dof)

    @property
    def gaussian(self) -> bool:
        return self.penalty.prior.absolute or self.penalty.prior.noise_precision is not None

    @cached_property
    def dof(self) -> Array:
        """Student's degrees of freedom: the rows, less what the coefficients use. Infinite when Gaussian."""
        if self.gaussian:
            return np.full(self.factor.shape, np.inf)
        return np.asarray(np.maximum(self.count - (self.penalty.free + self.tuning.dof_cost), 0.0))

    @property
    def divisor(self) -> Array:
        """What the misfit is divided by to give the noise variance, where that is integrated out."""
        return np.asarray(self.count - (self.penalty.free + self.tuning.noise_cost))

    @property
    def _misfit(self) -> Array:
        """The least value of |y - Xw|^2 plus the penalty."""
        return self.factor.triangle[:, -1, -1] ** 2

    @cached_property
    def noise_sd(self) -> Array:
        if self.gaussian:
            return self.tuning.noise_sd
        variance = np.full(self.dof.shape, np.inf)
        np.divide(self._misfit, self.divisor, out=variance, where=(self.dof > 0) & (self.divisor > 0))
        return np.asarray(np.sqrt(variance))

    @cached_property
    @serial_blas
    def _inverse(self) -> Array:
        return triangles.invert(self.factor.triangle[:, :-1, :-1])

    @cached_property
    def _rounding(self) -> Array:
        """(b, features): the rounding error that each flat column may carry, from its values and the updates."""
        spread = np.sqrt(self.factor.squares(centred=True)[:, :-1])
        size = np.sqrt(self.factor.weight)[:, None] * np.abs(self.factor.mean[:, :-1]) if self.penalty.flat[0] else 0
        return np.asarray(self.penalty.flat[1:] * (2e-13 * spread + 4e-16 * size))

    @cached_property
    def _dependent(self) -> Mask:
        """(b, features): whether a column lies within rounding error of a combination of earlier ones."""
        with np.errstate(all="ignore"):
            noise = np.linalg.norm(self._rounding[:, :, None] * self._inverse, axis=1)
        return np.asarray(~(noise < 1) | (triangles.diagonal(self.factor.triangle)[:, :-1] == 0))

    @cached_property
    def determined(self) -> Mask:
        """False where flat coefficients have collinear columns, so that the other results mean nothing."""
        if self.checked or not self.penalty.flat[1:].any():
            return np.ones(self.factor.shape, bool)
        return np.asarray(~self._dependent.any(axis=1))

    def require_determined(self, member: int | None = None) -> Posterior:
        """For the whole stack, or one of its members."""
        if self.determined[b := int(self.determined.argmin()) if member is None else member]:
            return self
        rows, factor, layout = int(self.rows[b]), self.factor.triangle[b], self.penalty.layout
        remedy = "pool the levels by dropping fixed()" if layout.fixed else "use the default prior or a positive ridge"
        way_out = f"or {remedy}. The rows read so far are kept."
        if rows < (free := int(np.broadcast_to(self.penalty.free, self.rows.shape)[b])):
            raise UndeterminedError(
                f"{rows:,} rows cannot determine {free:,} coefficients under a flat prior. Add rows, {way_out}"
            )
        j = int(self._dependent[b].argmax())
        norms = np.linalg.norm(factor[:, : j + 1], axis=0)
        shares = np.abs(self._inverse[b, :j, :j] @ factor[:j, j]) * norms[:j]
        involved = [*np.flatnonzero(shares > 1e-6 * norms[j] + 1e3 * self._rounding[b, j]), j]
        terms = [repr(term) for term in dict.fromkeys(layout.terms[1 + i] for i in involved)]
        cause = f"{' and '.join(terms)} are collinear" if len(terms) > 1 else f"{terms[0]} does not vary"
        raise UndeterminedError(
            f"{cause}, so a flat prior leaves the coefficients undetermined. Leave {terms[-1]} out, {way_out}"
        )

    def _coefficients(self, slopes: Array, level: Array) -> Array:
        """(b, 1 + features, m) from m sets of slopes and the line's level at the mean of the features."""
        intercept = level - np.einsum("bj,bjm->bm", self.factor.mean[:, :-1], slopes)
        return np.concatenate([intercept[:, None], slopes], axis=1)

    @cached_property
    @serial_blas
    def uncentred_mean(self) -> Array:
        """mu_N, which is also the MAP estimate. Predictions use this, since an unseen level's effect is 0 here."""
        factor = self.factor.triangle
        slopes = triangles.solve(factor[:, :-1, :-1], factor[:, :-1, -1:])
        return self._coefficients(slopes, self.factor.mean[:, -1:])[:, :, 0]

    @serial_blas
    def centred(self, values: Array) -> Array:
        """Sets of coefficients, (b, 1 + features, m), as users read them: see `centring`."""
        return centred(values, self.penalty.layout.centred, self.shown)

    @cached_property
    def mean(self) -> Array:
        return self.centred(self.uncentred_mean[:, :, None])[:, :, 0]

    @cached_property
    def _constraint_covariance(self) -> tuple[Array, Array]:
        """C R^-1 for the constraints C, and its product with its transpose, with 1 for each constraint not in use."""
        across = self.penalty.constraints @ self._inverse
        covariance = across @ across.transpose(0, 2, 1)
        triangles.diagonal(covariance)[...] += ~self.penalty.constraints.any(axis=2)
        return across, covariance

    def _constrained(self, slopes: Array) -> Array:
        """Deviations of the slopes, (b, features, m), given that the constraints hold exactly."""
        if not self.penalty.constrained:
            return slopes
        across, covariance = self._constraint_covariance
        pull = np.linalg.solve(covariance, self.penalty.constraints @ slopes)
        return np.asarray(slopes - self._inverse @ (across.transpose(0, 2, 1) @ pull))

    @cached_property
    def level_variance(self) -> Array:
        """The variance of the line at the mean of the features, relative to the noise."""
        with np.errstate(divide="ignore"):
            return 1.0 / self.factor.weight

    @cached_property
    @serial_blas
    def slope_root(self) -> Array:
        """(b, 1 + features, features): a root of the covariance that the slopes cause."""
        return self.centred(self._coefficients(self._constrained(self._inverse), np.zeros(1)))

    @cached_property
    @serial_blas
    def cov(self) -> Array:
        """Sigma_N, or the Student-t scale matrix."""
        cov = self.slope_root @ self.slope_root.transpose(0, 2, 1)
        cov[:, 0, 0] += self.level_variance
        return times(self.noise_sd[:, None, None] ** 2, cov)

    @cached_property
    def se(self) -> Array:
        variance = np.einsum("bij,bij->bi", self.slope_root, self.slope_root)
        variance[:, 0] += self.level_variance
        return times(self.noise_sd[:, None], np.sqrt(variance))

    @cached_property
    @serial_blas
    def log_evidence(self) -> Array:
        """log p(y), with density 1 for a flat coefficient and, where it is integrated out, for log sigma^2."""
        penalty, dof = self.penalty, self.count - self.penalty.free
        proper, pivots = penalty.pivots > 0, penalty.pivots * self.tuning.scales
        if penalty.pooled:
            prior = penalty.factor(self.tuning, None)
            pivots = np.column_stack([np.sqrt(prior.weight), triangles.diagonal(prior.triangle)[:, :-1]])
            made_up_misfit = prior.triangle[:, -1, -1] ** 2
        with np.errstate(all="ignore"):
            value = np.log(pivots[:, proper]).sum(axis=1)
            value -= np.log(triangles.diagonal(self.factor.triangle)[:, :-1]).sum(axis=1)
            value += self.log_weight / 2
            if penalty.layout.intercept:
                value -= np.log(self.factor.weight) / 2
            if penalty.constrained:  # the size of the constraint rows is arbitrary, and must not count
                value -= np.linalg.slogdet(self._constraint_covariance[1])[1] / 2
            if self.gaussian:
                variance = self.noise_sd**2
                value -= (dof * np.log(2 * np.pi * variance) + self._misfit / variance) / 2
            else:
                value += _log_integral(dof + self.tuning.made_up_dof, self._misfit)
                if penalty.pooled:
                    value -= _log_integral(self.tuning.made_up_dof, made_up_misfit)
        return np.where(np.isnan(self.tuning.constant), value, np.nan)

    @cached_property
    def strengths(self) -> Array:
        """(b, 1 + features): the diagonal of the prior precision, in units of the noise precision."""
        if self.penalty.pooled:
            prior = self.penalty.factor(self.tuning, None)
            slopes = prior.squares(centred=not self.penalty.layout.intercept)[:, :-1]
            return np.column_stack([prior.weight, slopes])
        root = self.penalty.root
        return np.asarray((root**2 if root.ndim == 1 else (root**2).sum(axis=0)) * self.tuning.scales**2)

    def draw_noise(self, count: int, random: np.random.Generator) -> Array:
        """(b, count) draws of sigma."""
        known = np.isfinite(self.level_variance)
        spare = np.where(known, self.count - self.penalty.free, 0.0)
        return noise_draws(np.where(known, self.noise_sd, np.inf), self.dof, self.constants, spare, count, random)

    def sample(self, count: int, random: np.random.Generator) -> Array:
        """(b, 1 + features, count) draws of the coefficients as users read them."""
        return self.centred(self.draw(self.draw_noise(count, random), random))

    @serial_blas
    def draw(self, noise: Array, random: np.random.Generator) -> Array:
        """(b, 1 + features, count) draws of the uncentred coefficients, one for each draw of the `noise`."""
        normal = random.standard_normal((len(noise), self.factor.width, noise.shape[1])) * noise[:, None]
        slopes = self._constrained(triangles.solve(self.factor.triangle[:, :-1, :-1], normal[:, 1:]))
        level = normal[:, 0] * np.sqrt(self.level_variance)[:, None]
        return self.uncentred_mean[:, :, None] + self._coefficients(slopes, level)

    @serial_blas
    def draw_lines(self, rows: Array, unseen: Sequence[Unseen], count: int, random: np.random.Generator) -> Array:
        """(b, count, rows): Thompson draws of the mean, jointly at (rows, features) and at any `unseen` columns."""
        if (lacking := np.flatnonzero(self.penalty.unknowable[0] & rows.any(axis=0))).size:
            raise _nothing_to_draw_from(self.penalty.layout.names[1 + lacking[0]])
        noise = self.draw_noise(count, random)
        coefficients = self.draw(noise, random).transpose(0, 2, 1)
        lines = coefficients[:, :, :1] + coefficients[:, :, 1:] @ rows.T
        for column in unseen:
            shift, sd = self.penalty.effect_of(column, self.tuning, np.arange(len(noise))[:, None])
            if not np.isfinite(sd).all():
                raise _nothing_to_draw_from(column.name)
            lines += shift + sd[:, None] * (noise * random.standard_normal(noise.shape))[:, :, None]
        return np.asarray(lines)

    @serial_blas
    def line(self, block: Block, member: int | Indices) -> tuple[Array, Array]:
        """The line's mean at each row of features, and its variance relative to the noise.

        `member` picks one regression of the stack, or one for each row. The block's values are overwritten.
        """
        centre, inverse, slopes = self.factor.centre[:, :, :-1], self._inverse, self.uncentred_mean[:, 1:]
        if not isinstance(member, int):
            centred = block.columns().T - centre[member, 0] - centre[member, 1]
            whitened = np.einsum("ni,nij->nj", centred, inverse[member]).T
            fitted = np.einsum("ni,ni->n", centred, slopes[member])
        else:
            (mean, error), matrix = centre[member], np.column_stack([inverse[member], slopes[member]])
            if block.order is not None:
                back = np.argsort(block.order)
                mean, error, matrix = mean[back], error[back], matrix[back]
            dense, first = block.values[1:], block.width - len(block.values) + 1
            dense -= mean[first:, None]
            product = matrix[first:].T @ dense if block.sparse else _triangular_product(matrix, dense)
            product -= (error @ matrix + mean[:first] @ matrix[:first])[:, None]
            for term in block.sparse:
                product += term.times(matrix[: term.size]).T
                matrix = matrix[term.size :]
            whitened, fitted = product[:-1], product[-1]
        variance = np.einsum("jn,jn->n", whitened, whitened) + self.level_variance[member]
        return fitted + self.factor.mean[member, -1], variance

    @cached_property
    def fixed_averages(self) -> Array:
        """(b, 1 + categorical terms): for each fixed term, the average of its levels' uncentred effects.

        An unseen level has no prior to be predicted from, so it is taken for the average level.
        """
        layout = self.penalty.layout
        averages = np.zeros((len(self.rows), 1 + len(layout.categorical)))
        for family in layout.fixed:
            levels = self.shown & np.append(False, layout.families == family)
            averages[:, family] = self.uncentred_mean.sum(axis=1, where=levels) / np.maximum(levels.sum(axis=1), 1)
        return averages

    def effect_of(self, column: Unseen, member: int | Indices) -> tuple[Array, Array]:
        """What a column that has no coefficient adds to the line: a mean, and an SD relative to the noise."""
        shift, sd = self.penalty.effect_of(column, self.tuning, member)
        if column.family in self.penalty.layout.fixed:
            shift = np.where(np.isinf(sd), self.fixed_averages[member, column.family] * column.value, shift)
        return shift, sd

    def add_unseen(self, mean: Array, variance: Array, rows: Indices, column: Unseen, member: int | Indices) -> None:
        """Add to some `rows` of what `line` gave the effect of a column that has no coefficient."""
        shift, sd = self.effect_of(column, member if isinstance(member, int) else member[rows])
        mean[rows] += shift
        variance[rows] += sd**2

    def errors(self, variance: Array, member: int | Indices) -> tuple[Array, Array]:
        """The standard errors of a new observation and of the line, from the line's relative `variance`."""
        noise_sd = np.asarray(self.noise_sd[member])
        return noise_sd * np.sqrt(1.0 + variance), times(noise_sd, np.sqrt(variance))
