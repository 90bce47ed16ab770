"""What every format offers: named columns, in units that can be read independently."""

from __future__ import annotations

import json
import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice, starmap
from typing import Any

import pyarrow as pa

from streamblr.design import buffers, kinds, times, values
from streamblr.design.bad_rows import NO_BAD_ROWS, BadRows
from streamblr.design.cells import BadCell, to_levels, to_numbers
from streamblr.design.chunks import Chunk
from streamblr.design.columns import Column, Kind, Unfit, find_column, matches
from streamblr.design.filters import Filter
from streamblr.design.missing import MissingValues
from streamblr.design.numbers import split_symbol
from streamblr.design.settings import stated_missing
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.partitions import Partition
from streamblr.io.tail import Tail
from streamblr.io.unreadable import reading

# The columns to read under the model's names. None leaves one as it is stored.
Wanted = Mapping[str, Column | None]
Cursor = tuple[int, ...]
Locate = Callable[[int], str]
# Reads a unit's rows, from a copy of its file that may have their bytes in memory.
Read = Callable[[File | None], Iterator[tuple[pa.Table, Locate] | tuple[pa.Table, Locate, BadRows]]]

# A column of strings is judged by this many values, which are looked for in this many rows.
_FIRST_VALUES, _FIRST_ROWS = 100, 100_000


def rows_from(first: int) -> Locate:
    return lambda row: f"row {first + row + 1:,}"


def held(table: pa.Table, locate: Locate) -> Read:
    """For rows that are in memory already."""
    return lambda _: iter([(table, locate)])


@dataclass(frozen=True)
class Selection:
    """How a file's own columns and its partition values become the columns that were asked for."""

    source: str
    stored: dict[str, str]
    constants: dict[str, pa.Array]
    times: list[str]
    categoricals: list[str]  # those that pandas wrote as categories, which Parquet stores as plain numbers
    missing_values: tuple[str, ...] | None
    where: Filter | None = None  # a format may leave out rows that fail it
    skip_bad_rows: bool = False
    time_limit: float = math.inf

    def chunk(self, table: pa.Table, locate: Locate, bad: BadRows = NO_BAD_ROWS) -> Chunk:
        names = list(self.stored)
        if table.schema.names != names:
            table = table.select(list(self.stored.values())).rename_columns(names) if names else table.select([])
        for name, value in self.constants.items():
            table = table.append_column(name, buffers.repeated(value, table.num_rows))
        written = {}
        for name in self.times:
            if (column := table.column(name)).type == times.WITH_OFFSETS:
                instants, written[name] = column.flatten()
                table = table.set_column(table.schema.get_field_index(name), name, instants)
        for name in self.categoricals:
            table = table.set_column(table.schema.get_field_index(name), name, table.column(name).dictionary_encode())
        chunk = Chunk(table, self.source, locate, written, self.missing_values)
        return chunk._replace(skips_bad_rows=self.skip_bad_rows, bad=bad, time_limit=self.time_limit)


@dataclass(frozen=True)
class Unit:
    """Rows whose summary is a pure function of the file and the model, whoever reads them and whenever."""

    selection: Selection
    read: Read
    cursor: Cursor  # where the next unit starts
    span: tuple[int, int] = (0, 0)  # its bytes in the file, as far as that is known
    tail: Tail = Tail.NONE  # for a last line with no line end: CUT, or COUNTED if it is whole
    rows: int = 0  # where that is known without reading them
    ruled_out: int = 0  # further rows, which a filter does not need to read

    def chunks(self, file: File | None = None) -> Iterator[Chunk]:
        if self.ruled_out:
            nothing = pa.Table.from_batches([], pa.schema([]))
            yield Chunk(nothing, self.selection.source, rows_from(0), ruled_out=self.ruled_out)
        with reading(self.selection.source):
            chunks = starmap(self.selection.chunk, self.read(file))
            yield from filter(lambda chunk: chunk.table.num_rows or chunk.bad.total, chunks)


