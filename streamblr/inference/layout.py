"""What the numerics need to know about the columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from streamblr.linalg.arrays import Indices

INTERCEPT = "intercept"
NUMERIC = 0


@dataclass(frozen=True, eq=False)
class Layout:
    """Coefficient 0 is always the intercept here. A model without one has it pinned at zero, and hides it.

    `names` and `terms` give each coefficient's own name and its term's. `families` has an entry for each
    feature: NUMERIC, or 1 + the index of its term in `categorical`. Each of `contrasts` is a set of
    coefficients whose columns add up to a combination of a second set's, so that under a flat prior the
    first can be made to sum to zero.
    """

    intercept: bool
    targets: int
    names: list[str]
    terms: list[str]
    families: Indices
    categorical: tuple[str, ...] = ()
    contrasts: tuple[tuple[Indices, Indices], ...] = ()

    @classmethod
    def plain(cls, features: int, intercept: bool, targets: int) -> Layout:
        names = [INTERCEPT, *(f"x{i}" for i in range(features))]
        return cls(intercept, targets, names, names, np.full(features, NUMERIC))

    @property
    def features(self) -> int:
        return len(self.families)

    @property
    def shown(self) -> slice:
        """The coefficients that users see."""
        return slice(0 if self.intercept else 1, None)
