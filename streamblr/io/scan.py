"""One pass over sources that learns nothing, for predicting and checking."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from streamblr.design.chunks import Chunk
from streamblr.design.terms import Design
from streamblr.io.opening import open_table, text_options
from streamblr.io.sources import Input, Sources, discover
from streamblr.io.table import Unit, Wanted
from streamblr.io.unreadable import NotData
from streamblr.runtime.threads import thread_map

log = logging.getLogger("streamblr")

T = TypeVar("T")
# A unit's results are held together, so the chunks of a longer one are handed out one by one.
_MOST_ROWS_AT_ONCE = 600_000


@dataclass(frozen=True)
class Scan:
    inputs: list[Input]
    options: Mapping[str, Any]  # for text files
    threads: int | None = None

    @classmethod
    def of(
        cls, sources: Sources, design: Design, fitted: Mapping[str, Any], given: Mapping[str, Any], threads: int | None
    ) -> Scan:
        """Text is read by the options that the model was `fitted` with, under any that are `given` now."""
        return cls(discover(sources).sources, text_options(fitted, given, design.settings.missing_values), threads)

    def filtered(self, design: Design, where: str | None = None) -> Scan:
        return self

    def units(self, wanted: Wanted, rows: int) -> Iterator[Unit]:
        for source in self.inputs:
            try:
                table = open_table(source, self.options, list(wanted))
            except NotData as reason:
                log.info(str(reason))
                continue
            yield from table.units(wanted, rows)

    def chunks(self, wanted: Wanted, rows: int) -> Iterator[Chunk]:
        return (chunk for unit in self.units(wanted, rows) for chunk in unit.chunks())

    def map(self, function: Callable[[Chunk], T], wanted: Wanted, rows: int) -> Iterator[T]:
        """The function of every chunk, in order and in flat memory."""

        def tasks() -> Iterator[Callable[[], Any]]:
            for unit in self.units(wanted, rows):
                if unit.rows > _MOST_ROWS_AT_ONCE:
                    yield from (partial(iter, [chunk]) for chunk in unit.chunks())
                else:
                    yield unit.chunks

        for results in thread_map(lambda chunks: [function(chunk) for chunk in chunks()], tasks(), self.threads):
            yield from results
