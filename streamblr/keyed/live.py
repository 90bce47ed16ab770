"""A mixed model's factor while events arrive. Each is one rank-one update, whatever the number of levels.

A row is rotated into its own level's block. What is left of it is a row of the dense remainder, which is a
`SequentialPosterior` over the other keys' effects and the numeric coefficients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamblr.inference.layout import Layout
from streamblr.inference.mixed.solution import Solution
from streamblr.inference.priors import Prior
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.block_arrow import Scales
from streamblr.sequential import SequentialPosterior
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import Summary

# The factor holds the priors already, and its variances are to be relative to the noise.
_NO_PRIOR = Prior(ridge=0.0, noise_precision=1.0)


def room_for_levels(levels: int, flat: Mask) -> int:
    """How many new levels the dense remainder has room for, in a key that is not the largest."""
    return 0 if flat.any() else 16 + levels // 8


class Point(NamedTuple):
    """A row. A code beyond a key's levels is one that events have brought, and a negative one is unseen."""

    values: Array  # the summary's columns, about their origin
    codes: list[int]
    unseen: list[bool]


class Line(NamedTuple):
    """The line at a point: a known part, a row of the dense remainder, and independent standard normals."""

    offset: float
    row: Array
    normals: dict[tuple[int, int], Array]  # their weights, by key and level


class LiveFactor:
    """For one target. A level's block is spread over [its own columns, the other keys', the numeric ones, y]."""

    def __init__(self, solution: Solution) -> None:
        self._solution, problem, factor = solution, solution.problem, solution.factor
        self._largest, self._others = problem.crossing.largest, problem.crossing.others
        self._owns, self._mix = [np.array(key.own) for key in problem.layout.keys], problem.mix
        self._size, self._levels = factor.blocks.shape[1:]
        counts = [len(problem.summary.keys[i]) for i in self._others]
        room = [room_for_levels(n, problem.stated.flat[i]) for i, n in zip(self._others, counts, strict=True)]
        self._scales = Scales(factor.scales.roots, np.add(counts, room).tolist())
        spans = zip(factor.scales.spans, self._scales.spans, strict=True)
        self._places = np.array([new.start + i for old, new in spans for i in range(old.stop - old.start)], np.intp)
        middle = self._scales.spans[-1].stop if self._others else 0
        self._middle, self._width = slice(self._size, self._size + middle), self._size + middle + len(factor.corner)
        triangle = np.eye(middle + len(factor.corner))
        triangle[np.ix_(self._places, self._places)] = factor.middle
        triangle[self._places, middle:], triangle[middle:, middle:] = factor.across, factor.corner
        layout = Layout.numeric(len(triangle) - 1, False, 1)
        self._rest = SequentialPosterior.over(
            layout, _NO_PRIOR, Forgetting(), Summary.of_triangle(triangle)[None, None]
        )
        self._touched: dict[int, tuple[Indices | slice, Array]] = {}
        self.misfit, self.free = factor.misfit, solution.folded.free

    def _block(self, level: int) -> Array:
        factor, block = self._solution.factor, np.zeros((self._size, self._width))
        if level in self._touched:
            columns, values = self._touched[level]
            block[:, columns] = values
        elif level < self._levels:
            block[:, : self._size] = factor.blocks[..., level]
            block[:, self._middle.stop :] = factor.coupling.mix[..., level] @ factor.coupling.rows[..., level].T
            if self._others:
                columns, values = factor.strips.of_level(level)
                block[:, self._size + self._places[columns]] = values
        else:
            np.fill_diagonal(block, ~self._solution.problem.stated.flat[self._largest])
        return block

    def _row(self, point: Point) -> Array:
        row, values = np.zeros(self._width), point.values
        if not point.unseen[self._largest]:
            row[: self._size] = values[self._owns[self._largest]] @ self._solution.stored_roots[self._largest]
        for key, span in zip(self._others, self._scales.spans, strict=True):
            if not point.unseen[key]:
                start = self._size + span.start + point.codes[key] * len(own := self._owns[key])
                row[start : start + len(own)] = values[own]
        row[self._middle.stop :] = values @ self._mix
        return row

    def _of_rest(self, row: Array) -> Array:
        if self._others:
            row[self._middle] = self._scales.after(row[self._middle])
        return row[self._size : -1]

    def learn(self, point: Point, weight: float) -> None:
        level, row = point.codes[self._largest], self._row(point) * math.sqrt(weight)
        block = self._block(level)
        for j, upper in enumerate(block):  # Givens rotations, as in `rank_one_update`
            if value := float(row[j]):
                length = math.hypot(pivot := float(upper[j]), value)
                self.free += not pivot
                cos, sin = pivot / length, value / length
                block[j], row = cos * upper + sin * row, cos * row - sin * upper
                row[j] = 0.0
        columns = np.flatnonzero(block.any(axis=0)) if self._others else slice(None)
        self._touched[level] = columns, block[:, columns]
        x, y = self._of_rest(row), float(row[-1])
        before = self._rest.predict(x)
        self.misfit += ((y - before.mean) / before.se) ** 2
        self._rest.update(x, y)

    def _line(self, point: Point) -> Line:
        """The point's target is 0 before its origin is subtracted, so the line is minus the residual."""
        solution, row, normals = self._solution, self._row(point), {}
        offset = 0.0
        for key in (key for key, unseen in enumerate(point.unseen) if unseen):
            weights = point.values[self._owns[key]] @ solution.stored_roots[key]
            offset += float(weights @ solution.unseen_means[key])
            flat = solution.problem.stated.flat[key] & (weights != 0)
            normals[key, point.codes[key]] = np.where(flat, np.inf, weights * solution.tuning.widenings[key])
        if not point.unseen[self._largest]:
            level = point.codes[self._largest]
            normals[self._largest, level] = whitened = np.empty(self._size)
            for j, upper in enumerate(self._block(level)):
                whitened[j] = row[j] / upper[j]
                row -= whitened[j] * upper
        return Line(offset - float(row[-1]), self._of_rest(row), normals)

    def predict(self, point: Point) -> tuple[float, float]:
        """The line's mean, and its variance relative to the noise."""
        offset, row, normals = self._line(point)
        rest = self._rest.predict(row)
        return offset + rest.mean, rest.se_mean**2 + sum([float(one @ one) for one in normals.values()])

    def draw(self, points: Sequence[Point], noise: Array, random: np.random.Generator) -> Array:
        """(draws, points): the line, jointly, with its deviations scaled by each draw of the `noise`."""
        lines = list(map(self._line, points))
        rows, normals = np.array([line.row for line in lines]), dict[tuple[int, int], Array]()
        means = self._rest.predict(rows).mean
        deviations = self._rest.sample(len(noise), random, at=rows) - means
        for i, line in enumerate(lines):
            for level, weights in line.normals.items():
                if level not in normals:
                    normals[level] = random.standard_normal((len(noise), len(weights)))
                deviations[:, i] += normals[level] @ weights
        return np.asarray(means + [line.offset for line in lines] + noise[:, None] * deviations)
