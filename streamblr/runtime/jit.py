"""Numba compilation, cached where a cache folder is writable."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

F = TypeVar("F", bound=Callable[..., Any])


def compiled(*signature: Any, nogil: bool = False, reorder: bool = False) -> Callable[[F], F]:
    """`reorder` lets sums vectorise, and would undo a compensated sum. NaN always keeps its meaning."""
    options = {"error_model": "numpy", "nogil": nogil, "fastmath": {"contract", *["reassoc"] * reorder}}

    def decorate(function: F) -> F:
        try:
            return cast(F, numba.njit(*signature, cache=True, **options)(function))
        except (RuntimeError, OSError):
            return cast(F, numba.njit(*signature, **options)(function))

    return decorate
