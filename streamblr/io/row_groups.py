"""Parquet row groups that a filter rules out by their statistics. In any doubt, a group is read.

A group is ruled out only if every row in it is known to fail, so one in which a null leaves a row undecided is read.
Statistics say nothing of NaN. It cannot pass a comparison, and in a group that is ruled out it counts as filtered.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import types

from streamblr.design.columns import Column, Kind
from streamblr.design.comparisons import ORDERS, Comparison, Literal
from streamblr.design.conditions import FALSE, TRUE, Test
from streamblr.design.events import truth_of
from streamblr.design.filters import Filter
from streamblr.design.kinds import STRINGS
from streamblr.design.labels import is_value
from streamblr.design.settings import stated_missing
from streamblr.design.values import stored_type
from streamblr.errors import DataError

_PER_SECOND = {"milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_DAY = 86_400
# The start of a level that all its spellings share. Other characters than K, ; and ` have them as their normal form.
_SURE_START = re.compile(r"[ -:<-JL-_a-~]*")


class _Range(NamedTuple):
    """Bounds on the values that are present, as the filter reads them. Text is of the kind CATEGORY."""

    kind: Kind
    low: Any
    high: Any


def _range_of_text(low: bytes, high: bytes) -> _Range | None:
    """Outside printable ASCII, a value between the two may start with white space or change in its normal form."""
    if low == high or b"!" <= low[:1] <= high[:1] <= b"~":
        with suppress(UnicodeDecodeError):  # a writer may cut a bound short
            return _Range(Kind.CATEGORY, low.decode(), high.decode())
    return None


def _range(statistics: Any, stored: pa.DataType) -> _Range | None:
    """From the raw values, since pyarrow's own conversion of times imports pandas."""
    if not statistics.has_min_max:
        return None
    raw = statistics.min_raw, statistics.max_raw
    if stored in STRINGS:
        return _range_of_text(*raw)
    if types.is_unsigned_integer(stored):
        return _Range(Kind.NUMBER, *(end % 2**stored.bit_width for end in raw))
    if types.is_integer(stored) or types.is_boolean(stored) or types.is_float64(stored):
        return _Range(Kind.NUMBER, *raw)
    if types.is_float32(stored):
        return _Range(Kind.NUMBER, *map(np.float32, raw))
    if types.is_decimal(stored) and stored.scale >= 0:
        whole = (end if isinstance(end, int) else int.from_bytes(end, signed=True) for end in raw)
        return _Range(Kind.NUMBER, *(end / 10**stored.scale for end in whole))
    logical = json.loads(statistics.logical_type.to_json())
    if logical["Type"] == "Date":
        return _Range(Kind.TIME, *(float(end * _DAY) for end in raw))
    if logical["Type"] == "Timestamp" and (unit := _PER_SECOND.get(logical["timeUnit"])):
        return _Range(Kind.TIME, *(end // unit + end % unit / unit for end in raw))
    return None


def _may_be_level(literal: Literal, low: str, high: str) -> bool:
    """A number has spellings all over the alphabet: 1, 01, +1 and true."""
    found = None if is_value(literal.level) else _SURE_START.match(literal.level)
    start = found[0] if found else ""
    return low[: len(start)] <= start <= high


def _may_hold(comparison: Comparison, bounds: _Range, column: Column, stored: pa.DataType) -> bool:
    if comparison.relation == "not in":
        return True
    if bounds.kind is Kind.CATEGORY:
        if column.kind is not Kind.CATEGORY or comparison.relation in ORDERS:
            return True
        return any(_may_be_level(literal, bounds.low, bounds.high) for literal in comparison.literals)
    if column.kind is not bounds.kind and not (column.kind is Kind.CATEGORY and types.is_integer(stored)):
        return True
    is_zoned = types.is_timestamp(stored) and not {stored.tz, column.zone} <= {None, "UTC"}
    low, high = (float(end) if isinstance(end, int) else end for end in bounds[1:])

    def may_hold(literal: Literal) -> bool:
        if literal.kind is not bounds.kind:
            return comparison.relation in ORDERS
        slack = _DAY if literal.on_wall and is_zoned else 0  # no clock is a day away from UTC
        if comparison.relation in ORDERS:
            return any(ORDERS[comparison.relation](end, literal.number) for end in (low - slack, high + slack))
        return bool(low - slack <= literal.number <= high + slack)

    with np.errstate(over="ignore"):
        return any(map(may_hold, comparison.literals))


class RowGroupFilter:
    """For one file. `stored` has the leaf and the type of each of the filter's columns that the file itself holds.

    `elsewhere` is the highest truth of each test as far as the file's folders show it.
    """

    def __init__(
        self,
        where: Filter,
        stored: Mapping[str, tuple[int, pa.DataType]],
        elsewhere: Mapping[Test, int],
        missing_values: tuple[str, ...] | None,
    ) -> None:
        self._where, self._stored, self._elsewhere = where, stored, elsewhere
        self._missing_values = where.missing_values if missing_values is None else missing_values

    def rules_out(self, group: Any) -> bool:
        return bool(self._where.condition.truth(lambda test: self._highest(test, group)) == FALSE)

    def _highest(self, test: Test, group: Any) -> int:
        if len(test.inputs) != 1 or test.inputs[0] not in self._stored:
            return self._elsewhere[test]
        leaf, stored = self._stored[test.inputs[0]]
        statistics, stored = group.column(leaf).statistics, stored_type(stored)
        if statistics is None or not statistics.has_null_count:
            return TRUE
        if statistics.null_count == group.num_rows:
            return test.if_missing
        if (bounds := _range(statistics, stored)) is None or not bounds.low <= bounds.high:
            return TRUE
        highest = self._of_values(test, bounds, stored)
        has_hidden_nan = test.tests_absence and types.is_floating(stored)
        may_lack = statistics.null_count or has_hidden_nan or self._may_hold_codes(bounds, test.inputs[0])
        return max(highest, test.if_missing) if may_lack else highest

    def _of_values(self, test: Test, bounds: _Range, stored: pa.DataType) -> int:
        (name,), columns = test.inputs, self._where.columns
        if bounds.low == bounds.high and isinstance(bounds.low, int | str):
            try:
                return truth_of(test, {name: bounds.low}, columns, self._missing_values)
            except DataError:
                return TRUE
        if test.comparison is not None:
            return TRUE if _may_hold(test.comparison, bounds, columns[name], stored) else FALSE
        is_parsed = bounds.kind is Kind.CATEGORY and columns[name].kind is not Kind.CATEGORY  # and may be 'nan'
        return FALSE if test.tests_absence and not test.negated and not is_parsed else TRUE

    def _may_hold_codes(self, bounds: _Range, name: str) -> bool:
        if self._missing_values is None:
            return False
        if bounds.kind is Kind.TIME:
            return self._where.columns[name].kind is Kind.CATEGORY
        if isinstance(bounds.low, str | bool):
            return True
        with np.errstate(over="ignore"):
            return any(bounds.low <= code <= bounds.high for code in stated_missing(self._missing_values).numbers)
