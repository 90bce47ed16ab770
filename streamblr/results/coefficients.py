"""A model's coefficients as a table: for a terminal, a notebook, JSON or a data frame."""

from __future__ import annotations

import html
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.labels import by_value
from streamblr.design.terms import Design
from streamblr.inference.prediction import quantile
from streamblr.results.facts import facts
from streamblr.results.formatting import aligned, jsonable, number
from streamblr.results.snapshot import Fit, Snapshot
from streamblr.runtime.lazy import cached_property


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients:
    """What `Model.summary` returns. It prints as a table, and pandas, Polars and DuckDB take it as one."""

    snapshot: Snapshot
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
        if self.design.settings.by is None:
            return table
        keys = columns["group"].to_pylist()
        rank = {key: i for i, key in enumerate(sorted(set(keys), key=by_value))}
        return table.take(buffers.from_numpy(np.argsort([rank[key] for key in keys], kind="stable")))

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

    def _record(self, fit: Fit, group: int) -> dict[str, Any]:
        posterior, members, single = fit.posterior, fit.members(group), len(self.design.targets) == 1
        shown, determined = np.flatnonzero(posterior.shown[members.start]), posterior.determined[members].all()

        def read(name: str) -> Any:
            if not determined:
                return None
            with np.errstate(all="ignore"):
                values = getattr(posterior, name)[members]
            values = values[(slice(None), *np.ix_(*[shown] * (values.ndim - 1)))]
            return jsonable(values[0] if single else values if name == "cov" else values.T)

        names = [posterior.penalty.layout.names[i] for i in shown]
        record = {"rows": int(posterior.rows[members.start]), "names": names}
        record |= {name: read(name) for name in ("mean", "se", "cov", "noise_sd", "log_evidence", "strengths")}
        return record | {"dof": jsonable(posterior.dof[members.start])}

    def to_dict(self) -> dict[str, Any]:
        """What `streamblr show --json` prints. Infinite and undefined numbers are None."""
        snapshot, settings = self.snapshot, self.design.settings
        records = {key: self._record(fit, group) for fit in snapshot.fits for group, key in enumerate(fit.keys)}
        common = {
            "target": settings.target_names[0] if len(settings.targets) == 1 else settings.target_names,
            "rows": snapshot.rows,
            "skipped": snapshot.skipped.rows,
            "missing": dict(sorted(snapshot.skipped.by_column.items())),
            "prior": str(settings.prior),
        }
        if settings.by is None:
            return common | records[""]
        return common | {"by": settings.by, "groups": {key: records[key] for key in sorted(records, key=by_value)}}

    def facts(self) -> list[tuple[str, str]]:
        """The lines above the table, each a label and its text."""
        return facts(self.snapshot)

    def cells(self, most: int | None) -> list[list[str]]:
        tail = 50 * (1 - self.level)
        header = [*self._labels, "coefficient", "mean", "se", f"{tail:.4g}%", f"{100 - tail:.4g}%"]
        columns = [column.to_pylist() for column in self.to_arrow().slice(0, most).columns]
        return [
            header,
            *([c if isinstance(c, str) else number(c) for c in row] for row in zip(*columns, strict=True)),
        ]

    def rest(self, most: int | None) -> str:
        hidden = 0 if most is None else self._flat.num_rows - most
        return f"... and {hidden:,} more coefficients" if hidden > 0 else ""

    def text(self, most: int | None = None) -> str:
        """The facts, and the first `most` coefficients."""
        above = aligned([list(fact) for fact in self.facts()], left=2)
        return f"{above}\n\n{aligned(self.cells(most), left=1 + len(self._labels))}\n{self.rest(most)}".rstrip()

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text(60)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *body = self.cells(200)
        above = "<br>".join(f"<b>{name}</b> {html.escape(text)}" for name, text in self.facts())
        rows = "".join(row("td", cells) for cells in body)
        table = f"<table><thead>{row('th', header)}</thead><tbody>{rows}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{above}</p>{table}{self.rest(200)}</div>'
