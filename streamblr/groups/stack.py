"""Groups that share their levels, and so one SequentialPosterior."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from streamblr.design.events import Row
from streamblr.design.features import Features
from streamblr.design.labels import Apart
from streamblr.design.named_summary import levels_from_state
from streamblr.design.room import RoomyFeatures, can_have_room
from streamblr.design.rows import RowEncoder, never_plain
from streamblr.design.terms import Design, Level, Levels, united
from streamblr.inference.schedule import MATURE
from streamblr.linalg.arrays import Array
from streamblr.sequential import SequentialPosterior
from streamblr.summaries.summary import Summary


class Stack:
    """`plain` is its encoder's, once that exists."""

    def __init__(self, features: Features, posterior: SequentialPosterior) -> None:
        self.features, self.posterior = features, posterior
        self._encoder: RowEncoder | None = None
        self._newcomer: Stack | None = None
        self._tidy: tuple[int, Stack] | None = None  # as of so many rows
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
        state: dict[str, Any] = {"levels": (features := self.features).spelled, "posterior": self.posterior.to_state()}
        if isinstance(features, RoomyFeatures):
            state |= {"spares": features.spares, "admitted": features.admitted}
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design, apart: Apart) -> Stack:
        features, settings = Features(design, levels_from_state(state["levels"]), apart), design.settings
        if "spares" in state:
            features = RoomyFeatures(
                design, features.spelled, apart, state["spares"], levels_from_state(state["admitted"])
            )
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

    def copy(self) -> Stack:
        features = self.features.copy() if isinstance(self.features, RoomyFeatures) else self.features
        return Stack(features, copy.copy(self.posterior))

    def tidy(self) -> Stack:
        """This stack or, if it has spare columns, a copy without them whose levels are in order."""
        if not isinstance(self.features, RoomyFeatures):
            return self
        if self._tidy is None or self._tidy[0] != self.posterior.n_rows:
            features, kept, positions = self.features.tidy()
            posterior = self.posterior.rearranged(features.layout, kept, positions, features.ties)
            self._tidy = self.posterior.n_rows, Stack(features, posterior)
        return self._tidy[1]

    def admitting(self, new: dict[int, Level]) -> Stack:
        """For an event's new levels, by term: this stack if they fit into its spare columns, or else a wider copy."""
        features, stack = self.features, self
        if not isinstance(features, RoomyFeatures) and not (
            self.posterior.n_rows >= MATURE and can_have_room(features)
        ):
            return self.with_levels(
                [[new[term]] if term in new else [] for term in range(len(features.levels))], hold=True
            )
        if full := [term for term in new if not (isinstance(features, RoomyFeatures) and features.has_spare(term))]:
            stack = self._over(RoomyFeatures.beside(features, full), hold=True)
        assert isinstance(stack.features, RoomyFeatures)
        for term, level in new.items():
            stack.features.admit(term, level)
            stack.encoder.admit(term, level)
        return stack

    def undoing_admissions(self) -> Callable[[], None]:
        """A function that frees the spare columns that are taken from now on."""
        features = self.features
        counts = list(map(len, features.admitted)) if isinstance(features, RoomyFeatures) else []

        def undo() -> None:
            if isinstance(features, RoomyFeatures):
                features.revoke(counts)
                self._encoder, self.plain, self._tidy = None, never_plain, None

        return undo

    def with_levels(self, levels: Levels, *, hold: bool) -> Stack:
        """A copy that has these levels too, or a tidy stack that has them all. See `SequentialPosterior.extended`."""
        before = (tidy := self.tidy()).features
        spelled = united(before.spelled, levels)
        return tidy if spelled is before.spelled else tidy._over(Features(before.design, spelled, before.apart), hold)

    def keeping_apart(self, apart: Apart) -> Stack:
        """A copy in which these numbers' spellings are levels of their own."""
        tidy = self.tidy()
        return tidy._over(Features(tidy.features.design, tidy.features.spelled, apart), hold=False)

    def _over(self, features: Features, hold: bool) -> Stack:
        design = features.design
        positions = design.positions(self.features.spelled, features.spelled, len(design.targets))
        return Stack(features, self.posterior.extended(features.layout, positions, features.ties, hold=hold))

    def under(self, design: Design, *, retune: bool) -> Stack:
        """The same rows under other limits or, to `retune`, a copy under another prior."""
        tidy = self.tidy()
        features, posterior = Features(design, tidy.features.spelled, tidy.features.apart), tidy.posterior
        return Stack(features, posterior.under(design.settings.prior, features.layout) if retune else posterior)
