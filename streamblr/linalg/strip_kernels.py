"""Numba kernels for the sparse levels of `Strips`, whose columns ascend within each level.

Unsigned indices spare the test for negative ones.
"""

import numpy as np

from streamblr.linalg.arrays import Array, Indices
from streamblr.runtime.jit import compiled

_STRIPS = "intp[::1], intp[::1], f8[:, ::1], intp[::1]"


@compiled(f"({_STRIPS}, f8[:, ::1])", nogil=True)
def add_gram(starts: Indices, columns: Indices, values: Array, levels: Indices, total: Array) -> None:
    """To the upper triangle of `total`."""
    for row in values:
        for level in levels:
            stop = np.uintp(starts[level + 1])
            for i in range(np.uintp(starts[level]), stop):
                target, value = total[columns[i]], row[i]
                for j in range(i, stop):
                    target[np.uintp(columns[j])] += value * row[j]


@compiled(f"({_STRIPS}, f8[:, ::1], f8[:, :, ::1])", nogil=True, reorder=True)
def fill_sandwiches(
    starts: Indices, columns: Indices, values: Array, levels: Indices, symmetric: Array, result: Array
) -> None:
    """Only the upper triangle of `symmetric` is read."""
    for b, row in enumerate(values):
        for level in levels:
            stop = np.uintp(starts[level + 1])
            for i in range(np.uintp(starts[level]), stop):
                source = symmetric[columns[i]]
                half = -0.5 * source[columns[i]] * row[i]
                for j in range(i, stop):
                    half += source[np.uintp(columns[j])] * row[j]
                for a in range(len(values)):
                    result[a, b, level] += values[a, i] * half
                    result[b, a, level] += values[a, i] * half
