"""An upper Cholesky factor in the shape of an arrow, whose size is linear in the levels of the largest key.

Its unknowns come in three sets: that key's effects, the other keys' effects, and the numeric coefficients.

    blocks   strips * scales   coupling        a small triangle for each level, and its rows to the right
             middle            across
                               corner

The last column of `coupling`, `across` and `corner` is the target's.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamblr.linalg import lapack, triangles
from streamblr.linalg.arrays import Array
from streamblr.linalg.gram import level_slices
from streamblr.linalg.strips import Strips
from streamblr.runtime.lazy import cached_property


class Unknowns(NamedTuple):
    """A batch of b vectors."""

    largest: Array  # (b, q, levels)
    others: Array  # (b, m), level by level
    numeric: Array  # (b, p)

    def products(self, other: Unknowns) -> Array:
        """(b, b'): each vector with each of the other's."""
        each = zip(self, other, strict=True)  # not `@`, which keeps the GIL when its result is small
        return np.asarray(sum(np.dot(a.reshape(len(a), -1), b.reshape(len(b), -1).T) for a, b in each))


class Scales:
    """A block-diagonal matrix that repeats one root for each level of a key."""

    def __init__(self, roots: Sequence[Array], levels: Sequence[int]) -> None:
        ends = np.cumsum([len(root) * count for root, count in zip(roots, levels, strict=True)], dtype=int).tolist()
        self.roots, self.spans = roots, list(map(slice, [0, *ends], ends))
        self.diagonal = None
        if all(len(root) == 1 for root in roots):
            self.diagonal = np.repeat(np.array([root[0, 0] for root in roots]), np.array(levels, int))

    def after(self, matrix: Array, *, transposed: bool = False) -> Array:
        """`matrix` times this one."""
        if self.diagonal is not None:
            return np.asarray(matrix * self.diagonal)
        result = np.empty(matrix.shape)
        for root, span in zip(self.roots, self.spans, strict=True):
            part = matrix[..., span]
            result[..., span] = (part.reshape(-1, len(root)) @ (root.T if transposed else root)).reshape(part.shape)
        return result

    def around(self, symmetric: Array, *, transposed: bool = False) -> Array:
        """S'AS, or transposed SAS'."""
        return self.after(self.after(symmetric, transposed=transposed).T, transposed=transposed).T


def mirrored(upper: Array) -> Array:
    """The symmetric matrix with this upper triangle."""
    return np.where(np.tri(len(upper), dtype=bool), upper.T, upper)


def solve_rows(triangle: Array, vectors: Array, *, transposed: bool = False) -> Array:
    """R^-1 v, or R^-T v, for each row v of `vectors`."""
    if not vectors.size:
        return vectors.copy()
    return lapack.solved(triangle, vectors.T, transposed=transposed).T


def invert_blocks(blocks: Array) -> Array:
    """For upper triangles of (q, q, levels)."""
    inverse = np.zeros(blocks.shape)
    for j in range(len(blocks)):
        inverse[j, j] = 1.0 / blocks[j, j]
        if j:
            inverse[:j, j] = -np.einsum("iml,ml->il", inverse[:j, :j], blocks[:j, j]) * inverse[j, j]
    return inverse


def fold_blocks(rows: Array, proper: Array) -> tuple[Array, Array, Array]:
    """Householder's update of diag(`proper`), which is ones and zeros, by each level's `rows` of (q, q, levels).

    Returns the triangles, and the two maps that take any further columns of those rows to their part beside the
    triangle and to what is left of them. All are (q, q, levels).
    """
    size, _, levels = rows.shape
    work, top = np.zeros((2 * size, size, levels)), np.zeros((size, 2 * size, levels))
    work[:size] = rows.transpose(1, 0, 2)
    work[np.arange(size, 2 * size), np.arange(size)] = 1.0
    for j, old in enumerate(proper):
        pivot = work[j]
        top[j, j] = new = np.sqrt(old + np.einsum("rl,rl->l", pivot, pivot))
        top[j, j + 1 :] = head = np.einsum("rl,crl->cl", pivot, work[j + 1 :]) / new
        for column, step in zip(work[j + 1 :], head / (old + new), strict=True):
            column -= step * pivot
    return top[:, :size], top[:, size:], work[size:].transpose(1, 0, 2)


class Coupling(NamedTuple):
    """Each level's rows over the numeric columns and the target, as a product that is never formed."""

    mix: Array  # (q, q, levels)
    rows: Array  # (p + 1, q, levels)

    def times(self, vectors: Array, levels: slice = slice(None)) -> Array:
        """From (b, p + 1), or (b, p) without the target, to (b, q, levels)."""
        rows = self.rows[: vectors.shape[1], :, levels]
        product = np.empty((len(vectors), *rows.shape[1:]))
        for i in range(rows.shape[1]):
            np.matmul(vectors, rows[:, i], out=product[:, i])
        return mixed(self.mix[..., levels], product)

    def transposed_times(self, vectors: Array) -> Array:
        """From (b, q, levels) to (b, p + 1)."""
        return np.tensordot(mixed(self.mix.transpose(1, 0, 2), vectors), self.rows, ([1, 2], [1, 2]))


def mixed(matrices: Array, vectors: Array) -> Array:
    """Each level's one of `matrices`, (q, q, levels), times its own `vectors`, (b, q, levels)."""
    return np.asarray(matrices * vectors if len(matrices) == 1 else np.einsum("ijl,bjl->bil", matrices, vectors))


@dataclass(frozen=True, eq=False)
class BlockArrow:
    blocks: Array  # (q, q, levels)
    inverse_blocks: Array
    strips: Strips
    scales: Scales
    coupling: Coupling
    middle: Array  # (m, m)
    across: Array  # (m, p + 1)
    corner: Array  # (p + 1, p + 1)

    def zeros(self, count: int) -> Unknowns:
        shapes = self.blocks.shape[1:], self.middle.shape[1:], (len(self.corner) - 1,)
        return Unknowns(*(np.zeros((count, *shape)) for shape in shapes))

    @property
    def log_determinant(self) -> float:
        pivots = np.einsum("iil->il", self.blocks), self.middle.diagonal(), self.corner.diagonal()[:-1]
        return sum(float(np.log(part).sum()) for part in pivots)

    @property
    def misfit(self) -> float:
        return float(self.corner[-1, -1] ** 2)

    def _known(self, others: Array, numeric: Array) -> Array:
        """What the later unknowns give to the levels' rows."""
        known = self.coupling.times(numeric)
        if self.strips.width:
            known += self.strips.times(self.scales.after(others, transposed=True))
        return known

    def solve(self, right: Unknowns) -> Unknowns:
        """R^-1 right."""
        numeric = solve_rows(self.corner[:-1, :-1], right.numeric)
        others = solve_rows(self.middle, right.others - numeric @ self.across[:, :-1].T)
        return Unknowns(mixed(self.inverse_blocks, right.largest - self._known(others, numeric)), others, numeric)

    def whiten(self, vectors: Unknowns) -> Unknowns:
        """R^-T vectors. Their products are the covariances of the unknowns' sums with those weights."""
        largest, others = mixed(self.inverse_blocks.transpose(1, 0, 2), vectors.largest), vectors.others
        if self.strips.width:
            others = others - self.scales.after(self.strips.transposed_times(largest))
        others = solve_rows(self.middle, others, transposed=True)
        known = (self.coupling.transposed_times(largest) + others @ self.across)[:, :-1]
        return Unknowns(largest, others, solve_rows(self.corner[:-1, :-1], vectors.numeric - known, transposed=True))

    @cached_property
    def mean(self) -> Unknowns:
        numeric = np.append(-solve_rows(self.corner[:-1, :-1], self.corner[:-1, -1:].T), 1.0)[None]
        others = solve_rows(self.middle, numeric @ self.across.T)
        return Unknowns(mixed(self.inverse_blocks, self._known(-others, numeric)), others, -numeric[:, :-1])

    @cached_property
    def later_loadings(self) -> tuple[Array, Array]:
        """The last p columns of R^-1, as rows: for the other keys' unknowns, and for the numeric ones."""
        numeric = triangles.invert(self.corner[None, :-1, :-1])[0].T
        return solve_rows(self.middle, -numeric @ self.across[:, :-1].T), numeric

    @cached_property
    def loadings(self) -> Unknowns:
        """Those, and the largest key's, not yet divided by its blocks."""
        others, numeric = self.later_loadings
        return Unknowns(self._known(-others, -numeric), others, numeric)

    @cached_property
    def _middle_covariance(self) -> Array:
        """Of the other keys' unknowns, given the numeric ones."""
        return mirrored(lapack.inverse_of_product(self.middle)) if len(self.middle) else self.middle

    @cached_property
    def scaled_middle_covariance(self) -> Array:
        return np.ascontiguousarray(self.scales.around(self._middle_covariance, transposed=True))

    @cached_property
    def strip_covariance(self) -> Array:
        """(q, q, levels): of each level's rows of R times the unknowns before the numeric ones, given those."""
        identity = np.eye(len(self.blocks))[:, :, None]
        if not self.strips.width:
            return np.broadcast_to(identity, self.blocks.shape)
        return self.strips.sandwiches(self.scaled_middle_covariance) + identity

    @cached_property
    def level_covariances(self) -> list[Array]:
        """The diagonal blocks of (R'R)^-1, as (q, q, levels): for the largest key, and then for each other."""
        inverse, (others, numeric), inner = self.inverse_blocks, self.later_loadings, self.strip_covariance.copy()
        for run in [slice(None)] if self.strips.width else level_slices(inner.shape[2], len(inner) * len(numeric)):
            largest = self.loadings.largest if self.strips.width else self.coupling.times(numeric, run)
            inner[..., run] += np.einsum("pil,pjl->ijl", largest, largest)
        found = [np.einsum("ikl,jkl->ijl", np.einsum("ijl,jkl->ikl", inverse, inner), inverse)]
        for root, span in zip(self.scales.roots, self.scales.spans, strict=True):
            own = np.arange(span.start, span.stop).reshape(-1, len(root)).T
            shared = np.einsum("pil,pjl->ijl", others[:, own], others[:, own])
            found.append(self._middle_covariance[own[:, None], own] + shared)
        return found
