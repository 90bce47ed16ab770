"""Thompson draws while the automatic prior has no scale yet. They only have to make a bandit try its arms."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from streamblr.inference.population.basis import varies
from streamblr.linalg.arrays import Array
from streamblr.summaries.summary import Summary


def target_moments(groups: Summary, targets: int) -> tuple[Array, Array]:
    """Each target's mean over a stack of groups, and its SD. The mean's size, or 1, stands in for an SD of 0."""
    if not (groups := groups[groups.weight > 0]).rows.size:
        return np.zeros(targets), np.ones(targets)
    total = groups.factor.total()
    mean, sd = total.mean[-targets:], varies(total)[-targets:]
    return mean, np.where(sd > 0, sd, np.maximum(np.abs(mean), 1.0))


def have_varied(groups: Summary, targets: int) -> Array:
    """For a stack of groups: whether any of its targets has."""
    return np.asarray(varies(groups.factor)[:, -targets:].any(axis=1))


def standard_draws(rows: Sequence[Hashable], targets: int, count: int, random: np.random.Generator) -> Array:
    """(targets, count, rows) standard normals. Equal rows share theirs."""
    numbers: dict[Hashable, int] = {}
    places = [numbers.setdefault(row, len(numbers)) for row in rows]
    return random.standard_normal((targets, count, len(numbers)))[:, :, places]
