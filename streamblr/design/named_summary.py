"""The summary of some named rows: one for each group, with the levels, and counts of the rows that were skipped."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from streamblr.design.chunks import Encoded
from streamblr.design.deferred import DeferredRows
from streamblr.design.keyed_rows import KeyedRows, Parts, appended, require_room
from streamblr.design.labels import Apart, kept_apart
from streamblr.design.terms import Design, Levels, united
from streamblr.errors import DataError
from streamblr.linalg.thresholds import is_held_packed
from streamblr.runtime.lazy import cached_property
from streamblr.summaries import large
from streamblr.summaries.blocks import summarise
from streamblr.summaries.summary import FADED, Summary

# The summaries of groups that share their levels may take this many bytes.
MOST_BYTES = 2 << 30
# Rows that wait to be summarised may take this many.
_MOST_DEFERRED_BYTES = 64 << 20
# Part of a source shows a column to be an ID only with so many levels, in this share of the rows.
_SURELY_AN_ID = 100_000, 0.999


def require_groups(design: Design, count: int) -> None:
    if count > (limit := design.settings.max_groups):
        raise DataError(
            f"{design.settings.by!r} has more than the limit of {limit:,} groups. If it is an ID, "
            f"choose another `by=`; otherwise raise `max_groups=`."
        )


def require_memory(design: Design, groups: int, levels: Levels) -> None:
    width = design.features(levels) + len(design.targets)
    if groups > 1 and groups * design.settings.forgetting.views * 8 * width**2 > MOST_BYTES:
        raise DataError(
            f"{groups:,} groups of {width:,} coefficients exceed the limit of {MOST_BYTES >> 30} GiB of "
            f"summaries. Use fewer levels, or split the groups over several checkpoints."
        )


def needs_keys(design: Design, levels: Levels, more: Levels) -> bool:
    """Whether rows with both sets of levels take the keyed form."""
    return design.needs_keys([len({*a, *b}) for a, b in zip(levels, more, strict=True)]) if levels else False


def extended(design: Design, summary: Summary, own: Levels, levels: Levels) -> Summary:
    """A summary over its `own` levels, laid out over all `levels`."""
    targets = len(design.targets)
    width = design.features(levels) + targets
    return summary if summary.width == width else large.extended(summary, design.positions(own, levels, targets), width)


def trimmed(design: Design, summary: Summary, levels: Levels, used: Any = None) -> tuple[Summary, Levels]:
    """A summary of shape (groups, views) without the levels that no group has `used`, and the levels that stay."""
    used = summary.used().any(axis=0) if used is None else used
    spans = [span for term, span in zip(design.terms, design.spans(levels), strict=True) if term.categorical]
    own = [[level for level, i in zip(*pair, strict=True) if used[i]] for pair in zip(levels, spans, strict=True)]
    return summary.selected(design.positions(own, levels, len(design.targets))), own


def levels_from_state(state: list[list[list[str]]]) -> Levels:
    return [list(map(tuple, own)) for own in state]


@dataclass(frozen=True)
class Skipped:
    """The rows that lacked a value, and how many lacked each column's.

    Those that `where` `filtered`, and the `bad` ones that a fit left out, are counted apart.
    """

    rows: int = 0
    by_column: Counter[str] = field(default_factory=Counter)
    filtered: int = 0
    bad: int = 0

    @classmethod
    def of(cls, rows: Encoded) -> Skipped:
        if not (rows.skipped or rows.filtered or rows.bad.total):
            return _NONE_SKIPPED
        return cls(rows.skipped, Counter(rows.missing), rows.filtered, rows.bad.total)

    def __add__(self, other: Skipped) -> Skipped:
        if not (other.rows or other.filtered or other.bad):
            return self
        by_column = self.by_column + other.by_column
        return Skipped(self.rows + other.rows, by_column, self.filtered + other.filtered, self.bad + other.bad)

    def __sub__(self, other: Skipped) -> Skipped:
        by_column = self.by_column - other.by_column
        return Skipped(self.rows - other.rows, by_column, self.filtered - other.filtered, self.bad - other.bad)

    def to_state(self) -> dict[str, Any]:
        return vars(self) | {"by_column": dict(sorted(self.by_column.items()))}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Skipped:
        return cls(state["rows"], Counter(state["by_column"]), state.get("filtered", 0), state.get("bad", 0))


_NONE_SKIPPED = Skipped()


class NamedSummary:
    """`summary` has the shape (groups, views), over the levels of all groups. A model without groups has the key ''.

    Keys and levels are as the source spelled them. Rows that need the keyed form are all in `parts` instead.

    A chunk of thousands of wide groups is far smaller than its summaries, so its rows are deferred until `settle`.
    They are then folded in one chunk at a time, and so the result does not depend on when that is.
    """

    def __init__(self, keys: list[str], levels: Levels, summary: Summary, skipped: Skipped = _NONE_SKIPPED) -> None:
        self.keys, self.levels, self.skipped = keys, levels, skipped
        self._stack = summary  # may have room for more groups
        self.parts: Parts = ()
        self._deferred: list[DeferredRows] = []

    @classmethod
    def empty(cls, design: Design, skipped: Skipped = _NONE_SKIPPED) -> NamedSummary:
        width = design.dense_width + len(design.targets)
        return cls([], design.no_levels(), Summary.empty(width, 0, design.settings.forgetting.views), skipped)

    @classmethod
    def of(cls, design: Design, rows: Encoded, source: str) -> NamedSummary:
        """The block is overwritten."""
        skipped = Skipped.of(rows)
        if not rows.keys:
            return cls.empty(design, skipped)
        if rows.keyed is not None:
            keyed = cls.empty(design, skipped)
            keyed._add_part(design, KeyedRows.of(design, rows.block, rows.keyed), source)
            return keyed
        require_groups(design, len(rows.keys))
        require_memory(design, len(rows.keys), rows.levels)
        if is_held_packed(len(rows.keys), rows.block.width):
            waiting = cls.empty(design, skipped)
            waiting._deferred.append(DeferredRows.of(design, rows, source))
            return waiting
        summary = summarise(rows.block, design.settings.forgetting, rows.groups, len(rows.keys))
        return cls(rows.keys, rows.levels, summary, skipped)

    def settle(self) -> None:
        """Summarise the deferred rows. Until then `keys`, `levels` and `summary` lack them.

        After an error this holds only some of its rows, and must be dropped.
        """
        waiting, self._deferred = self._deferred, []
        while waiting:
            rows = waiting.pop(0)
            for keys, summary in rows.summaries():
                self.absorb(rows.design, NamedSummary(keys, rows.levels, summary), rows.source)

    def to_state(self) -> dict[str, Any]:
        self.settle()
        summary, skipped = self.summary.to_state(), self.skipped.to_state()
        parts = [part.to_state() for part in self.parts]
        return {"keys": list(self.keys), "levels": self.levels, "summary": summary, "skipped": skipped, "parts": parts}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> NamedSummary:
        summary, skipped = large.from_state(state["summary"]), Skipped.from_state(state["skipped"])
        rows = cls(state["keys"], levels_from_state(state["levels"]), summary, skipped)
        rows.parts = tuple(map(KeyedRows.from_state, state.get("parts", ())))
        return rows

    @property
    def summary(self) -> Summary:
        return self._stack if len(self._stack) == len(self.keys) else large.taken(self._stack, slice(len(self.keys)))

    @property
    def rows(self) -> int:
        elsewhere = sum(part.summary.rows for part in self.parts) + sum(map(len, self._deferred))
        return int(self._stack.rows[:, FADED].sum()) + elsewhere

    @property
    def dense_bytes(self) -> int:
        """About what its groups would take in a checkpoint."""
        waiting = max((len(rows.keys) * rows.block.width**2 for rows in self._deferred), default=0)
        return 4 * self._stack.shape[1] * max(waiting, len(self.keys) * self._stack.width**2)

    @property
    def nbytes(self) -> int:
        """About what it takes in memory."""
        return 2 * self.dense_bytes + sum(8 * part.summary.size * (len(part.summary.origin) + 4) for part in self.parts)

    @cached_property
    def _places(self) -> dict[str, int]:
        return {key: i for i, key in enumerate(self.keys)}

    def kept_apart(self, design: Design) -> Apart:
        """The numbers that these rows spell in more than one way."""
        self.settle()
        if self.parts:
            return self.as_keyed(design)[0].kept_apart(design)
        found = [] if design.settings.by is None else [kept_apart(design.settings.by, self.keys)]
        for term, levels in zip(design.sparse, self.levels, strict=True):
            for i, factor in enumerate(term.categorical):
                found.append(kept_apart(factor.name, (level[i] for level in levels)))
        return frozenset().union(*found)

    def absorb(self, design: Design, later: NamedSummary, source: str) -> None:
        """Add the rows that follow, taking over `later`'s memory. Past a limit, nothing changes."""
        if later.keys or (later._deferred and sum(rows.nbytes for rows in self._deferred) > _MOST_DEFERRED_BYTES):
            self.settle()
        if self.parts or later.parts or (self.keys and needs_keys(design, self.levels, later.levels)):
            for part in later.as_keyed(design):
                self._add_part(design, part, source)
        elif later.keys and not self.keys:
            self.keys, self.levels, self._stack = list(later.keys), later.levels, later.summary
        elif later.keys:
            levels = united(self.levels, later.levels)
            design.require_room(levels, source)
            new = [] if later.keys == self.keys else [key for key in later.keys if key not in self._places]
            require_groups(design, len(self.keys) + len(new))
            require_memory(design, len(self.keys) + len(new), levels)
            theirs = extended(design, later.summary, later.levels, levels)
            self._stack, self.levels = extended(design, self._stack, self.levels, levels), levels
            if later.keys == self.keys and not is_held_packed(len(self.keys), theirs.width):
                self._stack = design.settings.forgetting.joined(self.summary, theirs)
            else:
                self._add_groups(new)
                at = np.fromiter(map(self._places.__getitem__, later.keys), np.intp, len(later.keys))
                large.join(self._stack, at, theirs, design.settings.forgetting)
        self._deferred += later._deferred
        self.skipped += later.skipped

    def as_keyed(self, design: Design) -> Parts:
        """The rows in one part, or in none if there are none."""
        if len(self.parts) > 1:
            self.parts = (KeyedRows.merged(design, self.parts),)
        return (KeyedRows.of_dense(design, self.summary[0], self.levels),) if self.keys else self.parts

    def _add_part(self, design: Design, later: KeyedRows, source: str) -> None:
        parts = appended(design, self.as_keyed(design) if self.keys else self.parts, later)
        require_room(design, parts, source, *_SURELY_AN_ID)
        self.parts, self.keys, self.levels = parts, [], design.no_levels()
        self._stack = NamedSummary.empty(design).summary

    def _add_groups(self, keys: list[str]) -> None:
        if (count := len(self.keys) + len(keys)) > len(self._stack):
            room = 0 if is_held_packed(count, self._stack.width) else len(self.keys) // 4
            self._stack = large.padded(self._stack, count + room)
        self._places.update((key, i) for i, key in enumerate(keys, len(self.keys)))
        self.keys += keys
