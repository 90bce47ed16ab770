"""A model's groups, as users read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress

from streamblr.design.labels import by_value, label
from streamblr.inference.posterior import Posterior
from streamblr.inference.results import Results
from streamblr.tables.state import State

# Gives the model's state for as long as its lock is held.
Locked = Callable[[], AbstractContextManager[State]]


class Group(Results):
    """One group of a model, as it is whenever it is read."""

    def __init__(self, locked: Locked, key: str) -> None:
        self._locked, self.key = locked, key

    def snapshot(self) -> Posterior:
        with self._locked() as state:
            return state.member(self.key).live.snapshot()

    @property
    def n_rows(self) -> int:
        with self._locked() as state:
            return state.member(self.key).live.rows

    def __repr__(self) -> str:
        return f"<Group {self.key!r}, {self.n_rows:,} rows>"


class Groups(Mapping[str, Group]):
    """Keys are text, and 3, 3.0 and '3' are the same one."""

    def __init__(self, locked: Locked) -> None:
        self._locked = locked

    def __getitem__(self, key: object) -> Group:
        with self._locked() as state, suppress(ValueError):
            if (text := label(key)) is not None and text in state:
                return Group(self._locked, text)
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        with self._locked() as state:
            return iter(sorted(state.keys(), key=by_value))

    def __len__(self) -> int:
        with self._locked() as state:
            return len(state)
