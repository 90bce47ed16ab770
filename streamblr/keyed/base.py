"""The rows to which a keyed model's prior is tuned, and all that follows from them alone."""

from __future__ import annotations

from streamblr.design.directory import Directory, tied
from streamblr.design.keyed_rows import Parts
from streamblr.design.keys import keys_of
from streamblr.design.labels import Apart
from streamblr.design.terms import Design
from streamblr.errors import UndeterminedError
from streamblr.inference.mixed.posterior import solve
from streamblr.inference.mixed.solution import Solution
from streamblr.inference.mixed.stated import StatedPrior
from streamblr.inference.mixed.tuning import MixedTuning
from streamblr.keyed.schedule import YOUNG, Schedule
from streamblr.results.keyed import KeyedFit
from streamblr.runtime.lazy import cached_property
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.summary import FADED


class Base:
    """Its rows never change, and whoever works anything out gets the same bits. So copies and threads share it."""

    def __init__(self, design: Design, apart: Apart, parts: Parts, tunings: list[MixedTuning] | None = None) -> None:
        self.design, self.apart, self.parts, self.keys = design, apart, parts, keys_of(design)
        self.tunings = tunings  # None until it has been solved
        self.rows = sum(part.summary.rows for part in parts)
        self.clock = max((float(part.summary.tally.clock[FADED]) for part in parts), default=0.0)

    @cached_property
    def _tied(self) -> tuple[KeyedSummary, list[Directory]]:
        return tied(self.design, self.parts, self.apart)

    @cached_property
    def directories(self) -> list[Directory]:
        if self.parts:
            return self._tied[1]
        factors = [[factor.name for factor in self.keys.factors(i)] for i in range(len(self.keys.terms))]
        return [Directory.empty(names, self.apart) for names in factors]

    @cached_property
    def stated(self) -> StatedPrior:
        return StatedPrior.of(self.design.settings.prior, self.keys.layout)

    @cached_property
    def schedule(self) -> Schedule:
        if self.rows < YOUNG:
            return Schedule.while_young(self.rows, len(self.keys.terms))
        return Schedule.after(self._tied[0], self.stated, self.design.settings.forgetting)

    def solved(self) -> KeyedFit:
        """`fit`, for a caller who does not want it kept."""
        solutions, failure = list[Solution](), None
        try:
            solutions = solve(self._tied[0], self.keys.layout, self.stated, self.tunings)
            self.tunings = [solution.tuning for solution in solutions]
        except UndeterminedError as error:
            failure = str(error)
        return KeyedFit.of(self.keys, *self._tied, solutions, failure)

    @cached_property
    def fit(self) -> KeyedFit:
        return self.solved()

    @property
    def holds_tuning(self) -> bool:
        """Whether later events come under the prior that is tuned to these rows."""
        return self.rows >= YOUNG and (self.tunings is not None or not self.fit.posterior.failure)
