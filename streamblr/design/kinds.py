"""A column's kind, by every route that data can take.

A typed value has its type's kind. Untyped text, from a file or a folder's name, is what most of it looks like.
Text among typed values was made text on purpose, so it stays a category unless its form leaves no doubt.
"""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Sized
from datetime import date, time, timedelta
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamblr.design.columns import Column, Kind, Unfit
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.design.numbers import looks_numeric
from streamblr.design.times import formatted, is_iso_time, looks_like_duration, looks_like_time, named_zone

STRINGS = (pa.string(), pa.large_string(), pa.string_view())
BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
UUID_TYPE = pa.binary(16)

_INTEGER = re.compile(r"[-+]?\d+", re.ASCII)
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ZERO_PADDED = re.compile(r"0\d+")
_CALENDAR_KEYS = ("month", "day", "hour")


def column_of_type(kind: pa.DataType) -> Column | None:
    """What an Arrow column of this type is, or None if it holds nothing at all."""
    if isinstance(kind, pa.BaseExtensionType):
        return column_of_type(kind.storage_type)
    if types.is_null(kind):
        return None
    if types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        return Column(Kind.NUMBER)
    if types.is_timestamp(kind) or types.is_date(kind):
        return Column(Kind.TIME, zone=named_zone(getattr(kind, "tz", None)))
    if types.is_duration(kind) or types.is_time(kind):
        return Column(Kind.DURATION)
    if kind in STRINGS or kind in BYTES or types.is_dictionary(kind) or kind == UUID_TYPE:
        return Column(Kind.CATEGORY)
    if types.is_fixed_size_list(kind) and kind.list_size and column_of_type(kind.value_type) == Column(Kind.NUMBER):
        return Column(Kind.NUMBER, kind.list_size)
    raise Unfit(
        f"has the type {kind}, which cannot be used. Leave it out of `features=`, or store it as numbers, "
        f"text or a fixed-size list of numbers."
    )


def column_of_strings(first_values: Sequence[str]) -> Column:
    """What a typed table's column of plain strings is."""
    return Column(Kind.TIME if first_values and all(map(is_iso_time, first_values)) else Kind.CATEGORY)


def column_of_value(value: object) -> Column:
    """The kind of a Python value's type."""
    if isinstance(value, str | bytes | UUID):
        return Column(Kind.CATEGORY)
    if isinstance(value, date | np.datetime64):
        return Column(Kind.TIME, zone=named_zone(getattr(value, "tzinfo", None)))
    if isinstance(value, timedelta | np.timedelta64 | time):
        return Column(Kind.DURATION)
    is_vector = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return Column(Kind.NUMBER, len(value) if is_vector and isinstance(value, Sized) else 0)


def column_of_values(given: Sequence[object], missing: MissingValues) -> Column | None:
    """What a key of some dicts is. A typed value settles it. Text such as 12 or 007 is an ID, and 1.5 a number."""
    texts = set()
    for value in given:
        if isinstance(value, str):
            texts.add(value.strip())
        elif not is_null(value):
            column = column_of_value(value)
            # Python gives the offset +00:00 as UTC, so beside other plain offsets it names no zone.
            if column.zone == "UTC" and any(map(_has_plain_offset, given)):
                return Column(Kind.TIME)
            return column
    if not (present := [text for text in texts if not missing.is_value(text)]):
        return Column(Kind.CATEGORY) if texts == {""} else None
    if all(map(_NUMBER.fullmatch, present)) and not all(map(_INTEGER.fullmatch, present)):
        return Column(Kind.NUMBER)
    return column_of_strings(present)


def _has_plain_offset(value: object) -> bool:
    zone = getattr(value, "tzinfo", None)
    return zone is not None and named_zone(zone) is None


def is_null(value: object) -> bool:
    """None, NaN, NaT or pandas' NA."""
    if isinstance(value, float | date | np.generic):
        return bool(value != value)
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def column_of_folders(
    key: str, written: Iterable[str], missing: MissingValues, date_format: str | None
) -> Column | None:
    """What the folders `key=value` are: cells of a text file, except that zero-padded numbers are codes."""
    seen = Counter(text.strip() for text in set(written) if not missing.is_value(text))
    kind = infer(seen, date_format)
    # month=11 may be followed by month=01, unless month=9 shows that nothing is padded.
    may_be_padded = key.lower() in _CALENDAR_KEYS and all(len(text) == 2 for text in seen)
    if kind is Kind.NUMBER and (may_be_padded or any(map(_ZERO_PADDED.fullmatch, seen))):
        kind = Kind.CATEGORY
    return None if kind is None else Column(kind)


def has_fraction(value: object) -> bool:
    """For a float such as 1.5, which never becomes a level unless the user asks for that."""
    return isinstance(value, float | np.floating | Decimal) and math.isfinite(value) and value != int(value)


def is_measurement(text: str, levels: Iterable[str]) -> bool:
    """Whether text such as 1.5 shows that the levels so far, such as 12, were numbers rather than IDs."""
    if not (_NUMBER.fullmatch(text) and has_fraction(float(text))):
        return False
    are_integers = (_INTEGER.fullmatch(level) is not None for level in levels)
    return next(are_integers, False) and all(are_integers)


def not_a_level(value: object) -> str:
    """Why a number with a fraction is refused, after its column's name."""
    return (
        f"is the number {value}, and the first data made this column a category. Store it alike everywhere or, "
        f"if such numbers are levels, name it in `categorical=`."
    )


def values(cells: pa.Array, most: int | None = None, missing: MissingValues = DEFAULT_MISSING) -> Counter[str]:
    """The trimmed cells that are not missing, in order of appearance, up to `most` different ones."""
    tally = cells.drop_null().value_counts()[:most]
    found: Counter[str] = Counter()
    for cell, count in zip(tally.field(0).to_pylist(), tally.field(1).to_pylist(), strict=True):
        if not missing.is_value(text := cell.strip()):
            found[text] += count
    return found


def infer(seen: Mapping[str, int], date_format: str | None) -> Kind | None:
    """Text is a category only if most of it is nothing else, so that a stray word gets an error."""
    if not seen:
        return None
    cells: Counter[Kind] = Counter()
    different: Counter[Kind] = Counter()
    for text, count in seen.items():
        kind = _kind_of(text, date_format)
        cells[kind] += count
        different[kind] += 1
    if 2 * cells[Kind.CATEGORY] > cells.total() and 2 * different[Kind.CATEGORY] >= len(seen):
        return Kind.CATEGORY
    return max((Kind.NUMBER, Kind.TIME, Kind.DURATION), key=cells.__getitem__)


def _kind_of(text: str, date_format: str | None) -> Kind:
    moment = formatted(text, date_format) if date_format else None
    # strptime takes 201411 for %Y%m%d, so digits alone must match to the letter.
    if date_format and moment and (not text.isdigit() or moment.strftime(date_format) == text):
        return Kind.TIME
    if looks_like_time(text):
        return Kind.TIME
    if looks_numeric(text):
        return Kind.NUMBER
    return Kind.DURATION if looks_like_duration(text) else Kind.CATEGORY
