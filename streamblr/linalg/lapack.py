"""SciPy's LAPACK routines, with the GIL released for large triangles.

SciPy's own wrappers hold it, which for thousands of columns stops every other thread for seconds. These call the same
compiled routines, so the results are the same to the bit. Triangles are upper unless `lower` is given.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from scipy.linalg import lapack

from streamblr.linalg.arrays import Array, Indices

# Below this a routine takes less time than another thread would wait.
_LARGE = 128


@cache
def _routine(name: str, arguments: int) -> Callable[..., None]:
    from scipy.linalg import cython_lapack

    capsule, api = cython_lapack.__pyx_capi__[name], ctypes.pythonapi
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * arguments)(address(capsule, signature))


def _call(name: str, *arguments: Any) -> int:
    """Everything is passed by address. Returns `info`."""
    held = [np.array(value, np.intc) if isinstance(value, int) else np.asarray(value) for value in (*arguments, 0)]
    _routine(name, len(held))(*(value.ctypes.data for value in held))
    return int(held[-1])


def _own(matrix: Array) -> Array:
    return np.array(matrix, float, order="F")


def _side(lower: bool) -> bytes:
    return b"L" if lower else b"U"


def updated(top: Array, rows: Array, triangular_rows: int, panel: int) -> Array:
    """The triangle of the QR factorisation of `top` over `rows`, of which the last so many are a triangle."""
    if (size := len(top)) < _LARGE:
        return np.asarray(lapack.dtpqrt(triangular_rows, panel, top, rows)[0])
    top, count, factors = _own(top), len(rows), np.empty((2, panel * size))
    _call("dtpqrt", count, size, triangular_rows, panel, top, size, _own(rows), count, factors[0], panel, factors[1])
    return top


def inverse(triangle: Array, *, lower: bool = False) -> Array:
    if (size := len(triangle)) < _LARGE:
        return np.asarray(lapack.dtrtri(triangle, lower=lower)[0])
    _call("dtrtri", _side(lower), b"N", size, result := _own(triangle), size)
    return result


def solved(triangle: Array, right: Array, *, transposed: bool = False) -> Array:
    """triangle^-1 right, or triangle^-T right, for a triangle whose rows lie together in memory."""
    if (size := len(triangle)) < _LARGE:
        return np.asarray(lapack.dtrtrs(triangle.T, right, lower=True, trans=int(not transposed))[0])
    stored, result = np.asfortranarray(triangle.T), _own(right)
    _call("dtrtrs", b"L", b"N" if transposed else b"T", b"N", size, right.shape[1], stored, size, result, size)
    return result


def inverse_of_product(triangle: Array) -> Array:
    """The upper triangle of (triangle' triangle)^-1."""
    if (size := len(triangle)) < _LARGE:
        return np.asarray(lapack.dpotri(triangle.T, lower=True)[0].T)
    _call("dpotri", b"L", size, result := _own(triangle.T), size)
    return result.T


def cholesky_by_rows(matrix: Array) -> tuple[Array, int]:
    """`cholesky`, with the factor's rows together in memory. The matrix may be overwritten."""
    if (size := len(matrix)) < _LARGE:
        lower, failed = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        return lower.T, int(failed)
    failed = _call("dpotrf", b"L", size, (root := np.ascontiguousarray(matrix)).T, size)
    np.copyto(root, 0.0, where=np.tri(size, k=-1, dtype=bool))
    return root, failed


def cholesky(matrix: Array) -> tuple[Array, int]:
    """The factor, and 0 or else the number of the column at which it failed."""
    if (size := len(matrix)) < _LARGE:
        root, failed = lapack.dpotrf(matrix)
        return root, int(failed)
    failed = _call("dpotrf", b"U", size, root := _own(matrix), size)
    return np.tril(root.T).T, failed


def pivoted_cholesky(matrix: Array, tolerance: float) -> tuple[Array, Indices, int]:
    """The factor, the columns in its order, and its rank."""
    if (size := len(matrix)) < _LARGE:
        root, pivots, rank, _ = lapack.dpstrf(matrix, tol=tolerance)
    else:
        root, pivots, rank = _own(matrix), np.zeros(size, np.intc), np.zeros((), np.intc)
        _call("dpstrf", b"U", size, root, size, pivots, rank, tolerance, np.empty(2 * size))
    return np.triu(root), pivots - 1, int(rank)
