"""One strength for all the standardised numeric columns, while the rows are few."""

from __future__ import annotations

import numpy as np

from streamblr.inference.automatic.search import TINY, misfit_term
from streamblr.linalg.arrays import Array

# The strengths that are tried, in rows' worth: from a perfect fit, to columns that explain nothing.
_LOGS = np.arange(-57.0, 14.0, 0.75)
_STRENGTHS = np.exp(_LOGS)
# A direction with less than this many rows' worth is rounding error.
_LEAST_WORTH = 1e-20


def _spectrum(factor: Array, units: Array) -> tuple[Array, Array, Array]:
    """Each direction's information in rows' worth, its squared signal, and the residual sum of squares."""
    directions, singular, _ = np.linalg.svd(factor[:, :-1, :-1] / np.sqrt(units)[:, None])
    signal, real = np.einsum("bij,bi->bj", directions, factor[:, :-1, -1]) ** 2, singular**2 > _LEAST_WORTH
    return singular**2 * real, signal * real, factor[:, -1, -1] ** 2 + (signal * ~real).sum(axis=1)


def _price_of_a_coefficient(rank: Array, residual: Array, dof: Array, noise_sd: Array | None) -> Array:
    """Twice the noise variance, as in Mallows' Cp, and more where few spare rows tell the noise poorly."""
    if noise_sd is not None:
        return 2 * noise_sd**2
    spare = np.maximum(dof - rank, 1e-3)
    return np.where(spare >= 1, (2 + 0.3 * (rank / spare) ** 3) * residual / spare, 1e200)


def shared_strength(factor: Array, units: Array, columns: Array, dof: Array, noise_sd: Array | None) -> Array:
    """(b,), in rows' worth: the posterior mean of the log strength, unless least squares would predict better."""
    worth, signal, residual = _spectrum(factor, units)
    real, rank = worth > 0, (worth > 0).sum(axis=1)
    shrunk = _STRENGTHS / (_STRENGTHS + worth[:, :, None])  # (b, directions, strengths)
    misfit = np.maximum(residual[:, None] + (signal[:, None] @ shrunk)[:, 0], TINY)
    value = np.log(shrunk).sum(axis=1) - misfit_term(
        misfit, dof[:, None], None if noise_sd is None else noise_sd[:, None]
    )
    value = (value + _LOGS) / 2 - np.log(columns[:, None] + _STRENGTHS)
    weights = np.exp(np.maximum(value - value.max(axis=1, keepdims=True), -60.0))
    chosen = weights @ _LOGS / weights.sum(axis=1)
    if noise_sd is not None:  # no Student's t then allows for the doubt about directions that no row has shown
        chosen -= (rank < columns) * 4 / np.maximum(rank, 1)

    # The evidence alone would miss a signal that lies in the small difference between two columns.
    price = _price_of_a_coefficient(rank, residual, dof, noise_sd)
    excess_risk = (signal[:, None] @ shrunk**2 - (price[:, None] * real)[:, None] @ shrunk)[:, 0]
    weaker = chosen[:, None] + 1e-9 >= _LOGS
    harmful = excess_risk[np.arange(len(chosen)), np.maximum(weaker.sum(axis=1) - 1, 0)] > 0
    safest = _LOGS[np.where(weaker, excess_risk, np.inf).argmin(axis=1)]
    return np.asarray(np.exp(np.where(harmful, safest, chosen)))
