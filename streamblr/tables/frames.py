"""Learning from and predicting for a table in memory, or a stream of one."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from streamblr.design.chunks import Chunk, encode
from streamblr.design.columns import matches
from streamblr.design.settings import Settings
from streamblr.design.terms import Design
from streamblr.inference.prediction import Prediction
from streamblr.io.arrow import Batches
from streamblr.io.table import Unit
from streamblr.linalg.arrays import Array
from streamblr.runtime.threads import thread_map
from streamblr.tables.fits import Predictor
from streamblr.tables.tally import Tally

T = TypeVar("T")
Resolve = Callable[[Settings], Design]


def _over(function: Callable[[Unit], T], units: Iterator[Unit]) -> Iterator[T]:
    """Threads only pay where there is more than one unit."""
    first = list(islice(units, 2))
    return thread_map(function, chain(first, units), None if len(first) > 1 else 1)


def tally(settings: Settings, design: Design | None, data: Any) -> tuple[Design, Tally]:
    table = Batches.of(data, settings.missing_values)
    resolved = design or Design.resolve(settings, table.features(), table.describe)
    total = Tally.empty(resolved)
    for part in _over(
        lambda unit: Tally.of(resolved, unit.chunks()), table.units(resolved.columns, resolved.chunk_rows)
    ):
        total.absorb(resolved, part, table.name)
    return resolved, total


def moments(predictor: Predictor, chunk: Chunk) -> Array:
    """(4, targets, rows): the mean, se, se_mean and dof for every row of a chunk, NaN where there is none."""
    rows = encode(predictor.design, chunk, targets=False)
    found = predictor(rows)
    if rows.kept is None:
        return found
    results = np.full((*found.shape[:2], chunk.table.num_rows), np.nan)
    results[:, :, rows.kept] = found
    return results


def predict(predictor_for: Callable[[Resolve], Predictor], data: Any) -> Prediction:
    table = Batches.of(data)

    def describe(names: list[str]) -> dict[str, Any]:
        return dict.fromkeys(names) | table.describe([name for name in names if matches(name, table.features())])

    predictor = predictor_for(lambda settings: Design.resolve(settings, table.features(), describe))
    design = predictor.design
    units = table.units(design.inputs, predictor.chunk_rows)
    parts = [np.empty((4, len(design.targets), 0))]
    for unit_parts in _over(lambda unit: [moments(predictor, chunk) for chunk in unit.chunks()], units):
        parts += unit_parts
    results = parts[1] if len(parts) == 2 else np.concatenate(parts, axis=2)
    return Prediction(*(results[:, 0] if len(design.targets) == 1 else results.transpose(0, 2, 1)))
