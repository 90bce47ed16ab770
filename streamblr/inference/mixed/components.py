"""The sets of effects whose covariance is learned, and where the search for it starts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.inference.automatic.levels import Survey, level_hyperprior
from streamblr.inference.mixed.layout import PLAIN
from streamblr.inference.mixed.problem import Problem
from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.level_blocks import ONES
from streamblr.summaries.summary import FADED

# A variance is zero once the average level's rows would determine less than this share of its effect.
_LEAST_SHARE = 1e-10
_MOST_VARIANCE = 1e24


class Component(NamedTuple):
    """Some correlated columns of one key. Their root is `basis` times a square matrix, which the search finds."""

    key: int
    columns: Indices
    basis: Array  # (q, columns): centres and scales the slopes, so that units and offsets do not matter
    start: float  # these three are variances in that basis
    least: float
    most: float
    # A plain category has a hyperprior, with this weight and about this variance. A bar has none.
    caution: float = 0.0
    centre: float = 1.0


def _basis(problem: Problem, key: int, columns: Indices) -> Array:
    layout, total = problem.layout.keys[key], problem.summary.total[FADED]
    means = np.append(1.0, total.mean)
    variances = np.append(0.0, total.squares(centred=True) / total.weight)
    basis = np.zeros((len(layout.own), len(columns)))
    for place, own in enumerate(columns):
        column, bar = layout.own[own], layout.bars[own]
        anchored = column != ONES and layout.own[0] == ONES and (bar == layout.bars[0] or bar == PLAIN)
        squares = variances[column] + (0.0 if anchored else means[column] ** 2)
        basis[own, place] = scale = ((squares or 1.0) * problem.summary.row_weight) ** -0.5
        if anchored:
            basis[0, place] = -means[column] * scale
    return basis


def _left(rows: Array) -> float:
    """The squares that regression on the other columns leaves of the last."""
    columns = rows[:, :-1] / np.maximum(np.linalg.norm(rows[:, :-1], axis=0), 1e-300)
    return float(np.sum((rows[:, -1] - columns @ np.linalg.lstsq(columns, rows[:, -1], rcond=1e-12)[0]) ** 2))


def _survey(problem: Problem, component: Component) -> Survey:
    key, total = problem.summary.keys[component.key], problem.total_rows
    column = problem.stored_root(component.key, component.basis)[:, 0]
    squares = (np.einsum("ril,i->rl", problem.crossing.triangles[component.key], column) ** 2).sum(axis=0)
    within = key.within @ problem.mix
    exact = np.sum(within[:, -1] ** 2) <= 1e-13 * np.sum(total[problem.layout.numeric.intercept :, -1] ** 2)
    everything = _left(total)
    left = max(_left(within), 1e-14 * everything, 1e-300)
    figures = problem.summary.total.count[FADED], max(everything - left, 0.0), left, exact
    return Survey.of(squares[None], *(np.array([figure]) for figure in figures))


def _most_for_a_bar(problem: Problem) -> float:
    """While the coefficients can absorb every row, the evidence may peak at no noise, which the rows do not show.

    A bar's variance is then at most the noise's times the rows. lme4 refuses such data, where a stream must begin.
    """
    rows, effects = problem.summary.rows, sum(key.pivots.size for key in problem.summary.keys)
    is_short = rows <= effects + len(problem.columns) and np.isnan(problem.stated.noise_sd).any()
    return float(rows) if is_short else _MOST_VARIANCE


def is_hidden(problem: Problem, component: Component) -> bool:
    """Whether flat coefficients take all that a bar's only level shows, so that no row bears on its variances."""
    own = np.array(problem.layout.keys[component.key].own)[component.columns]
    is_alone = len(problem.summary.keys[component.key]) == 1 and not component.caution
    return is_alone and all(column in problem.columns and problem.stated.is_flat(column) for column in own)


def _started(component: Component, survey: Survey) -> Component:
    """At the one-way analysis of variance's estimate, where it has one."""
    ratio = float(survey.variance[0] / survey.noise[0] / survey.unit[0])
    return (
        component._replace(start=min(ratio, component.most))
        if survey.levels[0] > 1 and 1e-6 < ratio < 1e6
        else component
    )


def components(problem: Problem) -> list[Component]:
    bars, plain, most = list[Component](), list[Component](), _most_for_a_bar(problem)
    for i, (key, sds) in enumerate(zip(problem.layout.keys, problem.stated.level_sds, strict=True)):
        learned, bar_of = np.flatnonzero(np.isnan(sds)), np.array(key.bars)
        least = _LEAST_SHARE * len(problem.summary.keys[i]) / problem.summary.total.count[FADED]
        for own in learned:
            columns = np.array([own]) if bar_of[own] == PLAIN else learned[bar_of[learned] == bar_of[own]]
            if own == columns[0]:
                found = Component(i, columns, _basis(problem, i, columns), 1.0, min(least, 1e-6), most)
                if bar_of[own] != PLAIN and len(key.own) == 1:
                    found = _started(found, _survey(problem, found))
                (plain if bar_of[own] == PLAIN else bars).append(found)
    if not plain:
        return bars
    surveys = Survey(*np.array([_survey(problem, component) for component in plain]).transpose(1, 2, 0))
    stated_noise = not np.isnan(problem.stated.noise_sd).any()
    (strengths,), (starts,), hyperprior = level_hyperprior(surveys, stated_noise=stated_noise)
    for i, (strength, start) in enumerate(zip(strengths, starts, strict=True)):
        caution, low, high = (float(values[0, i]) for values in hyperprior)
        start, least, most = np.exp([-start, -high, -low]) / strength
        plain[i] = plain[i]._replace(start=start, least=least, most=most, caution=caution, centre=1 / strength)
    return bars + plain
