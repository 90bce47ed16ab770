"""Two models' rows in one store. Terms and levels align by name."""

from __future__ import annotations

import numpy as np

from streamblr.design.named_summary import NamedSummary
from streamblr.design.terms import Design
from streamblr.errors import UsageError
from streamblr.groups.store import GroupStore


def require_same_columns(mine: Design, theirs: Design) -> None:
    for name, column in mine.modelled.items():
        other = theirs.columns[name]
        if name in mine.clocks and column.zone != other.zone:
            raise UsageError(f"Cannot merge models that tell the hours of {name!r} in different time zones.")
        if (column.kind, column.width) != (other.kind, other.width):
            raise UsageError(f"Cannot merge models in which {name!r} is a {column.kind} and a {other.kind}.")


def reordered(rows: NamedSummary, theirs: Design, mine: Design) -> NamedSummary:
    """Rows that were summarised under `theirs`, with the terms in the order of `mine`."""
    places = {tuple(factor.source for factor in term.factors): i for i, term in enumerate(theirs.terms)}
    order = [places[tuple(factor.source for factor in term.factors)] for term in mine.terms]
    if order == sorted(order):
        return rows
    if mine.settings.prior.has_vectors:
        raise UsageError("Cannot merge models whose priors are vectors over features in different orders.")
    by_term = dict(zip(theirs.sparse, rows.levels, strict=True))
    spans, width = theirs.spans(rows.levels), rows.summary.width
    columns = [*(i for place in order for i in spans[place]), *range(width - len(mine.targets), width)]
    levels = [by_term[theirs.terms[place]] for place in order if theirs.terms[place].categorical]
    return NamedSummary(rows.keys, levels, rows.summary.extended(np.argsort(columns), width), rows.skipped)


def merged(mine: GroupStore, theirs: GroupStore) -> GroupStore:
    store, theirs = mine.copy().keeping_apart(theirs.apart), theirs.keeping_apart(mine.apart)
    for rows in theirs.named_summaries():
        store.absorb(reordered(rows, theirs.design, mine.design), "The merged model")
    store.spellings |= store.respelled([text for texts in theirs.spellings.values() for text in texts])
    store.from_events = theirs.from_events | store.from_events
    store.skipped += theirs.skipped
    return store
