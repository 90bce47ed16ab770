"""Spare columns for the levels that events have yet to bring.

Making room for one level copies every triangle, in O(d^2) time and fresh memory. So a mature model makes room for
several at once, and a new level only takes the next spare column of its term. A spare has been 0 in every row, and so
counts for nothing. The levels are put in order again only in a copy, for whoever reads more than a prediction.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from streamblr.design.features import Features
from streamblr.design.labels import Apart, level_of
from streamblr.design.terms import Design, Level, Levels, in_order
from streamblr.linalg.arrays import Indices

# It sorts after any text, and is no character.
_SPARE = "\U0010ffff"
_FEWEST_SPARES, _LEVELS_FOR_A_SPARE = 8, 5


def can_have_room(features: Features) -> bool:
    """Whether a level's coefficient has a proper prior that depends on neither its name nor another coefficient."""
    design, prior = features.design, features.design.settings.prior
    is_simple = all(len(term.categorical) == 1 and not term.fixed for term in design.sparse)
    if design.settings.by is not None or not is_simple or prior.has_vectors or prior.names():
        return False
    if any(own and own[-1][0].startswith(_SPARE) for own in features.spelled):
        return False
    layout = features.layout
    root = prior.arrays(layout)[1]
    return not (prior.automatic and layout.anchors) and root.ndim == 1 and bool(root[1:][layout.families > 0].all())


class RoomyFeatures(Features):
    """`spelled` ends with each term's spares. The levels that are `admitted` have taken the first of those, in turn."""

    has_room = True

    def __init__(self, design: Design, spelled: Levels, apart: Apart, spares: list[int], admitted: Levels) -> None:
        super().__init__(design, spelled, apart)
        self.spares = spares
        for term, (own, count) in enumerate(zip(self.levels, spares, strict=True)):
            for spare in own[len(own) - count :]:
                del self._codes[term][self.identify(term, spare)]
        self.admitted: Levels = design.no_levels()
        self.known = [own[: len(own) - count] for own, count in zip(spelled, spares, strict=True)]
        for term, own in enumerate(admitted):
            for level in own:
                self.admit(term, level)

    @classmethod
    def beside(cls, features: Features, terms: list[int]) -> RoomyFeatures:
        """The same columns, with more spares for these terms."""
        spelled, spares = [list(own) for own in features.spelled], [0] * len(features.spelled)
        admitted = features.design.no_levels()
        if isinstance(features, RoomyFeatures):
            spares, admitted = list(features.spares), features.admitted
        for term in terms:
            first = len(spelled[term])
            more = max(_FEWEST_SPARES, first // _LEVELS_FOR_A_SPARE)
            spelled[term] += [(f"{_SPARE}{first + i:08}",) for i in range(more)]
            spares[term] += more
        return cls(features.design, spelled, features.apart, spares, admitted)

    def __reduce__(self) -> tuple[Any, ...]:
        return RoomyFeatures, (self.design, self.spelled, self.apart, self.spares, self.admitted)

    def copy(self) -> RoomyFeatures:
        other = object.__new__(RoomyFeatures)
        vars(other).update(vars(self), _codes=[dict(codes) for codes in self._codes])
        other.admitted, other.known = ([list(own) for own in levels] for levels in (self.admitted, self.known))
        return other

    def has_spare(self, term: int) -> bool:
        return len(self.admitted[term]) < self.spares[term]

    def admit(self, term: int, level: Level) -> None:
        code = len(self.levels[term]) - self.spares[term] + len(self.admitted[term])
        self.admitted[term].append(level)
        self.known[term].append(level)
        self._codes[term][self.identify(term, level)] = code

    def revoke(self, counts: list[int]) -> None:
        """Take back all but the first so many admissions of each term."""
        for term, count in enumerate(counts):
            for level in self.admitted[term][count:]:
                self._codes[term].pop(self.identify(term, level), None)
            del self.admitted[term][count:], self.known[term][len(self.spelled[term]) - self.spares[term] + count :]

    def has_label(self, term: int, factor: int, text: str) -> bool:
        name = self.design.sparse[term].categorical[factor].name
        return (level_of(name, text, self.apart),) in self._codes[term]

    def tidy(self) -> tuple[Features, Indices, Indices]:
        """The known levels in their order, the columns of a summary that they keep, and those columns' new places."""
        design, targets = self.design, len(self.design.targets)
        features = Features(design, [in_order(set(own)) for own in self.known], self.apart)
        taken = [own[: len(known)] for own, known in zip(self.spelled, self.known, strict=True)]
        kept = design.positions(taken, self.spelled, targets)
        return features, kept, np.asarray(design.positions(self.known, features.spelled, targets))
