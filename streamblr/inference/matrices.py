"""Rows held in NumPy arrays: checked, cut into blocks and spread over threads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from streamblr.errors import DataError
from streamblr.inference.layout import Layout
from streamblr.inference.penalty import Unseen
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import Prediction
from streamblr.inference.results import by_target
from streamblr.linalg.arrays import LARGEST, UNUSABLE, Array, floats, suspect, unusable
from streamblr.linalg.thresholds import block_rows
from streamblr.runtime.threads import thread_map
from streamblr.summaries.blocks import Block, summarise
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import Summary

T = TypeVar("T")
_FEW_FLOPS = 250_000
_TILE_CELLS = 1 << 14


def matrix(values: Any, name: str, columns: int, rows: int | None = None) -> Any:
    """`values` as (rows, columns). Plain numeric arrays keep their type, and are converted a block at a time."""
    plain = type(values) is np.ndarray and values.dtype.kind in "fiub"
    array = values if plain else floats(values, name)
    if array.ndim == 1 and (columns == 1 or array.size == 0):
        array = array.reshape(len(array), columns)
    if array.ndim != 2 or array.shape[1] != columns or rows not in (None, len(array)):
        need = f"({'rows' if rows is None else rows}, {columns})" if columns != 1 or rows is None else f"({rows},)"
        raise DataError(f"{name} must have the shape {need}, not {np.shape(values)}.")
    return array


def vector(values: Any, name: str, size: int) -> Array:
    """`values` as `size` usable numbers."""
    row = floats(values, name)
    if row.size != size or row.ndim > 1:
        need = "1 number" if size == 1 else f"{size} numbers"
        raise DataError(f"{name} must hold {need}, not an array of shape {row.shape}.")
    if unusable(row) is not None:
        raise DataError(f"{name} holds a value that is {UNUSABLE}. Correct the row or leave it out.")
    return row.reshape(size)


def number(value: Any, name: str) -> float:
    return value if type(value) is float and abs(value) <= LARGEST else float(vector(value, name, 1)[0])


def require_usable(values: Array, name: str, first_row: int = 0) -> None:
    """`values` is (columns, rows)."""
    if (bad := unusable(values)) is not None:
        row, column = np.argwhere(bad.T)[0]
        raise DataError(
            f"Row {first_row + row} of {name} holds {values[column, row]}, and no value may be {UNUSABLE}. "
            f"Correct the row or leave it out."
        )


def _block(parts: list[Array], rows: slice, name: str) -> Block:
    parts = [part[rows] for part in parts]
    block = Block.allocate(sum(part.shape[1] for part in parts), len(parts[0]))
    first = 1
    for part in parts:
        # Rows in C order are transposed a cache-sized tile at a time.
        step = len(part) if part.strides[0] == part.itemsize else max(_TILE_CELLS // max(part.shape[1], 1), 256)
        for start in range(0, len(part), step):
            block.values[first : first + part.shape[1], start : start + step] = part[start : start + step].T
        first += part.shape[1]
    require_usable(block.values[1:], name, rows.start)
    return block


def _over_blocks(function: Callable[[slice], T], count: int, width: int) -> Iterator[T]:
    blocks = -(-count // block_rows(width))
    step = -(-count // max(blocks, 1)) or 1
    slices = (slice(start, start + step) for start in range(0, count, step))
    return thread_map(function, slices, None if blocks > 1 else 1)


def few_rows(layout: Layout, X: Any, y: Any) -> Block | None:
    """The rows as one block, if they are so few that the number of calls decides the time."""
    X, width = matrix(X, "X", layout.features), layout.features + layout.targets
    if not 0 < len(X) * (1 + width) ** 2 <= _FEW_FLOPS:
        return None
    values = np.empty((1 + width, len(X)))
    values[0], values[1 : 1 + layout.features] = 1.0, X.T
    values[1 + layout.features :] = matrix(y, "y", layout.targets, len(X)).T
    if suspect(values):
        require_usable(values[1:], "X and y")
    return Block(values)


def summarise_matrix(layout: Layout, forgetting: Forgetting, X: Any, y: Any, weights: Any, times: Any) -> Summary:
    """The summary of the rows, of shape (views,)."""
    X = matrix(X, "X", layout.features)
    y = matrix(y, "y", layout.targets, len(X))
    width = layout.features + layout.targets
    if weights is not None:
        weights = floats(matrix(weights, "weights", 1, len(X))[:, 0], "weights")
        require_usable(weights[None], "weights")
        if (weights < 0).any():
            raise DataError(f"Row {(weights < 0).argmax()} has a negative weight. Weights must be 0 or more.")
    if times is not None:
        times = floats(matrix(times, "times", 1, len(X))[:, 0], "times")
        require_usable(times[None], "times")

    def one(rows: slice) -> Summary:
        block = _block([X, y], rows, "X and y")
        block.times = None if times is None else times[rows]
        if weights is not None:
            block.weights = weights[rows]
            if not weights[rows].all():
                block = block.take(np.flatnonzero(block.weights))
        return summarise(block, forgetting)[0] if len(block) else Summary.empty(width, forgetting.views)

    if not len(X):
        return Summary.empty(width, forgetting.views)
    return reduce(forgetting.joined, _over_blocks(one, len(X), width))


def predict_matrix(posterior: Posterior, X: Any, unseen: Sequence[Unseen]) -> Prediction:
    layout = posterior.penalty.layout
    X = matrix(X, "X", layout.features)
    results = np.empty((3, layout.targets, len(X)))
    unseen = [column._replace(value=vector(column.value, repr(column.name), len(X))) for column in unseen]

    def one(rows: slice) -> None:
        for target in range(layout.targets):
            mean, variance = posterior.line(_block([X], rows, "X"), target)
            for column in unseen:
                posterior.add_unseen(
                    mean, variance, np.arange(len(mean)), column._replace(value=column.value[rows]), target
                )
            results[0, target, rows] = mean
            results[1, target, rows], results[2, target, rows] = posterior.errors(variance, target)

    for _ in _over_blocks(one, len(X), 1 + layout.features):
        pass
    mean, se, se_mean = results[:, 0] if layout.targets == 1 else map(by_target, results)
    return Prediction(mean, se, se_mean, posterior.penalty.reported_dof(posterior.dof))
