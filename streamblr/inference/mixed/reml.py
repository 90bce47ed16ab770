"""The variances that maximise the evidence. With flat numeric coefficients, that is REML.

Newton's method runs on the deviance, which is -2 times the log evidence. A step turns a component's root T into
T (I + E) sqrt(I + D), with E strictly lower and D diagonal, so that a variance of zero is a simple bound. The gradient
needs only the posterior's diagonal blocks, and the Hessian is the average information, which needs one solve.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import scipy.linalg

from streamblr.errors import UndeterminedError
from streamblr.inference.automatic.hyperprior import log_density
from streamblr.inference.automatic.levels import unseen_strengths
from streamblr.inference.mixed.components import Component, components, is_hidden
from streamblr.inference.mixed.numeric import numeric_prior
from streamblr.inference.mixed.problem import Problem
from streamblr.inference.mixed.tuning import Folded, MixedTuning
from streamblr.linalg.arrays import Array
from streamblr.summaries.summary import FADED

_MOST_STEPS = 100
# The search ends when no variance would move by more than this share. Small problems can afford the second.
_TOLERANCE, _SMALL_TOLERANCE, _SMALL = 2e-5, 1e-7, 2_000


def _ordered(root: Array) -> Array:
    """Another root of the same covariance, with each column the longest of what the earlier ones leave."""
    if len(root) == 1:
        return np.abs(root)
    triangle, order = scipy.linalg.qr(root.T, mode="r", pivoting=True)
    return np.asarray(triangle.T[np.argsort(order)])


def _bounded_newton(gradient: Array, hessian: Array, low: Array, high: Array) -> Array:
    """A step within the bounds. The rest are solved for again each time that some reach theirs."""
    step, free = np.zeros(len(gradient)), ~((low > -1e-6) & (gradient > 0) | (high < 1e-6) & (gradient < 0))
    scale = np.sqrt(hessian.diagonal())
    while free.any():
        pull = gradient[free] + hessian[np.ix_(free, ~free)] @ step[~free]
        sizes, axes = np.linalg.eigh(hessian[np.ix_(free, free)] / np.outer(scale[free], scale[free]))
        step[free] = -axes @ (axes.T @ (pull / scale[free]) / np.maximum(np.abs(sizes), 1e-10)) / scale[free]
        outside = (step < low) | (step > high)
        step, free = np.clip(step, low, high), free & ~outside
        if not outside.any():
            break
    return step if gradient @ step <= 0 else np.clip(-gradient / scale**2, low, high)


class _Search:
    """For one problem. `shapes` holds each component's root, in its own basis."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._components = problem, components(problem)
        self._numeric_root, self._flat_numeric = numeric_prior(problem)
        self.shapes = [math.sqrt(one.start) * np.eye(len(one.columns)) for one in self._components]
        sizes = [0 if is_hidden(problem, one) else len(one.columns) for one in self._components]
        self._entries = [(c, i, j) for c, size in enumerate(sizes) for i in range(size) for j in range(i + 1)]

    def fold(self, shapes: list[Array], noise_sd: float) -> Folded:
        stated = self._problem.stated
        unit = noise_sd if stated.prior.absolute else 1.0
        roots = [np.diag(np.where(sds < np.inf, sds / unit, 1.0)) for sds in stated.level_sds]
        for component, shape in zip(self._components, shapes, strict=True):
            roots[component.key][:, component.columns] = component.basis @ shape
        widenings = [np.ones(len(root)) for root in roots]
        return Folded(
            self._problem, MixedTuning(roots, widenings, self._numeric_root * unit, self._flat_numeric, noise_sd)
        )

    def deviance(self, shapes: list[Array], folded: Folded) -> float:
        plain = [(one, shape) for one, shape in zip(self._components, shapes, strict=True) if one.caution]
        logs = np.array([[math.log(one.centre / shape[0, 0] ** 2) for one, shape in plain]])
        return -2 * (folded.log_evidence + float(log_density(logs, np.array([one.caution for one, _ in plain]))[0]))

    @staticmethod
    def _moments(folded: Folded, component: Component) -> tuple[Array, Array]:
        """Summed over the levels: what the rows determine of u, and u u'."""
        u = folded.effects[component.key][component.columns]
        covariance = folded.covariances[component.key].sum(axis=2)[np.ix_(component.columns, component.columns)]
        return u.shape[1] * np.eye(len(u)) - covariance, u @ u.T

    def _information(self, folded: Folded) -> Array:
        factor, moves = folded.factor, folded.factor.zeros(len(self._entries))
        views = self._problem.crossing.by_key(moves)
        for a, (c, i, j) in enumerate(self._entries):
            key, columns = self._components[c][:2]
            for one, other in (columns[i], columns[j]), (columns[j], columns[i]):
                views[key][a, one] = folded.effects[key][other]
        whitened = factor.whiten(moves)
        information = moves.products(moves) - whitened.products(whitened)
        if not folded.gaussian:  # the noise moves with the variances
            pulls = moves.products(factor.mean)
            information -= pulls @ pulls.T / factor.misfit
        return np.asarray(folded.precision * information)

    def _step(self, folded: Folded) -> tuple[Array, bool]:
        """Newton's, and whether it is too small to matter."""
        count = len(self._entries)
        gradient, low, high = np.empty(count), np.full(count, -np.inf), np.full(count, np.inf)
        ratios, reach, curvature = np.empty(count), np.empty(count), np.zeros((count, count))
        moments = [self._moments(folded, component) for component in self._components]
        for a, (c, i, j) in enumerate(self._entries):
            component, (determined, spread), lengths = (
                self._components[c],
                moments[c],
                (self.shapes[c] ** 2).sum(axis=0),
            )
            slope, shares = determined - folded.precision * spread, np.maximum(determined.diagonal(), 1e-300)
            # The information is observed. Over this ratio it is about the expected one, which is right from afar.
            excess = np.clip(folded.precision * spread.diagonal() / shares, 1e-6, 1e12)
            gradient[a], ratios[a] = slope[i, j] * (1 if i == j else 2), (excess[i] * excess[j]) ** 0.25
            reach[a] = math.sqrt(lengths[i] / lengths[j])
            curvature[a, a] = 1e-6 * shares[i] * shares[j] / len(self._problem.summary.keys[component.key]) + 1e-300
            if i == j:
                low[a], high[a] = min(component.least / lengths[i] - 1, 0), max(component.most / lengths[i] - 1, 0)
                gradient[a] += component.caution * (lengths[i] - component.centre) / (lengths[i] + component.centre)
                curvature[a, a] += component.caution
            else:
                curvature[a, a] += 2 * max(slope[i, i], 0.0)
        hessian = self._information(folded) / np.outer(ratios, ratios)
        np.fill_diagonal(hessian, np.abs(hessian.diagonal()))
        step = _bounded_newton(gradient, hessian + curvature, low, high)
        tolerance = _TOLERANCE if self._problem.summary.size > _SMALL else _SMALL_TOLERANCE
        return step, bool(((np.abs(step) * reach < tolerance) | (np.abs(step * gradient) < 1e-15)).all())

    def _moved(self, step: Array) -> list[Array]:
        changes = [np.zeros(shape.shape) for shape in self.shapes]
        for (c, i, j), value in zip(self._entries, step, strict=True):
            changes[c][i, j] = value
        moved = []
        for component, shape, change in zip(self._components, self.shapes, changes, strict=True):
            lengths = (shape**2).sum(axis=0)
            growth = np.sqrt(np.maximum(1 + change.diagonal(), np.minimum(component.least / lengths, 1.0)))
            root = _ordered((shape + shape @ np.tril(change, -1)) * growth)
            moved.append(root / np.sqrt(np.maximum((root**2).sum(axis=0) / component.most, 1.0)))
        return moved

    def run(self, noise_sd: float) -> Folded:
        """From the present shapes."""
        folded, total = self.fold(self.shapes, noise_sd), self._problem.total_rows[:, -1]
        is_exact = folded.factor.misfit <= 1e-28 * (total @ total)
        if not self._entries or not (folded.gaussian or (folded.spare > 0 and not is_exact)):
            return folded
        for _ in range(_MOST_STEPS):
            step, converged = self._step(folded)
            if converged:
                break
            deviance = self.deviance(self.shapes, folded)
            del folded  # two factors at once would double the peak memory
            if (better := self._descend(step, deviance, noise_sd)) is None:
                return self.fold(self.shapes, noise_sd)
            self.shapes, folded = better
            del better
        return folded

    def _descend(self, step: Array, deviance: float, noise_sd: float) -> tuple[list[Array], Folded] | None:
        rounding = 1e-13 * (abs(deviance) + self._problem.summary.total.count[FADED])
        for share in 1.0, 0.5, 0.2, 0.05, 1e-2, 1e-3, 1e-5, 1e-7:
            try:
                folded = self.fold(shapes := self._moved(share * step), noise_sd)
            except UndeterminedError:  # a variance so large that its prior is lost in rounding
                continue
            if self.deviance(shapes, folded) <= deviance + (rounding if share >= 0.5 else -rounding):
                return shapes, folded
        return None

    def finish(self, folded: Folded) -> Folded:
        """With a bar's variances at their bound set to zero, and a plain category's prior for an unseen level."""
        each = list(zip(self._components, self.shapes, strict=True))
        zeros = [((shape**2).sum(axis=0) <= 1.01 * one.least) & (not one.caution) for one, shape in each]
        if any(zero.any() for zero in zeros):
            folded = self.fold(
                [shape * ~zero for (_, shape), zero in zip(each, zeros, strict=True)], folded.tuning.noise_sd
            )
        widenings = [one.copy() for one in folded.tuning.widenings]
        for component in self._components if folded.gaussian or folded.spare * folded.factor.misfit > 0 else ():
            if component.caution:
                determined, spread = self._moments(folded, component)
                strength = unseen_strengths(np.ones(1), spread, determined, np.array([1 / folded.precision]))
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
