"""A chunk's numeric columns in one buffer, laid out so that its first rows are the block."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import pyarrow as pa

from streamblr.design import buffers, values
from streamblr.design.columns import Column, Kind
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.linalg.arrays import Array, Mask, scratch


@lru_cache(maxsize=1)
def _ones(at_least: int) -> pa.Array:
    return buffers.from_numpy(np.ones(at_least))


class Numeric:
    """Row 0 is for the ones. Then comes a row for each dense feature and target, then any other input."""

    def __init__(self, design: Design, targets: bool) -> None:
        self.columns = design.columns if targets else design.inputs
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
        self.height = end
        self.labelled = [name for name in self.columns if name not in self.slots]
        self._zoned = design.zoned & self.columns.keys()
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

    def read(self, table: pa.Table, source: str) -> tuple[Array, dict[str, Mask]]:
        """The buffer, with zeros in the computed rows, and the null rows of each column that has any."""
        rows, nulls = table.num_rows, dict[str, Mask]()
        for name in self._zoned:
            if pa.types.is_timestamp(kind := table.schema.field(name).type) and kind.tz is None:
                raise DataError(f"{source}: column {name!r} {self.columns[name].lacks_zone()}")
        table = table.select(self._names)
        if self._names and table.column(0).num_chunks > 1 + rows // 2_000:
            table = table.combine_chunks()
        if self._names and (buffer := self._in_one_call(table)) is not None:
            return buffer, nulls
        buffer = scratch("block", self.height, rows)
        buffer[list(self.computed)] = 0.0
        for (name, slot), column in zip(self.slots.items(), table.columns, strict=True):
            start = 0
            for array in column.chunks:
                stop = start + len(array)
                try:
                    absent = values.fill(array, self.columns[name], buffer[slot, start:stop])
                except values.Unfit as error:
                    raise error.of(name, source) from None
                if absent is not None:
                    nulls.setdefault(name, np.zeros(rows, bool))[start:stop] = absent
                start = stop
        return buffer, nulls


@lru_cache(maxsize=8)
def numeric_of(design: Design, targets: bool) -> Numeric:
    return Numeric(design, targets)
