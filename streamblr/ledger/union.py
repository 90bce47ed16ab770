"""Which parts of two models make up their union. Of a run that both hold, the longer version counts."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from streamblr.errors import DataError
from streamblr.ledger.history import History, is_mark
from streamblr.ledger.parts import Member, Part, Parts, members_of


class Plan(NamedTuple):
    """Start from one of the two models whole, or from nothing, and add the `rest`."""

    start: int | None
    rest: Parts


def _is_current(part: Part, wanted: Mapping[str, Member]) -> bool:
    return all(name in wanted and (is_mark(name) or wanted[name] == own) for name, own in part.members.items())


def _completing(base: Parts, others: Parts, wanted: Mapping[str, Member]) -> Parts | None:
    """The parts that hold the rest of what is wanted. Files that no part holds alone are left to be read again."""
    held, rest = set(members_of(base)), list[Part]()
    for part in others:
        if _is_current(part, wanted) and held.isdisjoint(part.members):
            rest.append(part)
            held |= part.members.keys()
    lacking = {name: member for name, member in wanted.items() if name not in held}
    rest += [Part(lacking, None, True)] if lacking else []
    is_readable = all(is_mark(name) for part in rest if part.steps is None for name in part.members)
    return tuple(rest) if is_readable else None


def _to_read(plan: Plan) -> int:
    return sum(part.size + 1 for part in plan.rest if part.steps is None)


def plan(first: Parts, second: Parts, history: History, files: Container[str], *, whole: bool = True) -> Plan | None:
    """The plan that reads least, or None if the two share nothing and can be added `whole`.

    `history` and `files` are the union's: the marks that count.
    """
    sides, every = (first, second), (*first, *second)
    members = [(name, member) for part in every for name, member in part.members.items()]
    wanted = {name: member for name, member in members if name in files or member.amount == history.get(name)}
    starts = [i for i in (0, 1) if whole and all(_is_current(part, wanted) for part in sides[i])]
    if len(starts) == 2 and members_of(first).keys().isdisjoint(members_of(second)):
        return None
    tried: list[tuple[int | None, Parts | None]] = [(i, _completing(sides[i], sides[1 - i], wanted)) for i in starts]
    tried += [(None, _completing((), parts, wanted)) for parts in (every, (*second, *first))]
    if not (plans := [Plan(start, rest) for start, rest in tried if rest is not None]):
        raise DataError(
            "These copies of one model have both gone on learning, and no longer hold summaries that part their own "
            "rows from those that they share. Merge the latest checkpoints of the copies that did the learning instead."
        )
    return min(plans, key=_to_read)