class Table(ABC):
    """An opened input. `names` are its own columns."""

    grows = False  # whether rows can be appended to a file of this format
    plain = False  # whether a cursor's offset is an offset in the file
    stop: int | None = None  # the offset at which text is taken to end
    text: tuple[str, int] | None = None  # the digest and the size of a packed text, once it has been read to its end
    rows = 0  # where that is known without reading them
    random_access = False  # whether a unit holds no rows, and can be sent to another machine
    missing_values: tuple[str, ...] | None = None
    date_format: str | None = None
    skip_bad_rows = False
    time_limit = math.inf  # from which a row's time makes it bad

    def __init__(
        self, name: str, names: list[str], partition: Partition, metadata: Mapping[bytes, bytes] | None
    ) -> None:
        self.name, self.names, self._metadata = name, names, metadata or {}
        self._counts = Counter(names)
        self._partition = {key: value for key, value in partition if not matches(key, names)}
        self._declared: dict[str, pa.DataType] = {}

    def declare(self, schema: pa.Schema) -> None:
        """The columns of the table that this file is part of. One that it lacks is null, or its partition's value."""
        self._declared = dict(zip(schema.names, schema.types, strict=True))
        self._partition = {key: None for key in schema.names if not matches(key, self.names)} | self._partition

    def _pandas_metadata(self, key: str) -> list[Any]:
        try:
            return list(json.loads(self._metadata.get(b"pandas", b"{}"))[key])
        except (KeyError, TypeError, ValueError):
            return []

    def _categoricals(self, names: Iterable[str]) -> list[str]:
        """Those of the named columns that are categories, whatever type they are stored as."""
        return []

    def features(self) -> list[str]:
        """The columns that are features by default: all but a pandas index."""
        index = self._pandas_metadata("index_columns")
        unnamed = re.compile(r"__index_level_\d+__|Unnamed: \d+")
        names = self._declared or [*self.names, *self._partition]
        return [name for name in names if name not in index and not unnamed.fullmatch(name)]

    def _own(self, name: str) -> str:
        if self._counts.get(name) == 1:
            return name
        available = self.names + list(self._partition)
        return available[find_column(name, available, self.name)]

    def describe(self, names: list[str], partitions: Sequence[Partition] = ()) -> dict[str, Column | None]:
        """What each column holds, or None where this input cannot tell. `partitions` are those of the whole run."""
        own = {name: self._own(name) for name in names}
        with reading(self.name):
            found = self._describe([name for name in own.values() if name not in self._partition])
        folders = {*self._partition.items(), *(folder for partition in partitions for folder in partition)}
        for key in self._partition.keys() & own.values():
            written = [value for other, value in folders if other == key and value is not None]
            found[key] = self._describe_constant(key, written)
        return {name: found[stored] for name, stored in own.items()}

    def _describe_constant(self, key: str, written: list[str]) -> Column | None:
        if key not in self._declared:
            return kinds.column_of_folders(key, written, MissingValues(self.missing_values), self.date_format)
        if self._declared[key] in kinds.STRINGS:
            return kinds.column_of_strings(written) if written else None
        try:
            return kinds.column_of_type(self._declared[key])
        except Unfit as error:
            raise error.of(key, self.name) from None

    def _constant(self, key: str, column: Column | None) -> pa.Array:
        cell, missing = buffers.strings([self._partition[key]]), MissingValues(self.missing_values)
        if key in self._declared:
            return pa.nulls(1, self._declared[key]) if cell.null_count else cell.cast(self._declared[key])
        if column is None:
            return cell
        if column.kind is Kind.CATEGORY:
            return to_levels(cell, missing).dictionary_decode()
        try:
            if column.kind is Kind.NUMBER:
                return to_numbers(cell, values.PLAIN_NUMBERS, missing, split_symbol(self._partition[key] or "")[1])
            return values.from_text(cell, column.kind, missing, self.date_format)
        except BadCell as error:
            raise DataError(
                f"{self.name} lies in the folder {key}={self._partition[key]}, and the model needs a {column.kind} "
                f"there: {error}"
            ) from None

    def units(self, wanted: Wanted, rows: int, cursor: Cursor = (), where: Filter | None = None) -> Iterator[Unit]:
        """From `cursor` on, in chunks of about `rows`. They may lack rows that fail `where`, and then count them."""
        selection, read = self.select(wanted, where)
        with reading(self.name):
            yield from self._units(selection, read, rows, cursor)

    def select(self, wanted: Wanted, where: Filter | None) -> tuple[Selection, Wanted]:
        """With the columns to read, under this input's own names."""
        own = {name: self._own(name) for name in wanted}
        stored = {name: key for name, key in own.items() if key not in self._partition}
        constants = {name: self._constant(key, wanted[name]) for name, key in own.items() if key in self._partition}
        read = {key: wanted[name] for name, key in stored.items()}
        moments = [name for name, column in wanted.items() if column and column.kind is Kind.TIME]
        coded = self._categoricals(key for key, column in read.items() if column and column.kind is Kind.CATEGORY)
        categoricals = [name for name, key in stored.items() if key in coded]
        policy = self.missing_values, where, self.skip_bad_rows, self.time_limit
        return Selection(self.name, stored, constants, moments, categoricals, *policy), read

    @abstractmethod
    def _describe(self, names: list[str]) -> dict[str, Column | None]: ...

    @abstractmethod
    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]: ...


class TypedTable(Table):
    """A format with an Arrow schema."""

    def __init__(self, name: str, schema: pa.Schema, partition: Partition = ()) -> None:
        super().__init__(name, schema.names, partition, schema.metadata)
        self.schema = schema

    @abstractmethod
    def _first_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """At least these columns from the start, without using them up."""

    def _categoricals(self, names: Iterable[str]) -> list[str]:
        types = {name: self.schema.field(name).type for name in names}
        plain = [name for name, kind in types.items() if pa.types.is_primitive(kind)]
        columns = [column for column in self._pandas_metadata("columns") if isinstance(column, dict)] if plain else []
        declared = [column.get("field_name") for column in columns if column.get("pandas_type") == "categorical"]
        return [name for name in plain if name in declared]

    def _first_strings(self, names: list[str]) -> dict[str, list[str]]:
        """The first values of some columns of strings, leaving out those that are missing."""
        found: dict[str, list[str]] = {name: [] for name in names}
        missing, rows = stated_missing(self.missing_values), 0
        for batch in self._first_batches(names) if names else []:
            for name, seen in found.items():
                if len(seen) < _FIRST_VALUES:
                    cells = batch.column(name)[: _FIRST_ROWS - rows].cast(pa.large_string()).drop_null()
                    texts = (cell.as_py().strip() for cell in cells)
                    seen += islice(filterfalse(missing.is_value, texts), _FIRST_VALUES - len(seen))
            rows += batch.num_rows
            if rows >= _FIRST_ROWS or all(len(seen) == _FIRST_VALUES for seen in found.values()):
                break
        return found

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        found = {}
        for name in names:
            try:
                found[name] = kinds.column_of_type(self.schema.field(name).type)
            except Unfit as error:
                raise error.of(name, self.name) from None
        strings = self._first_strings([name for name in found if self.schema.field(name).type in kinds.STRINGS])
        found |= {name: kinds.column_of_strings(first) for name, first in strings.items()}
        return found | dict.fromkeys(self._categoricals(names), Column(Kind.CATEGORY))
