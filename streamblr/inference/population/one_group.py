"""One group's prior and posterior factor, in a single compiled call. Importing this module loads Numba.

Every group needs this at its first event under each population. It is `Population.tuning` and `Solver.prepare` for one
narrow group with one target, which NumPy would spend a hundred times as long on.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numba import types

from streamblr.inference import cells as at
from streamblr.inference.penalty import Tuning
from streamblr.inference.population.population import FADED_AWAY, LEAST_SHARE, Population
from streamblr.inference.row_learning import STACK
from streamblr.linalg.arrays import Array, Indices
from streamblr.linalg.cholesky import MEAN, WEIGHT
from streamblr.linalg.rank_one_update import scale
from streamblr.runtime.jit import compiled, unchecked
from streamblr.summaries.store import SummaryStore
from streamblr.summaries.summary import CLOCK, COUNT, FADED, ROWS

_FLOAT, _VECTOR, _MATRIX = types.float64, types.float64[::1], types.float64[:, ::1]
_STORE = (STACK, STACK, STACK, STACK, _FLOAT, types.boolean)
_TUNING = (_MATRIX, STACK, STACK, STACK, _MATRIX, _MATRIX, _MATRIX, _MATRIX, STACK, _MATRIX)
_POPULATION = (*[_VECTOR] * 6, _MATRIX, _MATRIX, types.intp[::1], types.boolean, *[_FLOAT] * 5)


@compiled(allocates=False)
def _rotate_in(triangle: Array, row: Array) -> None:
    """Replace the upper triangle R by the factor of R'R + row row'. `row` is overwritten."""
    for j in range(len(triangle)):
        value = row[j]
        if value != 0.0:
            pivot = triangle[j, j]
            length = math.sqrt(pivot * pivot + value * value)
            if not 1e-140 < length < 1e140:
                length = math.hypot(pivot, value)
            cos, sin = pivot / length, value / length
            triangle[j, j] = cos * pivot + sin * value
            for i in range(np.uintp(j + 1), np.uintp(len(triangle))):
                upper, lower = triangle[j, i], row[i]
                triangle[j, i], row[i] = cos * upper + sin * lower, cos * lower - sin * upper


@compiled()
def _product(left: Array, right: Array) -> Array:
    """left right, without any columns of `left` beyond the rows of `right`."""
    result = np.zeros((len(left), right.shape[1]))
    for i in range(len(left)):
        for k in range(len(right)):
            value = left[i, k]
            if value != 0.0:
                for j in range(right.shape[1]):
                    result[i, j] += value * right[k, j]
    return result


@compiled()
def _transposed(matrix: Array) -> Array:
    result = np.empty((matrix.shape[1], len(matrix)))
    for i in range(len(matrix)):
        for j in range(matrix.shape[1]):
            result[j, i] = matrix[i, j]
    return result


@compiled()
def _applied(matrix: Array, vector: Array) -> Array:
    result = np.zeros(len(matrix))
    for i in range(len(matrix)):
        for j in range(len(vector)):
            result[i] += matrix[i, j] * vector[j]
    return result


@compiled(allocates=False)
def _squares(values: Array) -> float:
    total = 0.0
    for value in values.flat:
        total += value * value
    return total


@compiled()
def _inverse(upper: Array) -> Array:
    size = len(upper)
    result = np.zeros((size, size))
    for i in range(size - 1, -1, -1):
        result[i, i] = 1.0
        for k in range(i + 1, size):
            value = upper[i, k]
            for j in range(np.uintp(k), np.uintp(size)):
                result[i, j] -= value * result[k, j]
        value = 1.0 / upper[i, i]
        for j in range(np.uintp(i), np.uintp(size)):
            result[i, j] *= value
    return result


@compiled()
def _upper_root(root: Array, more: Array) -> Array:
    """The upper triangle T with T T' = root root' + more more', where `root` is an upper triangle too."""
    last = len(root) - 1
    flipped, row, result = np.empty(root.shape), np.empty(len(root)), np.empty(root.shape)
    for i in range(len(root)):
        for j in range(len(root)):
            flipped[i, j] = root[last - j, last - i]
    for column in range(more.shape[1]):
        for j in range(len(root)):
            row[j] = more[last - j, column]
        _rotate_in(flipped, row)
    for i in range(len(root)):
        for j in range(len(root)):
            result[i, j] = flipped[last - j, last - i]
    return result


