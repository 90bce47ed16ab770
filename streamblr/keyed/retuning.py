"""The next epoch, made ready beside the events of the present one, so that none of them has to pause for it.

The schedule fixes which events it takes in and when it takes over. Timing decides only which event waits how long.
"""

from __future__ import annotations

from functools import partial

from streamblr.design.keyed_rows import KeyedRows
from streamblr.design.terms import Design
from streamblr.keyed.answers import Answers, can_follow
from streamblr.keyed.base import Base
from streamblr.keyed.epoch import Epoch
from streamblr.keyed.events import KeyedEvents
from streamblr.runtime.background import Background

# What each event gives the work, which would otherwise starve for the GIL behind a stream without gaps.
_PACE_SECONDS = 0.00025
# The last part in so many of the delay is for catching up. Work that is not done by then gets this much of each event.
_LAST_PART, _LATE_SECONDS = 8, 0.1


def _next_epoch(design: Design, base: Base, events: KeyedEvents, answering: bool) -> tuple[Epoch, Answers | None]:
    base = Base(design, base.apart, (KeyedRows.merged(design, (*base.parts, events.summarised())),))
    epoch = Epoch(design, base)
    for directory in base.directories:
        directory.prepare()
    if answering and can_follow(base) and not (fit := base.solved()).posterior.failure:
        return epoch, Answers(epoch, fit, follows=True)
    return epoch, None


class Retuning:
    """For an epoch that has its `cut`. An interrupt spoils this object, and another gives the same results.

    The prior is a function of the base alone, so unless the model is `answering`, tuning it can be left for a reader.
    """

    def __init__(self, epoch: Epoch, *, answering: bool) -> None:
        assert epoch.cut is not None
        self._epoch, self._cut, self._delay = epoch, epoch.cut, epoch.base.schedule.delay
        events = epoch.events.first(epoch.cut)
        self._work = Background(partial(_next_epoch, epoch.design, epoch.base, events, answering))

    @property
    def events_left(self) -> int:
        return self._cut + self._delay - self._epoch.events.count

    def start(self) -> None:
        self._work.start()

    def advance(self) -> None:
        """One event's share."""
        if self._work.wait(_PACE_SECONDS if self.events_left > self._delay // _LAST_PART else _LATE_SECONDS):
            self.caught_up(_LAST_PART + 1)

    def caught_up(self, most: int | None = None) -> tuple[Epoch, Answers | None]:
        """The next epoch and perhaps its answers, with the events since the cut, or with at `most` so many more."""
        (epoch, answers), events = self._work.result(), self._epoch.events
        start = self._cut + epoch.events.count
        epoch.add_from(events, start, events.count if most is None else min(events.count, start + most))
        if answers:
            answers.catch_up()
        return epoch, answers
