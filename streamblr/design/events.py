"""From a dict to checked numbers and levels: for one row, what `chunks` does for a chunk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

from streamblr.design import future, kinds, times
from streamblr.design.columns import Column, Kind, Unfit, find_column, matches
from streamblr.design.comparisons import TEXT, WALL, Texts, WithNumbersOfTexts
from streamblr.design.conditions import FALSE, TRUE, UNDECIDED, Test
from streamblr.design.expressions import Factor
from streamblr.design.filters import Describe, Filter, filter_columns
from streamblr.design.formula import FactorText
from streamblr.design.labels import label
from streamblr.design.missing import MissingValues
from streamblr.design.near_misses import if_meant_as_value
from streamblr.design.settings import Settings, stated_missing
from streamblr.design.terms import Design, Level
from streamblr.design.values import PLAIN_NUMBERS, PLAIN_TIMES, is_missing_level
from streamblr.errors import DataError
from streamblr.linalg.arrays import LARGEST, UNUSABLE

T = TypeVar("T")
Row = Mapping[str, Any]
_SOURCE = "The row"
_PARSERS: dict[Kind, Callable[[str], float | datetime]] = {
    Kind.NUMBER: PLAIN_NUMBERS.parse,
    Kind.TIME: PLAIN_TIMES.parse,
    Kind.DURATION: times.seconds,
}


class Event(NamedTuple):
    key: str
    numbers: list[float]
    levels: list[tuple[Level, float]]  # for each categorical term, the level and the value in its column
    targets: list[float]
    weight: float
    time: float


def _value(row: Row, name: str) -> Any:
    if name in row:
        return row[name]
    keys = [key for key in row if isinstance(key, str)]
    return row[keys[find_column(name, keys, _SOURCE)]]


def has_column(row: Row, name: str) -> bool:
    return name in row or bool(matches(name, [key for key in row if isinstance(key, str)]))


def _describer(rows: Sequence[Row], missing: MissingValues) -> Describe:
    def column(name: str) -> Column | None:
        if (first := next((row for row in rows if has_column(row, name)), None)) is None:
            return None
        keys = [key for key in first if isinstance(key, str)]
        key = name if name in first else keys[find_column(name, keys, _SOURCE)]
        return kinds.column_of_values([row.get(key) for row in rows], missing)

    return lambda names: {name: column(name) for name in names}


def _not_filtered(settings: Settings, rows: list[Row]) -> list[Row]:
    """Before there is a design, the filter's columns have the kinds that these rows imply."""
    if (condition := settings.condition) is None:
        return rows
    columns = filter_columns(condition, {}, _describer(rows, stated_missing(settings.missing_values)))
    where = Filter(condition, columns, settings.missing_values)

    def may_pass(row: Row) -> bool:
        try:
            return passes(where, row)
        except DataError:
            return True

    return list(filter(may_pass, rows))


def design_for(settings: Settings, rows: Row | Sequence[Row]) -> Design:
    """The design that the first rows imply. It may lack the columns that only learning needs."""
    # A row that is no dict, or lacks a column, is left for `parse_all` to refuse by its number.
    usable = [row for row in (rows if isinstance(rows, list | tuple) else [rows]) if isinstance(row, Mapping)]
    usable = _not_filtered(settings, usable) or usable
    keys = [key for key in usable[0] if isinstance(key, str)] if usable else []
    return Design.resolve(settings, keys, _describer(usable, stated_missing(settings.missing_values)))


class _Missing(DataError):
    """A value is missing, and not merely wrong."""


def _is_missing(name: str) -> DataError:
    return _Missing(f"{name!r} is missing. Give it a value or leave the row out.")


def _typed(name: str, value: Any, kind: Kind, missing: MissingValues) -> Any:
    """The value, with text read as the column's kind."""
    if isinstance(value, str):
        if missing.is_value(value):
            raise _is_missing(name)
        try:
            value = _PARSERS[kind](value.strip())
        except ValueError as error:
            raise DataError(f"{name!r} must be a {kind}: {value!r:.60} {error}") from None
    if not missing.numbers or kind is not Kind.NUMBER:
        return value
    # NumPy compares a float32 with a Python float at its own precision, as a code such as -999.9 needs.
    number = float(value) if isinstance(value, Decimal) else value
    if isinstance(number, Real) and number in missing.numbers:
        raise _is_missing(name)
    return value


