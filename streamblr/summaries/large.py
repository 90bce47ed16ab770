"""Stacks of summaries, of shape (groups, views), that may be too large to hold as squares.

Such a stack's factor is `PackedFactors`. It has its counts, and can be indexed by group, assigned to and copied. All
else goes through these functions, which work on a slice of the groups at a time.
"""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from streamblr.linalg.arrays import Indices
from streamblr.linalg.cholesky import Cholesky
from streamblr.linalg.packed import PackedFactors
from streamblr.linalg.thresholds import is_held_packed, slices_of_stack
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import Summary


def is_packed(stack: Summary) -> bool:
    return isinstance(cast(object, stack.factor), PackedFactors)


def empty(width: int, groups: int, views: int) -> Summary:
    if not is_held_packed(groups, width):
        return Summary.empty(width, 0, views).lengthened(groups)
    return Summary.uncounted(cast(Cholesky, PackedFactors.zeros(width, groups, views)))


def from_state(state: dict[str, Any]) -> Summary:
    if not is_held_packed(len(state["counts"]), state["width"]):
        return Summary.from_state(state)
    stored = state["factor"]  # one array, if it has been through a checkpoint
    factor = stored.copy() if isinstance(stored, PackedFactors) else PackedFactors.over(stored, state["width"])
    stack = Summary.uncounted(cast(Cholesky, factor))
    stack.counts[...] = np.reshape(state["counts"], stack.counts.shape)
    return stack


def taken(stack: Summary, groups: slice | Indices) -> Summary:
    """Some groups, which stay packed if they are many."""
    if is_packed(stack) and is_held_packed(len(counts := stack.counts[groups]), stack.width):
        return Summary(counts.copy(), cast(Cholesky, cast(PackedFactors, stack.factor).take(groups)))
    return stack[groups]


def padded(stack: Summary, length: int) -> Summary:
    """Lengthened with empty summaries."""
    longer = empty(stack.width, length, stack.shape[1])
    longer[: len(stack)] = stack
    return longer


def extended(stack: Summary, positions: Indices, width: int) -> Summary:
    """See `Summary.extended`."""
    if not is_held_packed(len(stack), width):
        return (stack[:] if is_packed(stack) else stack).extended(positions, width)
    wider = empty(width, *stack.shape)
    for some in slices_of_stack(len(stack), width):
        wider[some] = stack[some].extended(positions, width)
    return wider


def join(stack: Summary, groups: Indices, later: Summary, forgetting: Forgetting) -> None:
    """Add to some groups of a stack, in place, the rows that follow. A packed `later` is used up."""
    for some in slices_of_stack(len(groups), stack.width):
        stack[groups[some]] = forgetting.joined(stack[groups[some]], later[some])
        if is_packed(later):
            cast(PackedFactors, later.factor).release(some)
