"""Keyed summaries with their levels' labels, and a run of them that takes new rows in time that follows those rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamblr.design import key_labels
from streamblr.design.key_labels import Labels
from streamblr.design.keys import keys_of
from streamblr.design.labels import Apart
from streamblr.design.terms import Design, Level, Levels, in_order
from streamblr.errors import DataError
from streamblr.linalg.arrays import Indices
from streamblr.summaries.blocks import Block
from streamblr.summaries.keyed import KeyedSummary
from streamblr.summaries.summary import Summary

# What merging a part costs besides its size, in levels.
_OVERHEAD = 1_000
# A part other than the first waits until the later ones are so many times its size.
_PATIENCE = 3


def labels_of(levels: Sequence[Level]) -> Labels:
    return tuple(map(key_labels.of_texts, zip(*levels, strict=True)))


@dataclass(frozen=True, eq=False)
class KeyedRows:
    """Labels are as the sources spelled them."""

    labels: list[Labels]
    summary: KeyedSummary

    @classmethod
    def of(cls, design: Design, block: Block, keys: Sequence[tuple[Indices, Labels]]) -> KeyedRows:
        """From rows with each key's codes and labels. The block is overwritten."""
        codes, labels = [codes for codes, _ in keys], [labels for _, labels in keys]
        sizes = [len(own[0]) for own in labels]
        return cls(labels, KeyedSummary.of(block, design.settings.forgetting, keys_of(design).owns, codes, sizes))

    @classmethod
    def of_dense(cls, design: Design, summary: Summary, levels: Levels) -> KeyedRows:
        """From a dense summary of shape (views,) over these levels."""
        keys, every = keys_of(design), design.no_levels()
        for terms in keys.terms:
            shared = in_order({level for term in terms for level in levels[term]})
            for term in terms:
                every[term] = shared
        targets, features = len(design.targets), design.features(every)
        summary = summary.extended(design.positions(levels, every, targets), features + targets)
        spans = dict(zip(design.terms, design.spans(every), strict=True))
        by_term = [spans[term] for term in design.sparse]
        numeric = [range(i, i + 1) for term in design.dense for i in spans[term]]
        outcomes = [range(i, i + 1) for i in range(features, features + targets)]
        sources = [*numeric, *(by_term[term] for term in keys.slopes), *outcomes]
        own_spans = [[by_term[term] for term in terms] for terms in keys.terms]
        labels = [labels_of(every[terms[0]]) for terms in keys.terms]
        return cls(labels, KeyedSummary.of_dense(summary, sources, keys.owns, own_spans))

    @classmethod
    def merged(cls, design: Design, parts: Sequence[KeyedRows]) -> KeyedRows:
        """The rows of the parts, in this order, without the levels that have faded away."""
        forgetting, whole = design.settings.forgetting, parts[0]
        if len(parts) > 1:
            united = [key_labels.united(own) for own in zip(*(part.labels for part in parts), strict=True)]
            labels, summaries = [labels for _, labels in united], [part.summary for part in parts]
            codes, sizes = [codes for codes, _ in united], [len(own[0]) for own in labels]
            whole = cls(labels, KeyedSummary.merged(summaries, forgetting, codes, sizes))
        return whole._lasting() if forgetting else whole

    def _lasting(self) -> KeyedRows:
        if (lasting := self.summary.lasting()) is None:
            return self
        each = zip(self.labels, lasting[1], strict=True)
        return KeyedRows([tuple(key_labels.taken(column, kept) for column in own) for own, kept in each], lasting[0])

    def kept_apart(self, design: Design) -> Apart:
        keys = keys_of(design)
        columns = (pair for i, own in enumerate(self.labels) for pair in zip(keys.factors(i), own, strict=True))
        return frozenset().union(*(key_labels.kept_apart(factor.name, column) for factor, column in columns))

    def to_state(self) -> dict[str, Any]:
        labels = [list(map(key_labels.to_state, own)) for own in self.labels]
        return {"labels": labels, "summary": self.summary.to_state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> KeyedRows:
        labels = [tuple(map(key_labels.from_state, own)) for own in state["labels"]]
        rows = cls(labels, KeyedSummary.from_state(state["summary"]))
        if any(len(column) != len(key) for own, key in zip(labels, rows.summary.keys, strict=True) for column in own):
            raise ValueError("a key's labels do not fit its levels")
        return rows


# In the order of their rows. The first is larger than all the others together.
Parts = tuple[KeyedRows, ...]


def appended(design: Design, parts: Parts, later: KeyedRows) -> Parts:
    """A merge costs as much as the levels of all its parts, so a large part waits until the later ones outweigh it."""
    parts = (*parts, later)
    sizes = np.array([part.summary.size + _OVERHEAD for part in parts])
    is_outweighed = sizes.sum() - sizes.cumsum() >= np.append(sizes[0], _PATIENCE * sizes[1:])
    first = int(np.argmax(np.append(is_outweighed[:-1], True)))
    return (*parts[:first], KeyedRows.merged(design, parts[first:]))


def require_meant(design: Design, counts: Sequence[int], rows: int, least: int, share: float) -> None:
    """Refuse a column that nobody named, if it has more than `least` levels and more than this share of the rows."""
    keys = keys_of(design)
    for i, count in enumerate(counts) if design.settings.every_other else ():
        if count > max(least, share * rows) and (name := keys.layout.keys[i].name) in design.taken_for_text:
            raise DataError(
                f"{name!r} has {count:,} different values in {rows:,} rows, so it looks like a row's ID. Leave it "
                f"out with `features=` or, to give each value an effect, name it in `categorical=`."
            )


def require_room(design: Design, parts: Parts, source: str, least: int, share: float) -> None:
    """Within the design's limits and `require_meant`. Levels are counted exactly only if a quick bound fails."""

    def check(counts: list[int]) -> None:
        require_meant(design, counts, sum(part.summary.rows for part in parts), least, share)
        design.require_room(keys_of(design).by_term(counts), source)

    by_key = list(zip(*(part.labels for part in parts), strict=True))
    bounds = [sum(len(labels[0]) for labels in own) for own in by_key]
    for i in np.argsort(bounds):
        try:
            return check(bounds)
        except DataError:
            bounds[i] = len(key_labels.united(by_key[i])[1][0])
    if design.settings.forgetting:
        bounds = list(map(len, KeyedRows.merged(design, parts).summary.keys))
    return check(bounds)
