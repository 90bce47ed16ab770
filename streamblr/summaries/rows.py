"""One row into the views of a summary, in place. Importing this module loads Numba."""

import math

from streamblr.linalg.arrays import Array
from streamblr.linalg.rank_one_update import rank_one_update, scale
from streamblr.runtime.jit import compiled
from streamblr.summaries.summary import CLOCK, COUNT, FADED, LOG_WEIGHT, ROWS


@compiled()
def is_full(counts: Array, width: int) -> bool:
    """Whether a recent summary has enough rows to pay for the O(d^3) of settling them."""
    return bool(counts[FADED, ROWS] >= max(256, 8 * width))


@compiled()
def advance(counts: Array, factors: Array, width: int, time: float, half_life: float) -> float:
    """Move the clock to a new row's `time`, or by one row if that is NaN, and fade the rows so far.

    Returns the half-lives that have passed. They are negative for a late row, which fades nothing.
    """
    passed = (1.0 if math.isnan(time) else time - counts[FADED, CLOCK]) / half_life
    if passed > 0.0:
        keep = 2.0**-passed
        scale(factors[FADED], width, keep)
        counts[FADED, COUNT] *= keep
        counts[FADED, LOG_WEIGHT] *= keep
        if not math.isnan(time):
            counts[FADED, CLOCK] = time
    return passed


@compiled()
def add_row(counts: Array, factor: Array, row: Array, weight: float, keep: float) -> None:
    """`keep` is the share of a row that this one counts for. `row` is overwritten."""
    counts[ROWS] += 1.0
    counts[COUNT] += keep
    if weight != 1.0:
        counts[LOG_WEIGHT] += keep * math.log(weight)
    rank_one_update(factor, row, weight * keep)
