"""The posterior for a stack of b regressions, read off the factor of the data and the prior together.

With R that factor for [1, X, y] and sigma the noise, Sigma_N = sigma^2 (R_xx' R_xx)^-1 and mu_N = R_xx^-1 R_xy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from streamblr.errors import UndeterminedError
from streamblr.inference import evidence
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.runtime.threads import serial_blas
from streamblr.summaries.blocks import Block
from streamblr.summaries.dense import LOG_WEIGHT, Summary
from streamblr.summaries.forgetting import FADED, LIFETIME

_PANEL = 48


def times(a: Array, b: Array) -> Array:
    """a * b, where zero times infinity is zero."""
    if np.isfinite(a).all() and np.isfinite(b).all():
        return a * b
    with np.errstate(invalid="ignore"):
        return np.where((a == 0) | (b == 0), 0.0, a * b)


def _triangular_product(matrix: Array, dense: Array) -> Array:
    """matrix' dense, for an upper triangle with one more column. Panels skip most of the zeros."""
    product = np.empty((matrix.shape[1], dense.shape[1]))
    cuts = [*range(0, max(len(matrix) - _PANEL // 2, 1), _PANEL), matrix.shape[1]]
    for start, stop in pairwise(cuts):
        np.matmul(matrix[:stop, start:stop].T, dense[:stop], out=product[start:stop])
    return product


@dataclass(frozen=True, eq=False)
class Posterior:
    """Results have the stack as their first axis, and include the intercept's place."""

    penalty: Penalty
    tuning: Tuning
    joint: Summary
    checked: bool = False  # already known to be determined

    @classmethod
    @serial_blas
    def fit(cls, penalty: Penalty, views: Summary, tuning: Tuning | None = None) -> Posterior:
        """From summaries of shape (groups, views). Each group's targets are neighbours in the stack."""
        data = views[:, FADED].per_target(penalty.layout.targets)
        if tuning is None:
            lifetime = views[:, LIFETIME].per_target(penalty.layout.targets) if views.shape[1] > 1 else data
            tuning = evidence.tune(penalty, data, lifetime)
        return cls(penalty, tuning, data.merged(penalty.as_rows(tuning, data)))

    @property
    def gaussian(self) -> bool:
        return self.penalty.prior.absolute or self.penalty.prior.noise_precision is not None

    @cached_property
    def dof(self) -> Array:
        """Student's degrees of freedom: the rows, less the flat coefficients. Infinite when Gaussian."""
        return np.full(self.joint.shape, np.inf) if self.gaussian else np.maximum(self.joint.count, 0.0)

    @property
    def _misfit(self) -> Array:
        """The least value of |y - Xw|^2 plus the penalty."""
        return self.joint.factor[:, -1, -1] ** 2

    @cached_property
    def noise_sd(self) -> Array:
        if self.gaussian:
            return self.tuning.noise_sd
        variance = np.full(self.dof.shape, np.inf)
        np.divide(self._misfit, self.dof, out=variance, where=self.dof > 0)
        return np.asarray(np.sqrt(variance))

    @cached_property
    @serial_blas
    def _inverse(self) -> Array:
        return triangles.invert(self.joint.factor[:, :-1, :-1])

    @cached_property
    def _rounding(self) -> Array:
        """(b, features): the rounding error that each flat column may carry, from its values and the updates."""
        spread = np.sqrt(self.joint.squares(centred=True)[:, :-1])
        size = np.sqrt(self.joint.weight)[:, None] * np.abs(self.joint.mean[:, :-1]) if self.penalty.flat[0] else 0
        return np.asarray(self.penalty.flat[1:] * (2e-13 * spread + 4e-16 * size))

    @cached_property
    def _dependent(self) -> Mask:
        """(b, features): whether a column lies within rounding error of a combination of earlier ones."""
        with np.errstate(all="ignore"):
            noise = np.linalg.norm(self._rounding[:, :, None] * self._inverse, axis=1)
        return np.asarray(~(noise < 1) | (triangles.diagonal(self.joint.factor)[:, :-1] == 0))

    @cached_property
    def determined(self) -> Mask:
        """False where flat coefficients have collinear columns, so that the other results mean nothing."""
        if self.checked or not self.penalty.flat[1:].any():
            return np.ones(self.joint.shape, bool)
        return np.asarray(~self._dependent.any(axis=1))

    def require_determined(self) -> Posterior:
        if self.determined.all():
            return self
        b = int(self.determined.argmin())
        rows, factor, layout = int(self.joint.rows[b]), self.joint.factor[b], self.penalty.layout
        way_out = "or use the default prior or a positive ridge. The rows read so far are kept."
        if rows < self.penalty.free:
            raise UndeterminedError(
                f"{rows:,} rows cannot determine {self.penalty.free:,} coefficients under a flat prior. "
                f"Add rows, {way_out}"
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
        intercept = level - np.einsum("bj,bjm->bm", self.joint.mean[:, :-1], slopes)
        return np.concatenate([intercept[:, None], slopes], axis=1)

    @cached_property
    @serial_blas
    def mean(self) -> Array:
        """mu_N, which is also the MAP estimate."""
        factor = self.joint.factor
        slopes = triangles.solve(factor[:, :-1, :-1], factor[:, :-1, -1:])
        return self._coefficients(slopes, self.joint.mean[:, -1:])[:, :, 0]

    def _constrained(self, slopes: Array) -> Array:
        """Deviations of the slopes, (b, features, m), given that the constraints hold exactly."""
        constraints = self.penalty.constraints
        if not len(constraints):
            return slopes
        across = constraints @ self._inverse
        pull = np.linalg.solve(across @ across.transpose(0, 2, 1), constraints @ slopes)
        return np.asarray(slopes - self._inverse @ (across.transpose(0, 2, 1) @ pull))

    @cached_property
    def level_variance(self) -> Array:
        """The variance of the line at the mean of the features, relative to the noise."""
        with np.errstate(divide="ignore"):
            return 1.0 / self.joint.weight

    @cached_property
    def slope_root(self) -> Array:
        """(b, 1 + features, features): a root of the covariance that the slopes cause."""
        return self._coefficients(self._constrained(self._inverse), np.zeros(1))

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
    def log_evidence(self) -> Array:
        """log p(y), with density 1 for a flat coefficient and, where it is integrated out, for log sigma^2."""
        penalty, dof = self.penalty, self.joint.count
        proper = penalty.pivots > 0
        with np.errstate(all="ignore"):
            value = np.log(penalty.pivots[proper] * self.tuning.scales[:, proper]).sum(axis=1)
            value -= np.log(triangles.diagonal(self.joint.factor)[:, :-1]).sum(axis=1)
            value += self.joint.cells[:, LOG_WEIGHT] / 2
            if penalty.layout.intercept:
                value -= np.log(self.joint.weight) / 2
            if len(penalty.constraints):  # the size of the constraint rows is arbitrary, and must not count
                across = penalty.constraints @ self._inverse
                value -= np.linalg.slogdet(across @ across.transpose(0, 2, 1))[1] / 2
            if self.gaussian:
                variance = self.noise_sd**2
                value -= (dof * np.log(2 * np.pi * variance) + self._misfit / variance) / 2
            else:
                gamma = np.array([math.lgamma(half) if half > 0 else math.nan for half in dof / 2])
                value += gamma - dof / 2 * np.log(np.pi * self._misfit)
        return np.asarray(value)

    @property
    def strengths(self) -> Array:
        """(b, 1 + features): the diagonal of the prior precision, in units of the noise precision."""
        root = self.penalty.root
        return np.asarray((root**2 if root.ndim == 1 else (root**2).sum(axis=0)) * self.tuning.scales**2)

    def draw_noise(self, count: int, random: np.random.Generator) -> Array:
        """(b, count) draws of sigma."""
        if not np.isfinite(self.noise_sd + self.level_variance).all():
            raise UndeterminedError(
                "There are too few rows to draw from: this prior learns its scale from the data. "
                "Add rows, or state prior_precision and noise_precision."
            )
        if self.gaussian:
            return self.noise_sd[:, None] * np.ones(count)
        dof = self.dof[:, None]
        return np.asarray(self.noise_sd[:, None] * np.sqrt(dof / random.chisquare(dof, (len(dof), count))))

    @serial_blas
    def draw(self, noise: Array, random: np.random.Generator) -> Array:
        """(b, 1 + features, count) coefficient draws, one for each draw of the `noise`."""
        normal = random.standard_normal((len(noise), self.joint.width, noise.shape[1])) * noise[:, None]
        slopes = self._constrained(triangles.solve(self.joint.factor[:, :-1, :-1], normal[:, 1:]))
        level = normal[:, 0] * np.sqrt(self.level_variance)[:, None]
        return self.mean[:, :, None] + self._coefficients(slopes, level)

    def line(self, block: Block, member: int | Indices) -> tuple[Array, Array]:
        """The line's mean at each row of features, and its variance relative to the noise.

        `member` picks one regression of the stack, or one for each row. The block's values are overwritten.
        """
        centre, inverse, slopes = self.joint.centre[:, :, :-1], self._inverse, self.mean[:, 1:]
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
        return fitted + self.joint.mean[member, -1], variance

    def errors(self, variance: Array, member: int | Indices) -> tuple[Array, Array]:
        """The standard errors of a new observation and of the line, from the line's relative `variance`."""
        noise_sd = np.asarray(self.noise_sd[member])
        return noise_sd * np.sqrt(1.0 + variance), times(noise_sd, np.sqrt(variance))
