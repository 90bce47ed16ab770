"""Rows that cannot be used: each is an error, or is left out and counted where a fit skips such rows."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from heapq import nsmallest
from typing import NamedTuple

from streamblr.errors import DataError

MOST_NAMED = 5


class BadRows(NamedTuple):
    """How many rows were left out, and what is wrong with the first few."""

    total: int = 0
    named: tuple[str, ...] = ()

    @classmethod
    def at(cls, places: Collection[int], explain: Callable[[int], str]) -> BadRows:
        return cls(len(places), tuple(map(explain, nsmallest(MOST_NAMED, places))))

    def plus(self, later: BadRows) -> BadRows:
        return BadRows(self.total + later.total, (self.named + later.named)[:MOST_NAMED]) if later.total else self


NO_BAD_ROWS = BadRows()


class BadRowError(DataError):
    """The fault lies in single rows, and the rest of the input could be read without them."""


class UnendedRowError(BadRowError):
    """A last line without a line end, which may be bad only because it is still being written."""


class MostlyBadError(DataError):
    """Too many rows of one input are bad for the fault to lie in single rows."""


class BadChunkError(BadRowError):
    """With the places of those rows in their chunk."""

    rows: list[int]
    found: BadRows

    @classmethod
    def at(cls, rows: Iterable[int], explain: Callable[[int], str]) -> BadChunkError:
        found = BadRows.at(rows := list(map(int, rows)), explain)
        error = cls(found.named[0])
        error.rows, error.found = rows, found
        return error
