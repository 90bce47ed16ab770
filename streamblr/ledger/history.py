"""What tells the copies of one model apart, and what they share.

Each copy changes under a name of its own, a branch, which no other copy or process ever uses. A history says how many
changes of each branch a model has seen. A file is counted under a mark: its branch and the number of that change. So
a mark that a history knows, and that its model lacks, was taken out on purpose.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping

History = Mapping[str, int]

# Holds an object that stands for this process. A forked child is another copy of every model, so it gets another.
process = [object()]
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: process.__setitem__(0, object()))


def new_branch() -> str:
    return os.urandom(8).hex()


def name_of(history: History) -> str:
    """The same for every copy that has just this past."""
    return hashlib.sha256(repr(sorted(history.items())).encode()).hexdigest()[:16]


def mark_of(branch: str, number: int) -> str:
    return f"{branch}:{number}"


def is_mark(name: str) -> bool:
    """As opposed to a whole branch, which is how a run of events is named."""
    return ":" in name


def knows(history: History, mark: str) -> bool:
    branch, _, number = mark.partition(":")
    return history.get(branch, 0) >= int(number)


def has_seen(history: History, other: History) -> bool:
    return all(history.get(branch, 0) >= count for branch, count in other.items())


def are_copies(history: History, other: History) -> bool:
    return not history.keys().isdisjoint(other)


def united(history: History, other: History) -> History:
    return {**history, **{branch: max(count, history.get(branch, 0)) for branch, count in other.items()}}
