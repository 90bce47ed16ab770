"""Which reader an input needs. Its first bytes decide, not its name."""

import atexit
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from streamblr.design.columns import Column, matches
from streamblr.design.expressions import Factor
from streamblr.design.settings import Settings
from streamblr.design.terms import Design
from streamblr.errors import DataError
from streamblr.io import suffixes
from streamblr.io.arrow import Batches
from streamblr.io.files import File
from streamblr.io.parquet import Parquet
from streamblr.io.pipes import Pipe
from streamblr.io.prediction_files import results_among
from streamblr.io.sources import Input
from streamblr.io.table import Table
from streamblr.io.unreadable import NotData, reading

# The arguments of `text.TextOptions` that describe files. `missing_values` is a setting of the model instead.
TEXT_OPTIONS = ("encoding", "delimiter", "decimal", "date_format")
# How a fit treats bad rows in any format. `time_limit` is the earliest time that it has left out as too far ahead.
BAD_ROW_OPTIONS = ("skip_bad_rows", "time_limit")


def text_options(
    stored: Mapping[str, Any], given: Mapping[str, Any], missing_values: Sequence[str] | None
) -> dict[str, Any]:
    """The options that the model was fitted with, under any that are given now, for `open_table`."""
    names = TEXT_OPTIONS + BAD_ROW_OPTIONS
    options = {name: value for name in names if (value := given.get(name) or stored.get(name))}
    return options if missing_values is None else options | {"missing_values": tuple(missing_values)}


def _spooled(pipe: Pipe) -> File:
    """A format with its index at the end cannot be read from a pipe."""
    with tempfile.NamedTemporaryFile(prefix="streamblr-", delete=False) as copy:
        atexit.register(os.unlink, copy.name)
        shutil.copyfileobj(pipe, copy, 1 << 20)
        return File(copy.name, copy.tell(), "")


def open_table(source: Input, options: Mapping[str, Any], hints: Sequence[str]) -> Table:
    """`hints` are the columns that will be used, which help to find the header of a text file."""
    table = _open(source, options, hints) if isinstance(source, File | Pipe) else Batches.of(source)
    table.missing_values, table.date_format = options.get("missing_values"), options.get("date_format")
    table.skip_bad_rows, table.time_limit = options.get("skip_bad_rows", False), options.get("time_limit", math.inf)
    if isinstance(source, File):
        results = [] if source.deliberate or source.in_table else results_among(table.names)
        if results and not any(matches(name, results) for name in hints):
            raise NotData(f"{source.path} holds streamblr's own predictions, and is read only when it is named alone.")
        if source.schema is not None:
            table.declare(source.schema)
    return table


def _open(source: File | Pipe, options: Mapping[str, Any], hints: Sequence[str]) -> Table:
    with reading(source.path):
        magic = source.peek(8)
        if magic.startswith((b"PAR1", b"ARROW1")):
            file = _spooled(source) if isinstance(source, Pipe) else source
            return Parquet(file, source.path) if magic.startswith(b"PAR1") else Batches.ipc_file(file, source.path)
        if magic.startswith(b"\xff\xff\xff\xff"):
            return Batches.ipc_stream(source)
        if not magic and isinstance(source, Pipe):
            raise DataError(f"Nothing came through {source.path}. Check the command that feeds it.")
        if not magic:
            raise EOFError("it is empty")
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise DataError(f"{source.path} is a spreadsheet or a ZIP archive. Save or unpack it as CSV.")
        if suffixes.TYPED.search(source.path):
            raise OSError("it does not start like a Parquet or Arrow file")
        from streamblr.io.text import TextOptions
        from streamblr.io.text.reader import Text

        return Text(source, TextOptions.among(options), hints)


def first_design(
    settings: Settings, sources: Sequence[Input], open_one: Callable[[Input, list[str]], Table]
) -> Design | None:
    """The design that the first input implies. A column that is empty there takes its kind from a later one."""
    factors = [*settings.targets, *(factor for term in settings.terms or () for factor in term)]
    hints = [name for factor in factors for name in Factor(*factor).inputs]
    hints += [settings.weight] if settings.weight else []

    def tables() -> Iterator[Table]:
        for source in sources:
            with suppress(NotData):
                yield open_one(source, hints)

    later = tables()
    if (first := next(later, None)) is None:
        return None

    def describe(names: list[str]) -> dict[str, Column | None]:
        partitions = [source.partition for source in sources if isinstance(source, File)]
        found = first.describe(names, partitions)
        while (unknown := [name for name in names if found[name] is None]) and (table := next(later, None)):
            found |= table.describe(unknown, partitions)
        return found

    return Design.resolve(settings, first.features(), describe)
