"""Strengths that maximise the evidence times a hyperprior, which keeps each of them away from zero and infinity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.inference.automatic.search import Fit, SetSums, maximise, misfit_term
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices


class Hyperprior(NamedTuple):
    """For m sets of coefficients, each of whose strengths is multiplied by e^u. All are (b, m).

    The density of u is (s (1 - s))^(caution / 2) with s = 1 / (1 + e^u), between `low` and `high`.
    """

    caution: Array
    low: Array
    high: Array

    def take(self, which: Indices) -> Hyperprior:
        return Hyperprior(*(values[which] for values in self))


def log_density(logs: Array, caution: Array) -> Array:
    """(b,): the log of the hyperprior at u = `logs`, up to a constant."""
    return np.asarray((caution * (logs / 2 - np.logaddexp(0.0, logs))).sum(axis=1))


def fixed_point(sums: SetSums, sizes: Array, precision: Array, logs: Array, caution: Array) -> tuple[Array, ...]:
    """Both sides of the equation that holds at the maximum, and the Jacobian of their log ratio at a fixed noise.

    It is: coefficients that the rows determine + caution s = penalty / noise^2 + caution (1 - s).
    With no caution this is REML. `precision` is 1 / noise^2, of shape (b, 1).
    """
    share, rest = 1 / (1 + np.exp(logs)), 1 / (1 + np.exp(-logs))
    left = np.maximum(sizes - sums.traces, 0) + caution * share
    right = precision * sums.penalties + caution * rest
    jacobian = sums.overlaps / left[:, :, None] + 2 * sums.pulls * (precision / right)[:, :, None]
    bend = caution * share * rest
    triangles.diagonal(jacobian)[...] -= (sums.traces + bend) / left + (precision * sums.penalties + bend) / right
    return left, right, jacobian


def most_probable(
    factor: Array, strengths: Array, sets: Array, start: Array, prior: Hyperprior, dof: Array, noise_sd: Array | None
) -> Array:
    """(b, m): the best u for each of the `sets`, (q, m), by which to multiply its `strengths`, (b, q)."""
    sizes = sets.sum(axis=0)

    def objective(which: Indices, logs: Array) -> tuple[Array, Array, Array]:
        fit = Fit.of(factor[which], np.sqrt(strengths[which] * np.exp(logs @ sets.T)))
        sums, caution, stated = fit.by_set(sets), prior.caution[which], None if noise_sd is None else noise_sd[which]
        precision = (dof[which] / fit.misfit if stated is None else stated**-2.0)[:, None]
        left, right, jacobian = fixed_point(sums, sizes, precision, logs, caution)
        if stated is None:  # the noise moves with the strengths
            pull = precision * sums.penalties / right
            jacobian += pull[:, :, None] * (sums.penalties / fit.misfit[:, None])[:, None]
        evidence = (logs @ sizes - misfit_term(fit.misfit, dof[which], stated)) / 2 - fit.log_det
        return evidence + log_density(logs, caution), np.log(left) - np.log(right), jacobian

    return maximise(objective, start, prior.low, prior.high)[0]
