"""From cells to typed columns. Arrow tries first; Python then parses each different cell once."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.design.numbers import NumberStyle

T = TypeVar("T")
# What people write for a missing value: a word, marks such as ***, or a code such as -999.
_PLACEHOLDER = re.compile(r"\D+|-?\d+")


class BadCell(Exception):
    def __init__(self, row: int, cell: str, problem: str) -> None:
        super().__init__(f"{cell[:80]!r} {problem}")
        self.row = row


def parse_distinct(
    cells: pa.Array, parse: Callable[[str], T], missing: MissingValues = DEFAULT_MISSING
) -> tuple[list[T | None], pa.Array]:
    """The value of each different cell, and each row's index into those."""
    encoded = cells.dictionary_encode()
    parsed: list[T | None] = []
    for text in map(str.strip, encoded.dictionary.to_pylist()):
        try:
            parsed.append(None if missing.is_value(text) else parse(text))
        except ValueError as error:
            problem = str(error)
            if _PLACEHOLDER.fullmatch(text):
                problem += " If it stands for a missing value, name it in `missing_values=`."
            raise BadCell(encoded.indices.to_pylist().index(len(parsed)), text, problem) from None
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


def to_numbers(cells: pa.Array, style: NumberStyle, missing: MissingValues, symbol: str = "") -> pa.Array:
    """`cells` are text, or floats that Arrow has read already. `symbol` is as in `NumberStyle.parse`."""
    numbers = cells if cells.type == pa.float64() else None
    if numbers is None and not symbol and style.decimal == "." and not style.doubts(b"."):
        numbers = cast_cells(cells, pa.float64(), missing=missing)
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
