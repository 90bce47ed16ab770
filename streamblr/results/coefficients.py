"""A model's coefficients as a table: for a terminal, a notebook, JSON or a data frame."""

from __future__ import annotations

import html
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.labels import by_value, printable
from streamblr.design.terms import Design, Term
from streamblr.inference.mixed.posterior import MixedPosterior
from streamblr.inference.posterior import Posterior
from streamblr.inference.prediction import quantile
from streamblr.linalg.arrays import Indices
from streamblr.results.columns import in_order_of_groups
from streamblr.results.components import Component, components, keyed_components, term_cells
from streamblr.results.facts import facts
from streamblr.results.formatting import aligned, html_table, jsonable, number
from streamblr.results.keyed import AnySnapshot, KeyedSnapshot
from streamblr.results.population import population_components
from streamblr.runtime.lazy import cached_property

# An abridged category with more levels than the first number shows the second at each end.
_LONGEST_CATEGORY, _EXTREMES = 8, 3

_Row = tuple[Any, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients:
    """What `Model.summary` returns. It prints as a table, and pandas, Polars and DuckDB take it as one."""

    snapshot: AnySnapshot
    level: float

    @property
    def design(self) -> Design:
        return self.snapshot.design

    @cached_property
    def _flat(self) -> pa.Table:
        columns = self.snapshot.table()
        mean, se, dof = (buffers.floats(columns[name]) for name in ("mean", "se", "dof"))
        reach = quantile(self.level, dof) * se
        columns |= {"lower": buffers.from_numpy(mean - reach), "upper": buffers.from_numpy(mean + reach)}
        table = pa.Table.from_arrays(list(columns.values()), list(columns))
        return table if self.design.settings.by is None else in_order_of_groups(table)

    @property
    def _labels(self) -> list[str]:
        return ["group"] * (self.design.settings.by is not None) + ["target"] * (len(self.design.targets) > 1)

    def to_arrow(self) -> pa.Table:
        """The columns name, mean, se, lower and upper, after group and target where there are several."""
        return self._flat.select([*self._labels, "name", "mean", "se", "lower", "upper"])

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_pandas(self) -> Any:
        return self.to_arrow().to_pandas()

    def _record(
        self, posterior: Posterior | MixedPosterior, members: slice, pooled: dict[str, Component]
    ) -> dict[str, Any]:
        single = len(self.design.targets) == 1
        shown, determined = np.flatnonzero(posterior.shown[members.start]), posterior.determined[members].all()

        def read(name: str) -> Any:
            if not determined:
                return None
            with np.errstate(all="ignore"):
                values = getattr(posterior, name)[members]
            values = values[(slice(None), *np.ix_(*[shown] * (values.ndim - 1)))]
            return jsonable(values[0] if single else values if name == "cov" else values.T)

        names = [posterior.names[i] for i in shown]
        record = {"rows": int(posterior.rows[members.start]), "names": names}
        has_cov = isinstance(posterior, Posterior) or len(shown) <= self.design.settings.max_coefficients
        for name in "mean", "se", *(["cov"] if has_cov else []), "noise_sd", "log_evidence", "strengths":
            record[name] = read(name)
        dof = (
            posterior.penalty.reported_dof(posterior.dof[members])
            if isinstance(posterior, Posterior)
            else posterior.reported_dof
        )
        return record | {
            "dof": jsonable(np.asarray(dof)),
            "components": {key: one.to_dict() for key, one in pooled.items()},
        }

    def _records(self) -> dict[str, dict[str, Any]]:
        if isinstance(snapshot := self.snapshot, KeyedSnapshot):
            return {"": self._record(snapshot.fit.posterior, slice(0, None), keyed_components(snapshot.fit))}
        return {
            key: self._record(fit.posterior, fit.members(group), pooled)
            for fit in snapshot.fits
            for group, (key, pooled) in enumerate(zip(fit.keys, components(self.design, fit.posterior), strict=True))
        }

    def to_dict(self) -> dict[str, Any]:
        """What `streamblr show --json` prints. Infinite and undefined numbers are None."""
        snapshot, settings, records = self.snapshot, self.design.settings, self._records()
        common: dict[str, Any] = {
            "target": settings.target_names[0] if len(settings.targets) == 1 else settings.target_names,
            "rows": snapshot.rows,
            "skipped": snapshot.skipped.rows,
            "missing": dict(sorted(snapshot.skipped.by_column.items())),
            "where": settings.where,
            "filtered": snapshot.skipped.filtered,
            "bad": snapshot.skipped.bad,
            "prior": str(settings.prior),
        }
        if settings.by is None:
            return common | records[""]
        if not isinstance(snapshot, KeyedSnapshot) and snapshot.population:
            pooled = population_components(snapshot.fits[0].features, snapshot.population)
            common["components"] = {column: one.to_dict() for column, one in pooled.items()}
            common["population"] = (usual := snapshot.newcomer) and self._record(usual.posterior, usual.members(0), {})
        return common | {"by": settings.by, "groups": {key: records[key] for key in sorted(records, key=by_value)}}

    def facts(self) -> list[tuple[str, str]]:
        """The lines above the table, each a label and its text."""
        return facts(self.snapshot)

    def terms(self) -> list[list[str]]:
        """What is assumed of each term, under a header."""
        return term_cells(self.snapshot)

    def _rows(self, table: pa.Table | None = None) -> Iterator[_Row]:
        for batch in (self.to_arrow() if table is None else table).to_batches(1024):
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    def _cells(self, rows: Iterable[_Row]) -> list[list[str]]:
        tail = 50 * (1 - self.level)
        header = [*self._labels, "coefficient", "mean", "se", f"{tail:.4g}%", f"{100 - tail:.4g}%"]
        return [header, *([cell if isinstance(cell, str) else number(cell) for cell in row] for row in rows)]

    def cells(self, most: int | None) -> list[list[str]]:
        return self._cells(islice(self._rows(), most))

    def cells_of(self, rows: Indices) -> list[list[str]]:
        return self._cells(self._rows(self.to_arrow().take(buffers.from_numpy(rows))))

    def rest(self, most: int | None) -> str:
        hidden = 0 if most is None else self._flat.num_rows - most
        return f"... and {hidden:,} more coefficients" if hidden > 0 else ""

    def _runs(self) -> Iterator[tuple[Term | None, int]]:
        """The rows in order, as runs of one categorical term or of none, and each run's length."""
        if isinstance(snapshot := self.snapshot, KeyedSnapshot):
            sizes = {term.name: span.stop - span.start for term, _, _, span in snapshot.fit.spans()}
            for _ in self.design.targets:
                yield None, int(self.design.settings.intercept)
                for term in self.design.terms:
                    yield (term, sizes[term.name]) if term.categorical else (None, term.width or 1)
            return
        name = len(self._labels)
        terms = {
            fit.features.layout.names[1 + start + i]: term
            for fit in snapshot.fits
            for term, start, levels in zip(self.design.sparse, fit.features.starts, fit.features.levels, strict=True)
            for i in range(len(levels))
        }
        for (_, own), run in groupby(self._rows(), lambda row: (row[:name], terms.get(row[name]))):
            yield own, len(list(run))

    def _abridged(self, see_all: Callable[[str], str]) -> Iterator[tuple[_Row | str, int]]:
        """The rows, with a note in place of the middle of each long category, and how many each stands for."""
        table, start = self.to_arrow(), 0
        for term, length in self._runs():
            run, start = table.slice(start, length), start + length
            if length <= _LONGEST_CATEGORY or term is None:
                yield from ((row, 1) for row in self._rows(run))
                continue
            order = np.argsort(-np.nan_to_num(buffers.floats(buffers.whole(run["mean"]))), kind="stable")
            rows = list(self._rows(run.take(buffers.from_numpy(np.append(order[:_EXTREMES], order[-_EXTREMES:])))))
            yield from ((row, 1) for row in rows[:_EXTREMES])
            yield printable(f"... {length - len(rows):,} levels in between: {see_all(term.key)}"), length - len(rows)
            yield from ((row, 1) for row in rows[-_EXTREMES:])

    def text(self, most: int | None = None, see_all: Callable[[str], str] | None = None) -> str:
        """The facts, the terms, and the first `most` lines of coefficients.

        With `see_all`, which tells how to list a column's levels, a long category shows its highest and lowest.
        """
        entries = list(islice(self._abridged(see_all) if see_all else ((row, 1) for row in self._rows()), most))
        cells = self._cells(entry for entry, _ in entries if not isinstance(entry, str))
        lines = iter(aligned(cells, left=1 + len(self._labels)).split("\n"))
        table = [next(lines), *(entry if isinstance(entry, str) else next(lines) for entry, _ in entries)]
        parts = [aligned([list(fact) for fact in self.facts()], left=2)]
        if self.design.terms:
            parts.append(aligned(self.terms(), left=2))
        parts.append("\n".join([*table, self.rest(sum(count for _, count in entries))]))
        return "\n\n".join(parts).rstrip()

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text(60)

    def _repr_html_(self) -> str:
        above = "<br>".join(f"<b>{name}</b> {html.escape(text)}" for name, text in self.facts())
        tables = html_table(self.terms()) + html_table(self.cells(200))
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{above}</p>{tables}{self.rest(200)}</div>'
