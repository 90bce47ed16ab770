"""Writing rows to Parquet, Arrow or CSV. A file appears only once it is complete."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import pyarrow as pa

from streamblr.design.values import uuids_as_text
from streamblr.errors import DataError, UsageError
from streamblr.io.filesystem import atomic_write

_FORMATS = {
    ".parquet": "parquet",
    ".pq": "parquet",
    ".csv": "csv",
    ".tsv": "tsv",
    ".arrow": "arrow",
    ".feather": "arrow",
}


def format_of(output: str) -> str:
    if output == "-":
        return "csv"
    if (found := _FORMATS.get(os.path.splitext(output.partition("?")[0])[1].lower())) is None:
        raise UsageError(f"`output=` must end in {', '.join(_FORMATS)}, or be '-' for CSV on standard output.")
    return found


@contextmanager
def open_output(output: str) -> Iterator[BinaryIO]:
    """Standard output for '-'. After an error, whatever was at any other `output` is still there, and nothing else."""
    if output == "-":
        yield sys.stdout.buffer
        return
    try:
        with atomic_write(output) as stream:
            yield stream
    except OSError as error:
        raise DataError(
            f"Cannot write {output.partition('?')[0]}: {error.strerror or error}. Choose another `output=`."
        ) from None


def _plain(array: pa.Array) -> pa.Array:
    """Dictionaries differ from chunk to chunk, and CSV holds neither views nor extension types."""
    if isinstance(array.type, pa.BaseExtensionType):
        return _plain(uuids_as_text(array.storage))
    if pa.types.is_dictionary(array.type):
        return _plain(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if array.type in (pa.string_view(), pa.null()) else array


def _conformed(table: pa.Table, schema: pa.Schema | None) -> pa.Table:
    """The table in plain types, and in those of the first one if that loses nothing."""
    columns = [
        pa.chunked_array([_plain(part) for part in column.chunks or [pa.nulls(0, column.type)]])
        for column in table.columns
    ]
    for i, kind in enumerate(schema.types if schema else []):
        if (own := columns[i]).type != kind:
            columns[i] = own.cast(kind)
            if own.null_count < len(own) and not columns[i].cast(own.type).equals(own):
                raise pa.ArrowInvalid(f"{table.schema.names[i]!r} is {kind} in one input and {own.type} in another")
    return pa.Table.from_arrays(columns, table.schema.names)


def _writer(stream: Any, schema: pa.Schema, form: str) -> Any:
    if form == "arrow":
        return pa.ipc.new_file(stream, schema)
    if form == "parquet":
        import pyarrow.parquet as pq

        # Floats that are all different gain nothing from dictionaries or compression, and lose time.
        others = [field.name for field in schema if field.type != pa.float64()]
        codecs = {name: "snappy" if name in others else "none" for name in schema.names}
        return pq.ParquetWriter(stream, schema, use_dictionary=others, compression=codecs, write_statistics=others)
    from pyarrow import csv

    return csv.CSVWriter(stream, schema, write_options=csv.WriteOptions(delimiter="\t" if form == "tsv" else ","))


def write_tables(tables: Iterable[pa.Table], output: str) -> None:
    """The first table, which must exist, sets the columns' types."""
    form, writer, schema = format_of(output), None, None
    with open_output(output) as stream:
        try:
            for table in tables:
                table = _conformed(table, schema)
                schema = table.schema
                if form in ("csv", "tsv"):
                    from streamblr.io.text.output import spreadsheet_safe

                    batches = table.to_batches() or [
                        pa.RecordBatch.from_arrays([pa.nulls(0, t) for t in schema.types], schema=schema)
                    ]
                    table = pa.Table.from_batches([spreadsheet_safe(batch) for batch in batches])
                writer = writer or _writer(stream, table.schema, form)
                writer.write_table(table)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            raise DataError(
                f"A kept column cannot be written: {str(error).rstrip('.')}. Leave it out of `keep=`."
            ) from None
        finally:
            if writer is not None:
                writer.close()
