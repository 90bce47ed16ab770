"""A sliding window on a time column. Rows enter it one by one, and leave it in whole steps."""

from __future__ import annotations

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import numpy as np

from streamblr.errors import UsageError
from streamblr.linalg.arrays import Array
from streamblr.summaries.forgetting import seconds_in

Duration = str | timedelta | np.timedelta64 | None
Times = TypeVar("Times", float, Array)

# Each divides a day, so a date always ends a step.
_STEP_SECONDS = (86_400, 21_600, 3_600, 600, 60, 10, 1)
_FEWEST_STEPS = 20


@dataclass(frozen=True)
class Window:
    """Step k holds the times above k - 1 steps, up to and including k steps."""

    seconds: float

    @classmethod
    def parse(cls, value: Duration) -> Window | None:
        if value is None:
            return None
        if not 1 <= (seconds := seconds_in(value)) < math.inf:
            raise UsageError(f"`window=` must be a duration of a second or more, such as 36h or 90d, not {value!r}.")
        return cls(seconds)

    def __str__(self) -> str:
        unit, size = next(pair for pair in (("d", 86_400), ("h", 3_600), ("s", 1)) if self._is_whole(pair[1]))
        return f"{self.seconds / size:.12g}{unit}"

    def _is_whole(self, size: int) -> bool:
        return size == 1 or self.seconds % size == 0

    @property
    def step(self) -> int:
        return next((step for step in _STEP_SECONDS if step * _FEWEST_STEPS <= self.seconds), 1)

    def steps_of(self, times: Times) -> Times:
        steps: Times = -(-times // self.step)
        return steps

    def first_step(self, latest: float) -> float:
        """The earliest step that can hold a time later than `latest` less the window."""
        return (latest - self.seconds) // self.step + 1 if latest > -math.inf else -math.inf
