"""Reading a category's effects as differences from its average level.

The rows cannot tell a shift of every level from a shift of the intercept, so each level alone is as uncertain as
their prior. Moving the levels' average into the intercept removes that shared part, and changes no fitted value.
In the same way slopes by level give their average to their column, and an interaction gives its margins theirs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from streamblr.linalg.arrays import Array, Indices, Mask

# Sums of indicators are whole numbers, so anything this small beside them is rounding error.
_ROUNDING = 1e-10


class Margin(NamedTuple):
    """A simpler term that can take over part of a term's effects. Both terms' levels are sorted into classes."""

    classes: Indices  # of each of the term's own levels
    receivers: Indices  # the simpler term's coefficients
    receiver_classes: Indices


@dataclass(frozen=True, eq=False)
class CentredTerm:
    """A term whose effects sum to zero within each class of each of its margins."""

    levels: slice  # of the coefficients
    margins: tuple[Margin, ...]

    def centre(self, values: Array, shown: Mask) -> None:
        """In place. The averages are the least-squares fit of the margins to the levels, which is a plain mean
        for one margin, and allows for empty cells where there are several."""
        sizes = [1 + int(margin.receiver_classes.max()) for margin in self.margins]
        marks = [margin.classes[:, None] == np.arange(size) for margin, size in zip(self.margins, sizes, strict=True)]
        indicators = np.hstack(marks) * shown[:, self.levels, None].astype(float)
        across = indicators.transpose(0, 2, 1)
        averaging = np.linalg.pinv(across @ indicators, _ROUNDING, hermitian=True) @ across
        effects = values[:, self.levels]
        averages = averaging @ effects
        effects -= indicators @ averages
        # The margins can leave a level nothing of its own, as when it is the only one in its class.
        effects *= (np.einsum("bkc,bck->bk", indicators, averaging) < 1 - _ROUNDING)[:, :, None]
        for margin, own in zip(self.margins, np.split(averages, np.cumsum(sizes)[:-1], axis=1), strict=True):
            values[:, margin.receivers] += own[:, margin.receiver_classes]


def centred(values: Array, terms: Sequence[CentredTerm], shown: Mask) -> Array:
    """m sets of coefficients, (b, 1 + features, m), centred over the levels that each regression has.

    A term must come before its margins.
    """
    if not terms:
        return values
    values = values.copy()
    for term in terms:
        term.centre(values, shown[:1] if shown.all() else shown)
    return values
