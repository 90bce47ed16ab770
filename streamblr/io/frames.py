"""One pass over a table in memory, or a stream of one."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import TypeVar

from streamblr.design.columns import Column, matches
from streamblr.design.settings import Settings
from streamblr.design.steps import SteppedSummary
from streamblr.design.terms import Design
from streamblr.io.arrow import Batches
from streamblr.io.table import Unit
from streamblr.runtime.threads import thread_map

T = TypeVar("T")


def over_units(function: Callable[[Unit], T], units: Iterator[Unit]) -> Iterator[T]:
    """Threads only pay where there is more than one unit."""
    first = list(islice(units, 2))
    return thread_map(function, chain(first, units), None if len(first) > 1 else 1)


def summarise(design: Design, table: Batches) -> SteppedSummary:
    total, units = SteppedSummary(), table.units(design.columns, design.chunk_rows)
    for part in over_units(lambda unit: SteppedSummary.of(design, unit.chunks()), units):
        total.absorb(design, part, table.name)
    return total


def design_for_features(settings: Settings, table: Batches) -> Design:
    """The design that a table implies, though it may lack the columns that only learning needs."""

    def describe(names: list[str]) -> dict[str, Column | None]:
        return dict.fromkeys(names) | table.describe([name for name in names if matches(name, table.features())])

    return Design.resolve(settings, table.features(), describe)
