"""From a dict to checked numbers and levels: for one row, what `encoding` does for a chunk."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from streamblr.design.columns import Column, Kind, find_column, matches
from streamblr.design.expressions import WALL, Factor
from streamblr.design.labels import label
from streamblr.design.settings import Settings
from streamblr.design.terms import Design, Level
from streamblr.design.values import wall_clock
from streamblr.errors import DataError
from streamblr.linalg.arrays import LARGEST, UNUSABLE

Row = Mapping[str, Any]
_SOURCE = "The row"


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


def _column_of(value: Any) -> Column | None:
    if isinstance(value, str | bytes):
        return Column(Kind.CATEGORY)
    if isinstance(value, date | np.datetime64):
        zone = getattr(value, "tzinfo", None)
        offset = value.strftime("%z") if zone and isinstance(value, datetime) else ""
        name = getattr(zone, "key", None) or getattr(zone, "zone", None)  # zoneinfo's name for it, or pytz's
        return Column(Kind.TIME, zone=name or (f"{offset[:3]}:{offset[3:5]}" if offset else None))
    if isinstance(value, timedelta | np.timedelta64 | time):
        return Column(Kind.DURATION)
    if isinstance(value, list | tuple) or np.ndim(value):
        return Column(Kind.NUMBER, len(value))
    return None if value is None else Column(Kind.NUMBER)


def design_for(settings: Settings, row: Row) -> Design:
    """The design that a first row implies. It may lack the columns that only learning needs."""
    keys = [key for key in _mapping(row) if isinstance(key, str)]

    def describe(names: list[str]) -> dict[str, Column | None]:
        return {name: _column_of(_value(row, name)) if matches(name, keys) else None for name in names}

    return Design.resolve(settings, keys, describe)


def _convert(value: Any, kind: Kind) -> float:
    """Raises TypeError or ValueError for a value of another kind."""
    if kind is Kind.TIME:
        if isinstance(value, np.datetime64):
            return float((value - np.datetime64(0, "s")) / np.timedelta64(1, "s"))
        moment = datetime.fromisoformat(value) if isinstance(value, str) else value
        moment = moment if isinstance(moment, datetime) else datetime.combine(moment, time())
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if isinstance(value, timedelta | np.timedelta64 | time):
        if kind is not Kind.DURATION:
            raise TypeError
        span = datetime.combine(date.min, value) - datetime.min if isinstance(value, time) else value
        return float(span / np.timedelta64(1, "s"))
    if not isinstance(value, Real | Decimal | np.bool_):
        raise TypeError
    return float(value)


def _is_naive(moment: Any) -> bool:
    return getattr(datetime.fromisoformat(moment) if isinstance(moment, str) else moment, "tzinfo", None) is None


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


def _label(name: str, value: Any) -> str:
    try:
        text = label(value)
    except ValueError as error:
        raise DataError(f"{name!r} {error}.") from None
    if text is None:
        raise DataError(f"{name!r} is missing. Give it a value or leave the row out.")
    return text


def _product(factors: tuple[Factor, ...], numbers: dict[Any, Any]) -> float:
    if len(factors) == 1 and factors[0].column is not None:
        return float(numbers[factors[0].column])
    with np.errstate(all="ignore"):
        product = math.prod(float(factor.evaluate(numbers)) for factor in factors)
    return _number(":".join(factor.name for factor in factors), product)


def _mapping(row: Any) -> Row:
    if not isinstance(row, Mapping):
        raise DataError(f"A row must be a dict of column names and values, not {row!r:.60}.")
    return row


def _parse(design: Design, row: Row, learning: bool, weight: Any) -> Event:
    settings = design.settings
    numbers: dict[Any, Any] = {}
    for name, column in (design.columns if learning else design.inputs).items():
        if column.width:
            value = _value(row, name)
            if _column_of(value) != column:
                raise DataError(f"{name!r} must be a list of {column.width} numbers, not {value!r:.60}.")
            numbers[name] = [_number(name, item) for item in value]
        elif column.kind is not Kind.CATEGORY:
            numbers[name] = _number(name, _value(row, name), column.kind)
            if name in design.zoned and _is_naive(_value(row, name)):
                raise DataError(f"{name!r} {column.lacks_zone()}")
            if name in design.clocks:
                numbers[name, WALL] = wall_clock(numbers[name], column.zone)

    def level(factor: Factor) -> str:
        return _label(factor.name, _value(row, factor.column) if factor.column else _product((factor,), numbers))

    dense: list[float] = []
    for term in design.dense:
        dense += numbers[term.column] if term.width else [_product(term.numeric, numbers)]
    levels = [
        (tuple(map(level, term.categorical)), _product(term.numeric, numbers) if term.numeric else 1.0)
        for term in design.sparse
    ]
    key = "" if settings.by is None else _label(settings.by, _value(row, settings.by))
    targets = [_product((target,), numbers) for target in design.targets] if learning else []
    weight = numbers.get(settings.weight, 1.0) if weight is None else _number("weight", weight)
    if learning and weight < 0:
        raise DataError(f"The weight must be 0 or more, not {weight:g}.")
    return Event(key, dense, levels, targets, weight, numbers.get(settings.time, math.nan))


def parse_all(design: Design, rows: list[Row], *, learning: bool, weight: Any = None) -> list[Event]:
    """Everything that can be wrong with a row is raised here, before any state changes."""
    parsed: list[Event] = []
    try:
        for row in rows:
            parsed.append(_parse(design, _mapping(row), learning, weight))
    except DataError as error:
        raise DataError(f"rows[{len(parsed)}]: {error}" if len(rows) > 1 else str(error)) from None
    return parsed


def completed(settings: Settings, row: Row, y: Any, weight: Any) -> Row:
    """The row with a target and a weight that were given beside it."""
    extra = {} if weight is None or settings.weight is None else {settings.weight: weight}
    if y is not None:
        names = list(dict.fromkeys(name for target in settings.targets for name in Factor(*target).inputs))
        given = list(y) if isinstance(y, list | tuple) or np.ndim(y) else [y]
        if len(given) != len(names):
            raise DataError(f"y must hold a value for each of {', '.join(map(repr, names))}.")
        extra |= zip(names, given, strict=True)
    return {**_mapping(row), **extra}
