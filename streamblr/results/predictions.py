"""Predictions for every row of a table in memory, or of some sources."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.chunks import Chunk
from streamblr.errors import UsageError
from streamblr.inference.prediction import Prediction, quantile
from streamblr.io import frames
from streamblr.io.arrow import Batches
from streamblr.io.prediction_files import result_names
from streamblr.io.scan import Scan
from streamblr.linalg.arrays import Array
from streamblr.results.keyed import AnySnapshot
from streamblr.results.predictor import Predictor
from streamblr.results.unseen import UnseenLevels

log = logging.getLogger("streamblr")


def predict_table(snapshot: AnySnapshot, table: Batches) -> Prediction:
    predictor, targets = Predictor(snapshot), len(snapshot.design.targets)
    units = table.units(predictor.design.inputs, predictor.chunk_rows)
    parts = [
        part
        for own in frames.over_units(lambda unit: list(map(predictor.of_chunk, unit.chunks())), units)
        for part in own
    ]
    if unseen := sum((found for _, found in parts), UnseenLevels()):
        log.warning(str(unseen))
    moments = [moments for moments, _ in parts] or [np.empty((4, targets, 0))]
    results = moments[0] if len(moments) == 1 else np.concatenate(moments, axis=2)
    return Prediction(*(results[:, 0] if targets == 1 else results.transpose(0, 2, 1)))


def prediction_tables(snapshot: AnySnapshot, scan: Scan, level: float, keep: Sequence[str]) -> Iterator[pa.Table]:
    """The `keep` columns and the results, a row for each input row. With no row, one empty table."""
    predictor, targets = Predictor(snapshot), snapshot.design.settings.target_names
    names = result_names(targets)
    if clash := [name for name in keep if name in names or keep.count(name) > 1]:
        raise UsageError(f"`keep=` would give the output two columns called {clash[0]!r}.")

    def table_of(kept: list[Any], moments: Array) -> pa.Table:
        mean, se, _, dof = moments
        reach = quantile(level, dof) * se
        results = np.stack([mean, se, mean - reach, mean + reach], axis=1).reshape(len(names), mean.shape[1])
        return pa.Table.from_arrays(kept + [buffers.from_numpy(values) for values in results], [*keep, *names])

    def predict(chunk: Chunk) -> tuple[pa.Table, UnseenLevels]:
        moments, unseen = predictor.of_chunk(chunk)
        return table_of([chunk.table.column(name) for name in keep], moments), unseen

    table, unseen = None, UnseenLevels()
    for table, found in scan.map(predict, dict.fromkeys(keep) | predictor.design.inputs, predictor.chunk_rows):
        unseen += found
        yield table
    if table is None:
        yield table_of([pa.nulls(0, pa.string()) for _ in keep], np.empty((4, len(targets), 0)))
    if unseen:
        log.warning(str(unseen))
