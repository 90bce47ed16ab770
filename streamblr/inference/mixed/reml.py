"""The variances that maximise the evidence. With flat numeric coefficients, that is REML."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from streamblr.errors import UndeterminedError
from streamblr.inference.automatic.hyperprior import log_density
from streamblr.inference.automatic.levels import unseen_strengths
from streamblr.inference.mixed.components import components, is_hidden
from streamblr.inference.mixed.numeric import numeric_prior
from streamblr.inference.mixed.problem import Problem
from streamblr.inference.mixed.steps import Local, Quadratic
from streamblr.inference.mixed.tuning import Folded, MixedTuning
from streamblr.linalg.arrays import Array
from streamblr.summaries.summary import FADED

_MOST_STEPS = 200
# Newton's steps take over once no variance would move by more than this share, or by a standard error.
_NEAR = 0.3
# A step that gains less than this is taken on trust, since rounding could hide the gain in one order of the rows.
_FINE, _MOST_FINE_STEPS = 1e-4, 12
# The search ends when no variance would move by more than this share. Small problems can afford the second.
_TOLERANCE, _SMALL_TOLERANCE, _SMALL = 2e-5, 1e-7, 2_000


# Each component's root, in its own basis.
_Shapes = list[Array]


def _moved(part: Local, shape: Array, step: Array) -> Array:
    """The root after a step, with orthogonal columns. They are scaled first, since some may be tiny."""
    grown = np.eye(len(shape)) + np.tensordot(step, part.changes, 1)
    scale = np.sqrt(np.maximum(grown.diagonal(), 1.0))
    sizes, axes = np.linalg.eigh(grown / np.outer(scale, scale))
    axes, lengths, _ = np.linalg.svd(shape * scale @ axes * np.sqrt(np.maximum(sizes, 0.0)))
    return np.asarray(axes * np.sqrt(np.clip(lengths**2, part.component.least, part.component.most)))


class _Search:
    """For one problem."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._components = problem, components(problem)
        self._numeric_root, self._flat_numeric = numeric_prior(problem)
        self.shapes = [math.sqrt(one.start) * np.eye(len(one.columns)) for one in self._components]
        self._moving = [
            i for i, one in enumerate(self._components) if one.least < one.most and not is_hidden(problem, one)
        ]

    def fold(self, shapes: _Shapes, noise_sd: float) -> Folded:
        stated = self._problem.stated
        unit = noise_sd if stated.prior.absolute else 1.0
        roots = [np.diag(np.where(sds < np.inf, sds / unit, 1.0)) for sds in stated.level_sds]
        for component, shape in zip(self._components, shapes, strict=True):
            roots[component.key][:, component.columns] = component.basis @ shape
        widenings = [np.ones(len(root)) for root in roots]
        return Folded(
            self._problem, MixedTuning(roots, widenings, self._numeric_root * unit, self._flat_numeric, noise_sd)
        )

    def deviance(self, shapes: _Shapes, folded: Folded) -> float:
        plain = [(one, shape) for one, shape in zip(self._components, shapes, strict=True) if one.caution]
        logs = np.array([[math.log(one.centre / shape[0, 0] ** 2) for one, shape in plain]])
        return -2 * (folded.log_evidence + float(log_density(logs, np.array([one.caution for one, _ in plain]))[0]))

    def run(self, noise_sd: float) -> Folded:
        """From the present shapes."""
        folded, total = self.fold(self.shapes, noise_sd), self._problem.total_rows[:, -1]
        is_exact = folded.factor.misfit <= 1e-28 * (total @ total)
        if not self._moving or not (folded.gaussian or (folded.spare > 0 and not is_exact)):
            return folded
        fine_steps = 0
        for _ in range(_MOST_STEPS):
            trials, is_fine = self._trials(folded)
            if not trials or (fine_steps := fine_steps + is_fine) > _MOST_FINE_STEPS:
                break
            deviance = self.deviance(self.shapes, folded)
            del folded  # two factors at once would double the peak memory
            if (better := self._first_better(trials, deviance + 10 * _FINE * is_fine, noise_sd)) is None:
                return self.fold(self.shapes, noise_sd)
            self.shapes, folded = better
            del better
        return folded

    def _trials(self, folded: Folded) -> tuple[list[_Shapes], bool]:
        """The shapes to try next, the boldest first, and whether that is a fine step. None are left at the end."""
        parts = [Local(folded, self._components[i], self.shapes[i]) for i in self._moving]
        model = Quadratic(folded, parts)
        tolerance = _TOLERANCE if self._problem.summary.size > _SMALL else _SMALL_TOLERANCE

        def is_within(step: list[Array], share: float, least: float) -> bool:
            return all(
                part.length(own) <= max(share**2 * part.size, least) for part, own in zip(parts, step, strict=True)
            )

        def after(step: list[Array], share: float) -> _Shapes:
            moved = {
                i: _moved(part, self.shapes[i], share * own)
                for i, part, own in zip(self._moving, parts, step, strict=True)
            }
            return [moved.get(i, shape) for i, shape in enumerate(self.shapes)]

        scoring = model.scoring_step()
        trials = [(scoring, share) for share in (1.0, 0.4, 0.1, 1e-2, 1e-3, 1e-5)]
        is_settled = len(parts) == 1 and is_within(scoring, tolerance / 4, 0.0)  # no other term could be confounded
        if is_within(scoring, _NEAR, 1.0) and not is_settled:
            newton = model.newton_step(scoring)
            trials = [(newton, 1.0), (newton, 0.3), *trials]
        if is_within(boldest := trials[0][0], tolerance, 1e-16):
            return [], False
        return [after(*trial) for trial in trials], is_within(boldest, 0.0, _FINE)

    def _first_better(self, trials: list[_Shapes], deviance: float, noise_sd: float) -> tuple[_Shapes, Folded] | None:
        for shapes in trials:
            with suppress(UndeterminedError):  # a variance so large that its prior is lost in rounding
                folded = self.fold(shapes, noise_sd)
                if self.deviance(shapes, folded) < deviance:
                    return shapes, folded
        return None

    def finish(self, folded: Folded) -> Folded:
        """With a bar's variances at their bound set to zero, and a plain category's prior for an unseen level."""
        each = list(zip(self._components, self.shapes, strict=True))
        zeros = [((shape**2).sum(axis=0) <= 2 * one.least) & (not one.caution) for one, shape in each]
        if any(zero.any() for zero in zeros):
            folded = self.fold(
                [shape * ~zero for (_, shape), zero in zip(each, zeros, strict=True)], folded.tuning.noise_sd
            )
        widenings = [one.copy() for one in folded.tuning.widenings]
        for component, shape in each if folded.gaussian or folded.spare * folded.factor.misfit > 0 else ():
            if component.caution:
                part = Local(folded, component, shape)
                strength = unseen_strengths(np.ones(1), part.spread, part.determined, np.array([1 / folded.precision]))
                widenings[component.key][component.columns] = strength[0] ** -0.5
        folded.tuning = replace(folded.tuning, widenings=widenings)
        return folded


def tune(problem: Problem) -> Folded:
    """Raises UndeterminedError."""
    search, noise_sd = _Search(problem), float(problem.stated.noise_sd[problem.target])
    if problem.stated.prior.absolute and math.isnan(noise_sd):
        from scipy.optimize import minimize_scalar

        def deviance(log_noise: float) -> float:
            try:
                folded = search.run(math.exp(log_noise))
            except UndeterminedError:  # so little noise that the prior is lost in rounding: lead the search upward
                return 1e100 * (top + 6 - log_noise)
            return search.deviance(search.shapes, folded)

        size = np.linalg.norm(problem.total_rows[:, -1]) / math.sqrt(problem.summary.total.count[FADED])
        top = math.log(size + abs(problem.offset[0]) * math.sqrt(problem.summary.row_weight) or 1.0)
        noise_sd = math.exp(minimize_scalar(deviance, bounds=(top - 30, top + 5), options={"xatol": 1e-8}).x)
    return search.finish(search.run(noise_sd))
