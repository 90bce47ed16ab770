"""One pass over sources that learns nothing, for predicting and checking."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

from streamblr.design.chunks import Chunk
from streamblr.io.opening import open_table
from streamblr.io.parquet import IsCheckpoint
from streamblr.io.sources import Input
from streamblr.io.table import Unit, Wanted
from streamblr.runtime.threads import thread_map

T = TypeVar("T")
# A unit's results are held together, so the chunks of a longer one are handed out one by one.
_MOST_ROWS_AT_ONCE = 600_000


def units(sources: list[Input], wanted: Wanted, rows: int, options: Mapping[str, str]) -> Iterator[Unit]:
    for source in sources:
        try:
            table = open_table(source, options, list(wanted))
        except IsCheckpoint:
            continue
        yield from table.units(wanted, rows)


def scan(function: Callable[[Chunk], T], some: Iterator[Unit], threads: int | None = None) -> Iterator[T]:
    """The function of every chunk, in order and in flat memory."""

    def tasks() -> Iterator[Callable[[], Any]]:
        for unit in some:
            if unit.rows > _MOST_ROWS_AT_ONCE:
                yield from (partial(iter, [chunk]) for chunk in unit.chunks())
            else:
                yield unit.chunks

    for results in thread_map(lambda chunks: [function(chunk) for chunk in chunks()], tasks(), threads):
        yield from results
