"""Choosing prior strengths or the noise by maximising the evidence, from summaries alone.

Everything works on a stack of b regressions at once. The unknowns are logarithms, and each is at an optimum
where MacKay's fixed-point equation holds, so Newton's method is applied to the log of that equation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from streamblr.inference.layout import NUMERIC
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.linalg import triangles
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update
from streamblr.summaries.summary import Summary

# Strengths are in rows' worth. The floor, per row, keeps a perfect fit clear of rounding error.
_FLOOR = 1e-20
# Slopes by level, on a column with a large offset, need level effects that are far larger than the noise.
_SLOPED_FLOOR = 1e-25
# Left free, a strength runs to infinity on a noise target, and the intervals collapse.
_NUMERIC_CAP = 1.0
# Nor may it outweigh this share of what the data say in their weakest direction, or correlated columns are
# shrunk beyond their intervals. A direction with less than the second share of the rows is a duplicate.
_WEAKEST_SHARE, _DUPLICATE_SHARE = 0.1, 1e-4
_TINY = 1e-300

# The log evidence up to a constant, the log fixed-point residuals and their Jacobian, for some of the stack.
_Objective = Callable[[Indices, Array], tuple[Array, Array, Array]]


class _Fit(NamedTuple):
    """A penalised fit, seen through m sets of coefficients. M is root A^-1 root', v is root w."""

    log_det: Array  # (b,): half of log |A|
    misfit: Array  # (b,): residual and penalty together
    penalties: Array  # (b, m): |v|^2
    traces: Array  # (b, m): trace of M, the coefficients' worth that the prior decides
    overlaps: Array  # (b, m, m): sums of M^2
    pulls: Array  # (b, m, m): v'Mv


def _fit(data: Array, root: Array, sets: Array) -> _Fit:
    """`data` is (b, q + 1, q + 1), `root` is (b, q) or (b, q, q), and `sets` (q, m) marks each set's members."""
    rows = np.zeros(data.shape)
    (triangles.diagonal(rows[:, :-1, :-1]) if root.ndim == 2 else rows[:, :-1, :-1])[...] = root
    joint = block_update(data, rows, triangular=True)
    inverse = triangles.invert(joint[:, :-1, :-1])
    spread = root[:, :, None] * inverse if root.ndim == 2 else root @ inverse
    v = np.einsum("bij,bj->bi", spread, joint[:, :-1, -1])
    m = spread @ spread.transpose(0, 2, 1)
    log_det = np.log(np.maximum(triangles.diagonal(joint)[:, :-1], _TINY)).sum(axis=1)
    misfit = np.maximum(joint[:, -1, -1] ** 2, _TINY)
    pulls = _by_set(m * v[:, :, None] * v[:, None, :], sets)
    return _Fit(log_det, misfit, (v * v) @ sets, triangles.diagonal(m) @ sets, _by_set(m * m, sets), pulls)


def _by_set(matrices: Array, sets: Array) -> Array:
    if sets.shape[1] == 1:
        return np.asarray(np.einsum("bij->b", matrices)[:, None, None])
    return sets.T @ matrices @ sets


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


def _maximise(objective: _Objective, start: Array, low: Array, high: Array) -> tuple[Array, Array]:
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
        # Convergence is quadratic, so the step that was just taken leaves about the square of this.
        active = active[np.abs(trial[active] - at).max(axis=1) > 1e-4]
    return trial, values


def _numeric_cap(columns: Array, units: Array, rows: Array) -> Array:
    """(b, 1), from the numeric columns of the factor and their units."""
    if rows.min() * _DUPLICATE_SHARE * _WEAKEST_SHARE >= _NUMERIC_CAP:
        return np.full(rows.shape, _NUMERIC_CAP)
    standard = columns / np.sqrt(units)[:, None]
    # Each direction's information in rows' worth. The ones between two columns that nearly agree are small.
    worth = np.linalg.eigvalsh(standard.transpose(0, 2, 1) @ standard)
    weakest = np.where(worth > _DUPLICATE_SHARE * rows, worth, np.inf).min(axis=1, initial=np.inf, keepdims=True)
    return np.asarray(np.minimum(_NUMERIC_CAP, _WEAKEST_SHARE * weakest))


