"""A time so far ahead that it would erase a fading model, as 9999-12-31 or milliseconds taken for seconds would.

Sorted times fall into stretches, with a leap between each and the next. Stretches of any two sets of rows join in any
order, so a source is judged whole, as it enters the model. Nothing that has been counted is ever judged again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from streamblr.design.columns import Kind
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.linalg.arrays import Array

# After so many half-lives, a row keeps a thousandth of its weight.
_HALF_LIVES = 10
# Local times that are written without a zone run up to 14 hours ahead.
_DAY = 86_400
# Plain numbers are taken for seconds since 1970 only between 1973 and the present.
_YEAR_1973 = 1e8
_YEAR_9000 = 221_845_392_000


class Stretch(NamedTuple):
    first: float
    last: float
    where: str = ""  # the source and the row of the first time, if that could be a leap


Stretches = tuple[Stretch, ...]


class FutureTimeError(DataError):
    time: float


def _holds_dates(design: Design) -> bool:
    return design.columns[str(design.settings.time)].kind is Kind.TIME


def _horizon(design: Design) -> float:
    """A step of this many seconds leaves next to nothing of the rows before it."""
    settings = design.settings
    return min(settings.window.seconds if settings.window else math.inf, _HALF_LIVES * settings.forgetting.half_life)


def reach(design: Design, latest: float = -math.inf) -> float:
    """The latest time that may follow `latest`. It never falls as `latest` rises."""
    horizon, present = _horizon(design), time.time() + _DAY
    if latest <= present + horizon:
        return max(latest, present) + horizon
    # These data lie in the future, so the clock says nothing about them, and only an absurd time is a leap.
    farthest = max(latest + horizon, 10 * latest)
    return min(farthest, max(latest, _YEAR_9000)) if _holds_dates(design) else farthest


def stretches_of(design: Design, times: Array, where: Callable[[int], str]) -> Stretches:
    if (last := float(times.max())) <= reach(design):
        return (Stretch(-math.inf, last),)
    if last <= reach(design, first := float(times.min())):
        return (Stretch(first, last, where(int(times.argmin()))),)
    ordered, found, end = np.sort(times), [], 0
    while end < len(ordered):
        first, end = float(ordered[end]), end + 1
        while (within := int(np.searchsorted(ordered, reach(design, ordered[end - 1]), "right"))) > end:
            end = within
        found.append(Stretch(first, float(ordered[end - 1]), where(int(np.argmax(times == first)))))
    return tuple(found)


def joined(design: Design, stretches: Iterable[Stretch]) -> Stretches:
    found: list[Stretch] = []
    for stretch in sorted(stretches, key=lambda stretch: stretch.first):
        if found and stretch.first <= reach(design, found[-1].last):
            found[-1] = found[-1]._replace(last=max(found[-1].last, stretch.last))
        else:
            found.append(stretch)
    return tuple(found)


def first_leap(design: Design, latest: float, stretches: Stretches) -> Stretch | None:
    """Among these times and the model's, which end at `latest`."""
    if design.settings.allow_future or not stretches:
        return None
    first, *later = joined(design, stretches if latest == -math.inf else (Stretch(-math.inf, latest), *stretches))
    if not _holds_dates(design):
        return later[0] if later and _YEAR_1973 <= first.last <= reach(design) else None
    return first if first.first > max(_YEAR_9000, reach(design)) else next(iter(later), None)


def problem(design: Design, moment: float) -> str:
    """Why a time is refused, after its column's name."""
    shown = str(np.datetime64(int(moment), "s")).removesuffix("T00:00:00") if _holds_dates(design) else f"{moment:.15g}"
    unit = "" if _holds_dates(design) else ", in seconds since 1970"
    return (
        f"is {shown}, so far in the future that the model would forget all its other rows. Correct the time{unit}, "
        f"or pass `allow_future=True` if it is meant."
    )


def refusal(design: Design, leap: Stretch) -> FutureTimeError:
    where = f"{leap.where}: " if leap.where else ""
    error = FutureTimeError(f"{where}{design.settings.time!r} {problem(design, leap.first)}")
    error.time = leap.first
    return error
