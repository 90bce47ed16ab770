"""From a block of rows to its summary."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from streamblr.linalg import gram
from streamblr.linalg.arrays import Array, Indices, scratch
from streamblr.linalg.cholesky import Cholesky
from streamblr.linalg.gram import Indicators
from streamblr.linalg.thresholds import factors_groups_at_once
from streamblr.runtime.blas import serial_blas
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import Summary


@dataclass
class Block:
    """Rows with finite values and positive weights.

    `values` is (1 + k, n): a spare row that will hold the ones, then a row for each dense column. `order` lists,
    for each column of the summary, its place in [sparse..., dense]. Rows at `dropped` may hold anything.
    """

    values: Array
    weights: Array | None = None
    times: Array | None = None
    sparse: list[Indicators] = field(default_factory=list)
    order: Indices | None = None
    dropped: Indices | None = None

    @classmethod
    def allocate(cls, width: int, rows: int) -> Block:
        """A block over this thread's scratch memory."""
        return cls(scratch("block", 1 + width, rows))

    def __len__(self) -> int:
        return int(self.values.shape[1])

    @property
    def width(self) -> int:
        return len(self.values) - 1 + sum(term.size for term in self.sparse)

    def take(self, rows: Indices) -> Block:
        return Block(
            np.take(self.values, rows, axis=1),
            None if self.weights is None else self.weights[rows],
            None if self.times is None else self.times[rows],
            [term[rows] for term in self.sparse],
            self.order,
        )

    def columns(self) -> Array:
        """(width, n), with the indicators written out."""
        if not self.sparse:
            return self.values[1:]
        return np.vstack([*(term.dense() for term in self.sparse), self.values[1:]])[self.order]


def members_of(groups: Indices, n_groups: int) -> list[Indices]:
    """Each group's rows, in order. Narrow integers get NumPy's radix sort."""
    ends = np.cumsum(np.bincount(groups, minlength=n_groups))
    return np.split(np.argsort(groups.astype(np.min_scalar_type(n_groups)), kind="stable"), ends[:-1])


def _shift(block: Block, weights: Array | None) -> Array:
    """Move the dense columns near their means, and return by how much. A constant column becomes exactly 0."""
    values = block.values[1:]
    if weights is not None and weights.max() > 100 * weights.min():  # a sample could miss the rows that matter
        shift = values[:, weights.argmax()].copy()
    else:
        sample = values[:, :: 1 + len(block) // 32] - values[:, :1]
        offset = sample.sum(axis=1) / sample.shape[1]
        shift = values[:, 0] + offset
        if (shift**2 <= np.einsum("ij,ij->i", sample, sample) / sample.shape[1] - offset**2).all():
            return np.zeros(len(shift))
    values -= shift[:, None]
    return shift


def _factor(block: Block, weights: Array | None) -> Cholesky:
    """Overwrites the block."""
    values, sparse, dropped = block.values, block.sparse, block.dropped
    if dropped is not None:
        gaps = np.flatnonzero(dropped != np.arange(len(dropped)))
        values[:, dropped] = values[:, gaps[0] if len(gaps) else len(dropped), None]
    shift = _shift(block, weights)
    values[0] = 1.0
    if weights is not None:
        roots = np.sqrt(weights)
        values *= roots
        sparse = [term.scaled(roots) for term in sparse]
    if dropped is not None:
        values[:, dropped] = 0.0
    order = None
    if block.order is not None:
        ones = block.width - len(shift)
        order = np.append(ones, block.order + (block.order >= ones))
        shift = np.append(np.zeros(ones), shift)[block.order]
    return Cholesky.of_shifted(gram.factor(sparse, values, order), shift)


def _factor_groups(block: Block, weights: Array | None, groups: Indices | None, n_groups: int) -> Cholesky:
    if groups is None or n_groups == 1:
        return _factor(block, weights)[None]
    if factors_groups_at_once(len(block), block.width, n_groups):
        from streamblr.linalg.stacks import factor_stack

        return Cholesky.of_shifted(*factor_stack(block.columns(), weights, groups, n_groups))
    members = members_of(groups, n_groups)
    parts = [_factor(block.take(rows), None if weights is None else weights[rows]) for rows in members]
    return Cholesky.stack(parts)


def _sparse_logs(weights: Array) -> Array:
    """Values that add up to the sum of the logs. A product of 16 weights is far cheaper than 15 more logs."""
    if not 1e-15 < weights.min() <= weights.max() < 1e15:
        return np.log(weights)
    even = len(weights) // 16 * 16
    return np.log(np.append(weights[:even].reshape(16, -1).prod(axis=0), weights[even:]))


@serial_blas
def summarise(block: Block, forgetting: Forgetting, groups: Indices | None = None, n_groups: int = 1) -> Summary:
    """The summaries of `block`, of shape (groups, views). The block is overwritten.

    Every group must have a row. Only a plain block may have dropped rows: one without weights, indicators,
    groups or forgetting.
    """

    def total(values: Array | None) -> Array | float:
        if groups is not None:
            return np.bincount(groups, values, n_groups).astype(float)
        if values is not None:
            return float(values.sum())
        return len(block) - (0 if block.dropped is None else len(block.dropped))

    def view(rows: Block, keep: Array | None) -> Summary:
        weights = block.weights if keep is None else keep if block.weights is None else keep * block.weights
        summary = Summary.uncounted(_factor_groups(rows, weights, groups, n_groups))
        summary.rows[...] = total(None)
        summary.count[...] = summary.rows if keep is None else total(keep)
        if block.weights is not None:
            logs = _sparse_logs(block.weights) if groups is None and keep is None else np.log(block.weights)
            summary.log_weight[...] = total(logs if keep is None else logs * keep)
        return summary

    if not forgetting:
        return view(block, None)[:, None]
    everyone = np.zeros(len(block), np.intp) if groups is None else groups
    ages, clocks = forgetting.ages(block.times, everyone, n_groups)
    keep = forgetting.keep(ages)
    keep[keep < 1e-100] = 0.0  # subnormal products are slow, and such rows change nothing
    faded = view(Block(block.values.copy(), sparse=block.sparse, order=block.order), keep)
    faded.clock[...] = clocks
    return Summary.stack([faded, view(block, None)], axis=1)
