"""From a chunk of an Arrow table to a block of numbers, with its levels and groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from streamblr.core.arrays import LARGEST, UNUSABLE, Array, Indices, Mask, scratch, unusable
from streamblr.core.blocks import Block
from streamblr.core.gram import Indicators
from streamblr.errors import DataError
from streamblr.tables import arrays, values
from streamblr.tables.columns import Kind
from streamblr.tables.design import Design, Level, Levels, Term, in_order
from streamblr.tables.expressions import WALL, Factor


class Chunk(NamedTuple):
    """Columns under the model's names, where they came from, and how to name a row of them there."""

    table: pa.Table
    source: str
    locate: Callable[[int], str]

    def part(self, start: int, rows: int) -> Chunk:
        return Chunk(self.table.slice(start, rows), self.source, lambda row: self.locate(start + row))


@dataclass
class Encoded:
    """The usable rows of a chunk. The block lives in the thread's scratch memory, until its next chunk."""

    block: Block
    levels: Levels  # those that occur
    keys: list[str]  # the groups that occur
    groups: Indices | None
    kept: Indices | None  # the block's rows in the chunk, unless that is all of them
    skipped: int
    missing: Counter[str]


class _Labelled(NamedTuple):
    codes: Indices
    labels: list[Any]


def compacted(codes: Indices, size: int, labels_of: Callable[[Indices], list[Any]], order: Any = list) -> _Labelled:
    """Codes into the distinct labels that occur. Two codes may turn out to have one label."""
    if size > 4 * len(codes) + 1024:
        used, codes = np.unique(codes, return_inverse=True)
        slots, size = np.arange(len(used)), len(used)
    else:
        used = slots = np.flatnonzero(np.bincount(codes, minlength=size))
    found = labels_of(used)
    labels = order(dict.fromkeys(found))
    if labels == found and (len(slots) == 0 or slots[-1] == len(slots) - 1):
        return _Labelled(codes, labels)
    recode = np.zeros(size, np.intp)
    recode[slots] = list(map({label: i for i, label in enumerate(labels)}.__getitem__, found))
    return _Labelled(recode[codes], labels)


