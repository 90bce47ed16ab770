"""The summaries of one or more regressions while they learn."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamblr.linalg import room
from streamblr.linalg.arrays import Array, Indices, Mask
from streamblr.linalg.thresholds import SMALL_TRIANGLE, is_held_packed, slices_of_stack
from streamblr.summaries import large
from streamblr.summaries.forgetting import Forgetting
from streamblr.summaries.summary import FADED, LIFETIME, Summary

# Some of the groups in a store.
Which = slice | Indices

_BLOCKS_BEFORE_SETTLING = 64


@dataclass(frozen=True)
class SummaryStore:
    """Summaries of shape (groups, views). The methods that return nothing only assign, so they may be repeated.

    Every update rounds the whole factor that it lands in. So rows and blocks land in `recent`, which joins
    `settled` from time to time, and a long stream of small updates stays as accurate as one batch.

    Several stored columns may be tied to one column of the regression, as the spellings of a level are. They
    are added up on reading, so they can still be told apart later.

    With thousands of wide groups `settled` is packed, and blocks go straight into it. Then only the groups that have
    had single rows ever touch their memory in `recent`.
    """

    forgetting: Forgetting
    settled: Summary
    recent: Summary
    blocks: Indices  # how many each group's `recent` has taken
    ties: Indices  # for each stored column, the regression's column

    @classmethod
    def of(cls, forgetting: Forgetting, summary: Summary, ties: Indices | None = None) -> SummaryStore:
        """A store that takes over the memory of `summary`."""
        ties = np.arange(summary.width) if ties is None else ties
        if is_held_packed(len(summary), summary.width):
            summary = large.padded(summary, len(summary))
        return cls(forgetting, summary, _after(summary), np.zeros(len(summary), np.intp), ties)

    def to_state(self) -> dict[str, Any]:
        """Most groups have rows in only one of their two summaries, and the empty ones are left out."""
        state: dict[str, Any] = {"blocks": self.blocks.copy()}
        for name, summary in ("settled", self.settled), ("recent", self.recent):
            groups = np.flatnonzero(summary.rows[:, FADED])
            some = summary if len(groups) == len(self) else large.taken(summary, groups)
            state[name] = {"groups": groups} | some.to_state() if len(groups) else None
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], forgetting: Forgetting, ties: Indices) -> SummaryStore:
        blocks = np.array(state["blocks"], np.intp)
        settled = large.empty(len(ties), len(blocks), forgetting.views)
        if stored := state["settled"]:
            settled[stored["groups"]] = large.from_state(stored)
        recent = _after(settled)
        if stored := state["recent"]:
            recent[stored["groups"]] = Summary.from_state(stored)
        return cls(forgetting, settled, recent, room.lengthened(blocks, len(blocks)), ties)

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, groups: Indices) -> SummaryStore:
        """A copy of some groups."""
        settled = large.taken(self.settled, groups)
        recent = self._recent_beside(settled, groups) if large.is_packed(settled) else self.recent[groups]
        return replace(self, settled=settled, recent=recent, blocks=self.blocks[groups])

    def _recent_beside(self, settled: Summary, groups: Indices, positions: Indices | None = None) -> Summary:
        """A copy of some groups' recent rows, with the shape of `settled`. It writes only the groups that have any."""
        recent, active = _after(settled), np.flatnonzero(self.recent.rows[groups, FADED])
        some = self.recent[groups[active]]
        recent[active] = some if positions is None else some.extended(positions, settled.width)
        return recent

    def __setitem__(self, groups: Which, other: SummaryStore) -> None:
        self._settle_as(groups, other.settled)
        self.recent[groups], self.blocks[groups] = other.recent, other.blocks

    @property
    def _shares_settled(self) -> bool:
        """The settled rows of one wide regression are replaced and never overwritten, so copies can share them."""
        return len(self) == 1 and len(self.ties) > SMALL_TRIANGLE and self.blocks.flags.writeable

    def _settle_as(self, groups: Which, settled: Summary) -> None:
        if not self._shares_settled:
            self.settled[groups] = settled
        elif len(settled):
            self.settled.counts, self.settled.factor = settled.counts.copy(), settled.factor.copy()

    def copy(self) -> SummaryStore:
        if not self._shares_settled:
            return self[np.arange(len(self))]
        settled = Summary(self.settled.counts, self.settled.factor)
        return replace(self, settled=settled, recent=self.recent.copy(), blocks=self.blocks.copy())

    def padded(self, length: int) -> SummaryStore:
        """With empty groups at the end. It may share this store's memory, and so must take its place."""
        if len(self.ties) <= SMALL_TRIANGLE:
            settled, recent = self.settled.lengthened(length), self.recent.lengthened(length)
            return replace(self, settled=settled, recent=recent, blocks=room.lengthened(self.blocks, length))
        blocks = np.pad(self.blocks, (0, length - len(self)))
        settled = large.padded(self.settled, length)
        return replace(self, settled=settled, recent=self._recent_beside(settled, np.arange(len(self))), blocks=blocks)

    def extended(self, positions: Indices, ties: Indices) -> SummaryStore:
        """With the stored columns at `positions` among new ones that were zero."""
        settled = large.extended(self.settled, positions, len(ties))
        recent = self._recent_beside(settled, np.arange(len(self)), positions)
        return SummaryStore(self.forgetting, settled, recent, self.blocks.copy(), ties)

    def buffers(self) -> tuple[Array, Array, Indices, int, float, bool]:
        """For the row kernel, which writes each of the regression's columns into the first that is tied to it."""
        places, forgetting = np.unique(self.ties, return_index=True)[1], self.forgetting
        return (
            self.recent.counts,
            self.recent.factor.cells,
            places,
            len(self.ties),
            forgetting.half_life,
            forgetting.timed,
        )

    def rows(self, groups: Which) -> Array:
        return self.settled.rows[groups, FADED] + self.recent.rows[groups, FADED]

    def clocks(self) -> Array:
        """Each group's latest time."""
        return np.maximum(self.settled.clock[:, FADED], self.recent.clock[:, FADED])

    def recent_rows(self, group: int) -> float:
        return float(self.recent.rows[group, FADED])

    def log_weight(self, groups: Which) -> Array:
        """Without forgetting, the sum of the log weights."""
        return self.settled.log_weight[groups, FADED] + self.recent.log_weight[groups, FADED]

    def stored(self, groups: Which) -> Summary:
        """The summary of every row, over the stored columns. It may share this store's memory."""
        if not self.recent.rows[groups].any():
            return self.settled[groups]
        return self.forgetting.joined(self.settled[groups], self.recent[groups])

    def read(self, groups: Which) -> Summary:
        """The same over the regression's columns."""
        summary, untied = self.stored(groups), (np.diff(self.ties) > 0).all()
        return summary if untied else summary.extended(self.ties, int(self.ties.max()) + 1)

    def constants(self, groups: Which, *, centred: bool) -> Array:
        """(groups, columns): the value of each column that has not varied, or else NaN. Costs O(d^2).

        Unless `centred`, only zero counts as not varying.
        """
        parts = self.settled[groups][:, LIFETIME], self.recent[groups][:, LIFETIME]
        has_rows = [part.rows[:, None] > 0 for part in parts]
        value = np.where(has_rows[0], parts[0].mean, parts[1].mean)
        still: Mask = (parts[0].squares(centred=centred) == 0) & (parts[1].squares(centred=centred) == 0)
        still &= (parts[1].mean == value) | ~has_rows[1]
        constants = np.zeros((len(value), int(self.ties.max()) + 1))
        np.add.at(constants.T, self.ties, np.where(still, value, np.nan).T)
        return constants

    @property
    def packed(self) -> bool:
        return large.is_packed(self.settled)

    def staged_packed(self, which: Which, later: Summary) -> Callable[[], None]:
        """For a packed store: the function that settles the groups' recent rows, followed by those of `later`."""
        groups, settled = np.arange(len(self))[which], self.settled.copy()
        active = groups[self.recent.rows[groups, FADED] > 0]
        for some in slices_of_stack(len(active), settled.width):
            settled[active[some]] = self.stored(active[some])
        large.join(settled, groups, later, self.forgetting)

        def assign() -> None:
            self.settled[:] = settled
            for group in active:
                self.recent[group] = Summary.empty(settled.width, self.forgetting.views)
            self.recent.clock[groups], self.blocks[groups] = settled.clock[groups], 0

        return assign

    def followed_by(self, groups: Which, later: Summary) -> Summary:
        """What `recent` becomes with the rows of `later`."""
        return self.forgetting.joined(self.recent[groups], later)

    def followed_by_rows(self, group: int, values: Array) -> Summary:
        """The same for a few rows, without forgetting. See `Summary.with_rows`."""
        return self.recent[group, FADED].with_rows(values)[None, None]

    def staged(self, groups: Which, recent: Summary) -> Callable[[], None]:
        """The function that makes `recent`, which holds one more block, the groups' own."""
        blocks, settled = self.blocks[groups] + 1, None
        if blocks.max() >= _BLOCKS_BEFORE_SETTLING:
            settled = self.forgetting.joined(self.settled[groups], recent)
            recent, blocks = _after(settled), np.zeros_like(blocks)

        def assign() -> None:
            if settled is not None:
                self._settle_as(groups, settled)
            self.recent[groups], self.blocks[groups] = recent, blocks

        return assign

    def settled_with(self, recent: Summary) -> SummaryStore:
        """A store whose settled rows are these followed by those of `recent`."""
        return SummaryStore.of(self.forgetting, self.forgetting.joined(self.settled, recent).copy(), self.ties)

    def after_settling(self, groups: Which) -> SummaryStore:
        """These groups, with their recent rows among the settled ones."""
        return SummaryStore.of(self.forgetting, self.stored(groups).copy(), self.ties)


def _after(summary: Summary) -> Summary:
    """No rows, at the same time of the clock."""
    empty = Summary.empty(summary.width, 0, summary.shape[1]).lengthened(len(summary))
    empty.clock[...] = summary.clock
    return empty
