"""Groups that share their levels, and so one SequentialPosterior."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from streamblr.design.events import Row
from streamblr.design.features import Features
from streamblr.design.labels import Apart
from streamblr.design.named_summary import levels_from_state
from streamblr.design.rows import RowEncoder, never_plain
from streamblr.design.terms import Design, Levels, united
from streamblr.linalg.arrays import Array
from streamblr.sequential import SequentialPosterior
from streamblr.summaries.summary import Summary


class Stack:
    """`plain` is its encoder's, once that exists."""

    def __init__(self, features: Features, posterior: SequentialPosterior) -> None:
        self.features, self.posterior = features, posterior
        self._encoder: RowEncoder | None = None
        self._newcomer: Stack | None = None
        self.plain: Callable[[Row], Array] = never_plain

    @classmethod
    def of(cls, features: Features, summary: Summary) -> Stack:
        """From summaries of shape (groups, views), whose memory it takes over."""
        settings = features.design.settings
        layout, ties = features.layout, features.ties
        return cls(features, SequentialPosterior.over(layout, settings.prior, settings.forgetting, summary, ties))

    @classmethod
    def empty(cls, design: Design, apart: Apart, groups: int) -> Stack:
        summary = Summary.empty(design.dense_width + len(design.targets), groups, design.settings.forgetting.views)
        return cls.of(Features(design, design.no_levels(), apart), summary)

    def to_state(self) -> dict[str, Any]:
        return {"levels": self.features.spelled, "posterior": self.posterior.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design, apart: Apart) -> Stack:
        features, settings = Features(design, levels_from_state(state["levels"]), apart), design.settings
        parts = features.layout, settings.prior, settings.forgetting, features.ties
        return cls(features, SequentialPosterior.from_state(state["posterior"], *parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return Stack, (self.features, self.posterior)

    @property
    def encoder(self) -> RowEncoder:
        if self._encoder is None:
            self._encoder = RowEncoder(self.features)
            self.plain = self._encoder.plain
        return self._encoder

    def newcomer(self) -> Stack | None:
        """The population of these groups, if they have one, as a stack of one group without rows."""
        if (posterior := self.posterior.newcomer()) is None:
            return None
        if self._newcomer is None or self._newcomer.posterior is not posterior:
            self._newcomer = Stack(self.features, posterior)
        return self._newcomer

    def with_levels(self, levels: Levels, *, hold: bool) -> Stack:
        """A copy that has these levels too, or this stack if it has them all. See `SequentialPosterior.extended`."""
        before = self.features
        spelled = united(before.spelled, levels)
        return self if spelled is before.spelled else self._over(Features(before.design, spelled, before.apart), hold)

    def keeping_apart(self, apart: Apart) -> Stack:
        """A copy in which these numbers' spellings are levels of their own."""
        return self._over(Features(self.features.design, self.features.spelled, apart), hold=False)

    def _over(self, features: Features, hold: bool) -> Stack:
        design = features.design
        positions = design.positions(self.features.spelled, features.spelled, len(design.targets))
        return Stack(features, self.posterior.extended(features.layout, positions, features.ties, hold=hold))

    def under(self, design: Design, *, retune: bool) -> Stack:
        """The same rows under other limits or, to `retune`, a copy under another prior."""
        features = Features(design, self.features.spelled, self.features.apart)
        return Stack(
            features, self.posterior.under(design.settings.prior, features.layout) if retune else self.posterior
        )
