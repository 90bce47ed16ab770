"""Locks that `fork` waits for, so that a child process gets every model whole and unlocked."""

import itertools
import os
import threading
from weakref import WeakValueDictionary

_PATIENCE_SECONDS = 0.05

_numbers = itertools.count()
_locks: WeakValueDictionary[int, "threading.RLock"] = WeakValueDictionary()
_forking = threading.local()


def fork_safe_lock() -> "threading.RLock":
    lock = _locks[next(_numbers)] = threading.RLock()
    return lock


def _acquire_all() -> None:
    """A thread that holds one lock may need another, so a lock that stays busy makes us let go of the rest."""
    held: dict[int, threading.RLock] = {}
    _forking.held = held
    while others := [lock for ref in _locks.valuerefs() if (lock := ref()) is not None and id(lock) not in held]:
        for lock in others:
            if not lock.acquire(timeout=_PATIENCE_SECONDS):
                _release_all()
                lock.acquire()
            held[id(lock)] = lock


def _release_all() -> None:
    while _forking.held:
        _forking.held.popitem()[1].release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