class _Encoder:
    def __init__(self, design: Design, chunk: Chunk, targets: bool, learning: bool) -> None:
        self.design, self.chunk, self.learning = design, chunk, learning
        self.rows = chunk.table.num_rows
        self.columns = design.columns if targets else design.inputs
        self.missing: dict[str, Mask] = {}
        self.kept: Indices | None = None
        self.numbers: dict[Any, Array] = {}
        self.labelled: dict[str, _Labelled] = {}
        # Each row of the block that holds a term or a target: a column as it is, or a product to compute.
        self.outputs = [(term.column, term.numeric, term.width or 1) for term in design.dense]
        self.outputs += [(target.column, (target,), 1) for target in design.targets if targets]

    def _refuse(self, name: str, row: int, problem: str) -> NoReturn:
        where = self.chunk.locate(row if self.kept is None else int(self.kept[row]))
        raise DataError(f"{self.chunk.source}, {where}: {name!r} {problem}")

    def _read(self) -> tuple[Array, dict[str, slice]]:
        """All numeric inputs in one buffer: the ones, then the block's columns, then whatever else is needed."""
        slots: dict[str, slice] = {}
        end, blank = 1, []
        for column, _, width in self.outputs:
            if column is None or column in slots:
                blank.append(end)
            else:
                slots[column] = slice(end, end + width)
            end += width
        for name, kind in self.columns.items():
            if kind.kind is not Kind.CATEGORY and name not in slots:
                slots[name] = slice(end, end := end + (kind.width or 1))
        buffer = scratch("block", end, self.rows)
        buffer[blank] = 0.0
        table = self.chunk.table
        if table.num_columns and table.column(0).num_chunks > 1 + self.rows // 2_000:
            table = table.select(list(slots)).combine_chunks()
        for name in self.columns:
            try:
                if name in slots:
                    self._read_numbers(name, table.column(name), buffer[slots[name]])
                else:
                    self._read_labels(name, self.chunk.table.column(name))
            except values.Unfit as error:
                raise DataError(f"{self.chunk.source}: column {name!r} {error}") from None
        if (bad := unusable(buffer[1:])) is not None:
            for name, slot in slots.items():
                if (rows := np.logical_or.reduce(bad[slot.start - 1 : slot.stop - 1])).any():
                    self._sort_out(name, rows, buffer[slot])
        return buffer, slots

    def _read_numbers(self, name: str, column: pa.ChunkedArray, out: Array) -> None:
        start = 0
        for array in column.chunks:
            stop = start + len(array)
            if (nulls := values.fill(array, self.columns[name], out[:, start:stop])) is not None:
                self.missing.setdefault(name, np.zeros(self.rows, bool))[start:stop] = nulls
            start = stop

    def _sort_out(self, name: str, bad: Mask, out: Array) -> None:
        """NaN is missing, like null. Infinity is an error."""
        rows = np.flatnonzero(bad & ~self.missing[name] if name in self.missing else bad)
        if len(endless := rows[(np.abs(out[:, rows]) > LARGEST).any(axis=0)]):
            value = out[np.nanargmax(np.abs(out[:, endless[0]])), endless[0]]
            self._refuse(name, endless[0], f"is {value:g}, infinite or too large. Correct it or make it null.")
        self.missing[name] = self.missing[name] | bad if name in self.missing else bad

    def _label(self, name: str, column: pa.ChunkedArray) -> _Labelled:
        coded = values.Coded(column)

        def labels_of(codes: Indices) -> list[str | None]:
            # An ID column is refused before its values become Python strings. Half might be in skipped rows.
            if self.learning and name != self.design.settings.by and len(codes) > 2 * limit:
                mine = [any(factor.name == name for factor in term.categorical) for term in self.design.sparse]
                self.design.require_room([range(len(codes) * own) for own in mine], self.chunk.source)
            return coded.labels(codes)

        limit = self.design.settings.max_coefficients
        return compacted(coded.codes, coded.size, labels_of)

    def _read_labels(self, name: str, column: pa.ChunkedArray) -> None:
        codes, labels = self.labelled[name] = self._label(name, column)
        if None in labels:
            self.missing[name] = codes == labels.index(None)

    def _computed(self, factors: tuple[Factor, ...]) -> Array:
        with np.errstate(all="ignore"):
            product: Array = reduce(np.multiply, (factor.evaluate(self.numbers) for factor in factors))
        if (bad := unusable(product)) is not None:
            row = int(bad.argmax())
            given = ", ".join(f"{name} = {self.numbers[name][row]:g}" for f in factors for name in f.inputs)
            name = ":".join(factor.name for factor in factors)
            self._refuse(name, row, f"is {UNUSABLE} at {given}. Correct the row or change the formula.")
        return product

    def _categories(self, factor: Factor) -> _Labelled:
        if factor.column in self.labelled:
            codes, labels = self.labelled[factor.column]
            return _Labelled(codes if self.kept is None else codes[self.kept], labels)
        if factor.column and self.columns[factor.column].kind is not Kind.NUMBER:
            column = self.chunk.table.column(factor.column)
            return self._label(factor.name, column if self.kept is None else column.take(arrays.from_numpy(self.kept)))
        return self._label(factor.name, pa.chunked_array([arrays.from_numpy(self._computed((factor,)))]))

    def _indicators(self, term: Term) -> tuple[Indicators, list[Level]]:
        codes: Indices | None = None
        levels: list[Level] = [()]
        for factor in term.categorical:
            own, labels = self._categories(factor)

            def cells(used: Indices, levels: list[Level] = levels, labels: list[str] = labels) -> list[Level]:
                return [(*levels[cell // len(labels)], labels[cell % len(labels)]) for cell in used.tolist()]

            combined = own if codes is None else codes * len(labels) + own
            codes, levels = compacted(combined, len(levels) * len(labels), cells, in_order)
        assert codes is not None
        multiplier = self._computed(term.numeric).copy() if term.numeric else None
        return Indicators(codes, len(levels), multiplier), levels

    def encode(self) -> Encoded:
        design, settings = self.design, self.design.settings
        buffer, slots = self._read()
        gone = reduce(np.logical_or, self.missing.values()) if self.missing else None
        skipped = 0 if gone is None else int(np.count_nonzero(gone))
        missing = Counter({name: int(np.count_nonzero(rows)) for name, rows in self.missing.items()})
        if settings.weight in slots and (idle := buffer[slots[settings.weight].start] <= 0).any():
            weights = buffer[slots[settings.weight].start]
            if (negative := (weights < 0) & (True if gone is None else ~gone)).any():
                self._refuse(settings.weight, int(negative.argmax()), "is negative. A weight must be 0 or more.")
            gone = idle if gone is None else gone | idle
        width = sum(size for _, _, size in self.outputs)
        block = Block(buffer[: 1 + width])
        if gone is not None:
            plain = len(buffer) == 1 + width == 1 + sum(slot.stop - slot.start for slot in slots.values())
            special = design.sparse or settings.weight or settings.by or settings.forgetting
            if self.learning and plain and not special and 3 * skipped < self.rows:
                block.dropped = np.flatnonzero(gone)  # cheaper than moving all the other rows
            else:
                self.kept = np.flatnonzero(~gone)
                buffer = np.take(buffer, self.kept, 1, scratch("kept", len(buffer), len(self.kept)), "clip")
                block.values = buffer[: 1 + width]
        if not len(block):
            return Encoded(block, design.no_levels(), [], None, self.kept, skipped, missing)

        self.numbers = {name: buffer[slot.start] for name, slot in slots.items()}
        for name in design.clocks & slots.keys():
            self.numbers[name, WALL] = values.wall_clock(self.numbers[name], self.columns[name].zone)
        row = 1
        for column, factors, size in self.outputs:
            if column is None or slots[column].start != row:
                buffer[row] = self._computed(factors)
            row += size
        # Copies, since either may also be a feature, which is shifted in place.
        block.weights, block.times = (
            self.numbers[name].copy() if name in slots else None for name in (settings.weight, settings.time)
        )
        levels = []
        for term in design.sparse:
            indicators, own = self._indicators(term)
            block.sparse.append(indicators)
            levels.append(own)
        if levels:
            if self.learning:
                design.require_room(levels, self.chunk.source)
            block.order = design.order(levels, width - design.dense_width)
        groups, keys = None, [""]
        if settings.by is not None:
            groups, keys = self._categories(Factor(settings.by))
            if self.kept is not None:
                groups, keys = compacted(groups, len(keys), lambda used: [keys[i] for i in used.tolist()])
        return Encoded(block, levels, keys, groups, self.kept, skipped, missing)


def encode(design: Design, chunk: Chunk, *, targets: bool = True, learning: bool = False) -> Encoded:
    """Rows with a missing value are left out and counted. Without `targets`, only the features are read.

    For `learning`, the limit on coefficients holds, and the block may mark rows as dropped instead.
    """
    return _Encoder(design, chunk, targets, learning).encode()
