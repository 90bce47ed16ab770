"""What every format offers: named columns, in units that can be read independently."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import starmap

import pyarrow as pa

from streamblr.design import buffers, values
from streamblr.design.chunks import Chunk
from streamblr.design.columns import Column, Kind, find_column, matches
from streamblr.errors import DataError
from streamblr.io.files import File
from streamblr.io.partitions import Partition, partition_values
from streamblr.io.tail import Tail
from streamblr.io.unreadable import reading

# The columns to read under the model's names. None leaves one as it is stored.
Wanted = Mapping[str, Column | None]
Cursor = tuple[int, ...]
Locate = Callable[[int], str]
# Reads a unit's rows, from a copy of its file that may have their bytes in memory.
Read = Callable[[File | None], Iterator[tuple[pa.Table, Locate]]]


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

    def chunk(self, table: pa.Table, locate: Locate) -> Chunk:
        names = list(self.stored)
        if table.schema.names != names:
            table = table.select(list(self.stored.values())).rename_columns(names) if names else table.select([])
        for name, value in self.constants.items():
            table = table.append_column(name, buffers.repeated(value, table.num_rows))
        return Chunk(table, self.source, locate)


@dataclass(frozen=True)
class Unit:
    """Rows whose summary is a pure function of the file and the model, whoever reads them and whenever."""

    selection: Selection
    read: Read
    cursor: Cursor  # where the next unit starts
    span: tuple[int, int] = (0, 0)  # its bytes in the file, as far as that is known
    tail: Tail = Tail.NONE  # for a last line with no line end: CUT, or COUNTED if it is whole
    rows: int = 0  # where that is known without reading them

    def chunks(self, file: File | None = None) -> Iterator[Chunk]:
        with reading(self.selection.source):
            yield from filter(lambda chunk: chunk.table.num_rows, starmap(self.selection.chunk, self.read(file)))


def _partition_column(value: str | None) -> Column | None:
    """A number or a date only if that is how it would be written, so that 007 stays text."""
    if value is None:
        return None
    if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", value):
        return Column(Kind.NUMBER)
    return Column(Kind.TIME if re.fullmatch(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:[\d.]+)?Z?)?", value) else Kind.CATEGORY)


class Table(ABC):
    """An opened input. `names` are its own columns."""

    grows = False  # whether rows can be appended to a file of this format
    plain = False  # whether a cursor's offset is an offset in the file
    stop: int | None = None  # the offset at which text is taken to end
    rows = 0  # where that is known without reading them
    random_access = False  # whether a unit holds no rows, and can be sent to another machine

    def __init__(
        self, name: str, names: list[str], partition: Partition, metadata: Mapping[bytes, bytes] | None
    ) -> None:
        self.name, self.names, self._metadata = name, names, metadata or {}
        self._counts = Counter(names)
        self._partition = {key: value for key, value in partition_values(partition).items() if not matches(key, names)}

    def features(self) -> list[str]:
        """The columns that are features by default: all but a pandas index."""
        try:
            index = json.loads(self._metadata.get(b"pandas", b"{}"))["index_columns"]
        except (KeyError, TypeError, ValueError):
            index = []
        unnamed = re.compile(r"__index_level_\d+__|Unnamed: \d+")
        return [name for name in self.names if name not in index and not unnamed.fullmatch(name)] + list(
            self._partition
        )

    def _own(self, name: str) -> str:
        if self._counts.get(name) == 1:
            return name
        available = self.names + list(self._partition)
        return available[find_column(name, available, self.name)]

    def describe(self, names: list[str]) -> dict[str, Column | None]:
        """What each column holds, or None where this input cannot tell."""
        own = {name: self._own(name) for name in names}
        with reading(self.name):
            found = self._describe([name for name in own.values() if name not in self._partition])
        found |= {key: _partition_column(value) for key, value in self._partition.items()}
        return {name: found[stored] for name, stored in own.items()}

    def _constant(self, key: str, column: Column | None) -> pa.Array:
        text = self._partition[key]
        if text is None or column is None or column.kind is Kind.CATEGORY:
            return buffers.strings([text])
        try:
            if column.kind is not Kind.TIME:
                return buffers.numbers([float(text)], pa.float64())
            moment = datetime.fromisoformat(text)
            return buffers.numbers(
                [round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)], pa.timestamp("us")
            )
        except ValueError:
            raise DataError(
                f"{self.name} lies in the folder {key}={text}, and the model needs a {column.kind} there. "
                f"Name {key!r} in `categorical=`."
            ) from None

    def units(self, wanted: Wanted, rows: int, cursor: Cursor = ()) -> Iterator[Unit]:
        """From `cursor` on, in chunks of about `rows`."""
        own = {name: self._own(name) for name in wanted}
        stored = {name: key for name, key in own.items() if key not in self._partition}
        constants = {name: self._constant(key, wanted[name]) for name, key in own.items() if key in self._partition}
        with reading(self.name):
            yield from self._units(
                Selection(self.name, stored, constants),
                {key: wanted[n] for n, key in stored.items()},
                rows,
                cursor,
            )

    @abstractmethod
    def _describe(self, names: list[str]) -> dict[str, Column | None]: ...

    @abstractmethod
    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]: ...


class TypedTable(Table):
    """A format with an Arrow schema."""

    def __init__(self, name: str, schema: pa.Schema, partition: Partition = ()) -> None:
        super().__init__(name, schema.names, partition, schema.metadata)
        self.schema = schema

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        found = {}
        for name in names:
            try:
                found[name] = values.column_of(self.schema.field(name).type)
            except values.Unfit as error:
                raise error.of(name, self.name) from None
        return found
