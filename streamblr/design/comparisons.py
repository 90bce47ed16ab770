"""A column compared with constants. Text is equal by the rule for a level's identity, whatever the column's kind."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from streamblr.design import times
from streamblr.design.columns import Column, Kind
from streamblr.design.labels import by_value, identity, label
from streamblr.design.values import PLAIN_NUMBERS, PLAIN_TIMES
from streamblr.errors import DataError
from streamblr.linalg.arrays import Indices

# One row's values, or a chunk's: numbers by column name, times as a local clock shows them under (name, WALL), and a
# category's `Texts` under (name, TEXT).
Values = Mapping[Any, Any]
WALL, TEXT = "wall", "text"
# Past this, a float cannot tell neighbouring integers apart.
EXACT_INTEGERS = 2**53

ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "in": "not in", "not in": "in"}
_MONTH = re.compile(r"\d{4}-\d\d")
_FORMS = {
    Kind.NUMBER: "a number",
    Kind.TIME: 'ISO 8601 text in quotes, such as "2024-03-01" or "2024-03-01 12:30"',
    Kind.DURATION: 'a number of seconds, or text such as "1:30:00"',
}


def _seconds(moment: datetime, on_wall: bool) -> float:
    return (moment.replace(tzinfo=UTC) if on_wall or not moment.tzinfo else moment).timestamp()


class Literal(NamedTuple):
    """A constant, as a level and as the number, time or duration that it spells. A word is of the kind CATEGORY."""

    written: str | float
    level: str
    kind: Kind
    number: float = math.nan
    on_wall: bool = False  # a time without an offset is told on its column's clock

    @classmethod
    def of(cls, written: str | float) -> Literal:
        """Raises ValueError for text that cannot be a level."""
        level = identity(text := str(label(written)))
        if not isinstance(written, str):
            return cls(written, level, Kind.NUMBER, float(written))
        if math.isfinite(number := by_value(level)[0]):
            return cls(written, level, Kind.NUMBER, number)
        with suppress(ValueError):
            if times.is_iso_time(text) or _MONTH.fullmatch(text):
                moment = PLAIN_TIMES.parse(text)
                return cls(written, level, Kind.TIME, _seconds(moment, False), moment.tzinfo is None)
            if text:
                return cls(written, level, Kind.DURATION, times.seconds(text))
        return cls(written, level, Kind.CATEGORY)


class Texts(NamedTuple):
    """A category's values: codes into labels, of which None is missing. One row has one code."""

    name: str
    codes: Indices | int
    labels: Sequence[str | None]

    def _of_rows(self, by_label: list[Any]) -> Any:
        return by_label[self.codes] if isinstance(self.codes, int) else np.array(by_label)[self.codes]

    def at(self, rows: Indices) -> Texts:
        """Some rows, with only their own labels."""
        used, codes = np.unique(np.asarray(self.codes)[rows], return_inverse=True)
        return Texts(self.name, codes, [self.labels[code] for code in used.tolist()])

    def missing(self) -> Any:
        return self._of_rows([text is None for text in self.labels])

    def among(self, levels: frozenset[str]) -> Any:
        return self._of_rows([text is not None and identity(text) in levels for text in self.labels])

    def equals(self, other: Texts) -> Any:
        numbers: dict[str | None, int] = {}
        mine, theirs = (
            side._of_rows([numbers.setdefault(text and identity(text), len(numbers)) for text in side.labels])
            for side in (self, other)
        )
        return mine == theirs

    def read_as(self, kind: Kind, on_wall: bool = False) -> Any:
        """The numbers that the labels spell, so that `month <= 9` holds for the level 01."""

        def read(text: str) -> float:
            try:
                if kind is Kind.TIME:
                    return _seconds(PLAIN_TIMES.parse(text), on_wall)
                return PLAIN_NUMBERS.parse(identity(text)) if kind is Kind.NUMBER else times.seconds(text)
            except ValueError:
                raise DataError(
                    f"{self.name!r} holds the text {text!r:.60}, and is used as a {kind}. Compare text with ==, != or "
                    f"in or, if it stands for a missing value, name it in `missing_values=`."
                ) from None

        return self._of_rows([math.nan if text is None else read(text) for text in self.labels])


class WithNumbersOfTexts(dict[Any, Any]):
    """Values in which a category that is asked for as a number or a time is read as one."""

    def __missing__(self, key: str | tuple[str, str]) -> Any:
        if isinstance(key, str):
            return self[key, TEXT].read_as(Kind.NUMBER)
        if key[1] == TEXT:
            raise KeyError(key)
        return self[key[0], TEXT].read_as(Kind.TIME, on_wall=True)


class Comparison:
    """`relation` is one of ORDERS, with one literal, or 'in' or 'not in'."""

    def __init__(self, column: str, relation: str, literals: Iterable[Literal]) -> None:
        self.column, self.relation, self.literals = column, relation, tuple(literals)
        self.levels = frozenset(literal.level for literal in self.literals)
        self._numbers: dict[bool, set[float]] = {}  # by whether they are on the wall clock
        for literal in self.literals:
            self._numbers.setdefault(literal.on_wall, set()).add(literal.number)

    def opposite(self) -> Comparison:
        return Comparison(self.column, _OPPOSITES[self.relation], self.literals)

    @property
    def needs_wall_clock(self) -> bool:
        return True in self._numbers

    @property
    def text_kinds(self) -> set[Kind]:
        """What its text spells. An ID that is too long for a float counts as text."""

        def is_text(literal: Literal) -> bool:
            is_id = isinstance(literal.written, int) and abs(literal.written) >= EXACT_INTEGERS
            return isinstance(literal.written, str) or (is_id and self.relation not in ORDERS)

        return {literal.kind for literal in self.literals if is_text(literal)}

    def misfit(self, column: Column, *, times_are_numbers: bool) -> str | None:
        """Why a column of this kind cannot be compared so, if it cannot."""
        if column.kind is Kind.CATEGORY:
            return None
        takes_numbers = times_are_numbers or column.kind is not Kind.TIME
        for literal in self.literals:
            if literal.kind is not column.kind and not (takes_numbers and not isinstance(literal.written, str)):
                return (
                    f"{self.column!r} is a {column.kind}, so compare it with {_FORMS[column.kind]}, and not with "
                    f"{literal.written!r:.60}"
                )
        return None

    def _own(self, values: Values, on_wall: bool) -> Any:
        return values[self.column, WALL] if on_wall else values[self.column]

    def holds(self, values: Values) -> Any:
        """A truth value, or one for each row. It means nothing where the column is missing."""
        texts: Texts | None = values.get((self.column, TEXT))
        if self.relation in ORDERS:
            (literal,) = self.literals
            own = self._own(values, literal.on_wall) if texts is None else texts.read_as(literal.kind, literal.on_wall)
            return ORDERS[self.relation](own, literal.number)
        found = False if texts is None else texts.among(self.levels)
        for on_wall, numbers in self._numbers.items() if texts is None else ():
            found = found | _among(self._own(values, on_wall), numbers)
        return found ^ (self.relation == "not in")


def _among(own: Any, numbers: set[float]) -> Any:
    """At the column's own precision, so that a float32 0.1 equals 0.1."""
    return own in numbers if isinstance(own, float) else np.isin(own, np.array(list(numbers), np.result_type(own)))