def _strengths(penalty: Penalty, data: Summary, lifetime: Summary) -> Tuning:
    """The automatic prior: a strength for the standardised numeric columns and one for each categorical term."""
    layout, count = penalty.layout, len(data.rows)
    noise_sd = penalty.tiled(penalty.noise_sd, count)
    known = penalty.prior.noise_precision is not None
    numeric = layout.families == NUMERIC
    in_term = (layout.families[:, None] == np.arange(1, 1 + len(layout.categorical))).astype(float)
    rows, dof = np.maximum(data.count, 1.0)[:, None], data.count - penalty.free

    factor = data.factor.triangle
    if not layout.intercept:
        factor = block_update(factor, data.factor.uncentred()[:, :1, 1:])

    if penalty.constrained or penalty.unknowable.any():
        factor = block_update(factor, np.pad(penalty.identifying_rows(data.factor), [(0, 0), (0, 0), (0, 1)]))

    # One row's worth of precision for each column. A constant column counts as if one row differed by one.
    seen = np.maximum(lifetime.rows, 1.0)[:, None]
    spread = lifetime.squares(centred=layout.intercept)[:, :-1]
    raw = lifetime.squares(centred=False)[:, :-1] if layout.categorical else spread
    # A term's columns add up to the ones or, for a slope by level, to the numeric column that sets its scale.
    term_spread = ((lifetime.factor.triangle[:, :, :-1] @ in_term) ** 2).sum(axis=1)
    sloped = term_spread > 1e-22 * (raw @ in_term)
    level_units = np.where(sloped, term_spread, np.where(raw @ in_term > 0, raw @ in_term, 1.0)) / seen
    units = np.where(numeric, np.where(spread > 0, spread, 1.0) / seen, level_units @ in_term.T)
    levels = (raw > 0) @ in_term

    shared = np.eye(layout.features)[:, numeric] if penalty.prior.ard else numeric[:, None].astype(float)
    sets = np.hstack([shared, in_term]) * penalty.root[1:, None]
    split, sizes = shared.shape[1], sets.sum(axis=0)
    # With no residual degree of freedom the evidence cannot tell noise from signal, and stays at the caps.
    left = dof - (spread[:, numeric] > 0).sum(axis=1)
    saturated = (left <= 0) & (not known)
    caps = rows if penalty.prior.ard else _numeric_cap(factor[:, :, :-1][:, :, numeric], units[:, numeric], rows)
    caps = np.where(saturated[:, None], _NUMERIC_CAP, caps) * np.ones(split)
    high = np.log(np.hstack([caps, np.maximum(rows / np.maximum(levels, 1.0), 1.0)]))
    pinned = np.hstack([np.repeat(saturated[:, None], split, 1), (left[:, None] < levels) & (not known)])
    low = np.where(pinned, high, np.log(np.where(sloped.any(axis=1)[:, None], _SLOPED_FLOOR, _FLOOR) * rows))

    def objective(which: Indices, logs: Array) -> tuple[Array, Array, Array]:
        fit = _fit(factor[which], np.sqrt(units[which] * (np.exp(logs) @ sets.T)), sets)
        determined = sizes - fit.traces
        informed = (determined > 1e-9) & (fit.penalties > _TINY)
        determined, penalties = np.where(informed, determined, 1.0), np.where(informed, fit.penalties, 1.0)
        precision = noise_sd[which] ** -2.0 if known else dof[which] / fit.misfit
        misfit_term = precision * fit.misfit if known else dof[which] * np.log(fit.misfit)
        residual = np.log(determined) - np.log(penalties) - np.log(precision)[:, None]
        jacobian = fit.overlaps / determined[:, :, None] + 2 * fit.pulls / penalties[:, :, None]
        triangles.diagonal(jacobian)[...] -= fit.traces / determined + 1.0
        if not known:
            jacobian += (fit.penalties / fit.misfit[:, None])[:, None, :]
        jacobian = np.where(informed[:, :, None], jacobian, -np.eye(len(sizes)))
        return (logs @ sizes - misfit_term) / 2 - fit.log_det, np.where(informed, residual, 100.0), jacobian

    strengths = np.exp(high)
    if layout.features:
        # Numeric strengths climb from least squares: from the cap, a signal that lies in the small difference
        # between two columns would never be seen. Slopes by level and their levels differ so, given an offset.
        start = np.where(sloped.any(axis=1)[:, None] | (np.arange(len(sizes)) < split), low, high)
        strengths = np.exp(_maximise(objective, start, low, high)[0])
    scales = np.hstack([np.ones((count, 1)), np.sqrt(units * np.where(penalty.flat[1:], 1.0, strengths @ sets.T))])
    # A numeric column takes its scale from its values, so one that has had none has no effect.
    new_scales = np.hstack([np.full((count, 1), np.inf), np.sqrt(level_units * strengths[:, split:])])
    return Tuning(noise_sd, scales, new_scales)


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
        fit = _fit(factor[which], scale * root, np.ones((len(root), 1)))
        log, trace = logs[:, 0], fit.traces[:, 0]
        squares = np.maximum(fit.misfit - fit.penalties[:, 0], 1e-15 * fit.misfit)
        left = np.maximum(dof[which] - proper + trace, 1e-15)
        value = ((proper - dof[which]) * log - fit.misfit * np.exp(-log)) / 2 - fit.log_det
        slope = 2 * fit.pulls[:, 0, 0] / squares + (fit.overlaps[:, 0, 0] - trace) / left - 1.0
        return value, (np.log(squares / left) - log)[:, None], slope[:, None, None]

    total = np.einsum("bi,bi->b", factor[:, :, -1], factor[:, :, -1])
    usable = ((dof > 0) & (total > 0))[:, None]
    high = np.where(usable, np.log(np.maximum(total, _TINY) / np.where(dof > 0, np.minimum(dof, 1), 1))[:, None], 0)
    low = np.where(usable, high + np.log(1e-30), 0.0)
    # A prior that conflicts with the data gives two maxima: one believes the data, and one the prior.
    residual = np.log(np.maximum(factor[:, -1, -1] ** 2, 1e-30 * total + _TINY) / np.maximum(dof, 1.0))[:, None]
    small, small_value = _maximise(objective, np.clip(residual, low, high), low, high)
    large, large_value = _maximise(objective, high, low, high)
    best = np.where(small_value > large_value + 1e-6, small[:, 0], large[:, 0])
    # The coefficients can absorb so few rows whole. The evidence then peaks at no noise, which they do not show.
    collapsed = usable[:, 0] & (dof <= proper) & (best < high[:, 0] + np.log(1e-6))
    cautious = high[:, 0] - np.log(np.maximum(dof, 1.0) * (np.maximum(dof, 1.0) + 1))
    return np.asarray(np.exp(np.where(collapsed, cautious, best) / 2))


def tune(penalty: Penalty, data: Summary, lifetime: Summary) -> Tuning:
    """Whatever the prior leaves open, for a stack of single-target summaries."""
    prior, count = penalty.prior, len(data.rows)
    if prior.automatic:
        return _strengths(penalty, data, lifetime)
    noise_sd = _noise_sd(penalty, data) if prior.tuned else penalty.tiled(penalty.noise_sd, count)
    scale = noise_sd[:, None] if prior.absolute else np.ones((count, 1))
    return Tuning(noise_sd, scale * np.ones(len(penalty.root)), scale * np.ones(1 + len(penalty.layout.categorical)))
