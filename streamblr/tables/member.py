"""One regression with its own levels: a whole model, or one of its groups."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np

from streamblr.core.live import Live
from streamblr.design.events import Event, Row
from streamblr.design.terms import Design, Level, Levels, united
from streamblr.inference.posterior import Posterior, times
from streamblr.inference.prediction import Prediction
from streamblr.inference.results import by_target
from streamblr.linalg.arrays import Array
from streamblr.summaries.dense import Summary
from streamblr.tables.tally import widened

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def unseen_prior(design: Design, posterior: Posterior, term: int, level: Level) -> tuple[float, Array]:
    """The prior mean of a level that has no coefficient yet, and its SD relative to the noise, over the stack."""
    own = design.sparse[term]
    mean, root = design.settings.prior.of_level(own.level_name(level), own.name)
    with np.errstate(divide="ignore"):
        return mean, 1.0 / (root * posterior.tuning.level_scales[:, term])


def _never_plain(_: Row) -> None:
    raise TypeError


class Member:
    def __init__(self, design: Design, levels: Levels, live: Live) -> None:
        self.design = design
        self._adopt(levels, live)

    def __reduce__(self) -> tuple[Any, ...]:
        return Member, (self.design, self.levels, self.live)

    @classmethod
    def of(cls, design: Design, levels: Levels | None = None, views: Summary | None = None) -> Member:
        levels = design.no_levels() if levels is None else levels
        return cls(design, levels, Live(design.penalty(levels), design.settings.forgetting, views and views.copy()))

    def _adopt(self, levels: Levels, live: Live) -> None:
        design = self.design
        self.levels, self.live = levels, live
        self.x = np.zeros(design.features(levels))
        self._memory: Any = self.x.data
        spans = list(zip(design.terms, design.spans(levels), strict=True))
        sparse = [span for term, span in spans if term.categorical]
        self._places = [dict(zip(*pair, strict=True)) for pair in zip(levels, sparse, strict=True)]
        # One call writes the numbers into `x` and, as padding, zeros over the indicators.
        layout = "".join(f"{8 * len(span)}x" if term.categorical else f"{len(span)}d" for term, span in spans)
        self._pack = struct.Struct("=" + layout).pack_into
        self.read = self._quick_reader()

    def _quick_reader(self) -> Callable[[Row], None]:
        """A function that fills `x` from a row of plain numbers and known levels, and raises on any other row."""
        design, pack, memory = self.design, self._pack, self._memory
        if not design.has_plain_rows:
            return _never_plain
        names = [term.name for term in design.dense]
        numbers = itemgetter(*names) if len(names) > 1 else lambda row: [row[name] for name in names]
        places = []
        for term, known in zip(design.sparse, self._places, strict=True):
            place: dict[Any, int] = {text: i for (text,), i in known.items()}
            places.append((term.name, place | {int(t): i for t, i in place.items() if _INTEGER.fullmatch(t)}))

        def read(row: Row) -> None:
            pack(memory, 0, *numbers(row))
            for name, place in places:
                memory[place[row[name]]] = 1.0

        return read

    def fill(self, event: Event) -> list[tuple[int, Level, float]]:
        """Write the event into `x`, and return its levels that have no coefficient."""
        self._pack(self._memory, 0, *event.numbers)
        unseen = []
        for term, (level, value) in enumerate(event.levels):
            if (place := self._places[term].get(level)) is None:
                unseen.append((term, level, value))
            else:
                self.x[place] = value
        return unseen

    def knows(self, term: int, level: Level) -> bool:
        return level in self._places[term]

    def widen(self, more: Levels, *, carried: bool) -> None:
        if (levels := united(self.levels, more)) is not self.levels:
            positions = self.design.positions(self.levels, levels)
            self._adopt(levels, self.live.widened(self.design.penalty(levels), positions, carried=carried))

    def learn(self, event: Event) -> None:
        if self.fill(event):
            self.widen([[level] for level, _ in event.levels], carried=True)
            self.fill(event)
        *others, last = event.targets
        self.live.update(np.append(self.x, others) if others else self.x, last, event.weight, event.time)

    def absorb(self, levels: Levels, views: Summary) -> None:
        self.widen(levels, carried=False)
        self.live.absorb(widened(self.design, views, levels, self.levels))

    def predict(self, event: Event) -> Prediction:
        unseen = self.fill(event)
        mean, se, se_mean, dof = self.live.predict(self.x)
        for term, level, value in unseen:
            if value:
                posterior = self.live.snapshot()
                centre, relative = unseen_prior(self.design, posterior, term, level)
                spread = by_target(times(relative, posterior.noise_sd * abs(value)))
                mean, se, se_mean = mean + centre * value, np.hypot(se, spread), np.hypot(se_mean, spread)
        return Prediction(mean, se, se_mean, dof)
