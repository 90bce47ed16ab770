"""The batch formula by a route of its own: dense rows, NumPy's QR and a triangular solve.

It shares no update code with the rest of the library: only the readers, and the statement of the prior and of the
degrees of freedom that its tuning used.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from streamblr.inference.layout import NUMERIC
from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array
from streamblr.summaries.forgetting import Forgetting


def _triangle(rows: Array) -> Array:
    return np.asarray(np.linalg.qr(rows, mode="r"))


@dataclass
class Solution:
    """One regression's posterior, before any centring, and how far rounding error in the data could move it."""

    mean: Array  # (1 + features,)
    root: Array  # (1 + features, free coefficients): of the covariance, relative to the noise
    noise_sd: float
    dof: float
    residual: float  # the root of the least misfit
    sizes: Array  # (1 + features,): the norm of each column, with its prior
    condition: float  # of the columns scaled to a norm of 1, as they stand or about their means, whichever is worse


class Batch:
    """R from the QR of [1, [X, y] - origin], taken a slice of rows at a time."""

    def __init__(self, width: int, forgetting: Forgetting) -> None:
        self._r, self.origin = np.zeros((1 + width, 1 + width)), np.zeros(width)
        self.rows, self.count = 0, 0.0
        self._half_life, self._now = forgetting.half_life, -np.inf

    def add(self, values: Array, weights: Array, times: Array | None) -> None:
        """`values` is (rows, width). The origin follows the mean, so that an offset costs no digits."""
        times = self.rows + np.arange(len(values), dtype=float) if times is None else times
        now = max(self._now, times.max())
        keep, old = (0.5 ** ((now - then) / self._half_life) for then in (times, self._now if self.rows else now))
        earlier, weights = np.sqrt(old) * self._r, weights * keep
        origin = np.average(np.vstack([self.origin, values]), axis=0, weights=np.append(earlier[0, 0] ** 2, weights))
        earlier[0, 1:] += earlier[0, 0] * (self.origin - origin)
        rows = np.sqrt(weights)[:, None] * np.column_stack([np.ones(len(values)), values - origin])
        self._r, self.origin = _triangle(np.vstack([earlier, rows])), origin
        self.rows, self._now = self.rows + len(values), float(now)
        self.count = float(old * self.count + np.sum(keep))

    @property
    def weight(self) -> float:
        return float(self._r[0, 0] ** 2)

    @property
    def mean(self) -> Array:
        return np.asarray(self.origin + self._r[0, 1:] / self._r[0, 0])

    @property
    def cov(self) -> Array:
        """The columns' weighted covariances."""
        return self._r[1:, 1:].T @ self._r[1:, 1:] / self.weight

    @property
    def unshifted(self) -> Array:
        """R for [1, X, y] itself."""
        return np.asarray(self._r + np.outer(self._r[:, 0], np.append(0.0, self.origin)))

    def solve(self, posterior: Posterior, member: int) -> Solution:
        """Under the prior that `posterior` reports for one regression of its stack."""
        penalty, layout = posterior.penalty, posterior.penalty.layout
        p, target = 1 + layout.features, member % layout.targets
        # With an intercept, the first unknown is the line's height above the origin.
        data, origin = (self._r, self.origin) if layout.intercept else (self.unshifted, 0 * self.origin)
        prior, free = _prior_rows(posterior, member), _free_directions(posterior, member)
        rows = np.vstack([self.unshifted[:, :p], prior])
        basis, offset = free.copy(), np.zeros(p)
        basis[0] -= origin[: p - 1] @ free[1:]
        offset[0] = origin[p - 1 + target]
        left, right = prior @ basis, prior @ (penalty.means[target] - offset)
        if penalty.pooled:
            made_up = penalty.made_up_rows(posterior.tuning, member, origin[[*range(p - 1), p - 1 + target]])
            left, right = made_up[:, :p] @ free, made_up[:, p]
        a, b = np.vstack([data[:, :p] @ free, left]), np.concatenate([data[:, p + target], right])
        r = _triangle(np.column_stack([a, b]))
        mean = offset + basis @ scipy.linalg.solve_triangular(r[:-1, :-1], r[:-1, -1])
        inverse = scipy.linalg.solve_triangular(r[:-1, :-1], np.eye(len(r) - 1))
        root, sizes = basis @ inverse, np.linalg.norm(rows, axis=0)
        condition = max(
            np.linalg.norm(sizes @ np.abs(root)), np.linalg.norm(np.linalg.norm(a, axis=0) @ np.abs(inverse))
        )
        noise_sd, dof = self._noise(posterior, member, residual := abs(r[-1, -1]))
        return Solution(mean, root, noise_sd, dof, residual, sizes, float(condition))

    def _noise(self, posterior: Posterior, member: int, residual: float) -> tuple[float, float]:
        """The noise SD, and its degrees of freedom."""
        if posterior.gaussian:
            return posterior.tuning.noise_sd[member], np.inf
        spare = self.count - posterior.penalty.free[member % len(posterior.penalty.free)]
        dof, divisor = spare - posterior.tuning.dof_cost[member], spare - posterior.tuning.noise_cost[member]
        return (residual / np.sqrt(divisor) if min(dof, divisor) > 0 else np.inf), max(dof, 0.0)


def _prior_rows(posterior: Posterior, member: int) -> Array:
    """A root of the prior's precision, relative to the noise."""
    if posterior.penalty.pooled:
        return posterior.penalty.made_up_rows(
            posterior.tuning, member, np.zeros(1 + posterior.penalty.layout.features)
        )[:, :-1]
    root, tuning = posterior.penalty.root, posterior.tuning.each(lambda values: values[member, None])
    rows = tuning.scales[0][:, None] * (np.diag(root) if root.ndim == 1 else root)
    if posterior.penalty.anchors:
        posterior.penalty.write_rows(tuning, rows[None, 1:, 1:])
    return np.asarray(rows)


def _free_directions(posterior: Posterior, member: int) -> Array:
    """A basis for the coefficients that a regression has, within its constraints.

    Only the levels of one term are mixed, so that other columns keep their own scales.
    """
    penalty, shown = posterior.penalty, posterior.shown[member]
    basis = np.eye(len(shown))[:, shown]
    if not penalty.constrained:
        return basis
    constraints = np.pad(penalty.constraints[member % len(penalty.constraints)], [(0, 0), (1, 0)])[:, shown]
    families, bound = np.append(NUMERIC, penalty.layout.families)[shown], constraints.any(axis=0)
    terms = [bound & (families == family) for family in np.unique(families[bound])]
    mixed = [basis[:, own] @ scipy.linalg.null_space(constraints[:, own], 1e-8) for own in terms]
    return np.hstack([basis[:, ~bound], *mixed])