@compiled()
def _whitening(rows: Array, root: Array, noise_sd: float) -> Array:
    """W with W'W = (noise_sd^2 I + A root root' A')^-1, for the rows [A, b]. See `Marginal`."""
    noise = np.zeros((len(rows), len(rows)))
    for i in range(len(rows)):
        noise[i, i] = noise_sd
    return _inverse(_upper_root(noise, _product(rows, root)))


@compiled()
def _residuals(rows: Array, mean: Array) -> Array:
    residuals = _applied(rows, mean)
    for i in range(len(rows)):
        residuals[i] = rows[i, -1] - residuals[i]
    return residuals


@compiled()
def _what_is_left(shares: Array) -> Array:
    """The upper factor of I - shares, with as little added to its diagonal as rounding allows."""
    size, least = len(shares), LEAST_SHARE
    while True:
        factor, is_positive = np.zeros((size, size)), True
        for i in range(size):
            for j in range(i, size):
                factor[i, j] = -shares[i, j]
            factor[i, i] += 1 + least
            for k in range(i):
                value = factor[k, i]
                for j in range(np.uintp(i), np.uintp(size)):
                    factor[i, j] -= value * factor[k, j]
            is_positive &= factor[i, i] > 0
            pivot = math.sqrt(factor[i, i])
            for j in range(i, size):
                factor[i, j] /= pivot
        if is_positive or least > 1:
            return factor
        least *= 100


@compiled()
def _from_the_others(rows: Array, noise_sd: float, mean: Array, root: Array, spread: Array) -> tuple[Array, Array]:
    """What the other groups say of the mean: its estimate, and a root of its covariance."""
    whitened = _product(_whitening(rows, spread, noise_sd), rows)
    leverage = _product(whitened, root)
    across = _transposed(leverage)
    widening = _inverse(_what_is_left(_product(across, leverage)))
    wider = _product(root, widening)
    moved = _applied(wider, _applied(_transposed(widening), _applied(across, _residuals(whitened, mean))))
    for j in range(len(mean)):
        moved[j] = mean[j] - moved[j]
    return moved, wider


@compiled()
def _triangle(cells: Array, width: int) -> Array:
    return cells[MEAN + 2 * width :].reshape(width, width)


@compiled()
def _merge(cells: Array, other: Array, width: int) -> None:
    """`Cholesky.merged`, in place."""
    mine, theirs = cells[WEIGHT], other[WEIGHT]
    if theirs == 0.0:
        return
    lighter = min(mine, theirs)
    ratio = lighter / max(mine, theirs)
    share = ratio / (1.0 + ratio)
    heavier, row, root = cells if mine >= theirs else other, np.empty(width), math.sqrt(lighter * (1.0 - share))
    for j in range(width):
        mean, error = MEAN + j, MEAN + width + j
        gap = (other[mean] - cells[mean]) + (other[error] - cells[error])
        start, step = heavier[mean], (share if mine >= theirs else -share) * gap + heavier[error]
        cells[mean] = start + step
        cells[error] = step - (cells[mean] - start)
        row[j] = root * gap
    cells[WEIGHT] += theirs
    triangle, more = _triangle(cells, width), _triangle(other, width)
    _rotate_in(triangle, row)
    for i in range(width):
        for j in range(width):
            row[j] = more[i, j]
        _rotate_in(triangle, row)


