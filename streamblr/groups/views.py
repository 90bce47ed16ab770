"""A model's groups, as users read them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from threading import RLock

from streamblr.design.labels import by_value, label
from streamblr.groups.store import GroupStore
from streamblr.inference.posterior import Posterior
from streamblr.inference.results import Results
from streamblr.results.components import Component, components


class Group(Results):
    """One group of a model, as it is whenever it is read."""

    def __init__(self, lock: RLock, store: Callable[[], GroupStore], key: str) -> None:
        self._lock, self._store, self.key = lock, store, key

    def posterior(self) -> Posterior:
        with self._lock:
            store = self._store()
            stack, group = store.find(store.key(self.key))
            return stack.tidy().posterior.posterior(group)

    @property
    def n_rows(self) -> int:
        with self._lock:
            store = self._store()
            stack, group = store.find(store.key(self.key))
            return stack.posterior.rows_in(slice(group, group + 1))

    @property
    def components(self) -> dict[str, Component]:
        with self._lock:
            return components(self._store().design, self.posterior().require_determined())[0]

    def __repr__(self) -> str:
        return f"<Group {self.key!r}, {self.n_rows:,} rows>"


class Groups(Mapping[str, Group]):
    """Keys are text, and 3, 3.0 and '3' find the same one."""

    def __init__(self, lock: RLock, store: Callable[[], GroupStore]) -> None:
        self._lock, self._store = lock, store

    def __getitem__(self, key: object) -> Group:
        with self._lock, suppress(ValueError):
            store = self._store()
            # Checkpoints of format 1 may hold both 'a' and 'a ', which `label` would trim.
            text = key if isinstance(key, str) and key in store.places else label(key)
            if text is not None and (held := store.key(text)) in store.places:
                return Group(self._lock, self._store, store.name(held))
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            store = self._store()
            return iter(sorted(map(store.name, store.places), key=by_value))

    def __len__(self) -> int:
        with self._lock:
            return len(self._store().places)
