"""One row into a summary and its posterior, in a single compiled call that no interrupt can split.

Importing this module compiles it, or loads it from the cache.
"""

import math

import numpy as np
from numba import types

from streamblr.inference.cells import (
    AT_ONCE,
    CONSTANT,
    COUNT,
    DOF_USED,
    DONE,
    DORMANT,
    DUE,
    EXPIRED,
    FACTOR,
    FULL,
    HELD,
    LEFT,
    PRIOR_LEFT,
    REFUSED,
    RENEWAL,
    STALE,
    STATUS,
    UNDER_WAY,
    UNPREPARED,
    WOKEN,
)
from streamblr.linalg.arrays import LARGEST, Array, Indices
from streamblr.linalg.rank_one_update import rank_one_update, scale
from streamblr.runtime.jit import compiled, unchecked
from streamblr.summaries.rows import add_row, advance, is_full

ROW = types.Array(types.float64, 1, "A", readonly=True)
STACK = types.float64[:, :, ::1]
_FLOAT = types.float64
_STORE = (STACK, STACK, types.intp[::1], types.intp, _FLOAT, types.boolean)
_SOLVER = (STACK, types.float64[:, ::1])
_SCRATCH = types.float64[::1]
# A target counts as having changed when it moves by more than this share of its value.
_ROUNDING = 1e-14
# A renewal starts this many half-lives into a tuning, so as to be ready before a whole one has passed.
_FADED_FOR_RENEWAL = -0.7


@compiled(allocates=False)
def _follow_schedule(cells: Array, schedule: Array, value: float) -> None:
    """End a tuning ahead of its schedule, if a row with this target `value` has outdated it."""
    count, due, constant, faded = cells[COUNT], cells[DUE], cells[CONSTANT], cells[PRIOR_LEFT]
    if count >= due or (schedule[RENEWAL] != AT_ONCE and faded < _FADED_FOR_RENEWAL):
        schedule[LEFT] = 0.0
    # Under the automatic prior: the target has begun to vary, a half-life has passed, or forgetting has taken the
    # last degree of freedom. None of these can wait.
    has_faded = faded < -1.0 or (faded < 0.0 and count - 1.0 < cells[DOF_USED] < math.inf)
    if not math.isnan(due) and (has_faded or abs(value - constant) > _ROUNDING * abs(constant)):
        schedule[LEFT], schedule[RENEWAL] = 0.0, AT_ONCE


@compiled(types.intp(*_STORE, *_SOLVER, _SCRATCH, types.intp, ROW, _FLOAT, _FLOAT, _FLOAT), allocates=False)
def learn_row(
    counts: Array,
    factors: Array,
    places: Indices,
    stored_width: int,
    half_life: float,
    timed: bool,
    posteriors: Array,
    schedules: Array,
    row: Array,
    group: int,
    x: Array,
    y: float,
    weight: float,
    time: float,
) -> int:
    """Take in the row [x, y], or change nothing and say why not. With several targets, `x` ends with all but the last.

    The arguments before `group` are the buffers of a `SummaryStore` and of a `Solver`, and room for a stored row.
    """
    width, targets = len(x) + 1, posteriors.shape[1]
    features = width - targets
    usable = abs(y) <= LARGEST and 0.0 <= weight <= LARGEST and (abs(time) <= LARGEST or not timed)
    for j in range(len(x)):
        usable &= abs(x[j]) <= LARGEST
    if not usable or width != len(places) or not 0 <= group < len(counts):
        return REFUSED
    if weight == 0.0:
        return DONE
    if posteriors[group, 0, STATUS] == STALE:
        return UNPREPARED
    if schedules[group, RENEWAL] != AT_ONCE and schedules[group, LEFT] <= 0.0:
        return EXPIRED
    if schedules[group, RENEWAL] != UNDER_WAY and is_full(counts[group], stored_width):
        return FULL
    for j in range(features):
        if abs(x[j] - schedules[group, DORMANT + j]) > 0.0:
            return WOKEN

    keep = 1.0
    if half_life < np.inf:
        passed = advance(counts[group], factors[group], stored_width, time, half_life)
        if passed < 0.0:
            keep = 2.0**passed
        elif passed > 0.0:
            for target in range(targets):
                scale(posteriors[group, target, FACTOR:], features + 1, 2.0**-passed)
                posteriors[group, target, COUNT] *= 2.0**-passed
                posteriors[group, target, PRIOR_LEFT] -= passed

    for view in range(counts.shape[1]):
        if stored_width > width:
            for j in range(stored_width):
                row[j] = 0.0
        for j in range(width - 1):
            row[np.uintp(places[j])] = x[j]
        row[-1] = y
        add_row(counts[group, view], factors[group, view], row, weight, keep if view == 0 else 1.0)
    for target in range(targets):
        for j in range(features):
            row[j] = x[j]
        row[features] = value = y if target == targets - 1 else x[features + target]
        rank_one_update(posteriors[group, target, FACTOR:], row[: features + 1], weight * keep)
        posteriors[group, target, COUNT] += keep
        _follow_schedule(posteriors[group, target], schedules[group], value)

    schedules[group, LEFT] -= 1.0
    schedules[group, HELD] = schedules[group, LEFT] > 0.0 or schedules[group, RENEWAL] != AT_ONCE
    # Past one half-life, the prior in the factor has faded too far to be restored cheaply.
    if not schedules[group, HELD] or posteriors[group, 0, PRIOR_LEFT] < -1.0:
        posteriors[group, 0, STATUS] = STALE
    return DONE


learn_checked_row = unchecked(learn_row)
