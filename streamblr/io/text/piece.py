"""Whole records that parse on their own, in any thread."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.bad_rows import NO_BAD_ROWS, BadRowError, BadRows
from streamblr.design.cells import BadCell, UnclearCell
from streamblr.design.columns import Kind
from streamblr.design.numbers import NumberStyle
from streamblr.errors import DataError
from streamblr.io.text.delimited import Delimited
from streamblr.io.text.options import Position
from streamblr.io.text.stream import Bytes

if TYPE_CHECKING:
    from streamblr.io.text.jsonl import JsonLines

Converter = Callable[[pa.Array], pa.Array]
# Of some cells that could not be read, each a row and a column and null in the batch, those that nobody needs.
Unneeded = Callable[[pa.RecordBatch, list[tuple[int, str]]], Collection[tuple[int, str]]]


@dataclass(frozen=True)
class Plan:
    """How to parse any piece of one file."""

    name: str
    format: "Delimited | JsonLines"
    read_as: Mapping[str, Kind | None]  # None reads a column as text
    style: NumberStyle
    converters: Sequence[Converter]
    skip_bad_rows: bool


class Parsed(NamedTuple):
    batch: pa.RecordBatch
    line_of: Callable[[int], int]  # the physical line on which a row starts
    bad: BadRows = NO_BAD_ROWS


@dataclass(frozen=True)
class Piece:
    """Only a last record with no line end is not `terminated`. It is `whole` if nothing shows it was cut short."""

    end: Position
    terminated: bool
    whole: bool
    _plan: Plan = field(repr=False)
    _data: Bytes = field(repr=False)
    _line: int

    def parse(self, unneeded: Unneeded = lambda batch, cells: ()) -> Parsed:
        """Raises for the first bad row, unless the plan skips those."""
        plan = self._plan
        if plan.read_as:
            read, lines, faults = plan.format.read(self._data, self._line, plan.read_as, plan.style)
        else:
            read, lines, faults = plan.format.sifted(self._data, self._line)
        count = len(read[0]) if lines is None else len(lines)
        lines_of_rows = cache(lambda: self._lines_of_clean_rows(count) if lines is None else lines)

        def explain(row: int, name: str, problem: str) -> str:
            return f"{plan.name}, line {lines_of_rows()[row]}, column {name!r}: {problem}"

        columns, problems = [], dict[tuple[int, str], str]()
        for name, cells, converter in zip(plan.read_as, read, plan.converters, strict=True):
            try:
                column, wrong = _converted(cells, converter)
            except UnclearCell as cell:
                raise DataError(explain(min(cell.problems), name, str(cell))) from None
            columns.append(column)
            problems |= {(row, name): problem for row, problem in wrong.items()}
        batch = pa.RecordBatch.from_arrays(columns or [pa.nulls(count)], list(plan.read_as) or [""])
        batch = batch if columns else batch.select([])
        for cell_of_row in unneeded(batch, list(problems)) if problems else ():
            del problems[cell_of_row]
        for (row, name), problem in problems.items():
            faults.setdefault(lines_of_rows()[row], partial(explain, row, name, problem))
        if faults and not plan.skip_bad_rows:
            raise BadRowError(faults[min(faults)]())
        bad = BadRows.at(faults, lambda line: faults[line]())
        if not problems:
            return Parsed(batch, lambda row: lines_of_rows()[row], bad)
        kept = np.delete(np.arange(count), [row for row, _ in problems])
        return Parsed(batch.take(buffers.from_numpy(kept)), lambda row: lines_of_rows()[kept[row]], bad)

    def _lines_of_clean_rows(self, count: int) -> Sequence[int]:
        if self.terminated and count == self.end.line - self._line:
            return range(self._line, self.end.line)
        return self._plan.format.sifted(self._data, self._line).lines or []


def _converted(cells: pa.Array, converter: Converter) -> tuple[pa.Array, dict[int, str]]:
    """With null for each cell that cannot be read, and what is wrong with those."""
    problems: dict[int, str] = {}
    while True:
        try:
            return converter(cells), problems
        except UnclearCell:
            raise
        except BadCell as bad:
            problems |= bad.problems
            rows = [None if row in problems else row for row in range(len(cells))]
            cells = cells.take(buffers.numbers(rows, pa.int64()))
