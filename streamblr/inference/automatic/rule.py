"""The steps of the automatic prior, in order."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamblr.inference.automatic import levels, numeric
from streamblr.inference.automatic.hyperprior import most_probable
from streamblr.inference.automatic.moments import Moments, centre_slopes, constant_target
from streamblr.inference.automatic.noise import dof_and_divisor
from streamblr.inference.automatic.numeric import LEAST_SQUARES_FROM, NumericColumns
from streamblr.inference.automatic.search import Fit, with_prior
from streamblr.inference.layout import NUMERIC
from streamblr.inference.penalty import Penalty, Tuning
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_update import block_update, retriangulated
from streamblr.summaries.summary import Summary

# Most rounds in which the numeric strengths and the levels' are set in turn.
_ROUNDS = 4
# Another round follows if the search for the levels' strengths left less than this share of the misfit.
_MISFIT_FALL = 0.01


@dataclass(frozen=True, eq=False)
class _Problem:
    """The features are in the order: levels, and then numeric columns."""

    factor: Array
    columns: NumericColumns
    free: Array
    noise_sd: Array | None
    ard: bool

    @property
    def dof(self) -> Array:
        return np.asarray(np.maximum(self.columns.count - self.free, 1e-3))

    def take(self, which: Indices) -> _Problem:
        if len(which) == len(self.free):
            return self
        noise_sd = None if self.noise_sd is None else self.noise_sd[which]
        return _Problem(self.factor[which], self.columns.take(which), self.free[which], noise_sd, self.ard)

    def beside(self, level_strengths: Array) -> tuple[Array, Array]:
        """The numeric columns' strengths, given the levels', and the misfit that they were chosen for."""
        factor, first = self.factor, level_strengths.shape[1]
        if not self.columns.units.size:
            return self.columns.units, np.zeros(len(factor))
        if first:
            root = np.sqrt(np.hstack([level_strengths, np.zeros(self.columns.units.shape)]))
            factor = with_prior(factor, root)[:, first:, first:]
        strengths = numeric.numeric_strengths(factor, self.columns, self.free, self.noise_sd, fade=not self.ard)
        if self.ard:
            strengths = numeric.one_for_each(factor, strengths, self.columns.width, self.dof, self.noise_sd)
        return strengths, factor[:, -1, -1] ** 2


def _in_turn(problem: _Problem, terms: levels.Survey, sets: Array, meeting: Array) -> tuple[Array, Array, Fit]:
    """The strengths of the features and of the pooled terms, and the fit under them."""
    central, logs, prior = levels.level_hyperprior(terms, stated_noise=problem.noise_sd is not None)
    strengths, which = central @ sets.T, np.arange(len(logs))
    first = len(sets) - problem.columns.units.shape[1]
    for turn in range(_ROUNDS):
        some, bounds = problem.take(which), prior.take(which)
        strengths[which, first:], misfit = some.beside((central * np.exp(logs))[which] @ sets[:first].T)
        # Lines that meet at zero may need huge slopes that nearly agree, which only a climb from no pooling finds.
        start = logs[which] if turn else np.where(meeting, bounds.low, logs)
        logs[which] = most_probable(some.factor, strengths[which], sets, start, bounds, some.dof, some.noise_sd)
        latest = Fit.of(some.factor, np.sqrt(strengths[which] * np.exp(logs[which] @ sets.T)))
        if turn == 0:
            fit = latest
        else:
            for values, new in zip(fit, latest, strict=True):
                values[which] = new
        shared = numeric.kept_share(some.columns.count, some.columns.width) > 0
        which = which[(shared & (turn == 0)) | (latest.misfit < _MISFIT_FALL * misfit)]
        if not len(which):
            break
    return strengths * np.exp(logs @ sets.T), central * np.exp(logs), fit


def _next_threshold(columns: NumericColumns) -> Array:
    """The count at which the strengths, or after them the degrees of freedom, become those of least squares."""
    strengths, dof = LEAST_SQUARES_FROM * columns.width, LEAST_SQUARES_FROM * (columns.width + (columns.kish > 1))
    return np.where(columns.count < strengths, strengths, np.where(columns.count < dof, dof, np.inf))


def tune(penalty: Penalty, data: Summary, lifetime: Summary) -> Tuning:
    """For a stack of single-target summaries: the `data` after forgetting, and the `lifetime` without it."""
    layout, size = penalty.layout, len(data.rows)
    stated = penalty.tiled(penalty.noise_sd, size)
    noise_sd = None if penalty.prior.noise_precision is None else stated
    pooled = np.array([i for i in range(1, 1 + len(layout.categorical)) if i not in layout.fixed], np.intp)
    sets = (layout.families[:, None] == pooled).astype(float)
    order = np.argsort(layout.families == NUMERIC, kind="stable")

    now = Moments.of(data)
    ever = now if lifetime is data else Moments.of(lifetime)
    constant = constant_target(now, ever)
    centred, origins = centre_slopes(now.without_spread(~np.isnan(constant)), layout)
    now = centred
    if not layout.intercept:
        now, ever = now.about_zero(), ever.about_zero()
    factor = now.factor
    if penalty.constrained or penalty.unknowable.any():
        factor = block_update(factor, np.pad(penalty.identifying_rows(data.factor), [(0, 0), (0, 0), (0, 1)]))
    if layout.categorical:
        arranged = np.append(order, layout.features)
        factor = retriangulated(factor[:, arranged[:, None], arranged])
    columns = NumericColumns.of(now, ever, np.flatnonzero(layout.families == NUMERIC))
    problem = _Problem(factor, columns, penalty.free + np.zeros(size), noise_sd, penalty.prior.ard)

    # A numeric column takes its scale from its values, so one that has had none has no effect.
    unseen = np.ones(origins.shape)
    unseen[:, NUMERIC] = np.inf
    if len(pooled):
        meeting = np.array([family in layout.sloped and family not in layout.anchors for family in pooled])
        terms = levels.survey(centred, sets, layout.intercept)
        found, unseen[:, pooled], fit = _in_turn(problem, terms, sets[order], meeting)
    else:
        flat = np.zeros((size, layout.features - columns.units.shape[1]))
        found = np.hstack([flat, problem.beside(flat)[0]])
        fit = Fit.of(factor, np.sqrt(found))
    determined, penalties = (1 - fit.prior_shares()) * ~penalty.flat[1:][order], fit.v**2
    strengths = np.ones((size, 1 + layout.features))
    strengths[:, 1 + order] = np.where(penalty.flat[1:][order], 1.0, found)
    if len(pooled):
        noise = fit.misfit / problem.dof if noise_sd is None else noise_sd**2
        by_term = penalties @ sets[order], determined @ sets[order]
        unseen[:, pooled] = levels.unseen_strengths(unseen[:, pooled], *by_term, noise)
        # A group that lacks one of its stack's levels predicts it as a model of its own would.
        strengths[:, 1:] = np.where(penalty.absent, unseen[:, layout.families], strengths[:, 1:])

    dof, divisor = dof_and_divisor(
        misfit=fit.misfit,
        penalty=penalties.sum(axis=1),
        trace=determined.sum(axis=1),
        count=data.count,
        free=problem.free,
        width=columns.width,
        terms=len(pooled),
        kish=columns.kish,
    )
    spare = data.count - problem.free
    if noise_sd is not None:
        constant = np.full(size, np.nan)
    return Tuning(
        noise_sd=stated,
        scales=np.sqrt(strengths),
        family_scales=np.sqrt(unseen),
        origins=origins,
        dof_cost=np.where(np.isnan(constant), spare - dof, np.inf),
        noise_cost=spare - divisor,
        constant=constant,
        due=_next_threshold(columns),
        made_up=np.zeros((size, 0)),
        made_up_dof=np.zeros(size),
    )
