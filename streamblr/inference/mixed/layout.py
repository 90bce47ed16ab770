"""What the numerics need to know about a keyed summary's columns."""

from __future__ import annotations

from dataclasses import dataclass

from streamblr.inference.layout import Layout

# How a column varies by level, unless it is in one of the formula's bars, which are numbered from 0.
PLAIN, FIXED = -1, -2
NUMERIC_PART = -1


@dataclass(frozen=True)
class Key:
    """Each tuple has an entry for each column that varies by level."""

    name: str
    own: tuple[int, ...]  # the summary's column
    terms: tuple[str, ...]
    effects: tuple[str, ...]  # "intercept", or the name of the slope
    bars: tuple[int, ...]  # those in one bar are correlated


@dataclass(frozen=True, eq=False)
class MixedLayout:
    """The summary's columns are the ones, the numeric features, any other slopes, and the targets."""

    numeric: Layout  # of the model without any level
    keys: tuple[Key, ...]
    # The coefficients in the formula's order: a key and one of its columns, or NUMERIC_PART and a coefficient.
    order: tuple[tuple[int, int], ...]
