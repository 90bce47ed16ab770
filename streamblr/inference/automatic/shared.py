"""One strength for all the standardised numeric columns, while the rows are few."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.inference.automatic.search import TINY, misfit_term
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices

# The strengths that are tried, in rows' worth: from a perfect fit, to columns that explain nothing.
_LOGS = np.arange(-57.0, 14.0, 0.75)
_STRENGTHS = np.exp(_LOGS)
# A strength whose log evidence is this far below the best has no weight that could show.
_NEGLIGIBLE_NATS = 28.0
# Under a stated noise the log strength is lowered by this, over the number of directions that the rows have shown.
_STATED_NOISE_MARGIN = 10.0
# A direction with less than this many rows' worth is rounding error.
_LEAST_WORTH = 1e-20
# Most pairs of a direction and a strength that are worked on at once, so that they stay in cache.
_SLICE_CELLS = 1 << 18


class _Spectrum(NamedTuple):
    """The regression along the singular directions of its standardised columns, where each stands alone."""

    worth: Array  # (b, d): each direction's information, in rows' worth
    signal: Array  # (b, d): the target's squared part along it
    residual: Array  # (b,): the sum of squares that is left

    @classmethod
    def of(cls, factor: Array, units: Array) -> _Spectrum:
        worth, signal = triangles.spectrum(factor[:, :-1, :-1] / np.sqrt(units)[:, None], factor[:, :-1, -1])
        real = worth > _LEAST_WORTH
        return cls(worth * real, signal * real, factor[:, -1, -1] ** 2 + (signal * ~real).sum(axis=1))

    def take(self, which: slice | Indices) -> _Spectrum:
        return _Spectrum(*(values[which] for values in self))

    def shrinkage(self, strengths: Array) -> Array:
        """(b, d, m): the share of each direction's effect that each of m strengths removes."""
        return strengths / (strengths + self.worth[:, :, None])

    def excess_risk(self, strengths: Array, price: Array) -> Array:
        """(b, m): Mallows' Cp for each strength, less that of least squares."""
        shrunk, saved = self.shrinkage(strengths), price[:, None] * (self.worth > 0)
        return np.asarray(self.signal[:, None] @ shrunk**2 - saved[:, None] @ shrunk)[:, 0]


def _plausible(spectrum: _Spectrum, dof: Array, noise_sd: Array | None) -> slice:
    """The strengths that bear on the result. Below one that hardly changes the fit, the evidence falls steadily."""
    worth = np.where(spectrum.worth > 0, spectrum.worth, np.inf)
    noise = spectrum.residual / np.maximum(dof, 1) if noise_sd is None else noise_sd**2
    slight = np.minimum(worth.min(axis=1), noise / ((spectrum.signal / worth).sum(axis=1) + noise + TINY))
    slope = (1 + np.isfinite(worth).sum(axis=1)) / 2
    return slice(int(np.searchsorted(_LOGS, (np.log(slight + TINY) - 1 - _NEGLIGIBLE_NATS / slope).min())), None)


def _mean_log_strength(spectrum: _Spectrum, columns: Array, dof: Array, noise_sd: Array | None) -> Array:
    """Under the evidence times sqrt(s (1 - s)), where s = d / (d + strength) is the prior's R^2."""
    tried = _plausible(spectrum, dof, noise_sd)
    logs, strengths = _LOGS[tried], _STRENGTHS[tried]
    shrunk = spectrum.shrinkage(strengths)
    misfit = np.maximum(spectrum.residual[:, None] + (spectrum.signal[:, None] @ shrunk)[:, 0], TINY)
    cost = misfit_term(misfit, dof[:, None], None if noise_sd is None else noise_sd[:, None])
    value = (np.log(shrunk).sum(axis=1) - cost + logs) / 2 - np.log(columns[:, None] + strengths)
    weights = np.exp(np.maximum(value - value.max(axis=1, keepdims=True), -2 * _NEGLIGIBLE_NATS))
    return np.asarray(weights @ logs / weights.sum(axis=1))


def _price_of_a_coefficient(rank: Array, residual: Array, dof: Array, noise_sd: Array | None) -> Array:
    """Twice the noise variance, as in Mallows' Cp, and more where few spare rows tell the noise poorly."""
    if noise_sd is not None:
        return 2 * noise_sd**2
    spare = np.maximum(dof - rank, 1.0)
    return np.asarray((2 + 0.3 * (rank / spare) ** 3) * residual / spare)


def _log_strength(spectrum: _Spectrum, columns: Array, dof: Array, noise_sd: Array | None) -> Array:
    logs, rank = _mean_log_strength(spectrum, columns, dof, noise_sd), (spectrum.worth > 0).sum(axis=1)
    if noise_sd is not None:  # no Student's t then allows for the doubt about the strength itself
        logs -= _STATED_NOISE_MARGIN / np.maximum(rank, 1)
    # The evidence alone would miss a signal that lies in the small difference between two columns.
    price = _price_of_a_coefficient(rank, spectrum.residual, dof, noise_sd)
    below = np.maximum(np.searchsorted(_LOGS, logs + 1e-9) - 1, 0)
    worse = spectrum.excess_risk(_STRENGTHS[below, None, None], price)[:, 0] > 0
    if len(harmed := np.flatnonzero(worse & ((dof - rank >= 1) | (noise_sd is not None)))):
        risks = spectrum.take(harmed).excess_risk(_STRENGTHS, price[harmed])
        logs[harmed] = _LOGS[np.where(np.arange(len(_LOGS)) <= below[harmed, None], risks, np.inf).argmin(axis=1)]
    return logs


def shared_strength(factor: Array, units: Array, columns: Array, dof: Array, noise_sd: Array | None) -> Array:
    """(b,), in rows' worth: the posterior mean of the log strength, unless least squares would predict better."""
    spectrum, logs = _Spectrum.of(factor, units), np.empty(len(factor))
    step = max(_SLICE_CELLS // (units.shape[1] * len(_LOGS)), 1)
    for start in range(0, len(logs), step):
        some = slice(start, start + step)
        stated = None if noise_sd is None else noise_sd[some]
        logs[some] = _log_strength(spectrum.take(some), columns[some], dof[some], stated)
    return np.exp(logs)