@compiled()
def _faded(cells: Array, width: int, keep: float) -> Array:
    cells = cells.copy()
    if keep != 1.0:
        scale(cells, width, keep)
    return cells


@compiled()
def _rows(data: Array, centre: Array, size: int, target_sd: float) -> Array:
    """`Basis.rows`, but for the coefficients in their own units."""
    width = len(centre)
    first, root = size + 1 - width, math.sqrt(data[WEIGHT])
    rows, triangle = np.zeros((width + 1, size + 1)), _triangle(data, width)
    rows[0, 0] = root
    for j in range(width):
        unit = target_sd if j == width - 1 else 1.0
        rows[0, first + j] = root * ((data[MEAN + j] - centre[j]) + data[MEAN + width + j]) / unit
        for i in range(j + 1):
            rows[1 + i, first + j] = triangle[i, j] / unit
    return rows


@compiled()
def _write_prior(cells: Array, centre: Array, mean: Array, root: Array, noise_sd: float, target_sd: float) -> None:
    """`Basis.made_up_rows` for N(mean, root root') with an upper `root`, without any misfit."""
    width, precision = len(centre), _inverse(root)
    first, triangle, pulls = len(mean) + 1 - width, _triangle(cells, width), _applied(precision, mean)
    cells[:] = 0.0
    for i in range(width - 1):
        for j in range(i, width - 1):
            triangle[i, j] = precision[first + i, first + j] * noise_sd
        triangle[i, -1] = pulls[first + i] * noise_sd * target_sd
    cells[WEIGHT] = (precision[0, 0] * noise_sd) ** 2 if first else np.inf
    for j in range(width if first else 0):
        offset = (precision[0, 1 + j] if j < width - 1 else pulls[0] * target_sd) / precision[0, 0]
        cells[MEAN + j] = centre[j] + offset
        cells[MEAN + width + j] = offset - (cells[MEAN + j] - centre[j])


