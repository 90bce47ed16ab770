"""The effects of one column's levels, as a table."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.columns import listing, matches
from streamblr.design.terms import Design, Term
from streamblr.errors import UsageError
from streamblr.linalg.arrays import Array
from streamblr.results.columns import determined_values, in_order_of_groups
from streamblr.results.formatting import aligned, html_table, number
from streamblr.results.keyed import AnySnapshot, KeyedFit, KeyedSnapshot
from streamblr.results.population import group_effects
from streamblr.results.snapshot import Fit
from streamblr.summaries.summary import LIFETIME


@dataclass(frozen=True, eq=False, repr=False)
class LevelEffects:
    """What `Model.effects` returns. It prints as a table, and pandas, Polars and DuckDB take it as one."""

    _table: pa.Table

    def to_arrow(self) -> pa.Table:
        """The columns level, term, rows, mean and se, after group and target where there are several."""
        return self._table

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._table.__arrow_c_stream__(requested_schema)

    def to_pandas(self) -> Any:
        return self._table.to_pandas()

    def to_records(self) -> list[dict[str, Any]]:
        """What `streamblr show` prints as JSON. Infinite and undefined numbers are None."""
        return [{name: None if v == np.inf else v for name, v in row.items()} for row in self._table.to_pylist()]

    def _cells(self, most: int | None) -> list[list[str]]:
        def cell(value: str | float | None) -> str:
            return value if isinstance(value, str) else f"{value:,}" if isinstance(value, int) else number(value)

        columns = [map(cell, column.to_pylist()) for column in self._table.slice(0, most).columns]
        return [self._table.column_names, *map(list, zip(*columns, strict=True))]

    def _rest(self, most: int | None) -> str:
        return "" if most is None or len(self._table) <= most else f"... and {len(self._table) - most:,} more effects"

    def text(self, most: int | None = None) -> str:
        return f"{aligned(self._cells(most), left=self._table.num_columns - 3)}\n{self._rest(most)}".rstrip()

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text(60)

    def _repr_html_(self) -> str:
        return f'<div class="tex2jax_ignore mathjax_ignore">{html_table(self._cells(200))}{self._rest(200)}</div>'


def _terms_of(design: Design, column: str) -> list[int]:
    """The categorical terms that vary with a column."""
    keys = list(dict.fromkeys(term.key for term in design.sparse))
    if not isinstance(column, str) or not (found := matches(column, keys)):
        known = f"Its categories are {listing(keys, 20)}." if keys else "It has only numeric terms."
        raise UsageError(f"The model has no category {column!r:.80}. {known}")
    return [i for i, term in enumerate(design.sparse) if term.key == keys[found[0]]]


def _rows(fit: Fit, term: int) -> Array:
    """(groups, levels): each level's total weight, before any forgetting. NaN if the model has only its slopes."""
    assert fit.summary is not None
    features, summary = fit.features, fit.summary[:, LIFETIME]
    key, own = features.design.sparse[term].key, features.levels[term]
    for i, (other, levels) in enumerate(zip(features.design.sparse, features.levels, strict=True)):
        if other.key == key and not other.numeric:
            codes = np.arange(len(own))
            if levels != own:  # a group need not have the slope of a level whose values were all zero
                codes = np.array([features.code(i, level) for level in own], np.intp)
            return np.asarray(summary.weight[:, None] * summary.mean[:, features.starts[i] + codes])
    return np.full((len(fit.keys), len(own)), np.nan)


def _as_rows(weights: Array, *, weighted: bool) -> pa.Array:
    return buffers.from_numpy(weights.round(6)) if weighted else buffers.from_numpy(weights.round()).cast(pa.int64())


def _of_term(fit: Fit, term: int) -> pa.Table:
    features, posterior, settings = fit.features, fit.posterior, fit.features.design.settings
    start, levels = 1 + features.starts[term], features.levels[term]
    member, level = np.nonzero(posterior.shown[:, start : start + len(levels)])
    group, target = np.divmod(member, len(settings.targets))
    columns = {
        "group": buffers.strings(fit.keys, group),
        "target": buffers.strings(settings.target_names, target),
        "level": buffers.strings(list(map(":".join, levels)), level),
        "term": buffers.strings([features.design.sparse[term].effect], np.zeros_like(level)),
        "rows": _as_rows(_rows(fit, term)[group, level], weighted=bool(settings.weight)),
    }
    for name in "mean", "se":
        columns[name] = buffers.from_numpy(determined_values(posterior, name)[member, start + level])
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def _of_keyed_term(fit: KeyedFit, term: Term, key: int, span: slice) -> pa.Table:
    posterior, directory, settings = fit.posterior, fit.directories[key], fit.keys.design.settings
    target = np.repeat(np.arange(len(settings.targets)), len(directory))
    totals = np.tile(posterior.summary.keys[key].totals[LIFETIME, directory.order], len(settings.targets))
    if all(other.numeric and other.bar is None for other in fit.keys.design.sparse if other.key == term.key):
        totals[:] = np.nan  # rows that were once in the dense form have not kept them
    columns = {
        "group": pa.nulls(len(target)),
        "target": buffers.strings(settings.target_names, target),
        "level": pa.concat_arrays([directory.level_names()] * len(settings.targets)),
        "term": buffers.strings([term.effect], np.zeros_like(target)),
        "rows": _as_rows(totals, weighted=bool(settings.weight)),
    }
    columns |= {name: buffers.from_numpy(getattr(posterior, name)[:, span].ravel()) for name in ("mean", "se")}
    return pa.Table.from_arrays(list(columns.values()), list(columns))


def level_effects(snapshot: AnySnapshot, column: str) -> LevelEffects:
    """The snapshot must have its summaries."""
    if not snapshot.rows:
        raise UsageError("The model has no rows yet, so it has no levels. Fit it first.")
    is_by = isinstance(column, str) and matches(column, [str(snapshot.design.settings.by)])
    if is_by and not isinstance(snapshot, KeyedSnapshot) and snapshot.population:
        return LevelEffects(group_effects(snapshot))
    settings, terms = snapshot.design.settings, _terms_of(snapshot.design, column)
    if isinstance(snapshot, KeyedSnapshot):
        fit, name = snapshot.fit, snapshot.design.sparse[terms[0]].key
        parts = [_of_keyed_term(fit, term, key, span) for term, key, _, span in fit.spans() if term.key == name]
    else:
        parts = [_of_term(fit, term) for fit in snapshot.fits for term in terms]
    table = pa.concat_tables(parts)
    table = table.drop_columns("group") if settings.by is None else in_order_of_groups(table)
    return LevelEffects(table.drop_columns("target") if len(settings.targets) == 1 else table)
