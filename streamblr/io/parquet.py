"""Parquet, in runs of row groups that the footer alone decides."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamblr.design import buffers
from streamblr.design.columns import Column, Kind
from streamblr.io.files import File
from streamblr.io.row_groups import RowGroupFilter
from streamblr.io.skipping import highest_in_folders
from streamblr.io.table import Cursor, Locate, Selection, TypedTable, Unit, Wanted, held, rows_from
from streamblr.io.unreadable import NotData

CHECKPOINT_KEY = b"streamblr.format"
_TEXTS = (pa.string(), pa.large_string(), pa.binary())
_UNIT_ROWS = 400_000
_UNIT_BYTES = 48 << 20
# A row group can only be decoded from its start, by one thread. Past this size, other threads take its chunks.
_GIANT_ROWS = 4_000_000


def _open(file: File, metadata: Any = None, dictionaries: list[str] | None = None, cells: int = 0) -> pq.ParquetReader:
    """With these settings memory stays flat in a row group of any size, and a damaged page is noticed."""
    reader = pq.ParquetReader(buffers.pool_for(8 * cells))
    reader.open(
        file.open(),
        metadata=metadata,
        read_dictionary=dictionaries,
        pre_buffer=False,
        buffer_size=0 if file.held else 4 << 20 if file.remote else 1 << 14,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside 1678 to 2262
    )
    return reader


@lru_cache(maxsize=4)
def _footer(file: File) -> Any:
    return _open(file).metadata


def _batch_rows(count: int, about: int) -> int:
    """The size that splits `count` rows evenly into batches of `about` so many."""
    return max(-(-count // max(math.ceil(count / about - 0.05), 1)), 1)


@dataclass(frozen=True)
class _RowGroups:
    file: File
    metadata: Any
    groups: range
    first_row: int
    batch_rows: int
    columns: list[int]
    dictionaries: list[str]
    reader: pq.ParquetReader | None  # if one is open that nothing else will use

    def __reduce__(self) -> tuple[Any, ...]:
        """Another machine reads the footer for itself: it can be far larger than the unit's summary."""
        return _RowGroups, tuple(vars(replace(self, metadata=None, reader=None)).values())

    def __call__(self, file: File | None) -> Iterator[tuple[pa.Table, Locate]]:
        metadata = _footer(self.file) if self.metadata is None else self.metadata
        cells = self.batch_rows * (1 + len(self.columns))  # as in the block, since a mix of pools is the slowest
        reader = self.reader or _open(file or self.file, metadata, self.dictionaries, cells)
        batches = reader.iter_batches(self.batch_rows, list(self.groups), self.columns, use_threads=False)
        end, promised = self.first_row, self.first_row + sum(metadata.row_group(i).num_rows for i in self.groups)
        del reader

        def following() -> tuple[pa.Table, Locate] | None:
            nonlocal end
            start, some = end, []
            # Dictionary columns cut a batch at every row group.
            while end - start < self.batch_rows and (batch := next(batches, None)) is not None:
                some.append(batch)
                end += batch.num_rows
            if end == promised:  # finishing the reader frees its pages, a megabyte or two for each column
                some += batches
                end = start + sum(batch.num_rows for batch in some)
            return (pa.Table.from_batches(some), rows_from(start)) if some else None

        yield from iter(following, None)
        if end != promised:
            raise OSError("its pages hold fewer rows than its footer promises")


@dataclass(frozen=True)
class _InTurn:
    """The runs of a unit's row groups that lie between those that a filter rules out."""

    runs: list[_RowGroups]

    def __call__(self, file: File | None) -> Iterator[tuple[pa.Table, Locate]]:
        for run in self.runs:
            yield from run(file)


