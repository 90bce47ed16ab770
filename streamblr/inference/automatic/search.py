"""Newton's method on the evidence, for a stack of b regressions.

The unknowns are logarithms, and each is at an optimum where MacKay's fixed-point equation holds, so the method is
applied to the log of that equation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update

# Keeps logarithms and quotients finite.
TINY = 1e-300
# The step that ends a search. Convergence is quadratic, so it leaves an error of about its square.
_LAST_STEP = 1e-4

# The log evidence up to a constant, the log fixed-point residuals and their Jacobian, for some of the stack.
Objective = Callable[[Indices, Array], tuple[Array, Array, Array]]


def with_prior(factor: Array, root: Array) -> Array:
    """The factor of [X, y], (b, q + 1, q + 1), with the rows of a prior whose root is (b, q) or (b, q, q)."""
    rows = np.zeros(factor.shape)
    (triangles.diagonal(rows[:, :-1, :-1]) if root.ndim == 2 else rows[:, :-1, :-1])[...] = root
    return block_update(factor, rows, triangular=True)


class Fit(NamedTuple):
    """A penalised fit of q coefficients w. With A = X'X + root'root, M is root A^-1 root' and v is root w."""

    log_det: Array  # (b,): half of log |A|
    misfit: Array  # (b,): the residual sum of squares and the penalty |v|^2 together
    v: Array  # (b, q)
    spread: Array  # (b, q, q): a root of M

    @classmethod
    def of(cls, factor: Array, root: Array) -> Fit:
        joint = with_prior(factor, root)
        inverse = triangles.invert(joint[:, :-1, :-1])
        spread = root[:, :, None] * inverse if root.ndim == 2 else root @ inverse
        log_det = np.log(np.maximum(triangles.diagonal(joint)[:, :-1], TINY)).sum(axis=1)
        misfit = np.maximum(joint[:, -1, -1] ** 2, TINY)
        return cls(log_det, misfit, np.einsum("bij,bj->bi", spread, joint[:, :-1, -1]), spread)

    def prior_shares(self) -> Array:
        """(b, q): the diagonal of M, which is how much of each coefficient the prior decides, from 0 to 1."""
        return np.asarray(np.einsum("bij,bij->bi", self.spread, self.spread))

    def by_set(self, sets: Array) -> SetSums:
        """`sets` is (q, m), and marks each set's members."""
        m, v = self.spread @ self.spread.transpose(0, 2, 1), self.v[:, :, None] * sets
        pulls = v.transpose(0, 2, 1) @ m @ v
        return SetSums(self.v**2 @ sets, triangles.diagonal(m) @ sets, sets.T @ (m * m) @ sets, pulls)


class SetSums(NamedTuple):
    """A `Fit` seen through m sets of coefficients."""

    penalties: Array  # (b, m): |v|^2
    traces: Array  # (b, m): the trace of M
    overlaps: Array  # (b, m, m): sums of the squares of M
    pulls: Array  # (b, m, m): v'Mv


def misfit_term(misfit: Array, dof: Array, noise_sd: Array | None) -> Array:
    """What the misfit takes from twice the log evidence, with the noise stated or else integrated out."""
    return np.asarray(dof * np.log(misfit) if noise_sd is None else misfit / noise_sd**2)


def _newton_step(residual: Array, jacobian: Array) -> Array:
    """Newton's step, or MacKay's own where Newton's would lead downhill."""
    matrix = -jacobian
    pivots = triangles.diagonal(matrix)
    pivots[...] = np.maximum(pivots, 0.02) + 1e-7  # two terms with the same columns would make it singular
    try:
        step = residual / pivots if pivots.shape[1] == 1 else np.linalg.solve(matrix, residual[..., None])[..., 0]
    except np.linalg.LinAlgError:
        return residual
    uphill = ((step * residual).sum(axis=1) > 0) & np.isfinite(step).all(axis=1)
    limit = np.abs(residual) + 2.0
    return np.where(uphill[:, None], np.clip(step, -limit, limit), residual)


def maximise(objective: Objective, start: Array, low: Array, high: Array) -> tuple[Array, Array]:
    """The maximum nearest to `start` within the bounds, all (b, m), and the objective's value there."""
    trial, best, values = start.copy(), start.copy(), np.full(len(start), -np.inf)
    active = np.flatnonzero((low < high).any(axis=1))
    for _ in range(100):
        if not len(active):
            break
        at, floor, cap = trial[active], low[active], high[active]
        value, residual, jacobian = objective(active, at)
        free = ~(((at <= floor) & (residual <= 0)) | ((at >= cap) & (residual >= 0)))
        jacobian = np.where(free[:, :, None] & free[:, None, :], jacobian, -np.eye(at.shape[1]))
        ahead = np.clip(at + _newton_step(np.where(free, residual, 0.0), jacobian), floor, cap)
        better = value >= values[active] - 1e-7 - 1e-10 * np.abs(value)
        trial[active] = np.where(better[:, None], ahead, (at + best[active]) / 2)
        best[active[better]], values[active[better]] = at[better], value[better]
        active = active[np.abs(trial[active] - at).max(axis=1) > _LAST_STEP]
    return trial, values
