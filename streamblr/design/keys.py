"""A design's categorical terms, gathered by the key that they vary with, as the keyed form holds them."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

from streamblr.design.expressions import Factor
from streamblr.design.features import Features
from streamblr.design.terms import Design, Term
from streamblr.inference.mixed.layout import FIXED, NUMERIC_PART, PLAIN, Key, MixedLayout
from streamblr.summaries.level_blocks import ONES


def _product(term: Term) -> tuple[str, ...]:
    return tuple(sorted(factor.name for factor in term.numeric))


@dataclass(frozen=True, eq=False)
class Keys:
    """They are in order of name, as are their terms, so that the formula's order changes only the numeric columns."""

    design: Design
    terms: list[list[int]]  # for each key, its terms' places in `design.sparse`, the levels' own effects first
    slopes: list[int]  # for each column that varies by level and is no feature, a term that holds it
    layout: MixedLayout

    @property
    def owns(self) -> list[tuple[int, ...]]:
        return [key.own for key in self.layout.keys]

    def factors(self, key: int) -> tuple[Factor, ...]:
        return self.term(key, 0).categorical

    def term(self, key: int, own: int) -> Term:
        return self.design.sparse[self.terms[key][own]]

    def by_term(self, counts: list[int]) -> list[range]:
        """From the number of each key's levels, a stand-in for each term's."""
        found = {term: range(count) for terms, count in zip(self.terms, counts, strict=True) for term in terms}
        return [found[term] for term in range(len(found))]


@lru_cache(maxsize=8)
def keys_of(design: Design) -> Keys:
    sparse, by_key = design.sparse, defaultdict(list)
    for i in sorted(range(len(sparse)), key=lambda i: (sparse[i].key, _product(sparse[i]))):
        by_key[sparse[i].key].append(i)
    spans = dict(zip(design.terms, design.spans(design.no_levels()), strict=True))
    columns = {(): ONES} | {_product(term): 1 + spans[term].start for term in design.dense}
    others = {product: i for i, term in enumerate(sparse) if (product := _product(term)) not in columns}
    columns |= {product: 1 + design.dense_width + i for i, product in enumerate(sorted(others))}
    keys, places = list[Key](), dict[Term, list[tuple[int, int]]]()
    for name, own in by_key.items():
        terms = [sparse[i] for i in own]
        bars = tuple(FIXED if term.fixed else PLAIN if term.bar is None else term.bar for term in terms)
        places |= {term: [(len(keys), i)] for i, term in enumerate(terms)}
        names, effects = tuple(term.name for term in terms), tuple(term.effect for term in terms)
        keys.append(Key(name, tuple(columns[_product(term)] for term in terms), names, effects, bars))
    places |= {term: [(NUMERIC_PART, 1 + i) for i in spans[term]] for term in design.dense}
    order = ((NUMERIC_PART, 0), *(place for term in design.terms for place in places[term]))
    layout = MixedLayout(Features(design, design.no_levels(), frozenset()).layout, tuple(keys), order)
    return Keys(design, list(by_key.values()), [others[product] for product in sorted(others)], layout)
