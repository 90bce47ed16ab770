"""The one store of a model's groups. Not thread-safe: the Model holds the lock.

Every group is a place in a `Stack`. Tables put their groups in the first, where thousands update at once over the
levels of them all. An event never widens other groups: if it brings a level that a shared stack lacks, its group
moves to a stack of its own. Pooled groups share their levels' effects, so they all stay in the first.

Each method changes the store wholly or not at all, even if it is interrupted.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from streamblr.design.features import Features
from streamblr.design.labels import Apart, identity, level_of, name_of
from streamblr.design.named_summary import NamedSummary, Skipped, extended, require_groups, require_memory, trimmed
from streamblr.design.room import RoomyFeatures
from streamblr.design.terms import Design, Levels, united
from streamblr.errors import DataError, UndeterminedError
from streamblr.groups.stack import Stack
from streamblr.inference.penalty import Penalty
from streamblr.linalg.arrays import Indices
from streamblr.results.snapshot import Fit, Snapshot
from streamblr.runtime.blas import serial_blas
from streamblr.runtime.interrupts import finish
from streamblr.runtime.lazy import cached_property
from streamblr.summaries import large
from streamblr.summaries.summary import Summary

log = logging.getLogger("streamblr")


class Place(NamedTuple):
    stack: int
    group: int


@dataclass(eq=False)
class GroupStore:
    """Keys follow the rule for levels in `design.labels`, and `key` gives the form in which they are held."""

    design: Design
    stacks: list[Stack]
    places: dict[str, Place]
    skipped: Skipped = field(default_factory=Skipped)
    apart: Apart = frozenset()
    # How the sources have spelled a key, unless only as it is held.
    spellings: dict[str, list[str]] = field(default_factory=dict)
    # For each factor and identity that an event brought in as text, that text. Events are one source.
    from_events: dict[tuple[str, str], str] = field(default_factory=dict)

    @classmethod
    def empty(cls, design: Design, skipped: Skipped | None = None) -> GroupStore:
        grouped = design.settings.by is not None
        stack = Stack.empty(design, frozenset(), 0 if grouped else 1)
        return cls(design, [stack], {} if grouped else {"": Place(0, 0)}, skipped or Skipped())

    def to_state(self) -> dict[str, Any]:
        return {
            "stacks": [stack.to_state() for stack in self.stacks],
            "keys": [text for key in self.places for text in self.spellings.get(key, [key])[:1]],
            "places": np.fromiter(chain.from_iterable(self.places.values()), np.intp).reshape(-1, 2),
            "skipped": self.skipped.to_state(),
            "apart": sorted(self.apart),
            "other_spellings": [text for texts in self.spellings.values() for text in texts[1:]],
            "from_events": [[*number, text] for number, text in self.from_events.items()],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], design: Design) -> GroupStore:
        apart = frozenset(map(tuple, state.get("apart", ())))
        store = cls(design, [Stack.from_state(stack, design, apart) for stack in state["stacks"]], {}, apart=apart)
        store.spellings = store.respelled([*state["keys"], *state.get("other_spellings", ())])
        places = map(Place._make, np.reshape(state["places"], (-1, 2)).tolist())
        store.places = dict(zip(map(store.key, state["keys"]), places, strict=True))
        store.skipped = Skipped.from_state(state["skipped"]) if "skipped" in state else Skipped()
        store.from_events = {(factor, shared): text for factor, shared, text in state.get("from_events", ())}
        return store._gathered()

    def _with_stacks(self, stacks: list[Stack], **changes: Any) -> GroupStore:
        copies: dict[str, Any] = {name: dict(getattr(self, name)) for name in ("places", "spellings", "from_events")}
        return replace(self, stacks=stacks, **copies | changes)

    def copy(self) -> GroupStore:
        return self._with_stacks([stack.copy() for stack in self.stacks])

    def under(self, design: Design, *, retune: bool) -> GroupStore:
        """The same rows under other limits or, to `retune`, another prior."""
        stacks = [stack.under(design, retune=retune) for stack in self.stacks]
        return self._with_stacks(stacks, design=design)._gathered()

    @property
    def latest_time(self) -> float:
        return max(stack.posterior.latest_time for stack in self.stacks)

    @property
    def pools(self) -> bool:
        return self.stacks[0].posterior.pools

    def _gathered(self) -> GroupStore:
        """This store or, if its groups are to be pooled and lie in several stacks, a copy with them all in one.

        Where one stack would pass a limit they stay as they are, and each stack is pooled by itself.
        """
        if not self.pools or len(self.stacks) == 1:
            return self
        design, features = self.design, self.features()
        try:
            design.require_room(features.spelled, "The model")
            require_memory(design, len(self.places), features.spelled)
        except DataError:
            log.warning("The groups have too many levels between them to be pooled as one population.")
            return self
        summary, places = (
            Summary.empty(len(features.ties), len(self.places), design.settings.forgetting.views),
            dict[str, Place](),
        )
        for stack, keys, groups in self._by_stack():
            at = range(len(places), len(places) + len(keys))
            own = stack.posterior.summary(groups)
            summary[at.start : at.stop] = extended(design, own, stack.features.spelled, features.spelled)
            places.update({key: Place(0, group) for key, group in zip(keys, at, strict=True)})
        summary, levels = trimmed(design, summary, features.spelled)
        return self._with_stacks([Stack.of(Features(design, levels, self.apart), summary)], places=places)

    # Keys and levels

    def key(self, text: str) -> str:
        return level_of(self.design.settings.by or "", text, self.apart)

    def name(self, key: str) -> str:
        return name_of(key, self.spellings[key]) if key in self.spellings else key

    def keeping_apart(self, apart: Apart) -> GroupStore:
        """This store, or a copy in which the spellings of these numbers are levels and groups of their own too."""
        if apart <= self.apart:
            return self
        new, apart, by = apart - self.apart, apart | self.apart, self.design.settings.by
        store = self._with_stacks([stack.keeping_apart(apart) for stack in self.stacks], apart=apart)
        for key in sorted(shared for factor, shared in new if factor == by and shared in self.places):
            text, *others = store.spellings.pop(key, [key])
            if others:
                raise DataError(
                    f"These rows spell one key of {by!r} in two ways, so those are different groups, but earlier rows "
                    f"with {text!r} and {others[0]!r} were counted as one. Spell the key one way or, if the groups "
                    f"do differ, fit again with these rows first."
                )
            store.places[text] = store.places.pop(key)
        return store

    def features(self) -> Features:
        """Over the levels of all groups."""
        first = self.stacks[0].features
        first = first.tidy()[0] if isinstance(first, RoomyFeatures) else first
        spelled = first.spelled
        for stack in self.stacks[1:]:
            spelled = united(spelled, stack.features.spelled)
        return first if spelled is first.spelled else Features(self.design, spelled, self.apart)

    # Reading

    @property
    def rows(self) -> int:
        return sum(stack.posterior.n_rows for stack in self.stacks)

    @property
    def dense_bytes(self) -> int:
        """About what its groups would take in a checkpoint, over the levels of them all."""
        width = len(self.features().ties)
        return 4 * self.design.settings.forgetting.views * len(self.places) * width**2

    def find(self, key: str) -> tuple[Stack, int]:
        """The stack of a key and its group there. An unseen key gets the prior."""
        stack, group = self.places.get(key, (None, 0))
        return self._prior if stack is None else self.stacks[stack], group

    def features_of(self, key: str) -> Features:
        """Those that a key has, or would start with."""
        return (self.stacks[0] if self.pools and key not in self.places else self.find(key)[0]).features

    def find_plain(self, value: Any) -> tuple[Stack, int]:
        """`find` for a known key that is given as an integer, or as it has always been spelled. Else a KeyError."""
        if type(value) is int:
            value = str(value)
        elif type(value) is not str or value in self.spellings:
            raise KeyError(value)
        stack, group = self.places[value]
        return self.stacks[stack], group

    def answering(self, text: str) -> tuple[Stack, int]:
        """`find`, for a prediction or a draw."""
        if (key := self.key(text)) in self.places:
            return self.find(key)
        if (newcomer := self.newcomer()) is None:
            cause, way_out = "this prior fits each key by itself", "use the automatic prior"
            if self.pools:
                cause, way_out = "the rows are too few or too alike to show what keys have in common", "add rows"
            raise UndeterminedError(
                f"No row has had {self.design.settings.by} = {text!r}, and {cause}. To predict for new keys, "
                f"{way_out}, or state `prior_precision=` and `noise_precision=`."
            )
        return newcomer, 0

    def newcomer(self) -> Stack | None:
        """What answers for an unseen key: the population, or a prior that is stated in full."""
        if self.pools:
            return self.stacks[0].newcomer()
        return self._prior if self.design.settings.by is not None and self._prior_predicts else None

    @cached_property
    def _prior(self) -> Stack:
        return Stack.empty(self.design, self.apart, 1)

    @cached_property
    def _prior_predicts(self) -> bool:
        prior = self.design.settings.prior
        return prior.absolute and not prior.tuned and not Penalty.of(prior, self._prior.features.layout).flat.any()

    def _by_stack(self) -> Iterator[tuple[Stack, list[str], Indices]]:
        """Each stack that is in use, with its keys and their ascending groups."""
        if len(self.stacks) == 1 and self.places:
            groups = np.array([place.group for place in self.places.values()], np.intp)
            if (np.diff(groups) > 0).all():
                yield self.stacks[0].tidy(), list(self.places), groups
                return
        members = defaultdict(list)
        for key, (stack, group) in self.places.items():
            members[stack].append((group, key))
        for stack in sorted(members):
            numbers, keys = zip(*sorted(members[stack]), strict=True)
            yield self.stacks[stack], list(keys), np.array(numbers, np.intp)

    def snapshot(self, *, summaries: bool = False) -> Snapshot:
        fits = []
        for stack, keys, groups in self._by_stack():
            names = list(map(self.name, keys)) if self.spellings else keys
            some = slice(0, 0)
            for posterior in stack.posterior.posteriors(groups, whole=summaries):
                some = slice(some.stop, some.stop + len(posterior.rows) // len(self.design.targets))
                summary = stack.posterior.summary(groups[some], tied=True) if summaries else None
                fits.append(Fit(names[some], stack.features, posterior, summary))
        answering = self.newcomer()
        newcomer = None if answering is None else Fit([], answering.features, answering.posterior.posterior())
        return Snapshot(self.features(), fits, newcomer, self.rows, self.skipped, self.stacks[0].posterior.population)

    def named_summaries(self) -> Iterator[NamedSummary]:
        """Copies of what has been learned, as tables would have brought it."""
        for stack, keys, groups in self._by_stack():
            if stack.posterior.n_rows:
                spelled = [self.spellings.get(key, [key])[0] for key in keys]
                yield NamedSummary(spelled, stack.features.spelled, stack.posterior.summary(groups))

    # Learning

    @serial_blas
    def absorb(self, later: NamedSummary, source: str) -> None:
        """Add the rows that follow. What they keep apart must be apart already."""
        design, keys = self.design, list(map(self.key if self.apart else identity, later.keys))
        new = [key for key in keys if key not in self.places]
        require_groups(design, len(self.places) + len(new))
        members: dict[int, list[int]] = defaultdict(list)
        for i, key in enumerate(keys) if len(self.stacks) > 1 else ():
            members[self.places[key].stack if key in self.places else 0].append(i)
        if keys and not members:
            members[0] = list(range(len(keys)))
        stacks, commits, added = {}, [], {}
        for number, own in members.items():
            summary = later.summary if len(own) == len(keys) else large.taken(later.summary, np.array(own))
            levels = later.levels
            if number:
                summary, levels = trimmed(design, summary[:], levels)
            stack, newcomers = self.stacks[number].tidy(), [] if number else new
            design.require_room(spelled := united(stack.features.spelled, levels), source)
            require_memory(design, stack.posterior.n_groups + len(newcomers), spelled)
            stacks[number] = stack = stack.with_levels(spelled, hold=False)
            if newcomers:
                added = dict(zip(new, (Place(0, group) for group in stack.posterior.add_groups(len(new))), strict=True))
            groups = [(self.places.get(keys[i]) or added[keys[i]]).group for i in own]
            which = slice(groups[0], groups[0] + 1) if len(groups) == 1 else np.array(groups, np.intp)
            commits.append(stack.posterior.staged(extended(design, summary, levels, spelled), which))
        spellings = self.respelled(later.keys) if self.spellings or keys != later.keys else {}
        finish(self._commit, commits, stacks, added, spellings, self.skipped + later.skipped)

    def respelled(self, texts: Sequence[str]) -> dict[str, list[str]]:
        """The entries of `spellings` that a source with these keys changes."""
        unusual: dict[str, set[str]] = defaultdict(set)
        for text in texts:
            if (key := self.key(text)) != text or key in self.spellings:
                unusual[key].add(text)
        usual = set(texts) if unusual else set()
        for key, own in unusual.items():
            own.update(self.spellings.get(key, [key] if key in self.places else []), {key} & usual)
        return {key: sorted(own) for key, own in unusual.items()}

    def _commit(
        self,
        commits: Sequence[Callable[[], None]],
        stacks: dict[int, Stack],
        places: dict[str, Place],
        spellings: dict[str, list[str]],
        skipped: Skipped,
    ) -> None:
        for commit in commits:
            commit()
        for number, stack in stacks.items():
            self.stacks[number] = stack
        self.places.update(places)
        self.spellings.update(spellings)
        self.skipped = skipped

    def give_own_stack(self, key: str, summary: Summary, levels: Levels) -> None:
        """Replace a group by a summary of shape (1, views). Not safe from interrupts by itself."""
        stack, before = Stack.of(Features(self.design, levels, self.apart), summary), self.places[key]
        if self.stacks[before.stack].posterior.n_groups == 1:
            self.stacks[before.stack] = stack
        else:
            self.stacks[before.stack].posterior.clear(before.group)
            self.stacks.append(stack)
            self.places[key] = Place(len(self.stacks) - 1, 0)
