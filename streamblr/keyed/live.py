"""A mixed model's factor while events arrive. Each is one rank-one update, whatever the number of levels.

A row is rotated into its own level's block. What is left of it is a row of the dense remainder, which is over the
other keys' effects and the numeric coefficients. `linalg.arrow_kernels` describes the arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from streamblr.inference.mixed.solution import UNSEEN, Solution
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.block_arrow import BlockArrow
from streamblr.linalg.gram import level_slices
from streamblr.runtime.lazy import LazyModule
from streamblr.summaries.summary import FADED

if TYPE_CHECKING:
    from streamblr.linalg import arrow_kernels
else:
    arrow_kernels = LazyModule("streamblr.linalg.arrow_kernels")

# Beside a variance between levels that is so many times larger, the noise is rounding error.
_NO_NOISE = 1e12


def _with_room(count: int) -> int:
    return count + count // 4 + 16


def _padded(array: NDArray[Any], *lengths: int) -> NDArray[Any]:
    """With zeros up to these lengths of its first axes. Unlike `np.pad`, it touches none of their memory."""
    padded = np.zeros((*lengths, *array.shape[len(lengths) :]), array.dtype)
    padded[tuple(map(slice, array.shape))] = array
    return padded


def _blocks(factor: BlockArrow) -> Array:
    size, _, levels = factor.blocks.shape
    blocks = np.zeros((_with_room(levels), size, size + len(factor.corner)))
    for run in level_slices(levels, blocks[0].size):
        mix, rows = (part[..., run] for part in factor.coupling)
        blocks[:levels][run, :, :size] = factor.blocks[..., run].transpose(2, 0, 1)
        blocks[:levels][run, :, size:] = np.einsum("ijl,cjl->lic", mix, rows[::-1])
    return blocks


def _scaled_entries(factor: BlockArrow) -> Array:
    """(entries, q): the strips times their scales. A strip has all of a level's columns or none, side by side."""
    strips, entries = factor.strips, np.empty(factor.strips.values.shape)
    for root, span in zip(factor.scales.roots, factor.scales.spans, strict=True):
        own = np.flatnonzero((span.start <= strips.columns) & (strips.columns < span.stop))
        by_level = strips.values.take(own, axis=1).reshape(-1, len(root))
        entries[:, own] = np.dot(by_level, root).reshape(len(entries), -1)
    return entries.T


