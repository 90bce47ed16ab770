"""Exponential forgetting: a row's weight halves with every half-life of age."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from streamblr.errors import UsageError
from streamblr.linalg.arrays import Array, Indices
from streamblr.summaries.summary import FADED, Summary

HalfLife = float | str | timedelta | np.timedelta64 | None

_SECONDS = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hour": 3600}
_SECONDS |= {"d": 86400, "day": 86400, "w": 604800, "week": 604800}


def seconds_in(duration: object) -> float:
    """Of a timedelta, or of text such as '36h' or '7 days'. NaN for anything else."""
    with suppress(KeyError, TypeError, ValueError):
        if isinstance(duration, timedelta | np.timedelta64):
            return float(np.timedelta64(duration) / np.timedelta64(1, "s"))
        if isinstance(duration, str) and (match := re.fullmatch(r"([\d.]+) *([a-z]+)", duration.strip().lower())):
            return float(match[1]) * _SECONDS[match[2] if match[2] in ("s", "ms") else match[2].removesuffix("s")]
    return math.nan


@dataclass(frozen=True)
class Forgetting:
    """`half_life` counts rows, or seconds when `timed`. Infinite means that nothing is forgotten."""

    half_life: float = math.inf
    timed: bool = False

    @classmethod
    def parse(cls, value: HalfLife) -> Forgetting:
        """From a number of rows, a timedelta, or text such as '5000', '36h' or '7 days'."""
        if value is None:
            return cls()
        timed = not math.isnan(length := seconds_in(value))
        with suppress(TypeError, ValueError):
            length = length if timed else float(value)  # type: ignore[arg-type]
        if not length > 0:
            raise UsageError(
                f"The half-life must be a positive number of rows or a duration such as 90s, 15min, 36h, "
                f"7d or 2w, not {value!r}."
            )
        return cls(length, timed)

    def __bool__(self) -> bool:
        return self.half_life < math.inf

    def __str__(self) -> str:
        return f"{self.half_life:,.12g} {'seconds' if self.timed else 'rows'}"

    @property
    def counts_rows(self) -> bool:
        """Whether the order of the rows matters."""
        return bool(self) and not self.timed

    @property
    def views(self) -> int:
        return 2 if self else 1

    def keep(self, age: Array) -> Array:
        """The share of its weight that a row keeps at `age`."""
        share: Array = np.exp2(-age / self.half_life)
        return share

    def ages(self, times: Array | None, groups: Indices, n_groups: int) -> tuple[Array, Array]:
        """Each row's age at the end of its group's rows, and each group's latest time."""
        clocks = np.full(n_groups, -np.inf)
        if times is not None:
            np.maximum.at(clocks, groups, times)
            return clocks[groups] - times, clocks
        ages = np.empty(len(groups))
        ends = np.cumsum(np.bincount(groups, minlength=n_groups))
        order = np.argsort(groups, kind="stable")
        ages[order] = ends[groups[order]] - np.arange(1, len(groups) + 1)
        return ages, clocks

    def _aged(self, summary: Summary, age: Array) -> Summary:
        keep = np.ones(summary.shape)
        keep[..., FADED] = self.keep(age[..., FADED])
        return summary.scaled(keep)

    def joined(self, earlier: Summary, later: Summary) -> Summary:
        """The summary of `earlier`'s rows followed by `later`'s. Shapes (..., views)."""
        if not earlier.rows.any() and (not self.timed or (earlier.clock <= later.clock).all()):
            return later
        if self.timed:
            now = np.maximum(np.maximum(earlier.clock, later.clock), np.finfo(float).min)
            earlier, later = self._aged(earlier, now - earlier.clock), self._aged(later, now - later.clock)
        elif self:
            earlier = self._aged(earlier, later.rows)
        return earlier.merged(later)

    def require_mergeable(self) -> None:
        if self.counts_rows:
            raise UsageError(
                "Models whose half-life counts rows cannot be merged, because their rows have no common "
                "order. Fit the shards with a half-life that is a duration on a time column."
            )
