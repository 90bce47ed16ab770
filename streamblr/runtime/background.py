"""Work that is too long for an event, done on another thread while events go on.

Its owner fixes in advance the event at which the result is taken, and keeps the work's inputs as its state. So timing
changes no result, and a copy, a checkpoint or a forked child can do the same work again for itself.
"""

from __future__ import annotations

import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Generic, TypeVar

from streamblr.runtime.blas import serial_blas

T = TypeVar("T")

# A thread that wants the GIL would otherwise wait for Python's own switch, which takes 5 ms.
_TURN_SECONDS = 0.00012
_SAME_EVENT_SECONDS = 0.0001
_last_wait = threading.local()
_NAME = "streamblr-background"
# With a third thread at work, an event has to wait for a core. So a save yields to a job, for a second at most.
_STANDING_BACK_SECONDS, _STANDING_BACK_TURNS = 0.02, 50
_ARITHMETIC = "streamblr.linalg", "streamblr.summaries", "streamblr.inference"


class _Abandoned(BaseException):
    pass


class Background(Generic[T]):
    """`work` must be a pure function of inputs that nothing changes. It starts with `start` or `wait`."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = [serial_blas(work)]  # emptied once it is done, which lets go of its inputs
        self._process = 0  # that in which its thread runs
        self._running = threading.Lock()  # held until the thread ends. A plain lock is safe from interrupts.
        self._outcome: list[T] = []
        self.is_awaited = False  # whether its owner has nothing to do but wait for its end

    @classmethod
    def done(cls, result: T) -> Background[T]:
        job = cls(lambda: result)
        job._outcome.append(result)
        return job

    def start(self) -> None:
        if self._process != os.getpid() and not self._outcome:
            running = threading.Lock()
            running.acquire()
            arguments = self._work, self._outcome, weakref.ref(self), running
            try:
                threading.Thread(target=_run, args=arguments, name=_NAME).start()
            except RuntimeError:  # no thread can be had, as at exit, so `result` will do the work
                running.release()
            self._running, self._process = running, os.getpid()

    def wait(self, seconds: float) -> bool:
        """Give the work up to this long. Returns whether it has ended."""
        self.start()
        if self._outcome:
            return True
        other, until = getattr(_last_wait, "record", (None, 0.0))
        if other is not self._running and not self.is_awaited and time.perf_counter() - until < _SAME_EVENT_SECONDS:
            return False  # this event has just waited for another job, which gave this one its time too
        if ended := self._running.acquire(timeout=seconds):
            self._running.release()
        elif seconds:
            _last_wait.record = self._running, time.perf_counter()
        return ended

    def result(self) -> T:
        """Waits for it. Work that failed or never started is done here, so that its error reaches the caller."""
        if not self._outcome and self._process == os.getpid():
            self.is_awaited = True
            while not self.wait(0.05):
                pass
        if not self._outcome:
            _perform(self._work, self._outcome)
        return self._outcome[0]


def _standing_back() -> Callable[[FrameType], None]:
    turns = iter(range(_STANDING_BACK_TURNS))

    def each_turn(_: FrameType) -> None:
        if any(thread.name == _NAME for thread in threading.enumerate()) and next(turns, None) is not None:
            time.sleep(_STANDING_BACK_SECONDS)

    return each_turn


@contextmanager
def taking_turns(each_turn: Callable[[FrameType], None] | None = None) -> Iterator[None]:
    """Within it this thread offers the GIL to others often, at the price of slower Python. A profiler comes first."""
    turn_ends, is_ours = time.perf_counter() + _TURN_SECONDS, sys.getprofile() is None
    at_turn = each_turn or _standing_back()

    def offer(frame: FrameType, *_: object) -> None:
        nonlocal turn_ends
        if time.perf_counter() > turn_ends:
            at_turn(frame)
            time.sleep(1e-6)
            turn_ends = time.perf_counter() + _TURN_SECONDS

    try:
        if is_ours:
            sys.setprofile(offer)
        yield
    finally:
        if is_ours:
            sys.setprofile(None)


def _perform(work: list[Callable[[], T]], outcome: list[T]) -> None:
    for function in work[:]:
        outcome.append(function())
        work.clear()


def _run(
    work: list[Callable[[], T]], outcome: list[T], job: Callable[[], Background[T] | None], running: threading.Lock
) -> None:
    def each_turn(frame: FrameType) -> None:
        if (owner := job()) is not None and owner.is_awaited:
            sys.setprofile(None)
            return
        # Stopping anywhere but in our own arithmetic could leave another library's lock held.
        is_safe = frame.f_globals.get("__name__", "").startswith(_ARITHMETIC)
        if is_safe and (owner is None or not threading.main_thread().is_alive()):
            raise _Abandoned

    try:
        with suppress(BaseException), taking_turns(each_turn):  # `result` raises it
            _perform(work, outcome)
    finally:
        running.release()
