"""Parallel work whose result does not depend on the number of threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

from streamblr.runtime.blas import serial_blas

T = TypeVar("T")
R = TypeVar("R")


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
    threads, function = threads or default_threads(), serial_blas(function)
    if threads == 1:
        # Not a loop, which would hold on to each item while the next is made.
        yield from map(lambda item: function(item) if is_work(item) else cast(R, item), items)  # noqa: C417
        return
    with ThreadPoolExecutor(threads, "streamblr") as pool:
        yield from in_order(lambda item: pool.submit(function, item), items, 2 * threads, is_work)


def one_ahead(function: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """The results in turn, each made on another thread while the caller uses the one before."""
    if len(items) == 1:
        yield function(items[0])
        return
    with ThreadPoolExecutor(1, "streamblr") as pool:
        yield from in_order(lambda item: pool.submit(function, item), items, 2)
