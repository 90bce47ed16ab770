"""A chunk's numeric columns in one buffer, laid out so that its first rows are the block."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamblr.design import buffers, times, values
from streamblr.design.bad_rows import NO_BAD_ROWS, BadChunkError, BadRows
from streamblr.design.cells import BadCell, UnclearCell
from streamblr.design.columns import Column, Kind, Unfit
from streamblr.design.kinds import STRINGS
from streamblr.design.missing import MissingValues
from streamblr.design.row_digest import Digester
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.linalg.arrays import Array, Indices, Mask, scratch


@lru_cache(maxsize=1)
def _ones(at_least: int) -> pa.Array:
    return buffers.from_numpy(np.ones(at_least))


class Chunk(NamedTuple):
    """Columns under the model's names, where they came from, and how to name a row of them there."""

    table: pa.Table
    source: str
    locate: Callable[[int], str]
    written: Mapping[str, pa.ChunkedArray] = {}  # the text of any times that came with offsets
    missing_values: tuple[str, ...] | None = None  # where a run overrides the model's
    ruled_out: int = 0  # in a chunk without rows, those that a filter did not need to read
    is_filtered: bool = False  # whether a filter has been applied, in place of the model's
    skips_bad_rows: bool = False
    bad: BadRows = NO_BAD_ROWS  # lines of text that were left out of the table
    time_limit: float = math.inf  # from which a row's time makes it bad

    def refusal(self, name: str, problems: Mapping[int, str]) -> BadChunkError:
        """For some cells of a column."""
        return BadChunkError.at(
            problems, lambda row: f"{self.source}, {self.locate(row)}, column {name!r}: {problems[row]}"
        )

    def unfit(self, name: str, errors: Mapping[int, Unfit]) -> BadChunkError:
        return BadChunkError.at(errors, lambda row: str(errors[row].of(name, f"{self.source}, {self.locate(row)}")))

    def part(self, start: int, rows: int) -> Chunk:
        return self._replace(
            table=self.table.slice(start, rows),
            locate=lambda row: self.locate(start + row),
            written={name: text.slice(start, rows) for name, text in self.written.items()},
            bad=NO_BAD_ROWS,
        )

    def taken(self, rows: Indices) -> Chunk:
        places = buffers.from_numpy(rows)
        return self._replace(
            table=without_views(self.table).take(places),
            locate=lambda row: self.locate(int(rows[row])),
            written={name: text.take(places) for name, text in self.written.items()},
            bad=NO_BAD_ROWS,
        )


def without_views(table: pa.Table) -> pa.Table:
    """Not every version of Arrow can pick rows from views."""
    plain = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
    for i, field in enumerate(table.schema):
        if field.type in plain:
            table = table.set_column(i, field.name, table.column(i).cast(plain[field.type]))
    return table


def blank_codes(out: Array, kind: pa.DataType, codes: tuple[float, ...]) -> None:
    """Turn codes such as -999.9 into NaN. A narrow float holds the code as rounded to its own precision."""
    stored = getattr(kind, "value_type", kind)
    dtype = f"f{stored.byte_width}" if pa.types.is_floating(stored) else "f8"
    with np.errstate(over="ignore"):
        for code in np.array(codes, dtype):
            out[out == float(code)] = np.nan


def _to_wall_clock(instants: Array, nulls: Mask | None, zone: str | None, own: str | pa.Array | None) -> None:
    if nulls is None:
        instants[:] = times.wall_clocks(instants, zone, own)
    elif len(present := np.flatnonzero(~nulls)):
        own = own.take(buffers.from_numpy(present)) if isinstance(own, pa.Array) else own
        instants[present] = times.wall_clocks(instants[present], zone, own)


def _fill(
    column: pa.ChunkedArray,
    written: pa.ChunkedArray | None,
    wanted: Column,
    missing: MissingValues,
    out: Array,
    wall: Array | None,
) -> Mask | None:
    nulls, start = None, 0
    if values.stored_type(column.type) in STRINGS and not wanted.width:
        column = pa.chunked_array([values.from_text(values.as_strings(column), wanted.kind, missing)])
        if column.type == times.WITH_OFFSETS:
            column, written = column.flatten()
    for array in column.chunks:
        stop = start + len(array)
        if (absent := values.fill(array, wanted, out[:, start:stop])) is not None:
            nulls = np.zeros(len(column), bool) if nulls is None else nulls
            nulls[start:stop] = absent
        start = stop
    if wall is not None:
        wall[:] = out[0]
        # A date is the same on every clock.
        if pa.types.is_timestamp(kind := values.stored_type(column.type)):
            _to_wall_clock(wall, nulls, wanted.zone, kind.tz if written is None else buffers.whole(written))
    return nulls


