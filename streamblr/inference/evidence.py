"""Choosing whatever a prior leaves open by the evidence, from summaries alone, for a stack of b regressions."""

from __future__ import annotations

import numpy as np

from streamblr.inference.automatic import rule
from streamblr.inference.automatic.search import TINY, Fit, maximise
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.block_update import block_update, retriangulated
from streamblr.summaries.summary import Summary


def _beyond_flat(factor: Array, flat: Mask) -> Array:
    """The target's squares that the flat coefficients leave."""
    order = np.argsort(np.append(~flat, True), kind="stable")
    return np.asarray((retriangulated(factor[:, order[:, None], order])[:, flat.sum() :, -1] ** 2).sum(axis=1))


def _noise_sd(penalty: Penalty, data: Summary) -> Array:
    """The noise that maximises the evidence under a prior in absolute units. It is 1 until rows bear on it."""
    layout, count = penalty.layout, len(data.rows)
    factor, root = data.factor.uncentred(), penalty.root
    if penalty.constrained or penalty.unknowable.any():
        factor = block_update(factor, np.pad(penalty.identifying_rows(data.factor), [(0, 0), (0, 0), (1, 1)]))
    if not layout.intercept:
        factor, root = (
            block_update(factor[:, 1:, 1:], factor[:, :1, 1:]),
            root[(slice(1, None),) * root.ndim],
        )
    means = penalty.tiled(penalty.means, count)[:, layout.shown]
    factor[:, :-1, -1] -= np.einsum("bij,bj->bi", factor[:, :-1, :-1], means)
    dof, proper = data.count - penalty.free, int(np.count_nonzero(penalty.pivots))

    def objective(which: Indices, logs: Array) -> tuple[Array, Array, Array]:
        scale = np.exp(logs / 2).reshape(-1, *[1] * root.ndim)
        fit = Fit.of(factor[which], scale * root)
        sums = fit.by_set(np.ones((len(root), 1)))
        log, trace = logs[:, 0], sums.traces[:, 0]
        squares = np.maximum(fit.misfit - sums.penalties[:, 0], 1e-15 * fit.misfit)
        left = np.maximum(dof[which] - proper + trace, 1e-15)
        value = ((proper - dof[which]) * log - fit.misfit * np.exp(-log)) / 2 - fit.log_det
        slope = 2 * sums.pulls[:, 0, 0] / squares + (sums.overlaps[:, 0, 0] - trace) / left - 1.0
        return value, (np.log(squares / left) - log)[:, None], slope[:, None, None]

    total = np.einsum("bi,bi->b", factor[:, :, -1], factor[:, :, -1])
    usable = ((dof > 0) & (total > 0))[:, None]
    high = np.where(usable, np.log(np.maximum(total, TINY) / np.where(dof > 0, np.minimum(dof, 1), 1))[:, None], 0)
    low = np.where(usable, high + np.log(1e-30), 0.0)
    # A prior that conflicts with the data gives two maxima: one believes the data, and one the prior.
    residual = np.log(np.maximum(factor[:, -1, -1] ** 2, 1e-30 * total + TINY) / np.maximum(dof, 1.0))[:, None]
    small, small_value = maximise(objective, np.clip(residual, low, high), low, high)
    large, large_value = maximise(objective, high, low, high)
    best = np.where(small_value > large_value + 1e-6, small[:, 0], large[:, 0])
    # The coefficients can absorb so few rows whole. The evidence then peaks at no noise, which they do not show.
    # What a flat coefficient explains says nothing of the noise, unless it leaves only rounding error to go by.
    left = _beyond_flat(factor, penalty.flat[layout.shown]) if (dof <= proper).any() else total
    ceiling = high[:, 0] + np.log(np.divide(left, total, out=np.ones(count), where=left > 1e-28 * total))
    collapsed = usable[:, 0] & (dof <= proper) & (best < ceiling + np.log(1e-6))
    cautious = ceiling - np.log(np.maximum(dof, 1.0) * (np.maximum(dof, 1.0) + 1))
    return np.asarray(np.exp(np.where(collapsed, cautious, best) / 2))


def tune(penalty: Penalty, data: Summary, lifetime: Summary) -> Tuning:
    """Whatever the prior leaves open, for a stack of single-target summaries."""
    prior, count = penalty.prior, len(data.rows)
    if prior.automatic:
        return rule.tune(penalty, data, lifetime)
    noise_sd = _noise_sd(penalty, data) if prior.tuned else penalty.tiled(penalty.noise_sd, count)
    scale = noise_sd[:, None] if prior.absolute else np.ones((count, 1))
    scales, family_scales = (scale * np.ones(size) for size in (len(penalty.root), 1 + len(penalty.layout.categorical)))
    return Tuning.stated(noise_sd, scales, family_scales)