class LiveFactor:
    """For one target. A row's `values` are the summary's columns about their origin.

    Of its `codes`, a negative one is an unseen level, and in learning the one after a key's last is a new level.
    """

    def __init__(self, solution: Solution) -> None:
        problem, factor, keys = solution.problem, solution.factor, solution.problem.layout.keys
        self.free, self._largest = solution.folded.free, problem.crossing.largest
        self._is_learned = [np.isnan(sds).any() for sds in problem.stated.level_sds]
        self._least_between = 1 / float(problem.summary.total.weight[FADED])

        identity = np.eye(len(problem.mix))
        owns = [identity[:, list(key.own)] @ root for key, root in zip(keys, solution.stored_roots, strict=True)]
        self._mix = np.ascontiguousarray(np.hstack([*owns, problem.mix[:, ::-1]]))
        self._widths = [len(key.own) for key in keys]
        self._starts = np.cumsum([0, *self._widths])
        flat = np.concatenate(problem.stated.flat)
        unseen_sds = np.where(flat, np.inf, np.concatenate(solution.tuning.widenings))
        self._unseen = np.array([np.concatenate(solution.unseen_means), unseen_sds])

        middle, self._size = len(factor.middle), len(factor.middle) + len(factor.corner)
        self._triangle = np.zeros((_with_room(self._size),) * 2)
        upper = self._triangle[: self._size, : self._size][::-1, ::-1]
        upper[:middle, :middle], upper[:middle, middle:] = factor.middle, factor.across
        upper[middle:, middle:] = factor.corner
        # For each other key, the places of its levels in the triangle.
        self._places = {
            key: list(range(self._size - 1 - span.start, self._size - 1 - span.stop, -self._widths[key]))
            for key, span in zip(problem.crossing.others, factor.scales.spans, strict=True)
        }

        self._blocks, self._levels = _blocks(factor), factor.blocks.shape[2]
        self._new_block = np.eye(*self._blocks.shape[1:]) * ~problem.stated.flat[self._largest][:, None]
        starts, self._used = factor.strips.starts, len(factor.strips.columns)
        self._spans = _padded(np.column_stack([starts[:-1], np.diff(starts), np.diff(starts)]), len(self._blocks))
        self._columns = _padded(self._size - 1 - factor.strips.columns, 2 * self._used)
        self._entries = _padded(_scaled_entries(factor), 2 * self._used)
        self._gather()

    @property
    def misfit(self) -> float:
        return self._triangle.item(0) ** 2

    def _gather(self) -> None:
        """What the kernels take, once and for all events until an array grows."""
        strips = self._spans, self._columns, self._entries
        self._arrays = self._mix, self._starts, self._largest, self._blocks, *strips, self._triangle

    def _placed(self, codes: Sequence[int]) -> Indices:
        found = list(codes)
        for key, places in self._places.items():
            found[key] = places[codes[key]] if codes[key] >= 0 else UNSEEN
        return np.array(found, np.intp)

    def _make_room(self, codes: Sequence[int]) -> None:
        if codes[self._largest] == self._levels:
            if self._levels == len(self._blocks):
                self._blocks = _padded(self._blocks, _with_room(self._levels))
                self._spans = _padded(self._spans, len(self._blocks))
                self._gather()
            self._blocks[self._levels] = self._new_block
            self._levels += 1
        for key, places in self._places.items():
            if codes[key] == len(places):
                new = range(self._size, self._size + self._widths[key])
                if new.stop > len(self._triangle):
                    self._triangle = _padded(self._triangle, _with_room(new.stop), _with_room(new.stop))
                    self._gather()
                self._triangle[new, new], self._size = 1.0, new.stop
                places.append(new[-1])
        # A strip's room doubles each time that it moves, up to twice the triangle's size.
        if self._places and (most := self._used + 4 * self._size) > len(self._columns):
            self._columns, self._entries = _padded(self._columns, 2 * most), _padded(self._entries, 2 * most)
            self._gather()

    def learn(self, values: Array, codes: Sequence[int], weight: float) -> None:
        self._make_room(codes)
        self._used, first_rows = arrow_kernels.learn(
            values, self._placed(codes), weight, self._size, self._used, *self._arrays
        )
        self.free += first_rows

    def _line(self, values: Array, codes: Sequence[int], normals: Array) -> tuple[float, float]:
        return arrow_kernels.whiten(values, self._placed(codes), normals, self._unseen, *self._arrays)

    def predict(self, values: Array, codes: Sequence[int]) -> tuple[float, float]:
        """The line's mean, and its variance relative to the noise."""
        return self._line(values, codes, np.zeros(self._unseen.shape[1] + self._size))

    def _beyond_reml(self, key: int, values: Array, codes: Sequence[int], variances: Array) -> Array:
        """The SD of one more normal for each row's level, where REML has put a variance at zero.

        A bandit would stop exploring there. So levels differ by at least the error of the mean of all rows, and if the
        rows show no noise, the SD between levels stands in for it. `variances` are the line's.
        """
        between = np.sum((values @ self._mix[:, self._starts[key] : self._starts[key + 1]]) ** 2, axis=1)
        lacks_noise = (between > _NO_NOISE) & (np.array(codes) >= 0)
        more = np.where(lacks_noise, between * np.minimum(variances, 1.0), self._least_between - between)
        return np.asarray(np.sqrt(np.maximum(more, 0.0)))

    def draw(self, values: Array, codes: Sequence[Sequence[int]], noise: Array, random: np.random.Generator) -> Array:
        """(draws, rows): the line, jointly, with its deviations scaled by each draw of the `noise`."""
        normals = np.zeros((len(values), self._unseen.shape[1] + self._size))
        means = np.array([self._line(*row)[0] for row in zip(values, codes, normals, strict=True)])
        *by_key, shared = np.split(normals, self._starts[1:], axis=1)
        deviations = np.einsum("dn,rn->dr", random.standard_normal((len(noise), self._size)), shared)
        variances = np.einsum("rn,rn->r", normals, normals)
        for key, (own, weights) in enumerate(zip(zip(*codes, strict=True), by_key, strict=False)):
            if self._is_learned[key] and (more := self._beyond_reml(key, values, own, variances)).any():
                weights = np.column_stack([weights, more])
            levels = {code: i for i, code in enumerate(dict.fromkeys(own))}
            draws = random.standard_normal((len(noise), len(levels), weights.shape[1]))
            deviations += np.einsum("drq,rq->dr", draws[:, [levels[code] for code in own]], weights)
        return np.asarray(means + noise[:, None] * deviations)
