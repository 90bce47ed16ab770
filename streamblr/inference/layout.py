"""What the numerics need to know about the columns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from streamblr.inference.centring import CentredTerm
from streamblr.linalg.arrays import Indices

INTERCEPT = "intercept"
NUMERIC = 0


@dataclass(frozen=True, eq=False)
class Layout:
    """Coefficient 0 is always the intercept here. A model without one has it pinned at zero, and hides it."""

    intercept: bool
    targets: int
    names: list[str]  # of each coefficient
    terms: list[str]  # the name of each coefficient's term
    families: Indices  # for each feature: NUMERIC, or 1 + the index of its term in `categorical`
    categorical: tuple[str, ...] = ()
    # The families that are not pooled. They are flat under the automatic prior, and under any that does not name them.
    fixed: tuple[int, ...] = ()
    # The families that are slopes by level, such as `g:t`.
    sloped: tuple[int, ...] = ()
    # For each of those that is pooled and whose levels also have effects of their own, `g`: those effects' features.
    anchors: Mapping[int, Indices] = field(default_factory=dict)
    # Pairs of sets of coefficients. The first set's columns add up to a combination of the second's, so under a
    # flat prior the first can be made to sum to zero.
    contrasts: tuple[tuple[Indices, Indices], ...] = ()
    # The terms that are read as differences from their averages, each before its margins.
    centred: tuple[CentredTerm, ...] = ()
    # Whether each regression has only those of the levels that its own rows have used.
    grouped: bool = False
    # Whether some of the levels are spare columns, which wait for levels that are yet to come.
    has_room: bool = False
    # What is left of a coefficient's name without the differences of spelling.
    identity: Callable[[str], str] = str

    @classmethod
    def numeric(cls, features: int | Sequence[str], intercept: bool, targets: int) -> Layout:
        """For features with these names, or for so many, called x0, x1 and so on."""
        names = [INTERCEPT, *(features if isinstance(features, Sequence) else (f"x{i}" for i in range(features)))]
        return cls(intercept, targets, names, names, np.full(len(names) - 1, NUMERIC))

    @property
    def features(self) -> int:
        return len(self.families)

    @property
    def may_lack_levels(self) -> bool:
        """Whether a regression has only the levels whose columns its rows have used."""
        return self.grouped or self.has_room

    @property
    def fixed_terms(self) -> set[str]:
        return {self.categorical[family - 1] for family in self.fixed}

    @property
    def shown(self) -> slice:
        """The coefficients that users see."""
        return slice(0 if self.intercept else 1, None)
