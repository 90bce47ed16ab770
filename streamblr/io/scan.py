"""One pass over sources that learns nothing, for predicting and checking."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from streamblr.design.chunks import Chunk
from streamblr.design.columns import Column
from streamblr.design.conditions import condition_of
from streamblr.design.filters import Filter, filter_columns, no_row_passes
from streamblr.design.terms import Design
from streamblr.io.files import File
from streamblr.io.opening import TEXT_OPTIONS, open_table, text_options
from streamblr.io.skipping import may_pass
from streamblr.io.sources import Input, Sources, discover
from streamblr.io.table import Table, Unit, Wanted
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
    filter: Filter | None = None
    _opened: dict[int, Table] = field(default_factory=dict)

    @classmethod
    def of(
        cls, sources: Sources, design: Design, fitted: Mapping[str, Any], given: Mapping[str, Any], threads: int | None
    ) -> Scan:
        """Text is read by the options that the model was `fitted` with, under any that are `given` now.

        No row is left out in silence, so a bad one is an error even if the fit skipped those.
        """
        fitted = {name: fitted[name] for name in TEXT_OPTIONS if name in fitted}
        return cls(discover(sources).sources, text_options(fitted, given, design.settings.missing_values), threads)

    def filtered(self, design: Design, where: str | None = None) -> Scan:
        """Without what the model's filter, or `where` in its place, rules out unread. Other rows are not filtered."""
        if where is None and design.filter is None:
            return self
        condition = condition_of(design.settings.where if where is None else where)
        missing_values, date_format = design.settings.missing_values, self.options.get("date_format")
        inputs = [source for source in self.inputs if may_pass(condition, source, missing_values, date_format)]
        if ruled_out := len(self.inputs) - len(inputs):
            if not inputs:
                raise no_row_passes(condition.text, 0, {}, ruled_out)
            log.info(f"Passed over {ruled_out:,} of {len(self.inputs):,} files, whose folders cannot match the filter.")
        scan, columns = replace(self, inputs=inputs, _opened={}), design.columns
        if where is not None:
            hints = [*design.modelled, *condition.inputs]
            columns = design.modelled | filter_columns(condition, design.modelled, partial(scan._describe, hints))
        return replace(scan, filter=Filter(condition, columns, missing_values))

    def _describe(self, hints: list[str], names: list[str]) -> dict[str, Column | None]:
        """By the first input, which stays open, since a pipe opens only once."""
        for source in self.inputs:
            with suppress(NotData):
                if id(source) not in self._opened:
                    self._opened[id(source)] = open_table(source, self.options, hints)
                partitions = [file.partition for file in self.inputs if isinstance(file, File)]
                return self._opened[id(source)].describe(names, partitions)
        return dict.fromkeys(names)

    def units(self, wanted: Wanted, rows: int) -> Iterator[Unit]:
        """They have the filter's columns too."""
        wanted = wanted if self.filter is None else {**wanted, **self.filter.columns}
        for source in self.inputs:
            try:
                table = self._opened.pop(id(source), None) or open_table(source, self.options, list(wanted))
            except NotData as reason:
                log.info(str(reason))
                continue
            yield from table.units(wanted, rows, where=self.filter)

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
