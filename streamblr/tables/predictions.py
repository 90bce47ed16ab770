"""Predictions for every row of some sources, as a stream of tables."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.chunks import Chunk
from streamblr.errors import UsageError
from streamblr.inference.prediction import quantile
from streamblr.io import scan
from streamblr.io.opening import text_options
from streamblr.io.sources import Input
from streamblr.linalg.arrays import Array
from streamblr.model import Model
from streamblr.tables import frames

_RESULTS = ("prediction", "se", "lower", "upper")


def prediction_tables(
    model: Model, sources: list[Input], level: float, keep: Sequence[str], threads: int | None, **text: Any
) -> Iterator[pa.Table]:
    """The `keep` columns and the results, a row for each input row. With no row, one empty table."""
    predictor, targets = model.predictor(), model.settings.target_names
    names = [result if len(targets) == 1 else f"{target}_{result}" for target in targets for result in _RESULTS]
    if clash := [name for name in keep if name in names or keep.count(name) > 1]:
        raise UsageError(f"`keep=` would give the output two columns called {clash[0]!r}.")

    def table_of(kept: list[Any], moments: Array) -> pa.Table:
        mean, se, _, dof = moments
        reach = quantile(level, dof) * se
        results = np.stack([mean, se, mean - reach, mean + reach], axis=1).reshape(len(names), mean.shape[1])
        return pa.Table.from_arrays(kept + [buffers.from_numpy(values) for values in results], [*keep, *names])

    def predict(chunk: Chunk) -> pa.Table:
        return table_of([chunk.table.column(name) for name in keep], frames.moments(predictor, chunk))

    empty = table_of([pa.nulls(0, pa.string()) for _ in keep], np.empty((4, len(targets), 0)))
    wanted = dict.fromkeys(keep) | predictor.design.inputs
    units = scan.units(
        sources, wanted, predictor.chunk_rows, text_options(model.ledger.options, text, model.settings.missing_values)
    )
    tables = scan.scan(predict, units, threads)
    yield next(tables, empty)
    yield from tables
