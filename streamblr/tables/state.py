"""Everything that a model has learned, group by group. Not thread-safe: the Model holds the lock."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from streamblr.design.events import Event
from streamblr.design.terms import Design, Level, Levels, united
from streamblr.errors import DataError, UndeterminedError, UsageError
from streamblr.inference.posterior import Posterior
from streamblr.summaries.forgetting import FADED, LIFETIME
from streamblr.tables.fits import Fit, Predictor
from streamblr.tables.member import Member
from streamblr.tables.tally import Tally, require_groups, seen_only, widened


class State:
    """Groups that have only seen tables lie together in `stacked`, where thousands update at once.

    A group becomes one of the `members` at its first event, and from then on its place in `stacked` is unused.
    A model without groups is the one member ''. `stacked` also keeps the counts of skipped rows.
    """

    def __init__(self, design: Design, stacked: Tally | None = None, members: dict[str, Member] | None = None) -> None:
        self.design = design
        self.stacked = stacked or Tally.empty(design)
        self.members = members or ({"": Member.of(design)} if design.settings.by is None else {})
        self._newcomers = sum(key not in self.stacked.index for key in self.members)
        self._forget_derived()

    def _forget_derived(self) -> None:
        self._visitors: dict[str | None, Member] = {}  # stacked groups that were read; None is any unseen key
        self._stacked_fit: Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return State, (self.design, self.stacked, self.members)

    def copy(self) -> State:
        members = {key: Member(self.design, one.levels, one.live.copy()) for key, one in self.members.items()}
        return State(self.design, self.stacked.copy(), members)

    def under(self, design: Design, retune: bool) -> State:
        """The same rows under other limits or, to `retune`, another prior."""
        design.penalty(self.stacked.levels)  # refuses a prior that does not fit the columns
        members = {
            key: Member(design, one.levels, one.live.under(design.penalty(one.levels)) if retune else one.live)
            for key, one in self.members.items()
        }
        return State(design, self.stacked, members)

    def _still_stacked(self) -> list[int]:
        return [i for i, key in enumerate(self.stacked.keys) if key not in self.members]

    def __contains__(self, key: str) -> bool:
        return key in self.members or key in self.stacked.index

    def __len__(self) -> int:
        return len(self.stacked.keys) + self._newcomers

    def keys(self) -> list[str]:
        return list(dict.fromkeys([*self.stacked.keys, *self.members]))

    @property
    def rows(self) -> int:
        counts = self.stacked.summary.rows[:, FADED]
        stacked = counts[self._still_stacked()].sum() if self.members else counts.sum()
        return int(stacked) + sum(member.live.rows for member in self.members.values())

    def levels(self) -> Levels:
        """Those of all groups."""
        levels = self.stacked.levels
        for member in self.members.values():
            levels = united(levels, member.levels)
        return levels

    def member(self, key: str) -> Member:
        """A group to read from. An unseen key gets the prior."""
        if (member := self.members.get(key)) is not None:
            return member
        i = self.stacked.index.get(key)
        if (member := self._visitors.get(None if i is None else key)) is None:
            member = Member.of(self.design, *(() if i is None else self.stacked.group(self.design, i)))
            self._visitors[None if i is None else key] = member
        return member

    def answering(self, key: str) -> Member:
        """A group to predict from."""
        if key not in self and not self._prior_predicts():
            raise UndeterminedError(
                f"No row has had {self.design.settings.by} = {key!r}, and this prior learns its scale from the "
                f"rows. To predict for new keys, state `prior_precision=` and `noise_precision=`."
            )
        return self.member(key)

    def _prior_predicts(self) -> bool:
        prior = self.design.settings.prior
        return prior.absolute and not prior.tuned and not self.design.penalty(self.design.no_levels()).flat.any()

    def _learner(self, key: str) -> Member:
        if key not in self.members:
            known = key in self.stacked.index
            self.members[key] = self.member(key) if known else Member.of(self.design)
            self._newcomers += not known
            self._visitors.pop(key, None)
        return self.members[key]

    def learn(self, events: Sequence[Event], max_new: int | None = None) -> None:
        """All of the events or, past a limit, none. `max_new` limits the levels and groups that they may add."""
        events = [event for event in events if event.weight > 0]
        added: dict[str, set[tuple[int, Level]]] = defaultdict(set)
        for event in events if self.design.sparse else ():
            member = self.member(event.key)
            for term, (level, _) in enumerate(event.levels):
                if not member.knows(term, level):
                    added[event.key].add((term, level))
        keys = {event.key for event in events if event.key not in self}
        if max_new is not None and (new := len(keys) + len(set().union(*added.values()))) > max_new:
            raise DataError(f"These rows add {new:,} new levels or groups, past the limit of {max_new:,} at a time.")
        for key, more in added.items():
            levels = [
                [*own, *(level for t, level in more if t == term)] for term, own in enumerate(self.member(key).levels)
            ]
            self.design.require_room(levels, "The update")
        if keys:
            require_groups(self.design, len(self) + len(keys), self.design.no_levels())
        for event in events:
            self._learner(event.key).learn(event)

    def absorb(self, later: Tally, source: str) -> None:
        """Add the rows that follow, taking over `later`'s memory. Past a limit, nothing changes."""
        design = self.design
        mine = [i for i, key in enumerate(later.keys) if key in self.members] if self.members else []
        parts = [(self.members[later.keys[i]], *later.group(design, i)) for i in mine]
        for member, levels, _ in parts:
            design.require_room(united(member.levels, levels), source)
        if mine:
            rest = [i for i, key in enumerate(later.keys) if key not in self.members]
            later = later.part(rest).counting(later)
        if later.keys and self._newcomers:
            require_groups(design, len(self) + sum(key not in self for key in later.keys), later.levels)
        self.stacked.absorb(design, later, source)
        for member, levels, views in parts:
            member.absorb(levels, views)
        self._forget_derived()

    def retract(self, row: Tally) -> None:
        """Take back a single row that was absorbed, with any level or group that only it had."""
        design = self.design
        if row.keys:
            key, member = row.keys[0], self.member(row.keys[0])
            before = member.live.views()[FADED]
            after = before.without(widened(design, row.summary, row.levels, member.levels)[0, FADED])
            was, now = before.squares(centred=False), after.squares(centred=False)
            levels, views = seen_only(design, member.levels, after[None], now > 1e-12 * was)
            self._learner(key)
            self.members[key] = Member.of(design, levels, views)
            if not after.rows and design.settings.by is not None:
                self.stacked = self._without(key)
                del self.members[key]
                self._newcomers = sum(key not in self.stacked.index for key in self.members)
        self.stacked.skipped -= row.skipped
        self.stacked.missing -= row.missing
        self._forget_derived()

    def _without(self, *keys: str) -> Tally:
        gone = set(keys)
        return self.stacked.part([i for i, key in enumerate(self.stacked.keys) if key not in gone]).counting(
            self.stacked
        )

    def only_stacked(self) -> Tally:
        """A copy of `stacked` without its unused places."""
        return self._without(*self.members)

    def _tallies(self) -> Iterator[Tally]:
        yield self.only_stacked()
        for key, member in self.members.items():
            if member.live.rows:
                yield Tally([key], member.levels, member.live.views()[None].copy())

    def merged(self, other: State) -> State:
        """Both states' rows. Terms align by name."""
        mine, theirs = self.design, other.design
        if not other.rows:
            other, theirs = State(mine, Tally.empty(mine).counting(other.stacked)), mine
        for name, column in mine.columns.items():
            if name in mine.zoned | theirs.zoned and column.zone != theirs.columns[name].zone:
                raise UsageError(f"Cannot merge models that tell the hours of {name!r} in different time zones.")
            if (column.kind, column.width) != (theirs.columns[name].kind, theirs.columns[name].width):
                raise UsageError(
                    f"Cannot merge models in which {name!r} is a {column.kind} and a {theirs.columns[name].kind}."
                )
        places = {tuple(factor.source for factor in term.factors): i for i, term in enumerate(theirs.terms)}
        order = [places[tuple(factor.source for factor in term.factors)] for term in mine.terms]
        if order != sorted(order) and any(isinstance(v, list) for v in mine.settings.prior.arguments().values()):
            raise UsageError("Cannot merge models whose priors are vectors over features in different orders.")
        state = self.copy()
        for tally in other._tallies():
            if order != sorted(order):
                by_term = dict(zip(theirs.sparse, tally.levels, strict=True))
                spans, width = theirs.spans(tally.levels), tally.summary.width
                columns = [
                    *(i for place in order for i in spans[place]),
                    *range(width - len(mine.targets), width),
                ]
                levels = [by_term[theirs.terms[place]] for place in order if theirs.terms[place].categorical]
                tally = Tally(tally.keys, levels, tally.summary.reordered(np.array(columns))).counting(tally)
            state.absorb(tally, "The merged model")
        return state

    def fit(self, key: str) -> Fit:
        member = self.member(key)
        return Fit([key], member.levels, member.live.snapshot())

    def fits(self) -> list[Fit]:
        """Every group's posterior: the stacked ones together, where they can share their levels."""
        fits = [self.fit(key) for key in self.members]
        if not (stacked := self._still_stacked()):
            return fits
        if self._stacked_fit is None or len(self._stacked_fit.keys) != len(stacked):
            tally = self.stacked.part(stacked) if self.members else self.stacked
            penalty = self.design.penalty(tally.levels)
            is_level = np.append(False, penalty.layout.families > 0)
            if (penalty.flat & is_level).any():  # a level that a group lacks would leave it undetermined
                return fits + [self.fit(key) for key in tally.keys]
            seen = None
            if is_level.any():
                squares = tally.summary[:, LIFETIME].squares(centred=False)[:, : penalty.layout.features]
                seen = np.pad(squares > 0, [(0, 0), (1, 0)]) | ~is_level
            self._stacked_fit = Fit(list(tally.keys), tally.levels, Posterior.fit(penalty, tally.summary), seen)
        return [self._stacked_fit, *fits]

    def predictor(self) -> Predictor:
        if self.design.settings.by is None:
            self.member("").live.snapshot().require_determined()
            return Predictor(self.design, self.fits(), None)
        prior = Member.of(self.design)
        newcomer = Fit([], prior.levels, prior.live.snapshot()) if self._prior_predicts() else None
        return Predictor(self.design, self.fits(), newcomer)
