"""Numba kernels for one row: the rank-one Cholesky update and the predictive distribution, in O(d^2).

They work on the cells of a `Summary`. Importing this module compiles them, or loads them from the cache.
"""

import math

import numpy as np
from numba import types

from streamblr.linalg.arrays import LARGEST, Array
from streamblr.runtime.jit import compiled
from streamblr.summaries.dense import CLOCK, COUNT, HEAD, LOG_WEIGHT, NEGLIGIBLE, ROWS, WEIGHT

# What `update_row` returns.
DONE = 0
STALE = 1  # done, and the posterior's prior has faded too far to be corrected cheaply
FULL = 2  # done, and the summary has taken enough rows to be settled
IGNORED = 3  # nothing changed: the weight is zero
REFUSED = 4  # nothing changed: a value is unusable
WOKEN = 5  # nothing changed: a column that was constant differs in this row

# A posterior has no clock, so that cell holds the log2 of the share of its prior that has not faded.
PRIOR_LEFT = CLOCK
# Nor has a prior, and there it says whether the root has entries off the diagonal.
PRIOR_IS_FULL = CLOCK

_ROW = types.Array(types.float64, 1, "A", readonly=True)
_VECTOR = types.float64[::1]
_CELLS = types.float64[:, ::1]
_FLOAT = types.float64


@compiled()
def _factor_row(cells: Array, width: int, j: int, start: int) -> Array:
    """Row j of the factor, from column `start` on."""
    at = HEAD + (2 + j) * width
    return cells[at + start : at + width]


@compiled()
def _absorb(cells: Array, row: Array, weight: float, keep: float) -> None:
    """Givens rotations take `row` into the factor. `keep` is the share of a row that it counts for."""
    width = len(row)
    before, added = cells[WEIGHT], weight * keep
    cells[ROWS] += 1.0
    cells[COUNT] += keep
    if weight != 1.0:
        cells[LOG_WEIGHT] += keep * math.log(weight)
    if added == 0.0:
        return
    cells[WEIGHT] += added
    # The rotation against the ones column: the mean moves, from whichever of it and the row weighs more.
    lighter = min(before, added)
    share = lighter / cells[WEIGHT]
    root = math.sqrt(lighter * (1.0 - share))
    for j in range(width):
        mean, error = cells[HEAD + j], cells[HEAD + width + j]
        gap = (row[j] - mean) - error
        start, step = (mean, error + share * gap) if before >= added else (row[j], -share * gap)
        cells[HEAD + j] = start + step
        cells[HEAD + width + j] = step - (cells[HEAD + j] - start)
        row[j] = root * gap
    at = HEAD + 2 * width
    for j in range(width):
        value = row[j]
        if value != 0.0:
            pivot = cells[at + j]
            length = math.sqrt(pivot * pivot + value * value)
            if not 1e-140 < length < 1e140:
                length = math.hypot(pivot, value)
            cos, sin = pivot / length, value / length
            # Not `length`: the pivot must share the rounding of cos and sin with the rest of its row.
            cells[at + j] = cos * pivot + sin * value
            # Unsigned indices spare the test for negative ones, which would stop the loop from vectorising.
            for i in range(np.uintp(j + 1), np.uintp(width)):
                upper, lower = cells[np.uintp(at) + i], row[i]
                cells[np.uintp(at) + i] = cos * upper + sin * lower
                row[i] = cos * lower - sin * upper
        at += width


@compiled()
def _fade(cells: Array, width: int, keep: float) -> None:
    for i in range(COUNT, CLOCK):
        cells[i] *= keep
    for i in range(HEAD, HEAD + 2 * width):
        if abs(cells[i]) < NEGLIGIBLE:
            cells[i] = 0.0
    root = math.sqrt(keep)
    for j in range(width):
        values = _factor_row(cells, width, j, j)
        for i in range(len(values)):
            value = values[i] * root
            values[i] = value if abs(value) >= NEGLIGIBLE else 0.0


@compiled(types.intp(types.intp))
def settling_rows(width: int) -> int:
    """Enough rows to pay for the O(d^3) of settling them."""
    return max(256, 8 * width)


