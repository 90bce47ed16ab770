"""A step of the search for the variances: the least of a quadratic model of the deviance, among valid covariances.

The deviance is -2 times the log evidence. A step takes a component's covariance from T T' to T (I + change) T'.
The gradient needs only the posterior's diagonal blocks. From afar the curvature is Fisher's information from those
blocks, which makes one step exact for a balanced design. Near the optimum it is the observed one, which takes a solve.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from streamblr.inference.mixed.components import Component
from streamblr.inference.mixed.tuning import Folded
from streamblr.linalg.arrays import Array

# Keeps a direction that no row bears on from wandering.
_DAMPING = 1e-5
# A hyperprior keeps a variance from zero, and would bring it back from there only slowly.
_MOST_SHRINKING = 0.1
_MOST_PROJECTIONS = 2_000


def _symmetric_basis(size: int) -> Array:
    """(size (size + 1) / 2, size, size), orthonormal."""
    rows, columns = np.tril_indices(size)
    basis = np.zeros((len(rows), size, size))
    basis[np.arange(len(rows)), rows, columns] = np.where(rows == columns, 0.5, 0.5**0.5)
    return basis + basis.transpose(0, 2, 1)


class Local:
    """One component at the present point, in coordinates in which its curvature is about the identity.

    `shape` is its root T, whose columns are orthogonal.
    """

    def __init__(self, folded: Folded, component: Component, shape: Array) -> None:
        self.component, own, variances = component, component.columns, (shape**2).sum(axis=0)
        self.effects, identity = folded.effects[component.key][own], np.eye(len(own))
        # For each level, the share of its u that the rows determine.
        shares = identity[:, :, None] - folded.covariances[component.key][np.ix_(own, own)]
        self.determined, self.spread = shares.sum(axis=2), np.dot(self.effects, self.effects.T)
        shares += np.diag(_DAMPING * variances / (1 + variances))[:, :, None]
        self._shares = shares.reshape(len(own) ** 2, -1)
        metric = shares.sum(axis=2) / np.sqrt(shares.shape[2]) + np.sqrt(component.caution) * identity
        scale = np.sqrt(np.abs(metric.diagonal()))
        sizes, axes = np.linalg.eigh(metric / np.outer(scale, scale))
        roots, self._basis = np.sqrt(np.maximum(sizes, 1e-8)), _symmetric_basis(len(own))
        whiten, unwhiten = axes / roots / scale[:, None], axes * roots * scale[:, None]
        self.changes = whiten @ self._basis @ whiten.T  # for each coordinate
        lowest = np.maximum(component.least / variances, _MOST_SHRINKING if component.caution else 0.0)
        self._lowest = unwhiten.T * (lowest - 1) @ unwhiten
        self._highest = float((component.most / variances[0] - 1) * unwhiten[0, 0] ** 2) if len(own) == 1 else np.inf
        pull = component.caution * (variances - component.centre) / (variances + component.centre)
        self.gradient = self.along(self.determined - folded.precision * self.spread + np.diag(pull))
        self.caution = component.caution * np.outer(self.along(identity), self.along(identity))
        self.fisher = self._with_shares(self._shares)
        self.size = float(np.vdot(shares, shares)) + component.caution  # the curvature along a change of I

    def along(self, matrix: Array) -> Array:
        return np.tensordot(self.changes, matrix, 2)

    def _with_shares(self, others: Array) -> Array:
        """For each two changes A and B, the sum over levels of trace(A shares B other)."""
        products = np.dot(self._shares, others.T).reshape(self.changes.shape[1:] * 2)
        return np.tensordot(np.tensordot(self.changes, products, ([2, 1], [0, 3])), self.changes, ([1, 2], [1, 2]))

    def surprise(self, precision: float, step: Array) -> Array:
        """What the curvature at the end of a step has over the average information here, level by level."""
        shares = self._shares.reshape(*self.changes.shape[1:], -1)
        expected = np.einsum("ijl,jkl->ikl", shares, np.tensordot(np.tensordot(step, self.changes, 1), shares, 1))
        squares = precision * self.effects[:, None] * self.effects - 2 * expected
        return np.asarray(self._with_shares(squares.reshape(self._shares.shape)) - self.fisher)

    def nearest_valid(self, step: Array) -> Array:
        if len(step) == 1:
            return np.clip(step, self._lowest[0], self._highest)
        sizes, axes = np.linalg.eigh(np.tensordot(step, self._basis, 1) - self._lowest)
        return np.asarray(step - np.tensordot(self._basis, axes * np.minimum(sizes, 0.0) @ axes.T, 2))

    def length(self, step: Array) -> float:
        """Its square, in standard errors."""
        return float(step @ (self.fisher + self.caution) @ step)


class Quadratic:
    """The model for all the components. A step holds an array for each."""

    def __init__(self, folded: Folded, parts: Sequence[Local]) -> None:
        self._folded, self.parts = folded, parts
        self._cuts = np.cumsum([len(part.gradient) for part in parts])[:-1]
        self._gradient = np.concatenate([part.gradient for part in parts])
        self._caution = scipy.linalg.block_diag(*(part.caution for part in parts))
        self._fisher = scipy.linalg.block_diag(*(part.fisher for part in parts)) + self._caution

    def scoring_step(self) -> list[Array]:
        if self._folded.gaussian:
            return self._least(self._fisher, 1.0)
        traces = np.concatenate([part.along(part.determined) for part in self.parts])  # the noise moves too
        return self._least(self._fisher - np.outer(traces, traces) / self._folded.spare, 0.2)

    def newton_step(self, scoring: list[Array]) -> list[Array]:
        folded, factor = self._folded, self._folded.factor
        moves = factor.zeros(len(self._gradient))
        views = folded.problem.crossing.by_key(moves)
        for part, rows in zip(self.parts, np.split(np.arange(len(self._gradient)), self._cuts), strict=True):
            views[part.component.key][rows[:, None], part.component.columns] = part.changes @ part.effects
        whitened = factor.whiten(moves)
        information = moves.products(moves) - whitened.products(whitened)
        if not folded.gaussian:
            pulls = moves.products(factor.mean)
            information -= pulls @ pulls.T / factor.misfit
        surprises = scipy.linalg.block_diag(
            *(part.surprise(folded.precision, own) for part, own in zip(self.parts, scoring, strict=True))
        )
        return self._least(folded.precision * information + surprises + self._caution, 0.01)

    def _nearest_valid(self, step: Array) -> Array:
        each = zip(self.parts, np.split(step, self._cuts), strict=True)
        return np.concatenate([part.nearest_valid(own) for part, own in each])

    def _least(self, hessian: Array, floor: float) -> list[Array]:
        """With the curvature held to at least `floor` times Fisher's. By accelerated projected gradients."""
        fisher = self._fisher + 1e-12 * np.eye(len(hessian))
        sizes, axes = scipy.linalg.eigh(hessian, fisher)
        sizes = np.maximum(np.abs(sizes), floor)
        hessian = fisher @ axes * sizes @ axes.T @ fisher
        free = -axes @ (axes.T @ self._gradient / sizes)
        step = ahead = self._nearest_valid(free)
        if not np.array_equal(step, free):
            rate, run = 1 / np.linalg.norm(hessian, 2), 0
            for _ in range(_MOST_PROJECTIONS):
                before, step = step, self._nearest_valid(ahead - rate * (self._gradient + hessian @ ahead))
                if np.abs(step - ahead).max() <= 1e-7 * np.abs(step).max() + 1e-13:
                    break
                run = 0 if (ahead - step) @ (step - before) > 0 else run + 1
                ahead = step + run / (run + 3) * (step - before)
        return np.split(step, self._cuts)
