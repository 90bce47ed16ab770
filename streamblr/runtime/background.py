"""Work that is too long for an event, done on another thread while events go on.

Its owner fixes in advance the event at which the result is taken, and keeps the work's inputs as its state. So timing
changes no result, and a copy, a checkpoint or a forked child can do the same work again for itself.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from streamblr.runtime.blas import serial_blas

T = TypeVar("T")

# A thread that wants the GIL would otherwise wait for Python's own switch, which takes 5 ms.
_TURN_SECONDS = 0.0002


class _Abandoned(BaseException):
    pass


class Background(Generic[T]):
    """`work` must be a pure function of inputs that nothing changes. It starts with `start` or `wait`."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work = serial_blas(work)
        self._process = 0  # that in which its thread runs
        self._running = threading.Lock()  # held until the thread ends. A plain lock is safe from interrupts.
        self._outcome: list[T] = []
        self._flags: list[bool] = [False, False]  # whether it is abandoned, and whether its owner waits for its end

    def start(self) -> None:
        if self._process != os.getpid() and not self._outcome:
            running = threading.Lock()
            running.acquire()
            arguments = self._work, self._outcome, self._flags, running
            threading.Thread(target=_run, args=arguments, name="streamblr", daemon=True).start()
            self._running, self._process = running, os.getpid()

    def wait(self, seconds: float) -> bool:
        """Give the work up to this long. Returns whether it has ended."""
        self.start()
        if self._outcome:
            return True
        if ended := self._running.acquire(timeout=seconds):
            self._running.release()
        return ended

    def result(self) -> T:
        """Waits for it. Work that failed or never started is done here, so that its error reaches the caller."""
        if not self._outcome and self._process == os.getpid():
            self._flags[1] = True
            while not self.wait(0.05):
                pass
        if not self._outcome:
            self._outcome.append(self._work())
        return self._outcome[0]

    def __del__(self) -> None:
        self._flags[0] = True


def _run(work: Callable[[], T], outcome: list[T], flags: list[bool], running: threading.Lock) -> None:
    turn_ends = time.perf_counter() + _TURN_SECONDS

    def take_turns(*_: object) -> None:
        nonlocal turn_ends
        if time.perf_counter() > turn_ends:
            if flags[0]:
                raise _Abandoned
            if flags[1]:
                sys.setprofile(None)
            time.sleep(1e-6)
            turn_ends = time.perf_counter() + _TURN_SECONDS

    try:
        sys.setprofile(take_turns)
        outcome.append(work())
    except BaseException:
        pass
    finally:
        sys.setprofile(None)
        running.release()
