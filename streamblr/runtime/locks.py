"""Locks that `fork` waits for, so that a child process gets every model whole and unlocked."""

import os
import threading
import weakref

_PATIENCE_SECONDS = 0.05

# Not a WeakSet, whose callback is Python code: a KeyboardInterrupt that struck there would be swallowed.
_locks: set["weakref.ref[threading.RLock]"] = set()
_forking = threading.local()


def fork_safe_lock() -> "threading.RLock":
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def _acquire_all() -> None:
    """A thread that holds one lock may need another, so a lock that stays busy makes us let go of the rest."""
    held: dict[int, threading.RLock] = {}
    _forking.held = held
    while others := [lock for ref in _locks.copy() if (lock := ref()) is not None and id(lock) not in held]:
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
