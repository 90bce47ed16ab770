"""Record batches in sequence: Arrow IPC files and streams, and tables from pandas, Polars or DuckDB."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from streamblr.errors import DataError, UsageError
from streamblr.io.files import File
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


class Batches(TypedTable):
    def __init__(self, name: str, schema: pa.Schema, batches: _Batches, partition: Partition = ()) -> None:
        super().__init__(name, schema, partition)
        self._batches = batches

    @classmethod
    def of(cls, data: Any) -> Batches:
        if not hasattr(data, "__arrow_c_stream__"):
            raise UsageError(f"Expected an Arrow, pandas, Polars or DuckDB table, not a {type(data).__name__}.")
        try:
            reader = data.to_reader() if isinstance(data, pa.Table) else pa.RecordBatchReader.from_stream(data)
        except (pa.ArrowException, ValueError, TypeError) as error:
            raise DataError(f"The table does not convert to Arrow: {' '.join(map(str, error.args))}") from None
        return cls("The table", reader.schema, lambda _: ((batch, 0) for batch in reader))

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

        def batches(_: list[int]) -> Iterator[tuple[pa.RecordBatch, int]]:
            for batch in reader:
                yield _checked(batch), pipe.position
            # A stream that is cut between two batches reads without an error.
            if pipe.last != _END_OF_STREAM:
                raise EOFError("the Arrow stream has no end marker, so its writer did not finish")
            if pipe.peek(1):
                raise EOFError("more data follows the end of the Arrow stream")

        return cls(source.path, reader.schema, batches, source.partition)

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
