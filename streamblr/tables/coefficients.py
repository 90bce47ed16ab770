"""A model's coefficients as a table: for a terminal, a notebook, JSON or a data frame."""

from __future__ import annotations

import html
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from streamblr.design import buffers
from streamblr.design.columns import Kind
from streamblr.design.labels import by_value, printable
from streamblr.design.terms import Design
from streamblr.inference.prediction import quantile
from streamblr.linalg.arrays import Array, Mask
from streamblr.tables.fits import Fit
from streamblr.tables.flat import flat_columns, present_in


def jsonable(values: Array) -> Any:
    """Lists for JSON, which has no infinity or NaN."""
    finite = np.isfinite(values)
    return values.tolist() if finite.all() else np.where(finite, values, None).tolist()  # type: ignore[call-overload]


def number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.6g}"


def aligned(rows: list[list[str]], left: int = 1) -> str:
    """Text in columns, of which the first `left` are names and the others numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)


@dataclass(frozen=True, eq=False, repr=False)
class Coefficients:
    """What `Model.summary` returns. It prints as a table, and pandas, Polars and DuckDB take it as one."""

    design: Design
    fits: list[Fit]
    rows: int
    skipped: int
    missing: dict[str, int]
    level: float

    @cached_property
    def _flat(self) -> pa.Table:
        columns = flat_columns(self.design, self.fits)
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

    def _record(self, fit: Fit, group: int, present: Mask) -> dict[str, Any]:
        posterior, targets = fit.posterior, len(self.design.targets)
        members, shown = (
            slice(group * targets, (group + 1) * targets),
            np.flatnonzero(present[group * targets]),
        )
        determined = posterior.determined[members].all()

        def read(name: str) -> Any:
            if not determined:
                return None
            with np.errstate(all="ignore"):
                values = getattr(posterior, name)[members]
            values = (
                values[:, shown[:, None], shown] if name == "cov" else values[:, shown] if values.ndim == 2 else values
            )
            return jsonable(values[0] if targets == 1 else values if name == "cov" else values.T)

        record = {
            "rows": int(posterior.joint.rows[members.start]),
            "names": [posterior.penalty.layout.names[i] for i in shown],
        }
        record |= {name: read(name) for name in ("mean", "se", "cov", "noise_sd", "log_evidence", "strengths")}
        return record | {"dof": jsonable(posterior.dof[members.start])}

    def to_dict(self) -> dict[str, Any]:
        """What `streamblr show --json` prints. Infinite and undefined numbers are None."""
        settings = self.design.settings
        records: dict[str, dict[str, Any]] = {}
        for fit in self.fits:
            present = present_in(fit)
            records |= {key: self._record(fit, group, present) for group, key in enumerate(fit.keys)}
        common = {
            "target": settings.target_names[0] if len(settings.targets) == 1 else settings.target_names,
            "rows": self.rows,
            "skipped": self.skipped,
            "missing": dict(sorted(self.missing.items())),
            "prior": str(settings.prior),
        }
        if settings.by is None:
            return common | records[""]
        return common | {
            "by": settings.by,
            "groups": {key: records[key] for key in sorted(records, key=by_value)},
        }

    def facts(self) -> list[tuple[str, str]]:
        """The lines above the table, each a label and its text."""
        design, settings = self.design, self.design.settings
        terms = " + ".join([*["0"] * (not settings.intercept), *(term.name for term in design.terms)]) or "1"
        facts = [("Model", settings.formula or f"{' + '.join(settings.target_names)} ~ {terms}")]
        causes = ", ".join(
            f"{name} {count:,}" for name, count in sorted(self.missing.items(), key=lambda item: -item[1])
        )
        facts.append(
            (
                "Rows",
                f"{self.rows:,} used" + f", {self.skipped:,} skipped (missing: {causes})" * bool(self.skipped),
            )
        )
        facts.append(("Prior", str(settings.prior)))
        if settings.weight:
            facts.append(("Weights", settings.weight))
        if settings.forgetting:
            facts.append(("Half-life", str(settings.forgetting)))
        if computed := [target.name for target in design.targets if target.column is None]:
            facts.append(("Scale", f"coefficients and predictions are on the scale of {', '.join(computed)}"))
        plain = {factor.column for term in design.terms for factor in term.numeric}
        if timed := [
            n for n, column in design.columns.items() if n in plain and column.kind in (Kind.TIME, Kind.DURATION)
        ]:
            facts.append(("Units", f"seconds for {', '.join(timed)}"))
        if settings.by is not None:
            lost = sum(int((~fit.posterior.determined).sum()) for fit in self.fits) // len(design.targets)
            count = f"{sum(len(fit.keys) for fit in self.fits):,} by {settings.by}"
            return [
                *facts,
                ("Groups", count + f", of which a flat prior leaves {lost:,} undetermined" * bool(lost)),
            ]
        posterior = self.fits[0].posterior
        shape = "Gaussian" if posterior.gaussian else f"Student-t with {posterior.dof[0]:,.8g} degrees of freedom"
        facts.append(("Noise SD", f"{', '.join(map(number, posterior.noise_sd))} ({shape})"))
        if np.isfinite(posterior.log_evidence).all():
            facts.append(("Log evidence", ", ".join(f"{value:,.3f}" for value in posterior.log_evidence)))
        return facts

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
        facts = aligned([list(fact) for fact in self.facts()], left=2)
        return f"{facts}\n\n{aligned(self.cells(most), left=1 + len(self._labels))}\n{self.rest(most)}".rstrip()

    def __str__(self) -> str:
        return self.text()

    def __repr__(self) -> str:
        return self.text(60)

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        header, *body = self.cells(200)
        facts = "<br>".join(f"<b>{name}</b> {html.escape(text)}" for name, text in self.facts())
        rows = "".join(row("td", cells) for cells in body)
        table = f"<table><thead>{row('th', header)}</thead><tbody>{rows}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore"><p>{facts}</p>{table}{self.rest(200)}</div>'
