"""The rows of a chunk that pass a filter. Only the filter's own columns are looked at."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from streamblr.design import values
from streamblr.design.columns import Kind, Unfit
from streamblr.design.comparisons import TEXT, WALL, Texts, WithNumbersOfTexts
from streamblr.design.conditions import FALSE, TRUE, UNDECIDED, Test
from streamblr.design.filters import Filter
from streamblr.design.numeric import Chunk, blank_codes, read_column, without_views
from streamblr.design.settings import stated_missing
from streamblr.errors import DataError
from streamblr.linalg.arrays import Indices, Mask


class Passed(NamedTuple):
    chunk: Chunk
    kept: Indices | None  # its rows in the whole chunk, unless that is all of them
    filtered: int
    undecided: int  # for want of a value
    missing: dict[str, int]  # of those, how many lack each column


def texts_of(chunk: Chunk, name: str, missing_values: tuple[str, ...] | None) -> Texts:
    try:
        coded = values.Coded(chunk.table.column(name))
        is_used = np.bincount(coded.codes, minlength=coded.size) > 0
        labels = coded.labels(np.flatnonzero(is_used))
    except Unfit as error:
        raise error.of(name, chunk.source) from None
    if missing_values is not None:
        missing = stated_missing(missing_values)
        labels = [None if text is None or values.is_missing_level(text, missing) else text for text in labels]
    return Texts(name, coded.codes if is_used[:-1].all() else (is_used.cumsum() - 1)[coded.codes], labels)


def _read(where: Filter, chunk: Chunk) -> tuple[dict[Any, Any], dict[str, Mask]]:
    """The values, and the rows that lack each column that any row lacks."""
    missing_values = where.missing_values if chunk.missing_values is None else chunk.missing_values
    missing, found, lacking = stated_missing(missing_values), WithNumbersOfTexts(), dict[str, Mask]()
    for name, column in where.columns.items():
        if column.kind is Kind.CATEGORY:
            texts = found[name, TEXT] = texts_of(chunk, name, missing_values)
            lacking |= {name: texts.missing()} if None in texts.labels else {}
            continue
        stored, numbers = chunk.table.column(name), np.empty((1, chunk.table.num_rows))
        if name in where.clocks:
            found[name, WALL] = np.empty(len(stored))
        nulls = read_column(chunk, name, stored, column, missing, numbers, found.get((name, WALL)))
        if column.kind is Kind.NUMBER:
            blank_codes(numbers, stored.type, missing.numbers)
        if (absent := np.isnan(numbers[0]) if nulls is None else np.isnan(numbers[0]) | nulls).any():
            lacking[name] = absent
        # Constants then round as the column did, so that x <= 0.1 holds for a float32 0.1.
        found[name] = numbers[0].astype(np.float32) if values.stored_type(stored.type) == pa.float32() else numbers[0]
    return found, lacking


def _rows(chunk: Chunk, passes: Mask, kept: Indices) -> Chunk:
    table, bits = without_views(chunk.table), pa.py_buffer(np.packbits(passes, bitorder="little"))
    mask = pa.Array.from_buffers(pa.bool_(), len(passes), [None, bits])
    return chunk._replace(
        table=table.filter(mask),
        locate=lambda row: chunk.locate(int(kept[row])),
        written={name: text.filter(mask) for name, text in chunk.written.items()},
    )


def passing(where: Filter, whole: Chunk) -> Passed:
    chunk, rows = whole._replace(ruled_out=0, is_filtered=True), whole.table.num_rows
    if not rows:
        return Passed(chunk, None, whole.ruled_out, 0, {})
    found, lacking = _read(where, chunk)

    def truth_of(test: Test) -> Any:
        truth = np.multiply(test.holds(found), TRUE, out=np.empty(rows, np.int8), dtype=np.int8)
        for name in lacking.keys() & test.inputs:
            truth[lacking[name]] = test.if_missing
        return truth

    try:
        with np.errstate(over="ignore"):
            truth = where.condition.truth(truth_of)
    except DataError as error:
        raise DataError(f"{chunk.source}: {error}") from None
    if (passes := truth == TRUE).all():
        return Passed(chunk, None, 0, 0, {})
    kept, filtered, undecided = np.flatnonzero(passes), int(np.count_nonzero(truth == FALSE)), truth == UNDECIDED
    missing = {name: count for name, own in lacking.items() if (count := int(np.count_nonzero(own & undecided)))}
    return Passed(_rows(chunk, passes, kept), kept, filtered, rows - len(kept) - filtered, missing)
