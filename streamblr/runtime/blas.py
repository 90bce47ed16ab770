"""Holding BLAS to one thread while we compute, and giving the host its own setting back.

BLAS rounds differently with different numbers of threads, and the separate pools of NumPy and SciPy spin against
each other and against ours.
"""

import os
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

from streamblr.runtime.interrupts import finish

P = ParamSpec("P")
R = TypeVar("R")

_EVERY_THREAD = 0
_lock = threading.RLock()
_holders: set[int] = set()
# The host's limit for each library that is held, by the thread that the limit belongs to.
_limits: dict[tuple[Any, int], int] = {}


@cache
def _libraries() -> list[tuple[Any, bool]]:
    """Each BLAS, and whether its limit is the calling thread's alone."""
    found = ThreadpoolController().select(user_api="blas").lib_controllers
    return [(one, one.internal_api == "mkl" or getattr(one, "threading_layer", "") == "openmp") for one in found]


def _set_limit(library: Any, threads: int) -> None:
    # The public setter ties OpenBLAS to the first thread that calls it, and silently ignores every other.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


def _hold(thread: int) -> None:
    with _lock:
        _holders.add(thread)
        for library, per_thread in _libraries():
            if (limit := library.get_num_threads()) != 1:
                _limits[library, thread if per_thread else _EVERY_THREAD] = limit
                _set_limit(library, 1)


def _release(thread: int) -> None:
    with _lock:
        _holders.discard(thread)
        for (library, owner), limit in list(_limits.items()):
            if owner == thread or (owner == _EVERY_THREAD and not _holders):
                if library.get_num_threads() == 1:  # otherwise the host has chosen another limit since
                    _set_limit(library, limit)
                del _limits[library, owner]


def serial_blas(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` run with BLAS on one thread."""

    @wraps(function)
    def held(*arguments: P.args, **keywords: P.kwargs) -> R:
        if (thread := threading.get_ident()) in _holders:
            return function(*arguments, **keywords)
        try:
            _hold(thread)
            result = function(*arguments, **keywords)
            _release(thread)
        except BaseException:
            finish(_release, thread)
            raise
        return result

    return held


def _forget_other_threads() -> None:
    global _lock
    _lock = threading.RLock()
    for thread in _holders - {threading.get_ident()}:
        _release(thread)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_other_threads)
