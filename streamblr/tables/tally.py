"""What some rows amount to: a summary for each group, the levels, and counts of the rows that were skipped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from streamblr.design.chunks import Chunk, encode
from streamblr.design.terms import Design, Levels, united
from streamblr.errors import DataError
from streamblr.linalg.arrays import Mask
from streamblr.runtime.threads import thread_map
from streamblr.summaries.blocks import summarise
from streamblr.summaries.dense import Summary
from streamblr.summaries.forgetting import FADED, LIFETIME

# Summaries of all groups together may take this many bytes.
MOST_BYTES = 2 << 30


def require_groups(design: Design, count: int, levels: Levels) -> None:
    settings = design.settings
    if count > settings.max_groups:
        raise DataError(
            f"{settings.by!r} has more than the limit of {settings.max_groups:,} groups. If it is an ID, "
            f"choose another `by=`; otherwise raise `max_groups=`."
        )
    width = design.features(levels) + len(design.targets)
    if count > 1 and count * settings.forgetting.views * 8 * width**2 > MOST_BYTES:
        raise DataError(
            f"{count:,} groups of {width:,} coefficients exceed the limit of {MOST_BYTES >> 30} GiB of "
            f"summaries. Use fewer levels, or split the groups over several checkpoints."
        )


class Tally:
    """`summary` has the shape (groups, views), over the levels of all groups. Without --by the key is ''."""

    def __init__(self, keys: list[str], levels: Levels, summary: Summary) -> None:
        self.keys, self.levels, self.skipped = keys, levels, 0
        self.missing: Counter[str] = Counter()
        self._stack = summary  # may have room for more groups
        self._index: dict[str, int] | None = None

    @classmethod
    def empty(cls, design: Design) -> Tally:
        width = design.dense_width + len(design.targets)
        return cls([], design.no_levels(), Summary.empty(width, 0, design.settings.forgetting.views))

    @classmethod
    def of(cls, design: Design, chunks: Iterable[Chunk], threads: int | None = 1) -> Tally:
        """Each chunk is let go before the next is read, so that one piece of memory stays in cache for all."""
        total = None
        for tally, source in thread_map(lambda chunk: (cls._of_chunk(design, chunk), chunk.source), chunks, threads):
            if total is None:
                total = tally
            else:
                total.absorb(design, tally, source)
        return total or cls.empty(design)

    @classmethod
    def _of_chunk(cls, design: Design, chunk: Chunk) -> Tally:
        rows = encode(design, chunk, learning=True)
        if rows.keys:
            require_groups(design, len(rows.keys), rows.levels)
            summary = summarise(rows.block, design.settings.forgetting, rows.groups, len(rows.keys))
        tally = cls(rows.keys, rows.levels, summary) if rows.keys else cls.empty(design)
        tally.skipped, tally.missing = rows.skipped, Counter(rows.missing)
        return tally

    @property
    def summary(self) -> Summary:
        return self._stack[: len(self.keys)]

    @property
    def index(self) -> dict[str, int]:
        if self._index is None:
            self._index = {key: i for i, key in enumerate(self.keys)}
        return self._index

    @property
    def rows(self) -> int:
        return int(self.summary.rows[:, FADED].sum())

    def part(self, groups: list[int]) -> Tally:
        """A copy with only these groups, and no counts."""
        return Tally([self.keys[i] for i in groups], self.levels, self._stack[np.array(groups, np.intp)])

    def copy(self) -> Tally:
        return Tally(list(self.keys), self.levels, self.summary.copy()).counting(self)

    def counting(self, other: Tally) -> Tally:
        """This tally, given the other's counts of skipped rows."""
        self.skipped, self.missing = other.skipped, other.missing.copy()
        return self

    def group(self, design: Design, i: int) -> tuple[Levels, Summary]:
        """One group's summary, over the levels that it has seen."""
        views = self._stack[i]
        if design.settings.by is None or not any(self.levels):
            return self.levels, views
        return seen_only(design, self.levels, views, views[LIFETIME].squares(centred=False) > 0)

    def absorb(self, design: Design, later: Tally, source: str) -> None:
        """Add the rows that follow, taking over `later`'s memory. Past a limit, nothing changes."""
        if later.keys and not self.keys:
            self.keys, self.levels, self._stack, self._index = (
                list(later.keys),
                later.levels,
                later.summary,
                None,
            )
        elif later.keys:
            levels = united(self.levels, later.levels)
            design.require_room(levels, source)
            new = [] if later.keys == self.keys else [key for key in later.keys if key not in self.index]
            require_groups(design, len(self.keys) + len(new), levels)
            self._stack, theirs = (widened(design, tally._stack, tally.levels, levels) for tally in (self, later))
            theirs, self.levels = theirs[: len(later.keys)], levels
            if later.keys == self.keys:
                self._stack = design.settings.forgetting.joined(self.summary, theirs)
            else:
                self._add_groups(new)
                at = np.fromiter(map(self.index.__getitem__, later.keys), np.intp, len(later.keys))
                self._stack.cells[at] = design.settings.forgetting.joined(self._stack[at], theirs).cells
        self.skipped += later.skipped
        if later.missing:
            self.missing.update(later.missing)

    def _add_groups(self, keys: list[str]) -> None:
        count, room, views = len(self.keys), *self._stack.shape
        if count + len(keys) > room:
            spare = Summary.empty(self._stack.width, len(keys) + count // 4, views)
            self._stack = Summary(np.concatenate([self.summary.cells, spare.cells]), spare.width)
        self.index.update((key, i) for i, key in enumerate(keys, count))
        self.keys += keys


def widened(design: Design, summary: Summary, own: Levels, levels: Levels) -> Summary:
    """A summary over `own` levels, laid out over all `levels`."""
    targets = len(design.targets)
    width = design.features(levels) + targets
    return summary if summary.width == width else summary.widened(design.positions(own, levels, targets), width)


def seen_only(design: Design, levels: Levels, views: Summary, seen: Mask) -> tuple[Levels, Summary]:
    """The levels whose columns are marked in `seen`, and the summary without the others."""
    spans = [span for term, span in zip(design.terms, design.spans(levels), strict=True) if term.categorical]
    own = [[level for level, i in zip(*pair, strict=True) if seen[i]] for pair in zip(levels, spans, strict=True)]
    return own, views.selected(design.positions(own, levels, len(design.targets)))
