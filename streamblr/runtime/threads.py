"""Parallel work whose result does not depend on the number of threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ContextDecorator
from typing import Any, TypeVar, cast

import scipy.linalg  # noqa: F401  (its BLAS must be loaded before the libraries are listed)
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
R = TypeVar("R")


class _SerialBlas(ContextDecorator):
    """Holds BLAS to one thread while any caller is inside.

    BLAS rounds differently with different thread counts, and the separate pools of NumPy and SciPy
    spin against each other and against ours.
    """

    def __init__(self) -> None:
        self._libraries: list[Any] | None = None
        self._restore: list[tuple[Any, int]] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._depth = 0

    def __enter__(self) -> None:
        with self._lock:
            if self._libraries is None:
                self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
            if self._depth == 0:
                self._restore = [(library, library.get_num_threads()) for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._depth += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._depth -= 1
            if self._depth == 0:
                for library, threads in self._restore:
                    library.set_num_threads(threads)


serial_blas = _SerialBlas()


def default_threads() -> int:
    """The cores that this process may use, up to the number that one interpreter can keep busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, 8)


def in_order(
    submit: Callable[[Any], Any], items: Iterable[Any], window: int, is_work: Callable[[Any], bool] = lambda _: True
) -> Generator[Any, None, None]:
    """Results of the futures that `submit` returns, in the order of `items`, with at most `window` in flight.

    An item that is not work is its own result. An error from `items` is raised after the results before it.
    """
    pending: deque[tuple[bool, Any]] = deque()
    source, in_flight = iter(items), 0
    failure: Exception | None = None
    try:
        while failure is None or pending:
            while failure is None and in_flight < window and (in_flight or not pending):
                try:
                    item = next(source)
                except Exception as error:
                    failure = error
                else:
                    pending.append((True, submit(item)) if is_work(item) else (False, item))
                    in_flight += pending[-1][0]
            if pending:
                submitted, value = pending.popleft()
                in_flight -= submitted
                yield value.result() if submitted else value
        if not isinstance(failure, StopIteration):
            raise failure
    finally:
        for submitted, value in pending:
            if submitted:
                value.cancel()


def thread_map(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int | None = None,
    is_work: Callable[[T], bool] = lambda _: True,
) -> Generator[R, None, None]:
    """`in_order` on a pool of threads."""
    threads = threads or default_threads()
    with serial_blas:
        if threads == 1:
            # Not a loop, which would hold on to each item while the next is made.
            yield from map(lambda item: function(item) if is_work(item) else cast(R, item), items)  # noqa: C417
            return
        with ThreadPoolExecutor(threads, "streamblr") as pool:
            yield from in_order(lambda item: pool.submit(function, item), items, 2 * threads, is_work)