@compiled(types.intp(_CELLS, _CELLS, _ROW, _FLOAT, _FLOAT, _FLOAT, _FLOAT, _VECTOR))
def update_row(
    views: Array,
    posteriors: Array,
    x: Array,
    y: float,
    weight: float,
    time: float,
    half_life: float,
    constants: Array,
) -> int:
    """Take the row [x, y] into the summary's `views` and each target's posterior.

    With several targets, `x` ends with all but the last. A NaN `time` means that age counts rows.
    `constants` holds the value of each column that has not varied yet, and NaN for the others.
    """
    width = len(x) + 1
    features = width - len(posteriors)
    usable = abs(y) <= LARGEST and 0.0 <= weight <= LARGEST
    for j in range(len(x)):
        usable &= abs(x[j]) <= LARGEST
    if not usable or views.shape[1] != HEAD + width * (width + 2):
        return REFUSED
    if weight == 0.0:
        return IGNORED
    for j in range(len(constants)):
        if abs(x[j] - constants[j]) > 0.0:
            return WOKEN

    status, keep = DONE, 1.0
    if len(views) > 1:
        elapsed = 1.0 if math.isnan(time) else time - views[0, CLOCK]
        if elapsed < 0.0:
            keep = 2.0 ** (elapsed / half_life)
        elif elapsed > 0.0:
            _fade(views[0], width, 2.0 ** (-elapsed / half_life))
            if not math.isnan(time):
                views[0, CLOCK] = time
            for target in range(len(posteriors)):
                _fade(posteriors[target], features + 1, 2.0 ** (-elapsed / half_life))
                posteriors[target, PRIOR_LEFT] -= elapsed / half_life
            if posteriors[0, PRIOR_LEFT] < -1.0:
                status = STALE

    row = np.empty(width)
    for view in range(len(views)):
        for j in range(width - 1):
            row[j] = x[j]
        row[-1] = y
        _absorb(views[view], row, weight, keep if view == 0 else 1.0)
    for target in range(len(posteriors)):
        for j in range(features):
            row[j] = x[j]
        row[features] = y if target == len(posteriors) - 1 else x[features + target]
        _absorb(posteriors[target], row[: features + 1], weight, keep)
    return FULL if views[0, ROWS] >= settling_rows(width) else status


@compiled()
def _whiten(cells: Array, z: Array) -> float:
    """Overwrite the centred features z with R^-T z, and return z's product with R's target column."""
    features = len(z)
    fitted = 0.0
    at = HEAD + 2 * (features + 1)
    for j in range(features):
        value = z[j] / cells[at + j]
        z[j] = value
        for i in range(np.uintp(j + 1), np.uintp(features)):
            z[i] -= value * cells[np.uintp(at) + i]
        fitted += value * cells[at + features]
        at += features + 1
    return fitted


@compiled()
def _centred(cells: Array, x: Array) -> Array:
    """x less the mean, or an empty array if a value is unusable."""
    z = np.empty(len(x))
    for j in range(len(x)):
        if not abs(x[j]) <= LARGEST:
            return z[:0]
        z[j] = (x[j] - cells[HEAD + j]) - cells[HEAD + len(x) + 1 + j]
    return z


@compiled(reorder=True)
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled()
def _moments(
    mean: float, leverage: float, misfit: float, dof: float, noise_sd: float
) -> tuple[float, float, float, float]:
    """Mean, se, se_mean and degrees of freedom. A NaN `noise_sd` is integrated out."""
    if not math.isnan(noise_sd):
        dof = math.inf
    elif dof > 0.0:
        noise_sd = math.sqrt(misfit / dof)
    else:
        return mean, math.inf, math.inf, 0.0
    return mean, noise_sd * math.sqrt(1.0 + leverage), noise_sd * math.sqrt(leverage), dof


_MOMENTS = types.UniTuple(_FLOAT, 4)
_NO_MOMENTS = (math.nan, math.nan, math.nan, -1.0)


@compiled(_MOMENTS(_VECTOR, _ROW, _FLOAT))
def predict_row(posterior: Array, x: Array, noise_sd: float) -> tuple[float, float, float, float]:
    """The predictive moments at x. The degrees of freedom are negative if x is unusable."""
    z = _centred(posterior, x)
    if len(z) != len(x) or len(posterior) != HEAD + (len(x) + 1) * (len(x) + 3):
        return _NO_MOMENTS
    mean = posterior[HEAD + len(x)] + _whiten(posterior, z)
    return _moments(mean, 1.0 / posterior[WEIGHT] + _dot(z, z), posterior[-1] ** 2, posterior[COUNT], noise_sd)


