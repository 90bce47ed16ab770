"""The covariance of the groups' coefficients, by Fisher scoring on the restricted likelihood.

The hyperprior on each SD s is s / (1 + k s^2) over log s, for k SDs in units of the target's. It keeps every SD above
zero, and gives a single group a spread as wide as the target's. EM would crawl where the groups hardly differ.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamblr.inference.layout import NUMERIC
from streamblr.inference.population.marginal import Marginal
from streamblr.linalg.arrays import Array, Indices

# The intercept and slopes correlate if there are at most so many, with at least so many groups for each.
_MOST_CORRELATED, _GROUPS_TO_CORRELATE = 6, 10
# The bounds on what one step may multiply a variance by.
_LEAST_STEP, _MOST_STEP = 0.1, 30.0


def _for_unknown_noise(marginal: Marginal, rows: Array, residuals: Array, pulls: Array, doubt: Array) -> Array:
    """What the doubled gradient gains, to second order, when it is averaged over each group's noise precision.

    Without it, a group that lies far out would be taken for a noisy one, and the spread would come out too small.
    """
    noise_share = marginal.variances[:, None, None] * (marginal.whitening @ marginal.whitening.swapaxes(1, 2))
    once = noise_share @ rows
    bend = (once - noise_share @ once) * doubt[:, None, None]
    slopes, bends = (np.einsum("bki,bk->bi", matrix, residuals) for matrix in (once, bend))
    size = rows.shape[2]
    squares = (slopes.T * doubt) @ slopes - pulls.T @ bends - bends.T @ pulls
    return np.asarray(squares + rows.reshape(-1, size).T @ bend.reshape(-1, size))


@dataclass(frozen=True, eq=False)
class Spread:
    """The covariance is root root'. Its parameters are one variance for each of `sets`, and some covariances."""

    root: Array  # (p, p)
    sets: Array  # (p, variances): a numeric column is a set of its own, and a term's levels share one
    correlated: Indices

    @classmethod
    def starting(cls, families: Indices, groups: int, variance: float) -> Spread:
        numeric = np.flatnonzero(families == NUMERIC)
        labels = np.where(families == NUMERIC, -np.arange(len(families)), families)
        if len(numeric) > max(groups, _MOST_CORRELATED):  # too few groups to tell so many SDs apart
            labels[numeric[1:]] = labels[numeric[1]]
        correlate = len(numeric) <= min(_MOST_CORRELATED, groups / _GROUPS_TO_CORRELATE)
        sets = (labels[:, None] == np.unique(labels)).astype(float)
        return cls(np.sqrt(variance) * np.eye(len(families)), sets, numeric if correlate else numeric[:0])

    def _scoring(self, marginal: Marginal, mean: Array, leverage: Array, doubt: Array) -> tuple[Array, Array]:
        """The gradient and the information for a change to root (I + change) root', both doubled."""
        rows, size = marginal.rows[:, :, :-1] @ self.root, len(self.root)
        residuals = marginal.residuals(mean)
        pulls = np.einsum("bki,bk->bi", rows, residuals)
        across = rows.swapaxes(1, 2)
        shared = across @ leverage
        precisions = across @ rows - shared @ shared.swapaxes(1, 2)
        near_top = np.eye(size) - np.linalg.inv(np.eye(size) + self.sets.shape[1] * self.root.T @ self.root)
        per_level = np.diag(self.sets @ (1 / self.sets.sum(axis=0)))  # a term's hyperprior counts once
        gradient = pulls.T @ pulls - precisions.sum(axis=0) + per_level @ (np.eye(size) - 2 * near_top)
        gradient += _for_unknown_noise(marginal, rows, residuals, pulls, doubt)

        first, second = self._pairs
        variances = self.sets.T @ np.einsum("bij,bij->ij", precisions, precisions) @ self.sets
        left, right = precisions[:, first], precisions[:, second]
        mixed = 2 * np.einsum("bki,bki->ki", left, right) @ self.sets
        straight = np.einsum("bkl,bkl->kl", left[:, :, first], right[:, :, second])
        crossed = np.einsum("bkl,bkl->kl", left[:, :, second], right[:, :, first])
        information = np.block([[variances, mixed.T], [mixed, 2 * (straight + crossed)]])
        information += np.diag(np.append(np.ones(len(variances)), np.full(len(first), 2.0)))
        return np.append(gradient.diagonal() @ self.sets, 2 * gradient[first, second]), information

    @property
    def _pairs(self) -> tuple[Indices, Indices]:
        first, second = np.triu_indices(len(self.correlated), 1)
        return self.correlated[first], self.correlated[second]

    def improved(self, marginal: Marginal, mean: Array, leverage: Array, doubt: Array) -> tuple[Spread, float]:
        """One step, and the gain in log posterior that it promised.

        `leverage` is the marginal's rows times a root of the mean's covariance, and `doubt` is the relative variance
        of each group's noise precision.
        """
        gradient, information = self._scoring(marginal, mean, leverage, doubt)
        step, count = np.linalg.solve(information, gradient), self.sets.shape[1]
        change = np.diag(1 + self.sets @ step[:count])
        change[self._pairs] = change[self._pairs[::-1]] = step[count:]
        factor = np.diag(np.sqrt(np.clip(change.diagonal(), _LEAST_STEP, _MOST_STEP)))
        block = np.ix_(self.correlated, self.correlated)
        values, vectors = np.linalg.eigh(change[block])
        factor[block] = (vectors * np.sqrt(np.clip(values, _LEAST_STEP, _MOST_STEP))) @ vectors.T
        return Spread(self.root @ factor, self.sets, self.correlated), float(gradient @ step) / 4