class Parquet(TypedTable):
    def __init__(self, file: File, name: str | None = None) -> None:
        self._reader = reader = _open(file)
        self._file, self._footer = file, reader.metadata
        super().__init__(name or file.path, reader.schema_arrow, file.partition)
        self.rows = self._footer.num_rows
        groups = range(self._footer.num_row_groups if self.rows > _GIANT_ROWS else 0)
        self.random_access = all(self._footer.row_group(i).num_rows <= _GIANT_ROWS for i in groups)
        if CHECKPOINT_KEY in self._metadata:
            raise NotData(f"{self.name} is a streamblr checkpoint, not data.")

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        """Writers pick any type for a column without a value, so that type says nothing."""
        footer = self._footer
        groups = [footer.row_group(i) for i in range(footer.num_row_groups)]
        leaves = {footer.schema.column(i).path: i for i in range(footer.num_columns)}

        def is_empty(leaf: int) -> bool:
            counts = ((group.column(leaf).statistics, group.num_rows) for group in groups)
            return all(found and found.has_null_count and found.null_count == rows for found, rows in counts)

        described = super()._describe(names).items()
        return {name: None if name in leaves and is_empty(leaves[name]) else column for name, column in described}

    def _first_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        leaves = [leaf for leaf, path in enumerate(self._reader.column_paths) if path[0] in names]
        for group in range(self._footer.num_row_groups):
            yield from _open(self._file, self._footer).iter_batches(1024, [group], leaves, use_threads=False)

    def _start(self, group: int) -> int:
        if group == self._footer.num_row_groups or not self._footer.num_columns:
            return self._file.size
        column = self._footer.row_group(group).column(0)
        return int(min(column.dictionary_page_offset or column.data_page_offset, column.data_page_offset))

    def _ruling_out(self, selection: Selection, leaves: Mapping[str, list[int]]) -> Callable[[Any], bool] | None:
        if (where := selection.where) is None:
            return None
        stored = {
            name: (leaves[own][0], self.schema.field(own).type)
            for name, own in selection.stored.items()
            if name in where.columns and not pa.types.is_nested(self.schema.field(own).type)
        }
        folders, missing_values = tuple(self._partition.items()), selection.missing_values
        elsewhere = {
            test: highest_in_folders(test, folders, missing_values, self.date_format) for test in where.condition.tests
        }
        return RowGroupFilter(where, stored, elsewhere, missing_values).rules_out

    def _narrowed(self, unit: Unit, read: _RowGroups, rules_out: Callable[[Any], bool], rows: int) -> Unit:
        """The unit keeps its place in the file, so that a run resumes and hashes as it would without a filter."""
        runs, first_row, kept = [], read.first_row, 0
        for is_ruled_out, run in groupby(read.groups, lambda i: rules_out(self._footer.row_group(i))):
            groups = list(run)
            count = sum(self._footer.row_group(i).num_rows for i in groups)
            if not is_ruled_out:
                own = range(groups[0], groups[-1] + 1)
                runs.append(replace(read, groups=own, first_row=first_row, batch_rows=_batch_rows(count, rows)))
                kept += count
            first_row += count
        return replace(unit, read=_InTurn(runs), rows=kept, ruled_out=unit.rows - kept)

    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]:
        footer, leaves = self._footer, defaultdict(list)
        for leaf, path in enumerate(self._reader.column_paths):
            leaves[path[0]].append(leaf)
        columns = [leaf for name in wanted or self.names[:1] for leaf in leaves[name]]
        levels = [name for name, column in wanted.items() if column and column.kind is Kind.CATEGORY]
        dictionaries = [name for name in levels if self.schema.field(name).type in _TEXTS]
        first, first_row, done = cursor or (0, 0, 0)
        count = size = 0
        rules_out = self._ruling_out(selection, leaves)
        # A file in memory is read by one thread, and opening it again would cost as much as decoding it.
        reader = self._reader if self._file.held and not dictionaries else None
        for end in range(first + 1, footer.num_row_groups + 1):
            group = footer.row_group(end - 1)
            count, size = count + group.num_rows, size + group.total_byte_size
            if (count >= rows and (count >= _UNIT_ROWS or size >= _UNIT_BYTES)) or end == footer.num_row_groups:
                batch_rows = _batch_rows(count, rows)
                read = _RowGroups(
                    self._file, footer, range(first, end), first_row, batch_rows, columns, dictionaries, reader
                )
                unit = Unit(
                    selection, read, (end, first_row + count, 0), (self._start(first), self._start(end)), rows=count
                )
                if rules_out is not None:
                    unit = self._narrowed(unit, read, rules_out, rows)
                is_giant = group.num_rows > _GIANT_ROWS and unit.rows > 0
                yield from _by_chunk(unit, first, first_row, done) if is_giant else [unit]
                first, first_row, count, size, done = end, first_row + count, 0, 0, 0


def _by_chunk(unit: Unit, first: int, first_row: int, done: int) -> Iterator[Unit]:
    """A unit for each chunk after the first `done` rows, which are decoded again and dropped."""
    (start, stop), rows = unit.span, 0
    for table, locate, *_ in unit.read(None):
        rows += table.num_rows
        if rows > done:
            cursor, ruled_out = (unit.cursor, unit.ruled_out) if rows == unit.rows else ((first, first_row, rows), 0)
            span = 0, start + (stop - start) * rows // unit.rows
            yield Unit(unit.selection, held(table, locate), cursor, span, ruled_out=ruled_out)