@compiled()
def _prior_pull(posterior: Array, prior: Array, u: Array, target: float) -> tuple[Array, float]:
    """K'r and r'r for r = K u - target * t.

    K and t are the prior's rows and right-hand side in the coordinates u = (level, slopes) in which the
    posterior is a standard normal.
    """
    features = len(u) - 1
    width = features + 1
    w = np.empty(width)
    w[features] = -target
    for j in range(features - 1, -1, -1):
        row = _factor_row(posterior, width, j, j)
        w[j] = (u[j + 1] - _dot(row[1:], w[j + 1 :])) / row[0]
    pull, squares = np.zeros(width + 1), 0.0
    for j in range(features):
        values = _factor_row(prior, width, j, j)
        band = len(values) - 1 if prior[PRIOR_IS_FULL] > 0.0 else 1
        residual = _dot(values[:band], w[j : j + band]) - target * values[-1]
        squares += residual * residual
        for i in range(band):
            pull[j + 1 + i] += residual * values[i]
    if 0.0 < prior[WEIGHT] < math.inf:
        gap = prior[HEAD : HEAD + width] - posterior[HEAD : HEAD + width]
        root = math.sqrt(posterior[WEIGHT])
        residual = u[0] / root + _dot(gap, w)
        squares += prior[WEIGHT] * residual * residual
        pull[0] = prior[WEIGHT] * residual / root
        for j in range(width):
            pull[j + 1] += prior[WEIGHT] * residual * gap[j]
    _whiten(posterior, pull[1:width])
    return pull[:width], squares


@compiled()
def _restore(posterior: Array, prior: Array, lost: float, right: Array) -> Array:
    """(I + lost K'K)^-1 right, by conjugate gradients. The condition number is at most 2."""
    solution, residual, direction = np.zeros(len(right)), right.copy(), right.copy()
    size = _dot(residual, residual)
    enough = size * 1e-28
    for _ in range(40):
        if not size > enough:
            break
        image = _prior_pull(posterior, prior, direction, 0.0)[0]
        for i in range(len(right)):
            image[i] = direction[i] + lost * image[i]
        step = size / _dot(direction, image)
        for i in range(len(right)):
            solution[i] += step * direction[i]
            residual[i] -= step * image[i]
        previous, size = size, _dot(residual, residual)
        for i in range(len(right)):
            direction[i] = residual[i] + size / previous * direction[i]
    return solution


@compiled(_MOMENTS(_VECTOR, _VECTOR, _ROW, _FLOAT))
def predict_faded_row(posterior: Array, prior: Array, x: Array, noise_sd: float) -> tuple[float, float, float, float]:
    """`predict_row` under forgetting.

    Scaling the factor fades its prior along with its data, and folding the prior in again would cost O(d^3).
    So the part that was lost is put back here, to rounding, by a few triangular solves.
    """
    centred = _centred(posterior, x)
    if len(centred) != len(x) or len(posterior) != HEAD + (len(x) + 1) * (len(x) + 3):
        return _NO_MOMENTS
    if posterior[PRIOR_LEFT] == 0.0:
        return predict_row(posterior, x, noise_sd)
    lost = 1.0 - 2.0 ** posterior[PRIOR_LEFT]
    mean = posterior[HEAD + len(x)] + _whiten(posterior, centred)
    z = np.empty(len(x) + 1)
    z[0] = 1.0 / math.sqrt(posterior[WEIGHT])
    for j in range(len(x)):
        z[j + 1] = centred[j]
    pull, squares = _prior_pull(posterior, prior, np.zeros(len(z)), 1.0)
    move = _restore(posterior, prior, lost, pull)
    misfit = posterior[-1] ** 2 + lost * (squares - lost * _dot(pull, move))
    leverage = _dot(z, _restore(posterior, prior, lost, z))
    return _moments(mean - lost * _dot(z, move), leverage, misfit, posterior[COUNT] + lost * prior[COUNT], noise_sd)
