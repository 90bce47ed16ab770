"""From cells to typed columns. Arrow tries first; Python then parses each different cell once."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.columns import Unclear
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.design.numbers import NumberStyle

T = TypeVar("T")
# What people write for a missing value: a word, marks such as ***, or a code such as -999.
_PLACEHOLDER = re.compile(r"\D+|-?\d+")


class BadCell(Exception):
    """`problems` says what is wrong in each row that has been found at fault. The message is the first row's."""

    def __init__(self, problems: dict[int, str]) -> None:
        super().__init__(problems[min(problems)])
        self.problems = problems


class UnclearCell(BadCell):
    """See `Unclear`."""


def quoted(cell: str, problem: str) -> str:
    return f"{cell[:80]!r} {problem}"


def parse_distinct(
    cells: pa.Array, parse: Callable[[str], T], missing: MissingValues = DEFAULT_MISSING
) -> tuple[list[T | None], pa.Array]:
    """The value of each different cell, and each row's index into those."""
    encoded = cells.dictionary_encode()
    parsed: list[T | None] = []
    problems: dict[int, str] = {}
    for text in map(str.strip, encoded.dictionary.to_pylist()):
        try:
            parsed.append(None if missing.is_value(text) else parse(text))
        except Unclear as error:
            if not problems:
                raise UnclearCell({encoded.indices.to_pylist().index(len(parsed)): quoted(text, str(error))}) from None
            break
        except ValueError as error:
            problems[len(parsed)] = quoted(text, str(error))
            if _PLACEHOLDER.fullmatch(text):
                problems[len(parsed)] += " If it stands for a missing value, name it in `missing_values=`."
            parsed.append(None)
    if problems:
        raise BadCell({row: problems[code] for row, code in enumerate(encoded.indices.to_pylist()) if code in problems})
    return parsed, encoded.indices


def cast_cells(cells: pa.Array, *types: pa.DataType, missing: MissingValues = DEFAULT_MISSING) -> pa.Array | None:
    import pyarrow.compute as pc

    cells = pc.utf8_trim_whitespace(cells)
    absent = pc.is_in(cells, value_set=buffers.strings(missing.spellings))
    cells = pc.if_else(absent, pa.nulls(len(cells), cells.type), cells)
    for kind in types:
        with suppress(pa.ArrowInvalid):
            # A cast that fails is slow, since it words an error for every cell.
            cells[:16].cast(kind)
            return cells.cast(kind)
    return None


def parsed_floats(cells: pa.Array, parse: Callable[[str], float], missing: MissingValues) -> pa.Array:
    parsed, rows = parse_distinct(cells, parse, missing)
    return buffers.numbers(parsed, pa.float64()).take(rows)


def _require_numbers(cells: pa.Array, style: NumberStyle, missing: MissingValues) -> None:
    """Finds a few bad cells without parsing all the plain numbers around them in Python."""
    import pyarrow.compute as pc

    others = pc.indices_nonzero(pc.invert(pc.match_substring_regex(cells, r"^-?\d+(\.\d*)?([eE][-+]?\d+)?$")))
    if 4 * len(others) < len(cells):
        try:
            parse_distinct(cells.take(others), style.parse, missing)
        except BadCell as bad:
            rows = others.to_pylist()
            raise type(bad)({rows[place]: problem for place, problem in bad.problems.items()}) from None


def to_numbers(cells: pa.Array, style: NumberStyle, missing: MissingValues, symbol: str = "") -> pa.Array:
    """`cells` are text, or floats that Arrow has read already. `symbol` is as in `NumberStyle.parse`."""
    numbers = cells if cells.type == pa.float64() else None
    if numbers is None and not symbol and style.decimal == "." and not style.doubts(b"."):
        numbers = cast_cells(cells, pa.float64(), missing=missing)
        if numbers is None:
            _require_numbers(cells, style, missing)
    if numbers is None:
        numbers = parsed_floats(cells, partial(style.parse, symbol=symbol), missing)
    return without_codes(buffers.nan_to_null(numbers), missing)


def without_codes(numbers: pa.Array, missing: MissingValues) -> pa.Array:
    """Floats with null in place of codes such as -999."""
    if not missing.numbers:
        return numbers
    import pyarrow.compute as pc

    is_code = pc.is_in(numbers, value_set=buffers.numbers(missing.numbers, pa.float64()))
    return pc.if_else(is_code, pa.nulls(len(numbers), numbers.type), numbers)


def to_levels(cells: pa.Array, missing: MissingValues = DEFAULT_MISSING) -> pa.Array:
    encoded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    written = encoded.dictionary.to_pylist()
    levels = [None if missing.is_level(cell) else cell.strip() for cell in written]
    return encoded if levels == written else buffers.strings(levels).take(encoded.indices).dictionary_encode()
