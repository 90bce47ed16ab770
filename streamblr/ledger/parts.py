"""A model as the ordered merge of its parts, and the bounds on them.

Rows never leave a summary, since a downdate loses digits. They leave when the other parts are merged again without
them. A part's members are files, under their marks, and runs: what one copy learned from events and tables in memory.
Neighbouring parts are fused to stay within the bounds, so a file may share its part with others that then have to be
read again. A part may also have no summary: a model's only part needs none, and a very large one is let go.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from streamblr.ledger.history import is_mark
from streamblr.summaries.window import Window

MOST_BYTES = 60 << 20
# The summary of some files is not kept above this size, since so few such parts would spare no reading.
LARGEST_FOR_FILES = MOST_BYTES // 4
_MOST_OF_FILES, _MOST_OF_RUNS = 512, 128
# So many parts of files keep each under a twentieth of the bytes. There are more only while all are small together.
_ENOUGH, _SMALL_BYTES = 64, 4 << 20
# Parts of files that are too many are fused until so many are left, since fusing many at once is far quicker.
_FUSED_TO = 48
# Among many parts, the bounds are looked at only after so many more that are this tiny.
_LOOK_EVERY, _TINY_BYTES = 16, 1 << 14
_STORED_BYTES = 8  # for each number of an array, whatever its type


def _is_nested(state: Any) -> bool:
    """Whether it is a list of anything but labels."""
    return isinstance(state, list) and bool(state) and not isinstance(state[0], str | tuple)


def _bytes_in(state: Any) -> int:
    """As a checkpoint stores it, at most."""
    if isinstance(state, dict):
        return sum(map(_bytes_in, state.values()))
    if _is_nested(state):
        return sum(map(_bytes_in, state))
    if isinstance(state, list):
        return len(str(state))
    return _STORED_BYTES * state.size if isinstance(state, np.ndarray) else int(getattr(state, "nbytes", 0))


def _copied(state: Any) -> Any:
    """A loaded array is a view that keeps the whole checkpoint in memory."""
    if isinstance(state, dict):
        return {name: _copied(value) for name, value in state.items()}
    if _is_nested(state):
        return list(map(_copied, state))
    return state.copy() if isinstance(state, np.ndarray) else state


class Packed(NamedTuple):
    """A summary as a checkpoint stores it. It never changes, so copies of a model share it."""

    state: dict[str, Any]
    nbytes: int

    @classmethod
    def of(cls, state: dict[str, Any]) -> Packed:
        return cls(state, _bytes_in(state))


# The summary of the rows of two or more, in turn, or None if that would pass a limit.
Join = Callable[[Sequence[Packed]], Packed | None]


class Member(NamedTuple):
    amount: int  # a file's bytes, or the number of a run's changes
    latest: float = -math.inf  # of its times, under a window

    def is_before(self, window: Window | None, first_step: float) -> bool:
        """Whether none of its rows is in the window."""
        return window is not None and (self.latest == -math.inf or window.steps_of(self.latest) < first_step)


@dataclass(frozen=True)
class Part:
    members: Mapping[str, Member]
    steps: Mapping[int, Packed] | None  # see `SteppedSummary`
    of_files: bool  # whether all its members could be read again
    apart: frozenset[tuple[str, str]] = frozenset()  # the numbers that one of them spelled in several ways
    left: float = -math.inf  # the latest step that it has let go
    nbytes: int = field(init=False)
    size: int = field(init=False)  # of its files
    latest: float = field(init=False)

    def __post_init__(self) -> None:
        vars(self).update(
            nbytes=sum(packed.nbytes for packed in (self.steps or {}).values()),
            size=sum(member.amount for name, member in self.members.items() if is_mark(name)),
            latest=max((member.latest for member in self.members.values()), default=-math.inf),
        )

    def from_step(self, first: float) -> Part:
        if not (gone := [step for step in self.steps or () if step < first]):
            return self
        steps = {step: packed for step, packed in (self.steps or {}).items() if step >= first}
        return replace(self, steps=steps, left=max(self.left, *gone))

    def to_state(self) -> dict[str, Any]:
        steps = None if self.steps is None else [[step, *packed] for step, packed in self.steps.items()]
        state = {"members": self.members, "steps": steps, "of_files": self.of_files}
        return state | {"apart": sorted(self.apart), "left": self.left}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Part:
        members, stored = {name: Member(*member) for name, member in state["members"].items()}, state["steps"]
        steps = None if stored is None else {step: Packed(_copied(rows), nbytes) for step, rows, nbytes in stored}
        return cls(members, steps, state["of_files"], frozenset(map(tuple, state["apart"])), state["left"])


Parts = tuple[Part, ...]


def members_of(parts: Iterable[Part]) -> dict[str, Member]:
    return {name: member for part in parts for name, member in part.members.items()}


def as_one(parts: Sequence[Part], join: Join) -> Part:
    steps: dict[int, Any] | None = None
    if all(part.steps is not None for part in parts):
        by_step = defaultdict(list)
        for part in parts:
            for step, packed in (part.steps or {}).items():
                by_step[step].append(packed)
        steps = {step: own[0] if len(own) == 1 else join(own) for step, own in by_step.items()}
        steps = steps if all(steps.values()) else None
    apart, left = frozenset().union(*(part.apart for part in parts)), max(part.left for part in parts)
    return Part(members_of(parts), steps, all(part.of_files for part in parts), apart, left)


def fused(parts: Parts, places: Sequence[int], join: Join) -> Parts:
    """With the parts at these ascending places as one, in the place of the first."""
    return _grouped(parts, [places], join)


def _grouped(parts: Parts, groups: Iterable[Sequence[int]], join: Join) -> Parts:
    rest = dict(enumerate(parts))
    for places in groups:
        rest[places[0]] = as_one([parts[places[0]], *map(rest.pop, places[1:])], join)
    return tuple(rest.values())


@dataclass(frozen=True)
class Bounds:
    """How one model keeps its parts few and small."""

    join: Join
    ordered: bool = False  # whether only neighbours may be fused, because a row's age is the count of later ones
    windowed: bool = False  # a window needs every summary, and one of each step does not count against the bound

    def applied(self, parts: Parts, reserved: int = 0) -> Parts:
        """`reserved` bytes are for a run that is not among the parts yet."""
        if len(parts) > _ENOUGH and len(parts) % _LOOK_EVERY and parts[-1].nbytes < _TINY_BYTES and not reserved:
            return parts
        while True:
            files = [i for i, part in enumerate(parts) if part.of_files]
            nbytes, others = sum([part.nbytes for part in parts]), len(parts) - len(files)
            if self.windowed and nbytes > _SMALL_BYTES:
                nbytes -= self._window_bytes(parts)
            too_large = nbytes > max(MOST_BYTES - reserved, 0)
            most = _MOST_OF_FILES if nbytes <= _SMALL_BYTES else _ENOUGH
            crowded = len(files) > most
            count = len(files) - min(most, _FUSED_TO) if crowded else int(too_large)
            if count and (groups := self._neighbours_to_fuse(parts, files, count)):
                parts = _grouped(parts, groups, self.join)
            elif too_large and not self.windowed and any(parts[i].nbytes for i in files):
                parts = _without_summary(parts, max(files, key=lambda i: parts[i].nbytes))
            elif (too_large or crowded or others > _MOST_OF_RUNS) and (pair := self._oldest_runs(parts)):
                parts = fused(parts, pair, self.join)
            elif too_large and not self.windowed:
                parts = _without_summary(parts, next(i for i, part in enumerate(parts) if part.nbytes))
            else:
                return parts

    def with_run(self, parts: Parts, run: Part) -> Parts:
        """The latest run keeps its summary at any size, which is at most the model's own."""
        return *self.applied(parts, run.nbytes), run

    @staticmethod
    def _window_bytes(parts: Parts) -> int:
        steps = sorted((packed.nbytes, step) for part in parts for step, packed in (part.steps or {}).items())
        return sum({step: nbytes for nbytes, step in steps}.values())

    def _neighbours_to_fuse(self, parts: Parts, files: list[int], count: int) -> list[list[int]]:
        """The groups that are left when, so many times, the two smallest neighbours become one."""
        groups, sizes = [[i] for i in files], np.array([parts[i].size for i in files], float)
        barred = np.where(self.ordered & (np.diff(files) > 1), np.inf, 0.0)
        for _ in range(min(count, int((barred == 0).sum()))):
            i = int((sizes[:-1] + sizes[1:] + barred).argmin())
            groups[i] += groups.pop(i + 1)
            sizes[i + 1] += sizes[i]
            sizes, barred = np.delete(sizes, i), np.delete(barred, i)
        return [group for group in groups if len(group) > 1]

    def _oldest_runs(self, parts: Parts) -> tuple[int, int] | None:
        """A recent run may still be growing in another copy, and can be replaced only while it stands alone."""
        places = [i for i, part in enumerate(parts) if self.ordered or not part.of_files]
        kept = [i for i in places if self.ordered or parts[i].steps is not None]
        return next(pairwise(kept), None) or next(pairwise(places), None)


def _without_summary(parts: Parts, place: int) -> Parts:
    return (*parts[:place], replace(parts[place], steps=None), *parts[place + 1 :])
