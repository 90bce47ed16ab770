"""Numba kernels that take one row through a factor in the shape of an arrow. Importing this module loads them.

The dense remainder is a lower `triangle` whose first unknown is the target, and whose unknowns are eliminated from the
last to the first. So a new level of a smaller key only adds rows at its end. For each level of the largest key:

    blocks[level]    its rows over its own columns, and then over the triangle's target and numeric columns
    spans[level]     the start, length and room of its strip in `columns` and `entries`, which is the rest of those rows

`mix` makes of a row's values each key's own columns, from `starts[key]` on, and then the target and the numeric ones.
`places` holds the largest key's level, and for each other key the triangle's place of its first own column. It is
negative for an unseen level.
"""

import math

import numpy as np

from streamblr.linalg.arrays import Array, Indices
from streamblr.runtime.jit import compiled, unchecked

_ROW = "f8[::1], intp[::1]"
_FACTOR = "f8[:, ::1], intp[::1], intp, f8[:, :, ::1], intp[:, ::1], intp[::1], f8[:, ::1], f8[:, ::1]"


@compiled()
def _spread(values: Array, places: Indices, mix: Array, starts: Indices, largest: int, row: Array) -> Array:
    """Fill in the row over the triangle's columns, and return every key's own columns."""
    mixed = np.zeros(mix.shape[1])
    for i, value in enumerate(values):
        for j in range(len(mixed)):
            mixed[j] += value * mix[i, j]
    for j in range(starts[-1], len(mixed)):
        row[j - starts[-1]] = mixed[j]
    for key, place in enumerate(places):
        if key != largest and place >= 0:
            for j in range(starts[key + 1] - starts[key]):
                row[place - j] = mixed[starts[key] + j]
    return mixed[: starts[-1]]


@compiled()
def _rotate(upper: Array, lower: Array, cos: float, sin: float) -> None:
    for i in range(len(upper)):
        upper[i], lower[i] = cos * upper[i] + sin * lower[i], cos * lower[i] - sin * upper[i]


@compiled()
def _widen(span: Indices, columns: Indices, entries: Array, used: int, column: int) -> int:
    """Give a strip this column. One that is full moves behind the `used` entries, whose new number is returned."""
    start, length, room = span[0], span[1], span[2]
    for i in range(start, start + length):
        if columns[i] == column:
            return used
    if length == room:
        for i in range(length):
            columns[used + i] = columns[start + i]
            for j in range(entries.shape[1]):
                entries[used + i, j] = entries[start + i, j]
        span[0], span[2] = used, 2 * length + 1
        used += span[2]
    columns[span[0] + length] = column
    span[1] += 1
    return used


@unchecked
@compiled(f"({_ROW}, f8, intp, intp, {_FACTOR})")
def learn(
    values: Array,
    places: Indices,
    weight: float,
    size: int,
    used: int,
    mix: Array,
    starts: Indices,
    largest: int,
    blocks: Array,
    spans: Indices,
    columns: Indices,
    entries: Array,
    triangle: Array,
) -> tuple[int, int]:
    """By Givens rotations. Returns the entries now `used`, and how many flat effects have had their first row."""
    row = np.zeros(size)
    own = _spread(values * math.sqrt(weight), places, mix, starts, largest, row)[starts[largest] : starts[largest + 1]]
    block, span, first_rows = blocks[places[largest]], spans[places[largest]], 0
    for key, place in enumerate(places):
        if key != largest:
            for j in range(starts[key + 1] - starts[key]):
                used = _widen(span, columns, entries, used, place - j)
    for j in range(len(own)):
        if own[j] != 0.0:
            first_rows += block[j, j] == 0.0
            length = math.hypot(block[j, j], own[j])
            cos, sin = block[j, j] / length, own[j] / length
            _rotate(block[j, j : len(own)], own[j:], cos, sin)
            _rotate(block[j, len(own) :], row, cos, sin)
            for i in range(span[0], span[0] + span[1]):
                upper, lower = entries[i, j], row[columns[i]]
                entries[i, j], row[columns[i]] = cos * upper + sin * lower, cos * lower - sin * upper
    for j in range(size - 1, -1, -1):
        if row[j] != 0.0:
            length = math.hypot(triangle[j, j], row[j])
            _rotate(triangle[j, : j + 1], row, triangle[j, j] / length, row[j] / length)
    return used, first_rows


@compiled()
def _subtract(row: Array, times: float, upper: Array) -> None:
    for i in range(len(upper)):
        row[i] -= times * upper[i]


@unchecked
@compiled(f"({_ROW}, f8[::1], f8[:, ::1], {_FACTOR})")
def whiten(
    values: Array,
    places: Indices,
    normals: Array,
    unseen: Array,
    mix: Array,
    starts: Indices,
    largest: int,
    blocks: Array,
    spans: Indices,
    columns: Indices,
    entries: Array,
    triangle: Array,
) -> tuple[float, float]:
    """The line's mean at a row whose target is 0, and its variance relative to the noise.

    `normals` comes as zeros. It is given the line's weights on independent standard normals: those of each key's own
    columns, and then the triangle's. `unseen` holds each own column's mean and SD at an unseen level.
    """
    row, mean = normals[starts[-1] :], 0.0
    owns = _spread(values, places, mix, starts, largest, row)
    for key, place in enumerate(places):
        for j in range(starts[key], starts[key + 1]):
            if place < 0 and owns[j] != 0.0:
                mean += owns[j] * unseen[0, j]
                normals[j] = owns[j] * unseen[1, j]
    if places[largest] >= 0:
        block, span = blocks[places[largest]], spans[places[largest]]
        own = owns[starts[largest] : starts[largest + 1]]
        for j in range(len(own)):
            if own[j] != 0.0:
                share = own[j] / block[j, j]
                normals[starts[largest] + j] = share
                if block[j, j] != 0.0:
                    _subtract(own, share, block[j, : len(own)])
                    _subtract(row, share, block[j, len(own) :])
                    for i in range(span[0], span[0] + span[1]):
                        row[columns[i]] -= share * entries[i, j]
    for j in range(len(row) - 1, 0, -1):
        if row[j] != 0.0:
            row[j] /= triangle[j, j]
            _subtract(row, row[j], triangle[j, :j])
    mean, row[0], variance = mean - row[0], 0.0, 0.0
    for normal in normals:
        variance += normal * normal
    return mean, variance
