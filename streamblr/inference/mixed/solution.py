"""One target's posterior: its coefficients as users read them, and its line at any rows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamblr.inference.mixed.layout import FIXED, PLAIN
from streamblr.inference.mixed.tuning import Folded
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_arrow import Unknowns
from streamblr.runtime.lazy import cached_property

UNSEEN = -1  # the code of a level that has no coefficient


class Coefficients(NamedTuple):
    """b sets of them or, for covariances, the diagonal blocks."""

    numeric: Array  # (b, 1 + features)
    keys: list[Array]  # (b, q, levels)


class Solution:
    """Variances are relative to the noise."""

    def __init__(self, folded: Folded) -> None:
        self.folded, self.problem, self.factor, self.tuning = folded, folded.problem, folded.factor, folded.tuning
        problem = self.problem
        self.stored_roots = [problem.stored_root(i, root) for i, root in enumerate(self.tuning.roots)]
        # The effects that are read as differences from their average, each as a key and one of its columns.
        self.centred = problem.pinned
        if problem.stated.prior.automatic:
            self.centred = [
                (i, own)
                for i, key in enumerate(problem.layout.keys)
                for own, (column, bar) in enumerate(zip(key.own, key.bars, strict=True))
                if bar in (PLAIN, FIXED) and column in problem.columns
            ]

    def _uncentred(self, unknowns: Unknowns) -> Coefficients:
        each = zip(self.tuning.roots, self.problem.crossing.by_key(unknowns), strict=True)
        return Coefficients(unknowns.numeric @ self.problem.to_raw.T, [root @ own for root, own in each])

    def deviations(self, whitened: Unknowns) -> Coefficients:
        """From the mean. Standard normals give draws."""
        values = self._uncentred(self.factor.solve(whitened))
        self._centre(values)
        return values

    def _centre(self, values: Coefficients) -> None:
        for key, own in self.centred:
            average = values.keys[key][:, own].mean(axis=1)
            values.keys[key][:, own] -= average[:, None]
            values.numeric[:, self.problem.layout.keys[key].own[own]] += average

    @cached_property
    def mean(self) -> Coefficients:
        values = self._uncentred(self.factor.mean)
        self._centre(values)
        each = zip(values.keys, self.problem.stated.level_means, strict=True)
        return Coefficients(values.numeric + self.problem.offset, [own + means[:, None] for own, means in each])

    @cached_property
    def blocks(self) -> Coefficients:
        """The covariance among the numeric coefficients, and among each level's effects."""
        root = self.factor.later_loadings[1] @ self.problem.to_raw.T
        each = zip(self.tuning.roots, self.folded.covariances, strict=True)
        blocks = Coefficients(root.T @ root, [np.tensordot(own, own @ inner, 1) for own, inner in each])
        if not self.centred:
            return blocks
        averages = self.factor.zeros(len(self.centred))
        views, receivers = self.problem.crossing.by_key(averages), np.zeros((len(self.centred), root.shape[1]))
        givers = [np.zeros((len(self.centred), len(own))) for own in self.tuning.roots]
        for i, (key, own) in enumerate(self.centred):
            views[key][i] = self.tuning.roots[key][own, :, None] / views[key].shape[2]
            givers[key][i, own], receivers[i, self.problem.layout.keys[key].own[own]] = -1.0, 1.0
        whitened = self.factor.whiten(averages)
        among, across = whitened.products(whitened), self._uncentred(self.factor.solve(whitened))
        parts = zip(
            [blocks.numeric[..., None], *blocks.keys],
            [across.numeric[..., None], *across.keys],
            [receivers, *givers],
            strict=True,
        )
        for block, covariances, moves in parts:
            one_way = np.tensordot(moves.T, covariances, 1)
            block += one_way + one_way.transpose(1, 0, 2) + (moves.T @ among @ moves)[..., None]
        return blocks

    def spread(self, key: int) -> Array:
        """(q, q): the prior covariance of a level's effects. Terms outside one bar are given as independent."""
        bars, root = np.array(self.problem.layout.keys[key].bars), self.tuning.roots[key]
        root = root * ((bars[:, None] == bars) & (bars >= 0) | np.eye(len(bars), dtype=bool))
        return np.asarray(root @ root.T)

    @cached_property
    def unseen_means(self) -> list[Array]:
        """For each key, the u of an unseen level: zero or, where there is no prior, the average level's."""
        return [
            np.where(flat, u.mean(axis=1), 0.0)
            for flat, u in zip(self.problem.stated.flat, self.folded.effects, strict=True)
        ]

    def unseen_variance(self, key: int, values: Array) -> Array:
        """For the (q, rows) by which u is multiplied."""
        unknowable = values[self.problem.stated.flat[key]].any(axis=0)
        return np.where(unknowable, np.inf, self.tuning.widenings[key] ** 2 @ values**2)

    def line(self, values: Array, codes: Sequence[Indices]) -> tuple[Array, Array]:
        """The mean and variance at rows of the summary's columns before the targets, about their origin."""
        problem, factor, crossing = self.problem, self.factor, self.problem.crossing
        numeric = problem.mix[: len(values)].T @ values
        mean = factor.mean.numeric[0] @ numeric[:-1] - numeric[-1] + problem.summary.origin[problem.target_column]
        loadings, variance = crossing.by_key(factor.loadings), np.zeros(len(mean))
        loaded, others = factor.loadings.numeric @ numeric[:-1], list[tuple[Indices, Array]]()
        for i, (key, levels) in enumerate(zip(problem.layout.keys, codes, strict=True)):
            own, unseen, levels = values[list(key.own)], levels == UNSEEN, np.maximum(levels, 0)
            weights = self.stored_roots[i].T @ own
            if unseen.any():
                mean[unseen] += self.unseen_means[i] @ weights[:, unseen]
                variance[unseen] += self.unseen_variance(i, weights[:, unseen])
                weights[:, unseen] = own[:, unseen] = 0.0
            mean += np.einsum("in,in->n", self.folded.effects[i].take(levels, axis=1), weights)
            if i == crossing.largest:
                largest = weights = np.einsum("jin,jn->in", factor.inverse_blocks.take(levels, axis=2), weights)
                variance += np.einsum("in,ijn,jn->n", weights, factor.strip_covariance[..., levels], weights)
            else:
                others += zip(crossing.columns(i, levels), own, strict=True)
            loaded += np.einsum("pin,in->pn", loadings[i].take(levels, axis=2), weights)
        if others:
            variance += self._from_others(np.maximum(codes[crossing.largest], 0), largest, others)
        return mean, np.maximum(variance, 0.0) + np.einsum("pn,pn->n", loaded, loaded)

    def _from_others(self, levels: Indices, largest: Array, others: Sequence[tuple[Indices, Array]]) -> Array:
        """What the other keys add to the variance, given their columns and values at each row."""
        covariance, variance = self.factor.scaled_middle_covariance, np.zeros(len(levels))
        for columns, values in others:
            variance += values * sum(covariance[columns, more] * their_values for more, their_values in others)
        for rows, places, products in self.factor.strips.in_turns(levels, covariance):
            for columns, values in others:
                variance[rows] -= (
                    2 * values[rows] * np.einsum("in,in->n", largest[:, rows], products[:, places, columns[rows]])
                )
        return variance
