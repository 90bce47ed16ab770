"""How many single rows a tuning lasts. The row kernel ends one sooner when a row outdates it."""

from __future__ import annotations

import math

from streamblr.inference.automatic.numeric import LEAST_SQUARES_FROM
from streamblr.inference.population.population import Population
from streamblr.inference.posterior import Posterior
from streamblr.summaries.forgetting import Forgetting

# Most features at which a tuning costs so little that it can follow every row.
_NARROW = 32
# With more columns than this, the prior moves quickly only while the rows are about as many.
_WIDE = 128
_NARROW_TO_SOLVE = 64
# With fewer rows than this, a tuning is outdated before another thread could deliver it.
MATURE = 256
_RARELY, _SHORTEST_RENEWAL = 2_048, 48
# However short the half-life, a population lasts so many rows once the stream is four times as long.
_SHORTEST_POPULATION = 1_000


def is_wide(features: int) -> bool:
    """Whether even settling its rows, or solving under a stated prior, would be a pause."""
    return features > _NARROW_TO_SOLVE


def renews_in_background(posterior: Posterior, left: float, forgetting: Forgetting) -> bool:
    """Whether a tuning that lasts `left` rows is followed by one that is worked out while rows go on.

    Those of a narrow model take a few milliseconds, which is no pause as long as they are rare.
    """
    prior, layout, count = posterior.penalty.prior, posterior.penalty.layout, float(posterior.count[0])
    if layout.grouped or (prior.tuned and count + (0 if forgetting else left) < MATURE):
        return False
    is_frequent = prior.tuned and left < _RARELY and bool(layout.categorical or forgetting)
    return is_wide(layout.features) or is_frequent


def rows_of_renewal(count: float, features: int) -> int:
    """Rows that go on under the old tuning meanwhile. Each costs O(d^2), so O(d) of them can pay for it."""
    return int(max(_SHORTEST_RENEWAL, min(count // 2, features)))


def rows_after_new_level(count: float, features: int) -> int:
    """As for a new column. A mature model can wait longer, since its other levels have shown their spread."""
    if count < MATURE:
        return rows_after_new_column(features)
    return int(min(count, 4 * features)) if is_wide(features) else rows_after_new_column(features)


def rows_after_new_column(features: int) -> int:
    """The rows that may pass before a new level or a newly varying column is tuned for."""
    return 1 if features <= _NARROW else features


def rows_between_populations(population: Population | None, rows: float, features: int) -> float:
    """A quarter of the rows, after forgetting. Learning a population reads every group, so it also lasts as many
    rows as there are groups, if a quarter of all rows are so many. The cost for each row is then free of that number.
    """
    left = rows // 4
    if population is not None:
        left = min(left, max(round(population.count) // 4, population.groups, _SHORTEST_POPULATION))
    return max(1.0, left, min(rows, rows_after_new_column(features)))


def _growth_between_tunings(rows: float, varied: int) -> int:
    """While rows are few, a tuning lasts until they have grown by one part in so many."""
    return 4 if varied <= _WIDE or varied / 2 < rows <= 1.5 * varied else 1


def rows_between_tunings(posterior: Posterior, age: float, varied: int, forgetting: Forgetting) -> float:
    """An eighth of the `age`, the rows since the last new level, within bounds that amortise O(d^3) to O(d^2).

    So many numeric columns have `varied`. The upper bound limits how long the prior can lag behind the data.
    """
    prior, layout, rows = posterior.penalty.prior, posterior.penalty.layout, float(posterior.rows[0])
    if posterior.penalty.pooled or not prior.tuned:
        return math.inf
    count = 0.0 if layout.grouped else float(posterior.count[0])
    shortest = min(age, rows_after_new_column(layout.features))
    if count >= MATURE and age < rows:  # only the latest level is young, so its rows may double
        shortest = max(min(age, rows // 8, _RARELY), rows_after_new_level(count, layout.features))
    left = max(1.0, shortest, min(age // 8, max(_RARELY, 64 * layout.features)))
    if not prior.automatic:
        return left
    if rows < LEAST_SQUARES_FROM * varied:
        left = min(left, max(1.0, rows // _growth_between_tunings(rows, varied)))
    elif not (forgetting or prior.ard or layout.categorical) and (posterior.tuning.dof_cost > varied - 0.01).all():
        left = max(rows, 1.0)  # the rows determine every column, and more rows only weaken a vanishing prior
    return left if forgetting.timed else min(left, max(forgetting.half_life, 1.0))
