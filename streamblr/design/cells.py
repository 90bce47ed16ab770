"""From cells to typed columns. Arrow tries first; Python then parses each different cell once."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.missing import DEFAULT_MISSING, MissingValues
from streamblr.design.numbers import NumberStyle

T = TypeVar("T")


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
            raise BadCell(encoded.indices.to_pylist().index(len(parsed)), text, str(error)) from None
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


def to_numbers(cells: pa.Array, style: NumberStyle, missing: MissingValues) -> pa.Array:
    if cells.type == pa.float64():
        return buffers.nan_to_null(cells)
    plain = style.decimal == "." and not style.doubts(b".")
    if plain and (cast := cast_cells(cells, pa.float64(), missing=missing)) is not None:
        return buffers.nan_to_null(cast)
    return parsed_floats(cells, style.parse, missing)


def to_levels(cells: pa.Array, missing: MissingValues = DEFAULT_MISSING) -> pa.Array:
    encoded = cells if pa.types.is_dictionary(cells.type) else cells.dictionary_encode()
    written = encoded.dictionary.to_pylist()
    levels = [None if missing.is_level(cell) else cell.strip() for cell in written]
    return encoded if levels == written else buffers.strings(levels).take(encoded.indices).dictionary_encode()


def to_vectors(cells: pa.Array, width: int) -> pa.Array:
    from streamblr.io.text.jsonl import vector

    if pa.types.is_list(cells.type):
        with suppress(pa.ArrowInvalid):
            return cells.cast(pa.list_(pa.float64(), width))
        cells = buffers.strings([None if row is None else json.dumps(row) for row in cells.to_pylist()])

    def parse(text: str) -> list[float | None]:
        if (found := vector(text)) is None or len(found) != width:
            raise ValueError(f"is not an array of {width} numbers, as earlier rows are. Correct it.")
        return found

    parsed, rows = parse_distinct(cells, parse)
    return buffers.vectors(parsed, width).take(rows)
