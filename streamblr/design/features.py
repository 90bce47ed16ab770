"""A design's coefficients for the levels met so far: their names, their order, and each level's place."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import numpy as np

from streamblr.design.labels import Apart, level_of, name_identity, name_of
from streamblr.design.margins import TermLevels, centred_term
from streamblr.design.terms import Design, Level, Levels, Term, in_order
from streamblr.inference.centring import CentredTerm
from streamblr.inference.layout import INTERCEPT, NUMERIC, Layout
from streamblr.inference.penalty import Unseen
from streamblr.linalg.arrays import Indices
from streamblr.runtime.lazy import cached_property


class Features:
    """`spelled` has the levels as the sources wrote them, and `levels` has one for each coefficient.

    Summaries keep a column for each spelling, because a later source may show that two of them are different
    levels. That makes the model the same in any order of files and merges.
    """

    has_room = False  # see `design.room`

    def __init__(self, design: Design, spelled: Levels, apart: Apart) -> None:
        self.design, self.spelled, self.apart = design, spelled, apart
        self.known = spelled  # without any spare columns
        self._named = [self._names(term, own) for term, own in zip(design.sparse, spelled, strict=True)]
        self.levels = [
            own if named == own else in_order(set(named)) for own, named in zip(spelled, self._named, strict=True)
        ]
        self.count = design.features(self.levels)
        spans = zip(design.terms, design.spans(self.levels), strict=True)
        self.starts = [span.start for term, span in spans if term.categorical]  # of each categorical term

    def __reduce__(self) -> tuple[Any, ...]:
        return Features, (self.design, self.spelled, self.apart)

    def _names(self, term: Term, spelled: list[Level]) -> list[Level]:
        columns = []
        for i, factor in enumerate(term.categorical):
            spellings = defaultdict(set)
            for level in spelled:
                spellings[level_of(factor.name, level[i], self.apart)].add(level[i])
            names = {text: name_of(level, texts) for level, texts in spellings.items() for text in texts}
            columns.append([names[level[i]] for level in spelled])
        return list(zip(*columns, strict=True))

    def identify(self, term: int, level: Level) -> Level:
        """What all the spellings of a level of one of the categorical terms have in common."""
        factors = self.design.sparse[term].categorical
        return tuple([level_of(factor.name, text, self.apart) for factor, text in zip(factors, level, strict=True)])

    @cached_property
    def _codes(self) -> list[dict[Level, int]]:
        return [{self.identify(term, level): i for i, level in enumerate(own)} for term, own in enumerate(self.levels)]

    def code(self, term: int, level: Level) -> int:
        """A level's place among those of its term, however it is spelled, or -1 if it has no coefficient."""
        return self._codes[term].get(self.identify(term, level), -1)

    @cached_property
    def _labels(self) -> list[list[set[str]]]:
        return [list(map(set, zip(*codes, strict=True))) for codes in self._codes]

    def has_label(self, term: int, factor: int, text: str) -> bool:
        """Whether any level of a term has this one for one of its factors."""
        name, labels = self.design.sparse[term].categorical[factor].name, self._labels[term]
        return bool(labels) and level_of(name, text, self.apart) in labels[factor]

    def unseen(self, term: int, level: Level, value: Any) -> Unseen:
        own = self.design.sparse[term]
        return Unseen(own.level_name(level), value, own.name, 1 + term)

    @cached_property
    def ties(self) -> Indices:
        """For each column of a summary, the feature or target that it belongs to."""
        return self.design.positions(self._named, self.levels, len(self.design.targets))

    @cached_property
    def layout(self) -> Layout:
        design, settings = self.design, self.design.settings
        names, terms, families = [INTERCEPT], [INTERCEPT], []
        each = enumerate(self.levels, 1)
        for term in design.terms:
            family, own = next(each) if term.categorical else (NUMERIC, [])
            if term.categorical:
                added = [term.level_name(level) for level in own]
            else:
                added = [f"{term.name}[{i}]" for i in range(term.width)] or [term.name]
            names += added
            terms += [term.name] * len(added)
            families += [family] * len(added)
        fixed = tuple(family for family, term in enumerate(design.sparse, 1) if term.fixed)
        return Layout(
            intercept=settings.intercept,
            targets=len(design.targets),
            names=names,
            terms=terms,
            families=np.array(families, np.intp),
            categorical=tuple(term.name for term in design.sparse),
            fixed=fixed,
            sloped=tuple(family for family, term in enumerate(design.sparse, 1) if term.numeric),
            anchors=self._anchors(),
            contrasts=tuple(self._contrasts()) if fixed or not settings.prior.automatic else (),
            centred=tuple(self._centred()),
            grouped=settings.by is not None,
            has_room=self.has_room,
            identity=name_identity,
        )

    def _anchors(self) -> dict[int, Indices]:
        """For each pooled term of slopes by level, the feature of each level's own effect, where there is one."""
        sparse, anchors = self.design.sparse, {}
        for term, slopes in enumerate(sparse):
            names = [factor.name for factor in slopes.categorical]
            for other, effects in enumerate(sparse) if slopes.numeric and not slopes.fixed else ():
                own = [factor.name for factor in effects.categorical]
                if not effects.numeric and sorted(own) == sorted(names):
                    levels = (tuple(level[names.index(name)] for name in own) for level in self.levels[term])
                    codes = np.array([self.code(other, level) for level in levels], np.intp)
                    anchors[1 + term] = self.starts[other] + codes
        return anchors

    def _by_order(self) -> list[TermLevels]:
        """The intercept and the terms, from the fewest categories to the most."""
        design, each = self.design, iter(self.levels)
        found: list[TermLevels] = []
        if design.settings.intercept:
            found.append(TermLevels(set(), [], [()], range(1)))
        for term, span in zip(design.terms, design.spans(self.levels), strict=True):
            numeric, categories = {f.name for f in term.numeric}, [f.name for f in term.categorical]
            levels = next(each) if categories else [()]
            found.append(TermLevels(numeric, categories, levels, range(1 + span.start, 1 + span.stop)))
        return sorted(found, key=lambda term: len(term.categories))

    def _contrasts(self) -> list[tuple[Indices, Indices]]:
        """A categorical term's columns add up to those of each simpler term with the same numeric part."""
        terms, contrasts = self._by_order(), []
        for i, term in enumerate(terms):
            for other in terms[:i] if term.categories else []:
                if other.numeric == term.numeric:
                    margins = defaultdict(list)
                    shared = [name for name in term.categories if name in other.categories]
                    for labels, coefficient in zip(term.labels(shared), term.coefficients, strict=True):
                        margins[labels].append(coefficient)
                    contrasts += [(np.array(own), np.array(other.coefficients, np.intp)) for own in margins.values()]
        return contrasts

    def _centred(self) -> list[CentredTerm]:
        """A stated prior is about the coefficients as they stand, so it leaves them so."""
        if not (self.design.sparse and self.design.settings.prior.automatic):
            return []
        terms = self._by_order()
        found = [centred_term(term, terms[:i]) for i, term in enumerate(terms) if term.categories]
        return [term for term in reversed(found) if term]