@compiled(types.void(*_STORE, STACK, _MATRIX, *_TUNING, *_POPULATION, types.intp))
def _prepare(
    settled_counts: Array,
    settled: Array,
    recent_counts: Array,
    recent: Array,
    half_life: float,
    timed: bool,
    posteriors: Array,
    schedules: Array,
    noise_sds: Array,
    scales: Array,
    family_scales: Array,
    origins: Array,
    dof_costs: Array,
    noise_costs: Array,
    constants: Array,
    dues: Array,
    made_up: Array,
    made_up_dofs: Array,
    centre: Array,
    variances: Array,
    dormant: Array,
    level_sds: Array,
    level_origins: Array,
    mean: Array,
    root_of_mean: Array,
    spread: Array,
    families: Indices,
    is_settled: bool,
    target_sd: float,
    noise_variance: float,
    noise_dof: float,
    population_dof: float,
    now: float,
    group: int,
) -> None:
    """The arguments are the buffers of a `SummaryStore`, a `Solver` and its `Tuning`, and those of `preparer`."""
    width, earlier, later = len(centre), settled_counts[group, FADED], recent_counts[group, FADED]
    has_rows, clock = earlier[ROWS] + later[ROWS] > 0, max(earlier[CLOCK], later[CLOCK])
    keep_earlier, keep_later = 1.0, 1.0
    if timed and has_rows:
        keep_earlier = 2.0 ** ((earlier[CLOCK] - clock) / half_life)
        keep_later = 2.0 ** ((later[CLOCK] - clock) / half_life)
    elif half_life < np.inf:
        keep_earlier = 2.0 ** (-later[ROWS] / half_life)
    data = _faded(settled[group, FADED], width, keep_earlier)
    _merge(data, _faded(recent[group, FADED], width, keep_later), width)
    count = keep_earlier * earlier[COUNT] + keep_later * later[COUNT]

    if not schedules[group, at.HELD]:
        variance = variances[group] if has_rows and group < len(variances) else noise_variance
        noise_sd, rows, root = math.sqrt(variance), _rows(data, centre, len(mean), target_sd), spread
        if not is_settled:
            keep = max(2.0 ** (min(clock - now, 0.0) / half_life), FADED_AWAY) if timed else 1.0
            as_counted = _rows(_faded(data, width, keep), centre, len(mean), target_sd)
            mean, root_of_mean = _from_the_others(as_counted, noise_sd, mean, root_of_mean, spread)
            root = _upper_root(spread, root_of_mean)

        whitening, stated = _whitening(rows, root, noise_sd), noise_dof == np.inf
        residuals = _applied(whitening, _residuals(rows, mean))
        squares = variance**2 * _squares(_applied(_transposed(whitening), residuals))
        left = max(count - (len(rows) - variance * _squares(whitening)), 0.0)
        made_up_misfit = 0.0 if stated else noise_dof * noise_variance
        own_variance = noise_variance if stated else (made_up_misfit + squares) / (noise_dof + left)
        divisor = (made_up_misfit + variance * _squares(residuals)) / own_variance
        divisor /= 1 + 1 / max(noise_dof + left, 2.0)

        _write_prior(made_up[group, 0], centre, mean, root, noise_sd, target_sd)
        made_up[group, 0, -1] = math.sqrt(made_up_misfit) * target_sd
        noise_sds[group, 0] = noise_sd * target_sd if stated else np.nan
        for family in range(len(level_sds)):
            family_scales[group, 0, family] = noise_sd / level_sds[family] if family else np.inf
            origins[group, 0, family] = level_origins[family]
        scales[group, 0, 0] = 1.0
        for j, family in enumerate(families):
            scales[group, 0, 1 + j] = family_scales[group, 0, family] if family else 1.0
        dof_costs[group, 0], noise_costs[group, 0] = count - left - population_dof, count - divisor
        constants[group, 0], dues[group, 0] = np.nan, np.nan
        made_up_dofs[group, 0] = 0.0 if stated else noise_dof
        schedules[group, at.LEFT] = np.inf

    _merge(data, made_up[group, 0], width)
    cells = posteriors[group, 0]
    for i in range(len(data)):
        cells[at.FACTOR + i] = data[i]
    for j in range(width - 1):
        schedules[group, at.DORMANT + j] = dormant[j]
    cells[at.COUNT], cells[at.NOISE_SD], cells[at.PRIOR_LEFT] = count, noise_sds[group, 0], 0.0
    cells[at.DOF_USED], cells[at.NOISE_USED] = dof_costs[group, 0], noise_costs[group, 0]
    cells[at.CONSTANT], cells[at.DUE] = np.nan, np.nan
    cells[at.STATUS] = at.QUICK if half_life == np.inf else at.DETERMINED


def preparer(
    store: SummaryStore, posteriors: Array, schedules: Array, tuning: Tuning, population: Population, families: Indices
) -> Callable[[int], None]:
    """The function that builds one stale group's factor, and tunes its prior unless that is held."""
    mean, root, spread = population.in_own_units
    spread = _upper_root(np.zeros(spread.shape), spread)
    if population.is_settled:  # the doubt about the mean is then the same for every group
        spread = _upper_root(spread, root)
    basis, noise, settled, recent = population.basis, population.noise, store.settled, store.recent
    level_sds = population.level_units * np.hypot(*population.level_sds)
    arrays = basis.centre, population.variances, population.constants, level_sds, population.origins, mean, root, spread
    kernel: Callable[..., None] = unchecked(_prepare)
    return partial(
        kernel,
        *(settled.counts, settled.factor.cells, recent.counts, recent.factor.cells),
        *(store.forgetting.half_life, store.forgetting.timed, posteriors, schedules, *tuning),
        *map(np.ascontiguousarray, (*arrays, families)),
        *(population.is_settled, basis.target_sd, noise.variance, noise.dof, population.dof, population.now),
    )
