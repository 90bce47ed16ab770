"""How cells are separated, and the calls to Arrow's CSV parser."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.csv

from streamblr.design import buffers
from streamblr.io.text import quotes
from streamblr.io.text.stream import Bytes


@dataclass(frozen=True)
class Dialect:
    """If `aligned`, the delimiter is a space, and a run of them counts as one."""

    delimiter: str
    aligned: bool = False

    def normalised(self, data: Bytes) -> tuple[Bytes, int | None]:
        """The same lines as Arrow needs them, and the offset in those of a runaway quote, if there is one."""
        if self.aligned:
            data = _single_spaced(data)
        if quotes.quotes_are_regular(data, self.delimiter):
            return data, None
        data = quotes.without_padding(data, self.delimiter)
        return data, quotes.runaway_quote(data, self.delimiter)

    def parse(
        self,
        data: Bytes,
        width: int,
        types: Mapping[int, pa.DataType],
        *,
        nulls: Sequence[str] = ("",),
        decimal: str = ".",
        on_ragged: Callable[[pyarrow.csv.InvalidRow], str] | None = None,
    ) -> list[pa.Array]:
        """The columns at the places in `types`, from normalised rows of `width` cells.

        With `on_ragged`, an empty line is a row too, so that every line is accounted for.
        """
        named = {str(place): kind for place, kind in types.items()}
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(width)))
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                newlines_in_values=b'"' in data,
                ignore_empty_lines=on_ragged is None,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=named, include_columns=list(named), null_values=nulls, decimal_point=decimal
            ),
        )
        return [buffers.whole(column) for column in table.columns]

    def cells(self, row: bytes) -> list[str]:
        """One row's cells, trimmed. Arrow leaves a header's cells as text, so the row is read as one."""
        data, runaway = self.normalised(row)
        data = bytes(data[:runaway]) + b"\n"
        if not data.strip():
            return [""]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
        )
        return [name.strip() for name in table.schema.names]


def _single_spaced(data: Bytes) -> bytes:
    parts = quotes.quoted_cell(" ").split(data) if b'"' in data else [bytes(data)]
    parts[::2] = map(_squeezed, parts[::2])
    parts[0] = parts[0].lstrip(b" ")
    parts[-1] = parts[-1].rstrip(b" ")
    return b"".join(parts)


def _squeezed(unquoted: bytes) -> bytes:
    while b"  " in unquoted:
        unquoted = unquoted.replace(b"  ", b" ")
    # A line of spaces between a CR and an LF must not leave a CRLF, which would be one line end.
    unquoted = unquoted.replace(b"\r \n", b"\n\n")
    return unquoted.replace(b" \n", b"\n").replace(b"\n ", b"\n").replace(b" \r", b"\r").replace(b"\r ", b"\r")
