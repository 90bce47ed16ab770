"""The keyed form of a summary, whose size follows the levels and the pairs of levels that occur.

A key is a categorical column, or a product of some, with the numeric columns that vary by its levels. Every key is
kept alike, so which one is the largest matters only on reading. Like `Summary`, this holds no prior and no names.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np

from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.cholesky import Cholesky
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.level_blocks import ONES, LevelBlocks, sums
from streamblr.summaries.pairs import Pairs
from streamblr.summaries.summary import FADED, LIFETIME, Summary

# For each key, the columns that vary by its levels. The ones come first, if they do.
Owns = Sequence[tuple[int, ...]]

# A level with less than so many rows' worth left has faded away. For a single row that takes 30 half-lives.
FADED_AWAY = 2.0**-30


def _copy(values: Array) -> Array:
    memory = scratch("copy", *values.shape)
    memory[...] = values
    return memory


def _origin(mean: Array, variance: Array, owns: Owns) -> Array:
    """For the ones and each column: its mean, where that dwarfs its spread. A slope without an intercept stays."""
    origin = np.append(0.0, np.where(mean**2 > 16 * variance, mean, 0.0))
    origin[[column for own in owns if ONES not in own for column in own]] = 0.0
    return origin


@dataclass(frozen=True, eq=False)
class KeyedSummary:
    """Over the columns [1, values - origin]. It never changes."""

    origin: Array
    # Of shape (views,), with the counts. Under forgetting it has the values too, whose lifetime the keys do not keep.
    tally: Summary
    keys: list[LevelBlocks]
    pairs: list[Pairs]  # for each two keys, in the order of `itertools.combinations`

    @classmethod
    @serial_blas
    def of(
        cls, block: Block, forgetting: Forgetting, owns: Owns, codes: Sequence[Indices], sizes: Sequence[int]
    ) -> KeyedSummary:
        """From rows with each key's `codes`, below its size. The block is overwritten."""
        values, weights = block.values[1:], block.weights
        sample = values[:, :: 1 + len(block) // 64] - values[:, :1]
        origin = _origin(values[:, 0] + sample.mean(axis=1), sample.var(axis=1), owns)
        for column in np.flatnonzero(origin):
            block.values[column] -= origin[column]
        if forgetting:
            keep = forgetting.keep(forgetting.ages(block.times, np.zeros(len(block), np.intp), 1)[0])
            keep[keep < 1e-100] = 0.0
            weights = keep if weights is None else keep * weights
        varying = [[None if column == ONES else block.values[column] for column in own] for own in owns]
        pairs = [
            Pairs.of((codes[a], codes[b]), (sizes[a], sizes[b]), (varying[a], varying[b]), weights)
            for a, b in combinations(range(len(owns)), 2)
        ]
        if forgetting:
            tally = summarise(replace(block, values=_copy(block.values)), forgetting)[0].moved(origin[1:])
        else:
            tally = Summary.of_weights(len(block), block.weights)
        keys = list[LevelBlocks]()
        for own, levels, size in zip(owns, codes, sizes, strict=True):
            totals = np.array([sums(levels, size, view) for view in (weights, block.weights)[: forgetting.views]])
            is_last = len(keys) == len(owns) - 1
            keys.append(LevelBlocks.of(own, totals, levels, block.values if is_last else _copy(block.values), weights))
        return cls(origin, tally, keys, pairs)

    @classmethod
    @serial_blas
    def of_dense(
        cls, summary: Summary, sources: Sequence[range], owns: Owns, spans: Sequence[Sequence[range]]
    ) -> KeyedSummary:
        """From a dense summary of shape (views,), in which each own column of each key fills a span.

        Each of the values is the sum of the dense columns in its range of `sources`.
        """
        total = summary.summed(sources)
        lifetime = total[LIFETIME]
        origin = _origin(lifetime.mean, lifetime.squares(centred=True) / lifetime.weight, owns)
        dense = summary[FADED].factor.uncentred()
        columns = np.column_stack([dense[:, 0], *(dense[:, 1:][:, source].sum(axis=1) for source in sources)])
        columns[0] = dense[0, 0] * (np.append(1.0, total.mean[FADED]) - origin)
        keys, blocks = [], []
        for own, own_spans in zip(owns, spans, strict=True):
            by_level = np.array([dense[:, 1:][:, span] for span in own_spans])
            norms = np.linalg.norm(by_level, axis=1)
            by_level -= origin[list(own), None, None] * by_level[0]
            totals = (summary.weight[:, None] * summary.mean)[:, own_spans[0]]
            if ONES not in own:  # the weights are not known, and the slopes' shares of the squares stand in
                squares = summary.squares(centred=False)[:, own_spans[0]]
                totals = squares * summary.weight[LIFETIME] / max(squares[LIFETIME].sum(), 1e-300)
            keys.append(LevelBlocks.of_dense(own, totals, by_level, norms, columns))
            blocks.append((by_level, norms))
        tally = total if len(total) > 1 else total.selected(np.empty(0, np.intp))
        return cls(origin, tally, keys, [_dense_pairs(*a, *b) for a, b in combinations(blocks, 2)])

    @classmethod
    @serial_blas
    def merged(
        cls,
        parts: Sequence[KeyedSummary],
        forgetting: Forgetting,
        codes: Sequence[Sequence[Indices]],
        sizes: Sequence[int],
    ) -> KeyedSummary:
        """The rows of the parts, in this order. `codes` says, for each key and part, what its levels become."""
        origin, tally = parts[0].origin, reduce(forgetting.joined, [part.tally for part in parts])
        later = float(tally.rows[FADED]) - np.cumsum([part.tally.rows[FADED] for part in parts])
        ages = tally.clock[FADED] - np.array([part.tally.clock[FADED] for part in parts]) if forgetting.timed else later
        parts = [part._aligned(origin, keep) for part, keep in zip(parts, forgetting.keep(ages), strict=True)]
        keys = [LevelBlocks.merged([part.keys[i] for part in parts], codes[i], size) for i, size in enumerate(sizes)]
        pairs = [
            Pairs.merged([p.pairs[i] for p in parts], list(zip(codes[a], codes[b], strict=True)), (sizes[a], sizes[b]))
            for i, (a, b) in enumerate(combinations(range(len(sizes)), 2))
        ]
        return cls(origin, tally, keys, pairs)

    def _aligned(self, origin: Array, keep: float) -> KeyedSummary:
        keys, pairs, offset = self.keys, self.pairs, self.origin - origin
        if keep < 1:
            keep = keep if keep > 1e-100 else 0.0
            keys, pairs = [key.scaled(keep) for key in keys], [pair.scaled(keep) for pair in pairs]
        if offset.any():
            offsets = combinations([offset[list(key.own)] for key in keys], 2)
            pairs = [pair.moved(*both) for pair, both in zip(pairs, offsets, strict=True)]
            keys = [key.moved(offset) for key in keys]
        return KeyedSummary(origin, self.tally, keys, pairs)

    def lasting(self) -> tuple[KeyedSummary, list[Indices]] | None:
        """The summary without the levels that have faded away, and those that stay. None if all do."""
        present = [key.totals[FADED] >= FADED_AWAY * self.row_weight for key in self.keys]
        if all(mask.all() for mask in present):
            return None
        kept, codes = list(map(np.flatnonzero, present)), [np.where(m, np.cumsum(m) - 1, -1) for m in present]
        pairs = [
            Pairs.merged([pair], [(codes[a], codes[b])], (len(kept[a]), len(kept[b])))
            for pair, (a, b) in zip(self.pairs, combinations(range(len(kept)), 2), strict=True)
        ]
        keys = [key[levels] for key, levels in zip(self.keys, kept, strict=True)]
        return KeyedSummary(self.origin, self.tally, keys, pairs), kept

    def reordered(self, columns: Indices) -> KeyedSummary:
        """With these columns in this order, the ones first."""
        tally = self.tally.extended(np.argsort(columns[1:]), len(columns) - 1) if self.tally.width else self.tally
        return KeyedSummary(self.origin[columns], tally, [key.reordered(columns) for key in self.keys], self.pairs)

    @cached_property
    @serial_blas
    def total(self) -> Summary:
        """Of the values themselves, as if there were no keys."""
        if self.tally.width:
            return self.tally
        factor = Cholesky.of_shifted(min(self.keys, key=len).without_levels(), self.origin[1:])
        return Summary(self.tally.counts, factor[None])

    @property
    def rows(self) -> int:
        return int(self.tally.rows[FADED])

    @property
    def row_weight(self) -> float:
        """The average, before forgetting."""
        return float(self.tally.weight[LIFETIME]) / self.rows

    @property
    def size(self) -> int:
        """What the time to merge or solve it follows."""
        return sum(map(len, self.keys)) + sum(map(len, self.pairs))

    def to_state(self) -> dict[str, Any]:
        keys, pairs = [key.to_state() for key in self.keys], [dict(vars(pair)) for pair in self.pairs]
        return {"origin": self.origin, "tally": self.tally.to_state(), "keys": keys, "pairs": pairs}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> KeyedSummary:
        pairs = [Pairs(pair["cells"], tuple(pair["shape"]), pair["sums"]) for pair in state["pairs"]]
        return cls(
            state["origin"], Summary.from_state(state["tally"]), [*map(LevelBlocks.from_state, state["keys"])], pairs
        )


def _dense_pairs(first: Array, a: Array, second: Array, b: Array) -> Pairs:
    """From two keys' columns in a dense factor, (own, rows, levels), and their norms.

    A pair that never occurred is rounding error there.
    """
    products = first.transpose(0, 2, 1)[:, None] @ second
    cells = np.flatnonzero((np.abs(products) > 1e-13 * a[:, None, :, None] * b[:, None]).any(axis=(0, 1)))
    return Pairs(cells, products.shape[2:], products.reshape(len(first), len(second), -1)[..., cells])
