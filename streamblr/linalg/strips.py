"""The sparse rows that couple each level of the largest key to the levels of the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.thresholds import STRIP_DENSE_FLOPS, STRIP_DENSE_SHARE, STRIP_SLAB_CELLS
from streamblr.runtime.lazy import LazyModule, cached_property

if TYPE_CHECKING:
    from streamblr.linalg import strip_kernels
else:
    strip_kernels = LazyModule("streamblr.linalg.strip_kernels")


@dataclass(frozen=True, eq=False)
class Strips:
    """Each level has q rows of `width` columns. They are zero except at `columns[starts[level]:starts[level + 1]]`."""

    starts: Indices
    columns: Indices
    values: Array  # (q, entries)
    width: int

    @classmethod
    def of(cls, parts: Sequence[tuple[Indices, Indices, Array]], rows: int, levels: int, width: int) -> Strips:
        """From entries' levels, columns and values. Each level's columns must ascend through the parts."""
        if not parts:
            return cls(np.zeros(1, np.intp), np.empty(0, np.intp), np.empty((rows, 0)), 0)
        owners, columns, values = (np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))
        order = np.argsort(owners, kind="stable")
        starts = np.append(0, np.cumsum(np.bincount(owners, minlength=levels)))
        return cls(starts, columns[order], values.take(order, axis=1), width)

    @cached_property
    def _matrices(self) -> list[Any]:
        """For each of the q rows, a sparse matrix of (levels, width)."""
        from scipy.sparse import csr_array

        return [csr_array((row, self.columns, self.starts), (len(self.starts) - 1, self.width)) for row in self.values]

    def mixed(self, matrices: Array) -> Strips:
        """Each level's rows, multiplied from the left by its own one of `matrices`, which is (q, q, levels)."""
        each = np.repeat(matrices, np.diff(self.starts), axis=2)
        return replace(self, values=np.einsum("abn,bn->an", each, self.values, order="C"))

    def times(self, vectors: Array) -> Array:
        """From (k, width) to (k, q, levels)."""
        return np.stack([(matrix @ vectors.T).T for matrix in self._matrices], axis=1)

    def transposed_times(self, vectors: Array) -> Array:
        """From (k, q, levels) to (k, width)."""
        return np.asarray(sum((matrix.T @ vectors[:, row].T).T for row, matrix in enumerate(self._matrices)))

    def in_turns(self, levels: Indices, matrix: Array) -> Iterator[tuple[Indices, Indices, Array]]:
        """The levels' rows times a matrix of (width, k), a slab of (q, distinct levels, k) at a time.

        With each come the places in `levels` that it serves, and their places in it.
        """
        order, step = np.argsort(levels, kind="stable"), self._slab_levels
        distinct, firsts, places = np.unique(levels[order], return_index=True, return_inverse=True)
        ends = np.append(firsts[step::step], len(levels))
        for start, end in zip(range(0, len(distinct), step), ends, strict=True):
            products = np.array([rows[distinct[start : start + step]] @ matrix for rows in self._matrices])
            yield order[firsts[start] : end], places[firsts[start] : end] - start, products

    @property
    def _slab_levels(self) -> int:
        return max(1, STRIP_SLAB_CELLS // (self.width * len(self.values)))

    def of_level(self, level: int) -> tuple[Indices, Array]:
        entries = slice(self.starts[level], self.starts[level + 1])
        return self.columns[entries], self.values[:, entries]

    @cached_property
    def _dense_and_sparse(self) -> tuple[Indices, Indices]:
        """The levels that BLAS handles quicker written out in full, and the others."""
        counts = np.diff(self.starts)
        sparse = counts < STRIP_DENSE_SHARE * self.width
        if sparse.sum() * len(self.values) * self.width**2 <= STRIP_DENSE_FLOPS:
            sparse[:] = False
        return np.flatnonzero(~sparse), np.flatnonzero(sparse)

    def _slabs(self) -> Iterator[tuple[Indices, Array]]:
        """Some of the dense levels, and their rows as (q, levels, width)."""
        dense, step = self._dense_and_sparse[0], self._slab_levels
        for start in range(0, len(dense), step):
            levels = dense[start : start + step]
            yield levels, np.array([matrix[levels].toarray() for matrix in self._matrices])

    def gram(self) -> Array:
        """V'V for the matrix V of every level's rows. Only the upper triangle is meaningful."""
        total = np.zeros((self.width, self.width))
        for _, slab in self._slabs():
            rows = slab.reshape(-1, self.width)
            total += rows.T @ rows
        if len(sparse := self._dense_and_sparse[1]):
            strip_kernels.add_gram(self.starts, self.columns, self.values, sparse, total)
        return total

    def sandwiches(self, symmetric: Array) -> Array:
        """(q, q, levels): V S V' for each level's rows V."""
        result = np.zeros((len(self.values), len(self.values), len(self.starts) - 1))
        for levels, slab in self._slabs():
            result[..., levels] = np.einsum("alm,blm->abl", slab @ symmetric, slab)
        if len(sparse := self._dense_and_sparse[1]):
            strip_kernels.fill_sandwiches(self.starts, self.columns, self.values, sparse, symmetric, result)
        return result
