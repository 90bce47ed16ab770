"""Which simpler terms take over the average of a categorical term's effects."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamblr.inference.centring import CentredTerm, Margin
from streamblr.linalg.arrays import Indices


class TermLevels(NamedTuple):
    """A term's coefficients. The intercept and a numeric term have one level, without any labels."""

    numeric: set[str]
    categories: list[str]
    levels: Sequence[tuple[str, ...]]
    coefficients: range

    def labels(self, categories: Sequence[str]) -> list[tuple[str, ...]]:
        """Each level's labels in some of the categories."""
        places = [self.categories.index(name) for name in categories]
        return [tuple(level[place] for place in places) for level in self.levels]


def _margin(term: TermLevels, other: TermLevels) -> Margin:
    """The classes are the combinations of the categories that the two terms share."""
    receivers = np.arange(other.coefficients.start, other.coefficients.stop)
    if not (shared := [name for name in other.categories if name in term.categories]):
        return Margin(np.zeros(len(term.levels), np.intp), receivers, np.zeros(len(receivers), np.intp))
    numbers = {labels: number for number, labels in enumerate(dict.fromkeys(other.labels(shared)))}

    def classes(side: TermLevels) -> Indices:
        return np.array([numbers.get(labels, -1) for labels in side.labels(shared)], np.intp)

    return Margin(classes(term), receivers, classes(other))


def centred_term(term: TermLevels, simpler: Sequence[TermLevels]) -> CentredTerm | None:
    """None if nothing can take its average. `simpler` has the terms with no more categories, the fewest first.

    Without a true margin the first term with the same numeric part stands in, as `a` does for `b` in `0 + a + b`.
    """
    alike = [other for other in simpler if other.numeric == term.numeric and other.levels]
    inside = [other for other in alike if set(other.categories) < set(term.categories)]
    widest = [one for one in inside if not any(set(one.categories) < set(other.categories) for other in inside)]
    margins = tuple(_margin(term, other) for other in widest or alike[:1])
    span = slice(term.coefficients.start, term.coefficients.stop)
    return CentredTerm(span, margins) if margins and term.levels else None
