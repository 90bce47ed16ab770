"""The hyperprior for each pooled term, from a one-way analysis of variance, and the prior for an unseen level."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from streamblr.inference.automatic.hyperprior import Hyperprior
from streamblr.inference.automatic.moments import Moments
from streamblr.inference.automatic.search import TINY
from streamblr.linalg.arrays import Array, Indices, Mask

# With more levels than this the hyperprior weakens, and a term's SD tends to REML's.
_CAUTIOUS_LEVELS = 30
# The most strength for two levels, as a share of the smaller one's rows. Their difference is then least squares'.
_TWO_LEVEL_SHARE = 1e-5
# The log of the least strength, in rows' worth, which keeps a perfect fit clear of rounding error.
_LOG_FLOOR = -58.0
# A level counts as present from this many rows' worth.
_LEAST_WORTH = 0.01
# A term fits the target exactly when it leaves less than this share of the squares.
_EXACT = 1e-13


class Survey(NamedTuple):
    """Terms, each seen alone. Each field is (b,) for one term, and (b, terms) once they are stacked."""

    unit: Array  # the strength that equals one row
    levels: Array  # how many are present
    smallest: Array  # the least rows' worth among them
    variance: Array  # of the effects, kept clear of zero
    noise: Array  # the variance within levels, or infinity if the target is constant within each

    @classmethod
    def of(cls, squares: Array, count: Array, between: Array, within: Array, exact: Mask) -> Survey:
        """From each level's sum of squares, (b, levels), and the target's between the levels and within them."""
        rows = np.maximum(count, 1.0)
        unit = np.where(squares.any(axis=1), squares.sum(axis=1) / rows, 1.0)
        worth = squares / unit[:, None]
        present = worth > _LEAST_WORTH
        levels = np.maximum(present.sum(axis=1), 1.0)
        noise, least = within / np.maximum(rows - levels, 1), np.sqrt(np.minimum(levels, _CAUTIOUS_LEVELS)) / levels
        variance = np.maximum(between / np.maximum(levels - 1, 1) - noise, noise * least) * levels / rows
        smallest = worth.min(axis=1, where=present, initial=np.inf)
        return cls(unit, levels, smallest, variance, np.where(exact, np.inf, noise))


def _less(data: Moments, others: Indices) -> Array:
    """The target's column of the factor, less roughly what some other columns explain."""
    target, varied = data.factor[:, :, -1:], (data.squares > data.rounding)[:, others]
    columns = data.factor[:, :, others] / np.sqrt(np.where(varied, data.squares[:, others], np.inf))[:, None]
    ridge = np.where(data.count > 5 * varied.sum(axis=1), 1e-6, 1.0)[:, None, None] * np.eye(len(others))
    across = columns.transpose(0, 2, 1)
    return np.asarray(target - columns @ np.linalg.solve(across @ columns + ridge, across @ target))[:, :, 0]


def _one_way(data: Moments, target: Array, sets: Array, intercept: bool) -> tuple[Array, Array]:
    """(b, terms): the squares between and within levels. A term's columns never overlap, so each takes a division."""
    cross, total = (target[:, None] @ data.factor)[:, 0], (target**2).sum(axis=1, keepdims=True)
    if not intercept:
        cross = cross + data.weight[:, None] * data.mean * data.mean[:, -1:]
        total = total + data.weight[:, None] * data.mean[:, -1:] ** 2
    between = ((cross / np.sqrt(np.maximum(data.raw_squares, TINY))) ** 2)[:, :-1] @ sets
    return between, np.maximum(total - between, _EXACT / 10 * total + TINY)


def survey(data: Moments, sets: Array, intercept: bool) -> Survey:
    """Of the terms whose columns `sets` marks, as (features, terms)."""
    between, within = _one_way(data, data.factor[:, :, -1], sets, intercept)
    exact = within <= _EXACT * between + TINY
    if len(others := np.flatnonzero(~sets.any(axis=1))):
        between, within = _one_way(data, _less(data, others), sets, intercept)
    each = [
        Survey.of(data.raw_squares[:, np.flatnonzero(own)], data.count, between[:, i], within[:, i], exact[:, i])
        for i, own in enumerate(sets.T)
    ]
    return Survey(*np.array(each).transpose(1, 2, 0))


def level_hyperprior(terms: Survey, *, stated_noise: bool) -> tuple[Array, Array, Hyperprior]:
    """Each term's central strength, the log multiple of it at which the search starts, and that log's hyperprior."""
    exact = terms.noise == np.inf
    start = np.where(exact, 0.0, np.log(terms.noise.min(axis=1, keepdims=True)) - np.log(terms.variance))
    # The hyperprior is centred on the widest term, or a parent would vanish beside children far above the noise.
    centre = np.maximum(start.min(axis=1, keepdims=True, initial=0.0), _LOG_FLOOR)
    high = np.where(terms.levels == 2, np.log(_TWO_LEVEL_SHARE * terms.smallest), -_LOG_FLOOR)
    low = np.full(high.shape, _LOG_FLOOR)
    if not stated_noise:  # with no spread within any level the evidence peaks at no noise, so one row stands in
        low[exact] = high[exact] = 0.0
    caution = np.minimum(1.0, _CAUTIOUS_LEVELS / terms.levels)
    prior = Hyperprior(caution, low - centre, high - centre)
    return terms.unit * np.exp(centre), np.clip(start, low, high) - centre, prior


def unseen_strengths(strengths: Array, penalties: Array, determined: Array, noise: Array) -> Array:
    """For a new level: its term's prior, widened as Student's t is, because few levels tell their SD poorly.

    All are (b, terms) but the `noise` variance, which is (b,). `determined` is each term's part of the hat
    matrix's trace, and `penalties` its strength times the sum of its squared effects.
    """
    levels = np.maximum(determined, 1.0)
    return np.asarray(strengths / np.maximum(penalties / noise[:, None] / levels * np.exp(3 / levels), 1.0))
