"""Plain sums of products for the levels of a keyed model: from its summary, or from rows by a route of their own.

Z has a column for each key, each of its levels and each column that varies by level, in that order. V is the summary's
columns, [1, values - origin].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import sparse

from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.summaries.keyed import KeyedSummary


@dataclass(frozen=True)
class LevelColumns:
    """Where each key stands in Z."""

    owns: list[list[int]]  # for each key, the columns of V that vary by its levels
    levels: list[int]

    @classmethod
    def of(cls, summary: KeyedSummary) -> LevelColumns:
        return cls([list(key.own) for key in summary.keys], list(map(len, summary.keys)))

    @property
    def spans(self) -> list[slice]:
        ends = np.cumsum([0, *(len(own) * levels for own, levels in zip(self.owns, self.levels, strict=True))])
        return list(map(slice, ends[:-1], ends[1:]))

    @property
    def count(self) -> int:
        return int(self.spans[-1].stop)

    def places(self, key: int, levels: Indices) -> Indices:
        """(levels, own)."""
        size = len(self.owns[key])
        return np.asarray(self.spans[key].start + size * levels[:, None] + np.arange(size))

    def rows(self, values: Array, codes: Sequence[Indices]) -> sparse.csr_array:
        """Of Z, from the same rows of V and their levels. A negative code is no level."""
        places = np.hstack([self.places(key, np.maximum(levels, 0)) for key, levels in enumerate(codes)])
        entries = np.hstack([values[:, own] * (at >= 0)[:, None] for own, at in zip(self.owns, codes, strict=True)])
        starts = np.arange(len(values) + 1) * places.shape[1]
        return sparse.csr_array((entries.ravel(), places.ravel(), starts), (len(values), self.count))


def block_diagonal(blocks: Array) -> sparse.csr_array:
    """From (levels, q, q)."""
    return sparse.bsr_array((blocks, np.arange(len(blocks)), np.arange(len(blocks) + 1))).tocsr()


@dataclass
class LevelSums:
    """Weighted, and after forgetting."""

    among: sparse.csr_array  # Z'Z
    with_values: Array  # Z'V

    @classmethod
    def zeros(cls, columns: LevelColumns, width: int) -> LevelSums:
        return cls(sparse.csr_array((columns.count, columns.count)), np.zeros((columns.count, width)))

    @classmethod
    def of(cls, summary: KeyedSummary) -> LevelSums:
        """What a summary stands for."""
        columns, width, blocks, with_values = LevelColumns.of(summary), len(summary.origin), [], []
        for key, own in zip(summary.keys, columns.owns, strict=True):
            factor = key.factor_rows(np.eye(width))
            products = np.einsum("irl,krl->lik", factor[own], factor)
            blocks.append(block_diagonal(products[:, :, own]))
            with_values.append(products.reshape(-1, width))
        among = sparse.block_diag(blocks, "csr")
        for (a, b), pairs in zip(combinations(range(len(blocks)), 2), summary.pairs, strict=True):
            first, second = pairs.levels
            at = np.broadcast_arrays(columns.places(a, first).T[:, None], columns.places(b, second).T)
            crossed = sparse.csr_array((pairs.sums.ravel(), (at[0].ravel(), at[1].ravel())), among.shape)
            among += crossed + crossed.T
        return cls(among, np.vstack(with_values))

    def add(self, levels: sparse.csr_array, values: Array) -> None:
        """Rows of Z and V, each multiplied by the root of its weight."""
        transposed = levels.T.tocsr()
        self.among += transposed @ levels
        self.with_values += transposed @ values

    def differing(self, other: LevelSums, level_norms: Array, value_norms: Array, tolerance: float) -> Mask:
        """The columns of Z in which a sum is off by more than `tolerance` times the norms of its two columns."""
        slack = tolerance * level_norms
        found = ~np.all(np.abs(self.with_values - other.with_values) <= np.outer(slack, value_norms), axis=1)
        errors = (self.among - other.among).tocoo()
        found[errors.row[~(np.abs(errors.data) <= slack[errors.row] * level_norms[errors.col])]] = True
        return np.asarray(found)
