"""The predictive distribution at one row, in O(d^2), from the cells that a `Solver` keeps for one target.

Importing this module compiles it, or loads it from the cache.
"""

import math

import numpy as np
from numba import types

from streamblr.inference.cells import COUNT, DOF_USED, FACTOR, NOISE_SD, NOISE_USED, PRIOR_LEFT, QUICK, STATUS
from streamblr.inference.row_learning import ROW, STACK
from streamblr.linalg.arrays import LARGEST, Array
from streamblr.linalg.cholesky import MEAN, WEIGHT
from streamblr.linalg.rank_one_update import triangle_row
from streamblr.runtime.jit import compiled, unchecked

# The mean, se, se_mean and degrees of freedom.
Moments = tuple[float, float, float, float]
_MOMENTS = types.UniTuple(types.float64, 4)
_NO_MOMENTS = (math.nan, math.nan, math.nan, -1.0)


@compiled()
def _whiten(factor: Array, z: Array) -> float:
    """Overwrite the centred features z with R^-T z, and return z's product with R's target column."""
    features = len(z)
    fitted = 0.0
    at = MEAN + 2 * (features + 1)
    for j in range(features):
        value = z[j] / factor[at + j]
        z[j] = value
        for i in range(np.uintp(j + 1), np.uintp(features)):
            z[i] -= value * factor[np.uintp(at) + i]
        fitted += value * factor[at + features]
        at += features + 1
    return fitted


@compiled()
def _is_usable(factor: Array, x: Array) -> bool:
    usable = len(factor) == MEAN + (len(x) + 1) * (len(x) + 3)
    for j in range(len(x)):
        usable &= abs(x[j]) <= LARGEST
    return usable


@compiled(allocates=False)
def _centre(factor: Array, x: Array, z: Array) -> None:
    for j in range(len(x)):
        z[j] = (x[j] - factor[MEAN + j]) - factor[MEAN + len(x) + 1 + j]


@compiled(reorder=True)
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled()
def _moments(cells: Array, mean: float, leverage: float, misfit: float) -> Moments:
    """`leverage` is the variance of the line, relative to the noise."""
    noise_sd, dof = cells[NOISE_SD], cells[COUNT] - cells[DOF_USED]
    if not math.isnan(noise_sd):
        dof = math.inf
    elif dof > 0.0 and cells[COUNT] > cells[NOISE_USED]:
        noise_sd = math.sqrt(misfit / (cells[COUNT] - cells[NOISE_USED]))
    else:
        return mean, math.inf, math.inf, max(dof, 0.0)
    if leverage == math.inf:
        return mean, math.inf, math.inf, dof
    return mean, noise_sd * math.sqrt(1.0 + leverage), noise_sd * math.sqrt(leverage), dof


@compiled(allocates=False)
def _predict(cells: Array, x: Array, extra: float, z: Array) -> Moments:
    factor = cells[FACTOR:]
    _centre(factor, x, z)
    mean = factor[MEAN + len(x)] + _whiten(factor, z)
    return _moments(cells, mean, 1.0 / factor[WEIGHT] + _dot(z, z) + extra, factor[-1] ** 2)


@unchecked
@compiled(_MOMENTS(STACK, types.float64[::1], types.intp, ROW), allocates=False)
def predict_quickly(posteriors: Array, scratch: Array, group: int, x: Array) -> Moments:
    """For a posterior that is marked as needing nothing more. Otherwise the degrees of freedom are negative."""
    if not 0 <= group < len(posteriors):
        return _NO_MOMENTS
    cells = posteriors[group, 0]
    if cells[STATUS] != QUICK or not _is_usable(cells[FACTOR:], x):
        return _NO_MOMENTS
    return _predict(cells, x, 0.0, scratch[: len(x)])


@compiled()
def _prior_pull(factor: Array, prior: Array, diagonal: bool, u: Array, target: float) -> tuple[Array, float]:
    """K'r and r'r for r = K u - target * t.

    K and t are the prior's rows and right-hand side in the coordinates u = (level, slopes) in which the
    posterior is a standard normal.
    """
    features = len(u) - 1
    width = features + 1
    w = np.empty(width)
    w[features] = -target
    for j in range(features - 1, -1, -1):
        row = triangle_row(factor, width, j)
        w[j] = (u[j + 1] - _dot(row[1:], w[j + 1 :])) / row[0]
    pull, squares = np.zeros(width + 1), (target * prior[-1]) ** 2
    for j in range(features):
        values = triangle_row(prior, width, j)
        band = 1 if diagonal else len(values) - 1
        residual = _dot(values[:band], w[j : j + band]) - target * values[-1]
        squares += residual * residual
        for i in range(band):
            pull[j + 1 + i] += residual * values[i]
    if 0.0 < prior[WEIGHT] < math.inf:
        gap = prior[MEAN : MEAN + width] - factor[MEAN : MEAN + width]
        root = math.sqrt(factor[WEIGHT])
        residual = u[0] / root + _dot(gap, w)
        squares += prior[WEIGHT] * residual * residual
        pull[0] = prior[WEIGHT] * residual / root
        for j in range(width):
            pull[j + 1] += prior[WEIGHT] * residual * gap[j]
    _whiten(factor, pull[1:width])
    return pull[:width], squares


@compiled()
def _restore(factor: Array, prior: Array, diagonal: bool, lost: float, right: Array) -> Array:
    """(I + lost K'K)^-1 right, by conjugate gradients. The condition number is at most 2."""
    solution, residual, direction = np.zeros(len(right)), right.copy(), right.copy()
    size = _dot(residual, residual)
    enough = size * 1e-28
    for _ in range(40):
        if not size > enough:
            break
        image = _prior_pull(factor, prior, diagonal, direction, 0.0)[0]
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


@compiled(_MOMENTS(STACK, types.intp, types.intp, types.float64[:, ::1], types.boolean, ROW, types.float64))
def predict_row(
    posteriors: Array, group: int, target: int, priors: Array, diagonal: bool, x: Array, extra: float
) -> Moments:
    """With `extra` added to the line's relative variance. The degrees of freedom are negative if x is unusable.

    Forgetting fades the prior in the factor along with the data, and folding it in again would cost O(d^3). So
    the part that was lost is put back here, to rounding, by a few triangular solves with the factor in `priors`.
    """
    cells = posteriors[group, target]
    factor = cells[FACTOR:]
    if not _is_usable(factor, x):
        return _NO_MOMENTS
    centred = np.empty(len(x))
    if cells[PRIOR_LEFT] == 0.0:
        return _predict(cells, x, extra, centred)
    prior, lost = priors[target], 1.0 - 2.0 ** cells[PRIOR_LEFT]
    _centre(factor, x, centred)
    mean = factor[MEAN + len(x)] + _whiten(factor, centred)
    z = np.empty(len(x) + 1)
    z[0] = 1.0 / math.sqrt(factor[WEIGHT])
    for j in range(len(x)):
        z[j + 1] = centred[j]
    pull, squares = _prior_pull(factor, prior, diagonal, np.zeros(len(z)), 1.0)
    move = _restore(factor, prior, diagonal, lost, pull)
    misfit = factor[-1] ** 2 + lost * (squares - lost * _dot(pull, move))
    leverage = _dot(z, _restore(factor, prior, diagonal, lost, z))
    return _moments(cells, mean - lost * _dot(z, move), leverage + extra, misfit)
