"""When a keyed model's prior is tuned again. Only the rows decide that, and never a clock or a reader."""

from __future__ import annotations

import math
from typing import NamedTuple

from streamblr.inference.mixed.problem import largest_key
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.summary import FADED

# Up to so many rows, the prior is tuned to all of them whenever the model is read.
YOUNG = 256
# After that a tuning begins once the rows have grown, or aged by a half-life, by one part in so many.
_LAG = 8
# A tuning costs as much as the summary's size, so waiting for a share of that keeps an event's cost level.
_LEAST_WAIT = 2_048
# It is given so many events, and one more for each so many levels and pairs, unless the rows are too few for that.
_LEAST_DELAY, _SIZE_PER_EVENT = 1_024, 32
# Past this size a first prediction would pause. Up to this width of the dense remainder, keeping a factor costs little.
_SLOW_TO_SOLVE, _NARROW = 20_000, 256


class Schedule(NamedTuple):
    # A tuning begins after so many events, half-lives, or new levels of any one key.
    events: int
    half_lives: float
    new_levels: list[float]
    delay: int  # the events after which it takes effect
    # After so many half-lives, or a new level of one of these keys, the present tuning cannot serve at all.
    most_half_lives: float
    rigid_keys: list[int]
    # Whether to keep ready for predictions before any has been asked for. That changes no result.
    anticipates: bool

    @classmethod
    def while_young(cls, rows: int, keys: int) -> Schedule:
        return cls(YOUNG - rows, math.inf, [math.inf] * keys, 0, math.inf, [], False)

    @classmethod
    def after(cls, summary: KeyedSummary, stated: StatedPrior, forgetting: Forgetting) -> Schedule:
        largest, size = largest_key(summary.keys), summary.size
        others = [key for i, key in enumerate(summary.keys) if i != largest]
        most_delay = int(summary.tally.count[FADED]) // _LAG if forgetting else 2 * summary.rows // _LAG
        return cls(
            events=min(summary.rows // _LAG, max(_LEAST_WAIT, size // _LAG)),
            half_lives=1 / _LAG,
            new_levels=[math.inf if i == largest else 16 + len(key) // _LAG for i, key in enumerate(summary.keys)],
            delay=min(most_delay, _LEAST_DELAY + size // _SIZE_PER_EVENT),
            most_half_lives=1.0,
            # One row may leave such a level's flat effects undetermined, which only a full solve reports.
            rigid_keys=[i for i, flat in enumerate(stated.flat) if flat.any() and (i != largest or len(flat) > 1)],
            anticipates=size > _SLOW_TO_SOLVE and sum(key.pivots.size for key in others) <= _NARROW,
        )