def _convert(value: Any, kind: Kind) -> float:
    """Raises TypeError or ValueError for a value of another kind."""
    if kind is Kind.TIME:
        if isinstance(value, np.datetime64):
            return float((value - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    if isinstance(value, timedelta | np.timedelta64 | time):
        if kind is not Kind.DURATION:
            raise TypeError
        span = datetime.combine(date.min, value) - datetime.min if isinstance(value, time) else value
        return float(span / np.timedelta64(1, "s"))
    if not isinstance(value, Real | Decimal | np.bool_):
        raise TypeError
    return float(value)


def _wall_clock(name: str, moment: Any, instant: float, zone: str | None) -> float:
    if isinstance(moment, date) and not isinstance(moment, datetime):  # a date is the same on every clock
        return instant
    try:
        return times.wall_clock(instant, zone, moment.utcoffset() if isinstance(moment, datetime) else None)
    except Unfit as error:
        raise DataError(f"{name!r} {error}") from None


def _number(name: str, value: Any, kind: Kind = Kind.NUMBER) -> float:
    try:
        number = value if type(value) is float and kind is Kind.NUMBER else _convert(value, kind)
    except OverflowError:
        number = math.inf
    except (TypeError, ValueError):
        need = "a date, a datetime or ISO 8601 text" if kind is Kind.TIME else f"a {kind}"
        raise DataError(f"{name!r} must be {need}, not {value!r:.60}.") from None
    if not abs(number) <= LARGEST:
        raise DataError(f"{name!r} is {number:g}, and no value may be {UNUSABLE}. Correct the row or leave it out.")
    return number


def _label(name: str, value: Any, missing: MissingValues | None) -> str:
    try:
        text = label(value)
    except ValueError as error:
        raise DataError(f"{name!r} {error}.") from None
    if text is None or (missing and is_missing_level(text, missing)):
        raise _is_missing(name)
    return text


def _product(factors: tuple[Factor, ...], numbers: dict[Any, Any]) -> float:
    if len(factors) == 1 and factors[0].column is not None:
        return float(numbers[factors[0].column])
    with np.errstate(all="ignore"):
        product = math.prod(float(factor.evaluate(numbers)) for factor in factors)
    return _number(":".join(factor.name for factor in factors), product)


def _mapping(row: Any) -> Row:
    if type(row) is not dict and not isinstance(row, Mapping):
        raise DataError(f"A row must be a dict of column names and values, not {row!r:.60}.")
    return row


def key_of(design: Design, row: Row) -> str:
    """The row's value for `by=`, if the model has that."""
    by, words = design.settings.by, design.settings.missing_values
    return "" if by is None else _label(by, _value(row, by), None if words is None else stated_missing(words))


def _parse(design: Design, row: Row, learning: bool, weight: Any) -> Event:
    settings = design.settings
    missing = stated_missing(settings.missing_values)
    missing_levels = None if settings.missing_values is None else missing
    numbers: dict[Any, Any] = {}
    plain = None if missing.numbers else Kind.NUMBER  # the kind whose usable floats need no further look
    for name, column in (design.modelled if learning else design.inputs).items():
        if (
            column.kind is plain
            and not column.width
            and type(value := row.get(name)) is float
            and abs(value) <= LARGEST
        ):
            numbers[name] = value
        elif column.width:
            value = _value(row, name)
            if kinds.column_of_value(value) != column:
                raise DataError(f"{name!r} must be a list of {column.width} numbers, not {value!r:.60}.")
            numbers[name] = [_number(name, _typed(name, item, Kind.NUMBER, missing)) for item in value]
        elif column.kind is not Kind.CATEGORY:
            value = _value(row, name)
            if type(value) is not float or missing.numbers:
                value = _typed(name, value, column.kind, missing)
            numbers[name] = _number(name, value, column.kind)
            if name in design.clocks:
                numbers[name, WALL] = _wall_clock(name, value, numbers[name], column.zone)
        elif name in design.compared_texts:
            numbers[name, TEXT] = Texts(name, 0, [_label(name, _value(row, name), missing_levels)])

    def level(factor: Factor) -> str:
        if factor.column is None:
            return _label(factor.name, _product((factor,), numbers), None)
        value = _value(row, factor.column)
        text = _label(factor.name, value, missing_levels)
        if learning and type(value) is not str and factor.column in design.taken_for_text and kinds.has_fraction(value):
            raise DataError(f"{factor.name!r} {kinds.not_a_level(value)}")
        return text

    dense: list[float] = []
    for term in design.dense:
        dense += numbers[term.column] if term.width else [_product(term.numeric, numbers)]
    levels = [
        (tuple(map(level, term.categorical)), _product(term.numeric, numbers) if term.numeric else 1.0)
        for term in design.sparse
    ]
    key = key_of(design, row)
    targets = [_product((target,), numbers) for target in design.targets] if learning else []
    weight = numbers.get(settings.weight, 1.0) if weight is None else _number("weight", weight)
    if learning and weight < 0:
        raise DataError(f"The weight must be 0 or more, not {weight:g}.")
    return Event(key, dense, levels, targets, weight, numbers.get(settings.time, math.nan))


def _each(function: Callable[[Row], T], rows: list[Row]) -> list[T]:
    done: list[T] = []
    try:
        for row in rows:
            done.append(function(_mapping(row)))
    except DataError as error:
        raise DataError(f"rows[{len(done)}]: {error}" if len(rows) > 1 else str(error)) from None
    return done


def parse_all(design: Design, rows: list[Row], *, learning: bool, weight: Any = None) -> list[Event]:
    """Everything that can be wrong with a row is raised here, before any state changes."""
    return _each(lambda row: _parse(design, row, learning, weight), rows)


def to_learn(design: Design, rows: list[Row], weight: Any = None) -> tuple[list[Event], int]:
    """The events to learn from, and how many rows the model's filter leaves out. Those are not looked at further."""
    if (where := design.filter) is None:
        return parse_all(design, rows, learning=True, weight=weight), 0
    each = _each(lambda row: _parse(design, row, True, weight) if passes(where, row) else None, rows)
    kept = [event for event in each if event is not None]
    return kept, len(rows) - len(kept)


def refusal_of_time(design: Design, rows: list[Row], weight: Any, moment: float) -> DataError:
    """For the first of the rows that would be learned at this time."""
    times_of_rows = ([event.time for event in to_learn(design, [row], weight)[0]] for row in rows)
    place = next(i for i, own in enumerate(times_of_rows) if moment in own)
    return future.refusal(design, future.Stretch(moment, moment, f"rows[{place}]" if len(rows) > 1 else ""))


def _read_for_test(
    name: str, value: Any, column: Column, missing_values: tuple[str, ...] | None, on_wall: bool, into: dict[Any, Any]
) -> None:
    missing = stated_missing(missing_values)
    if kinds.is_null(value):
        raise _is_missing(name)
    if column.kind is Kind.CATEGORY:
        into[name, TEXT] = Texts(name, 0, [_label(name, value, None if missing_values is None else missing)])
        return
    if kinds.is_null(value := _typed(name, value, column.kind, missing)):
        raise _is_missing(name)
    # An infinity can be compared, and a float32 is compared at its own precision.
    is_float = column.kind is Kind.NUMBER and isinstance(value, float | np.float32)
    into[name] = value if is_float else _number(name, value, column.kind)
    if on_wall:
        into[name, WALL] = _wall_clock(name, value, into[name], column.zone)


def truth_of(test: Test, row: Row, columns: Mapping[str, Column], missing_values: tuple[str, ...] | None) -> int:
    """A key that the row lacks is a missing value. Raises DataError for a value that cannot be read."""
    values = WithNumbersOfTexts()
    for name in test.inputs:
        value = _value(row, name) if has_column(row, name) else None
        try:
            _read_for_test(name, value, columns[name], missing_values, name in test.wall_clocks, values)
        except _Missing:
            return test.if_missing
    return TRUE if test.holds(values) else FALSE


def passes(where: Filter, row: Row) -> bool:
    """Raises DataError if a value that is missing or cannot be read leaves that open."""
    doubts: list[Test | DataError] = []

    def truth_of_test(test: Test) -> int:
        try:
            truth = truth_of(test, row, where.columns, where.missing_values)
        except DataError as error:
            doubts.append(error)
            return UNDECIDED
        if truth == UNDECIDED:
            doubts.append(test)
        return truth

    if (truth := where.condition.truth(truth_of_test)) != UNDECIDED:
        return bool(truth == TRUE)
    raise doubts[0] if isinstance(doubts[0], DataError) else _undecided(doubts[0], row)


def _undecided(test: Test, row: Row) -> DataError:
    for word in test.expression.words:
        if not has_column(row, word):
            return DataError(f"The row has no column {word!r}, which `where=` needs. {if_meant_as_value(word)}")
    names = " or ".join(map(repr, test.inputs))
    return DataError(f"{names} is missing, so `where=` cannot decide. Give it a value or leave the row out.")


def require_few_new(count: int, most: int | None) -> None:
    if most is not None and count > most:
        raise DataError(
            f"These rows add {count:,} new levels or groups, and `max_new_levels=` allows {most:,} at a time."
        )


def require_no_measurement(design: Design, term: int, new: Level, known: Iterable[Level]) -> None:
    """For a level that an event would add to `design.sparse[term]`, beside those that the model knows.

    Text such as '12' makes a category, and a later '1.5' shows that to have been the wrong guess.
    """
    for place, (factor, text) in enumerate(zip(design.sparse[term].categorical, new, strict=True)):
        if factor.column in design.taken_for_text and kinds.is_measurement(text, (level[place] for level in known)):
            raise DataError(f"{factor.name!r} {kinds.not_a_level(text)}")


@lru_cache(maxsize=16)
def _inputs_of(targets: tuple[FactorText, ...]) -> list[str]:
    return list(dict.fromkeys(name for target in targets for name in Factor(*target).inputs))


def completed(settings: Settings, row: Row, y: Any, weight: Any) -> Row:
    """The row with a target and a weight that were given beside it."""
    extra = {} if weight is None or settings.weight is None else {settings.weight: weight}
    if y is not None:
        names = _inputs_of(settings.targets)
        given = list(y) if type(y) is not float and (isinstance(y, list | tuple) or np.ndim(y)) else [y]
        if len(given) != len(names):
            raise DataError(f"y must hold a value for each of {', '.join(map(repr, names))}.")
        extra |= zip(names, given, strict=True)
    return {**_mapping(row), **extra}
