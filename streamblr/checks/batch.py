"""The batch formula by a route of its own: dense rows, NumPy's QR and a triangular solve.

It shares the readers and the statement of the prior with the rest of the library, and no update code.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from streamblr.inference.posterior import Posterior
from streamblr.linalg.arrays import Array
from streamblr.summaries.forgetting import Forgetting


def _triangle(rows: Array) -> Array:
    return np.asarray(np.linalg.qr(rows, mode="r"))


@dataclass
class Solution:
    """The slacks are first-order bounds on what one rounding error in the data does: absolute, and relative."""

    mean: Array
    se: Array
    mean_slack: Array
    se_slack: float


class Batch:
    """R from the QR of [1, X, y] less its first row, a slice of rows at a time."""

    def __init__(self, width: int, forgetting: Forgetting) -> None:
        self._forgetting, self._origin = forgetting, np.zeros(width)
        self._r, self._now = np.zeros((1 + width, 1 + width)), -np.inf
        self.rows, self._count = 0, 0.0

    def add(self, values: Array, weights: Array, times: Array | None) -> None:
        """`values` is (rows, width)."""
        if not self.rows:
            self._origin = values[0].copy()
        times = self.rows + np.arange(len(values), dtype=float) if times is None else times
        now = max(self._now, times.max())
        keep, old = (
            0.5 ** ((now - then) / self._forgetting.half_life) for then in (times, self._now if self.rows else now)
        )
        rows = np.sqrt(weights * keep)[:, None] * np.column_stack([np.ones(len(values)), values - self._origin])
        self._r = _triangle(np.vstack([np.sqrt(old) * self._r, rows]))
        self.rows, self._now = self.rows + len(values), float(now)
        self._count = float(old * self._count + np.sum(keep))

    def solve(self, posterior: Posterior, member: int) -> Solution:
        """Under the prior that `posterior` reports for one regression of its stack."""
        penalty, layout = posterior.penalty, posterior.penalty.layout
        p, target, shown = 1 + layout.features, member % layout.targets, posterior.shown[member]
        data = self._r + np.outer(self._r[:, 0], np.append(0.0, self._origin))
        root = posterior.tuning.scales[member][:, None] * (
            np.diag(penalty.root) if penalty.root.ndim == 1 else penalty.root
        )
        a = np.vstack([data[:, :p], root])[:, shown]
        b = np.concatenate([data[:, p + target], root @ penalty.means[target]])
        basis = np.eye(a.shape[1])
        if penalty.constrained:  # only the levels are mixed, so that other columns keep their own scales
            constraints = np.pad(penalty.constraints[member % len(penalty.constraints)], [(0, 0), (1, 0)])[:, shown]
            bound = constraints.any(axis=0)
            basis = np.hstack([basis[:, ~bound], basis[:, bound] @ scipy.linalg.null_space(constraints[:, bound])])
        r = _triangle(np.column_stack([a @ basis, b]))
        inverse = scipy.linalg.solve_triangular(r[:-1, :-1], np.eye(len(r) - 1))
        sigma = posterior.tuning.noise_sd[member]
        if np.isnan(sigma):
            dof = self._count - penalty.free[member % len(penalty.free)]
            sigma = abs(r[-1, -1]) / np.sqrt(dof) if dof > 0 else np.inf
        mean = basis @ scipy.linalg.solve_triangular(r[:-1, :-1], r[:-1, -1])
        spread = np.linalg.norm(basis @ inverse, axis=1)
        sizes = np.linalg.norm(r, axis=0)
        condition = np.linalg.norm(sizes[:-1, None] * inverse)
        reach = sizes[-1] + np.abs(basis.T @ mean) @ sizes[:-1]
        with np.errstate(all="ignore"):
            se_slack = condition + reach / abs(r[-1, -1])
            return Solution(
                mean, np.where(spread > 0, sigma * spread, 0), spread * (reach + condition * abs(r[-1, -1])), se_slack
            )
