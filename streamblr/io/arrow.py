"""Record batches in sequence: Arrow IPC files and streams, and tables from pandas, Polars or DuckDB."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from streamblr.design import kinds
from streamblr.design.columns import Column
from streamblr.design.settings import stated_missing
from streamblr.errors import DataError, UsageError
from streamblr.io.files import File
from streamblr.io.lists import python_columns, to_arrow
from streamblr.io.partitions import Partition
from streamblr.io.pipes import Pipe
from streamblr.io.table import Cursor, Selection, TypedTable, Unit, Wanted, held, rows_from

_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# Yields the batches with at least the columns at the given positions, each with the bytes read so far.
_Batches = Callable[[list[int]], Iterable[tuple[pa.RecordBatch, int]]]


def _checked(batch: pa.RecordBatch) -> pa.RecordBatch:
    """IPC has no checksums, and damaged offsets or codes would otherwise be followed out of bounds."""
    batch.validate(full=not all(map(pa.types.is_primitive, batch.schema.types)))
    return batch


class _Once:
    """Batches that can be read only once. Those that `peek` has seen are kept for that reading."""

    def __init__(self, batches: Iterable[tuple[pa.RecordBatch, int]]) -> None:
        self._rest, self._seen = iter(batches), deque[tuple[pa.RecordBatch, int]]()

    def peek(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        yield from list(self._seen)
        for batch in self._rest:
            self._seen.append(batch)
            yield batch

    def __call__(self, fields: list[int]) -> Iterator[tuple[pa.RecordBatch, int]]:
        while self._seen:
            yield self._seen.popleft()
        yield from self._rest


def _is_a(data: object, module: str, name: str) -> bool:
    """Without importing the module: if nobody has, the object cannot come from it."""
    return isinstance(data, getattr(sys.modules.get(module), name, ()))


def _is_column(values: object) -> bool:
    if isinstance(values, list | tuple | range | pa.Array) or hasattr(values, "__arrow_c_stream__"):
        return True
    return getattr(values, "ndim", 0) > 0


def is_table(data: object) -> bool:
    """Whether `Batches.of` takes it: a dict only if all its values are columns, and a list only if it holds rows."""
    if isinstance(data, Mapping):
        return bool(data) and all(map(_is_column, data.values()))
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Mapping) and not is_table(data[0])
    lazy = [("polars", "LazyFrame"), ("pyarrow.dataset", "Dataset"), ("pyarrow.dataset", "Scanner")]
    return hasattr(data, "__arrow_c_stream__") or any(_is_a(data, *kind) for kind in lazy)


class Batches(TypedTable):
    def __init__(self, name: str, schema: pa.Schema, batches: _Batches, partition: Partition = ()) -> None:
        super().__init__(name, schema, partition)
        self._batches = batches
        self._lists: dict[str, Sequence[object]] = {}  # the columns that came as Python values

    @classmethod
    def of(cls, data: Any, missing_values: tuple[str, ...] | None = None) -> Batches:
        """Anything for which `is_table` holds. The `missing_values` have no say in a column's kind."""
        if not is_table(data):
            raise UsageError(
                f"Expected an Arrow, pandas, Polars or DuckDB table or a dict of columns, not a {type(data).__name__}."
            )
        try:
            table = cls._of(data)
        except UnicodeEncodeError:
            raise DataError("The table holds text that is not valid Unicode. Correct it.") from None
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise DataError(f"The table does not convert to Arrow: {' '.join(map(str, error.args))}") from None
        table.missing_values = missing_values
        return table

    @classmethod
    def _of(cls, data: Any) -> Batches:
        if isinstance(data, list | tuple | Mapping):
            columns = python_columns(data)
            table = cls._of(pa.table({name: to_arrow(column) for name, column in columns.items()}))
            table._lists = {name: column for name, column in columns.items() if isinstance(column, list)}
            return table
        if _is_a(data, "polars", "LazyFrame"):
            return cls._of_lazy_frame(data)
        if _is_a(data, "pyarrow.dataset", "Dataset"):
            return cls._of_dataset(data)
        has_reader = isinstance(data, pa.Table) or _is_a(data, "pyarrow.dataset", "Scanner")
        reader = data.to_reader() if has_reader else pa.RecordBatchReader.from_stream(data)
        return cls("The table", reader.schema, _Once((batch, 0) for batch in reader))

    @classmethod
    def _of_lazy_frame(cls, frame: Any) -> Batches:
        polars = sys.modules["polars"]

        @contextmanager
        def running() -> Iterator[None]:
            try:
                yield
            except polars.exceptions.PolarsError as error:
                raise DataError(f"The Polars query failed: {str(error).partition(chr(10))[0]}") from None

        def batches(fields: list[int]) -> Iterator[tuple[pa.RecordBatch, int]]:
            with running():
                for part in frame.select(polars.nth(fields)).collect_batches():
                    yield from ((batch, 0) for batch in pa.RecordBatchReader.from_stream(part))

        with running():
            empty = polars.DataFrame(schema=frame.collect_schema())
        return cls("The table", pa.RecordBatchReader.from_stream(empty).schema, batches)

    @classmethod
    def _of_dataset(cls, dataset: Any) -> Batches:
        from pyarrow.dataset import field

        def batches(fields: list[int]) -> Iterator[tuple[pa.RecordBatch, int]]:
            columns = {name: field(name) for name in map(dataset.schema.names.__getitem__, fields)}
            return ((batch, 0) for batch in dataset.to_batches(columns, batch_readahead=2, fragment_readahead=1))

        return cls("The table", dataset.schema, batches)

    @classmethod
    def ipc_file(cls, file: File, name: str) -> Batches:
        def batches(fields: list[int]) -> Iterator[tuple[pa.RecordBatch, int]]:
            reader = pa.ipc.open_file(file.open(), options=pa.ipc.IpcReadOptions(included_fields=fields))
            for i in range(count := reader.num_record_batches):
                yield _checked(reader.get_batch(i)), file.size * i // count

        return cls(name, pa.ipc.open_file(file.open()).schema, batches, file.partition)

    @classmethod
    def ipc_stream(cls, source: File | Pipe) -> Batches:
        pipe = source if isinstance(source, Pipe) else Pipe(source.path, source.open(sequential=True))
        reader = pa.ipc.open_stream(pipe)

        def batches() -> Iterator[tuple[pa.RecordBatch, int]]:
            for batch in reader:
                yield _checked(batch), pipe.position
            # A stream that is cut between two batches reads without an error.
            if pipe.last != _END_OF_STREAM:
                raise EOFError("the Arrow stream has no end marker, so its writer did not finish")
            if pipe.peek(1):
                raise EOFError("more data follows the end of the Arrow stream")

        return cls(source.path, reader.schema, _Once(batches()), source.partition)

    def batches(self) -> Iterator[pa.RecordBatch]:
        """As the writer cut them, each as soon as it is there."""
        return (batch for batch, _ in self._batches(list(range(len(self.names)))))

    def _first_batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        fields = [self.names.index(name) for name in names]
        batches = self._batches.peek() if isinstance(self._batches, _Once) else self._batches(fields)
        return (batch for batch, _ in batches)

    def _describe(self, names: list[str]) -> dict[str, Column | None]:
        missing = stated_missing(self.missing_values)
        found = {name: kinds.column_of_values(self._lists[name], missing) for name in names if name in self._lists}
        return found | super()._describe([name for name in names if name not in found])

    def _units(self, selection: Selection, wanted: Wanted, rows: int, cursor: Cursor) -> Iterator[Unit]:
        """Exactly `rows` in each but the last, however the writer cut its batches."""
        names = list(wanted)
        start = skip = cursor[0] if cursor else 0
        parts: list[pa.RecordBatch] = []
        count = extent = 0

        def unit() -> Unit:
            return Unit(selection, held(pa.Table.from_batches(parts), rows_from(start)), (start + count,), (0, extent))

        for whole, extent in self._batches([self.names.index(name) for name in names] or [0]):  # noqa: B007
            batch = whole.select(names)
            offset = min(skip, whole.num_rows)
            skip -= offset
            while offset < whole.num_rows:
                taken = min(rows - count, whole.num_rows - offset)
                parts.append(batch.slice(offset, taken))
                offset, count = offset + taken, count + taken
                if count == rows:
                    yield unit()
                    parts, start, count = [], start + count, 0
        if parts:
            yield unit()