def read_column(
    chunk: Chunk,
    name: str,
    column: pa.ChunkedArray,
    wanted: Column,
    missing: MissingValues,
    out: Array,
    wall: Array | None,
) -> Mask | None:
    """Write a column's values into `out`, and its local times into any `wall`. Returns its null rows, if any."""
    try:
        return _fill(column, chunk.written.get(name), wanted, missing, out, wall)
    except Unfit as error:
        if rows := values.far_times(column):
            raise chunk.unfit(name, dict.fromkeys(rows, error)) from None
        raise error.of(name, chunk.source) from None
    except UnclearCell as cell:
        raise DataError(str(chunk.refusal(name, cell.problems))) from None
    except BadCell as cell:
        raise chunk.refusal(name, cell.problems) from None


class Numeric:
    """Row 0 is for the ones. Then comes a row for each dense feature and target, then any other input.

    Last comes a row for each time whose hour, weekday or month is used, as its local clock shows it.
    """

    def __init__(self, design: Design, targets: bool) -> None:
        self.columns = design.modelled if targets else design.inputs
        outputs = [(term.column, term.numeric, term.width or 1) for term in design.dense]
        outputs += [(target.column, (target,), 1) for target in design.targets if targets]
        self.slots: dict[str, slice] = {}
        self.computed = {}  # by row, the factors whose product goes there
        end = 1
        for column, factors, width in outputs:
            if column is None or column in self.slots:
                self.computed[end] = factors
            else:
                self.slots[column] = slice(end, end + width)
            end += width
        self.width = end - 1
        for name, kind in self.columns.items():
            if kind.kind is not Kind.CATEGORY and name not in self.slots:
                self.slots[name] = slice(end, end := end + (kind.width or 1))
        self.walls = {name: end + i for i, name in enumerate(name for name in self.slots if name in design.clocks)}
        self.height = end + len(self.walls)
        self.labelled = [name for name in self.columns if name not in self.slots]
        self.digester = Digester(self.slots)
        self._names = list(self.slots)
        self._plain = not self.computed and all(self.columns[name] == Column(Kind.NUMBER) for name in self.slots)

    def _in_one_call(self, table: pa.Table) -> Array | None:
        """Arrow converts integers and floats without nulls by itself, and lets go of the GIL only once."""
        if not self._plain or len(batches := table.to_batches()) != 1:
            return None
        rows = table.num_rows
        try:
            batch = batches[0].add_column(0, "", _ones(1 << max(rows.bit_length(), 17)).slice(0, rows))
            return np.asarray(batch.to_tensor(row_major=False, memory_pool=buffers.pool_for(8 * rows * self.height))).T
        except (pa.ArrowTypeError, pa.ArrowNotImplementedError):
            return None

    def read(self, chunk: Chunk, missing: MissingValues) -> tuple[Array, dict[str, Mask]]:
        """The buffer, with zeros in the computed rows, and the null rows of each column that has any.

        A number that stands for a missing value becomes NaN.
        """
        table, rows, nulls = chunk.table, chunk.table.num_rows, dict[str, Mask]()
        table = table.select(self._names)
        if self._names and table.column(0).num_chunks > 1 + rows // 2_000:
            table = table.combine_chunks()
        if not self._names or (buffer := self._in_one_call(table)) is None:
            buffer = scratch("block", self.height, rows)
            buffer[list(self.computed)] = 0.0
            for name, column in zip(self.slots, table.columns, strict=True):
                out, wall = buffer[self.slots[name]], buffer[self.walls[name]] if name in self.walls else None
                if (absent := read_column(chunk, name, column, self.columns[name], missing, out, wall)) is not None:
                    nulls[name] = absent
        if missing.numbers:
            for (name, slot), kind in zip(self.slots.items(), table.schema.types, strict=True):
                if self.columns[name].kind is Kind.NUMBER:
                    blank_codes(buffer[slot], kind, missing.numbers)
        return buffer, nulls


@lru_cache(maxsize=8)
def numeric_of(design: Design, targets: bool) -> Numeric:
    return Numeric(design, targets)
