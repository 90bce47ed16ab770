"""The report: which sections it has, and what each says."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np

from streamblr.checkpoint import load_model
from streamblr.errors import DataError, UsageError
from streamblr.io.opening import text_options
from streamblr.io.sources import discover
from streamblr.io.writers import open_output, require_apart
from streamblr.report import charts
from streamblr.report.diagnostics import Diagnostics, diagnose
from streamblr.report.effects import Effects, Panel, Regression
from streamblr.report.lettering import shortened
from streamblr.report.markup import box, document, facts, figure, folded, table, tag
from streamblr.report.provenance import provenance
from streamblr.tables.coefficients import number

# What keeps the page small and quick for any model. It says so wherever it leaves something out.
_MOST_TARGETS, _MOST_PANELS, _MOST_PAIRS = 6, 12, 10
_MOST_GROUPS_DRAWN, _MOST_GROUPS_LISTED, _MOST_COEFFICIENTS = 4, 200, 5_000


def _drawn(panels: list[Panel]) -> Iterator[str]:
    yield box("columns", (figure(charts.intervals([panel])) for panel in panels[:_MOST_PANELS]))
    if len(panels) > _MOST_PANELS:
        yield tag("p", f"{len(panels) - _MOST_PANELS:,} more terms are only in the table of coefficients.")
    if any(np.isinf(panel.values).any() for panel in panels):
        yield tag("p", "A dotted interval is infinite: there are too few rows yet to learn the noise.")


def _correlations(effects: Effects, regression: Regression) -> str:
    pairs = regression.strongest_pairs(_MOST_PAIRS, {term.name for term in effects.design.sparse})
    listed = table(["strongest pairs", "", "correlation"], ([a, b, f"{r:+.3f}"] for a, b, r in pairs), names=2)
    caption = "Near +1 or -1, the data pin down a combination of two effects far better than either one."
    return box("columns", [figure(charts.correlations(regression), caption), listed * bool(pairs)])


def _titled(effects: Effects) -> Iterator[tuple[int, str]]:
    """The targets that are drawn, each with a heading if there are several."""
    for target, name in enumerate(effects.targets[:_MOST_TARGETS]):
        yield target, tag("h3", name) * (len(effects.targets) > 1)


def _coefficients(effects: Effects) -> str:
    header, *rows = effects.table.cells(_MOST_COEFFICIENTS)
    rest = effects.table.rest(_MOST_COEFFICIENTS)
    parts = [
        table(header, rows, names=len(header) - 4),
        tag("p", f"{rest}: Model.summary() and `streamblr show` list them all.") * bool(rest),
    ]
    return folded("Table of coefficients, in their own units", parts, shown=len(rows) <= charts.MOST_ROWS)


def _single(effects: Effects) -> Iterator[str]:
    regressions = [(heading, effects.regression("", target)) for target, heading in _titled(effects)]
    for heading, regression in regressions:
        yield from [heading, *_drawn(regression.panels)]
    yield _coefficients(effects)
    if len(regressions[0][1].names) > 1:
        yield tag("h2", "Posterior correlations")
        yield from (heading + _correlations(effects, regression) for heading, regression in regressions)


def _group(effects: Effects, key: str) -> Iterator[str]:
    for target, heading in _titled(effects):
        regression = effects.regression(key, target)
        yield from [heading, *_drawn(regression.panels)]
        if len(regression.names) > 1:
            yield _correlations(effects, regression)


def _grouped(effects: Effects) -> Iterator[str]:
    by, groups = str(effects.design.settings.by), effects.groups
    for target, heading in _titled(effects):
        yield from [heading, *_drawn(effects.across_groups(target))]
    yield _coefficients(effects)
    yield tag("h2", "Groups")
    least, median, most = (groups[i][1] for i in (-1, len(groups) // 2, 0))
    sizes = f"Rows in a group: from {least:,} to {most:,}, with a median of {median:,}."
    cut = f" These are the largest {_MOST_GROUPS_LISTED} of {len(groups):,}." * (len(groups) > _MOST_GROUPS_LISTED)
    yield tag("p", sizes + cut)
    rows = (
        [key, f"{count:,}", "undetermined" if noise is None else ", ".join(map(number, noise))]
        for key, count, noise in groups[:_MOST_GROUPS_LISTED]
    )
    yield table([by, "rows", "noise SD"], rows)
    yield tag(
        "p", "Intervals and posterior correlations for the largest groups. Model.plot(group=...) draws any other."
    )
    for key in [key for key, _, noise in groups if noise is not None][:_MOST_GROUPS_DRAWN]:
        yield folded(f"{by} = {key}", _group(effects, key))


def _checks(effects: Effects, found: Diagnostics) -> Iterator[str]:
    scores = found.scores
    notes = [f"Rows scored: {scores.rows:,}."]
    notes += [f"Skipped for a missing value: {found.skipped:,}."] * bool(found.skipped)
    notes += [f"Not scored, for want of a finite interval: {found.unscored:,}."] * bool(found.unscored)
    yield tag("h2", "Predictions against the data")
    yield tag("p", " ".join([*notes, "Rows that the model has learned from flatter it."]))
    if not scores.rows:
        return
    header = ["scale", "RMSE", "R²", "mean log density", *(f"in {float(p):.0%} interval" for p in scores.coverage)]
    columns = [[f"{v:.4g}" for v in np.ravel(one)] for one in (scores.rmse, scores.r2, scores.mean_log_density)]
    columns += [[f"{v:.1%}" for v in np.ravel(share)] for share in scores.coverage.values()]
    yield table(header, zip(effects.targets, *columns, strict=True))
    sampled = f"From {found.sample.shape[-1]:,} rows. Look for a bend or a fan. Any lines mark 5%, 50% and 95%."
    for target, heading in _titled(effects):
        drawings = [
            figure(charts.calibration(found, target), "Above the diagonal, intervals are too wide; below, too narrow."),
            figure(charts.errors(found, target), "The model expects the dashed curve. The end bars hold all beyond."),
            figure(charts.residuals(found, target, effects.targets[target]), sampled),
        ]
        yield heading + box("row", drawings)


def _sections(effects: Effects, found: Diagnostics | None) -> Iterator[str]:
    yield facts((name, shortened(text, 300)) for name, text in effects.table.facts())
    if len(effects.targets) > _MOST_TARGETS:
        yield tag("p", f"Charts cover the first {_MOST_TARGETS} targets. Model.plot(target=...) draws any other.")
    yield tag("h2", "Effects")
    yield tag(
        "p",
        "In the units of the target: the change for one standard deviation (SD) of a numeric column, or for "
        "being at a level. Grey bars include zero.",
    )
    yield from _single(effects) if effects.design.settings.by is None else _grouped(effects)
    if found is not None:
        yield from _checks(effects, found)


def write(
    checkpoint: str,
    sources: Sequence[str],
    output: str,
    *,
    level: float = 0.95,
    threads: int | None = None,
    **text: Any,
) -> None:
    """Write the page atomically. Any sources are read once, and `text` takes the options of `fit` for them."""
    model, inputs = load_model(checkpoint), discover(sources).sources if sources else []
    require_apart(output, checkpoint, inputs)
    if output != "-" and not output.partition("?")[0].lower().endswith((".html", ".htm")):
        raise UsageError("`output=` must end in .html, or be '-' for standard output.")
    effects, found = Effects(model, level), None
    # Opened first, so that a folder that cannot be written is found before a long pass.
    with open_output(output) as stream, matplotlib.style.context("default"):
        options = text_options(model.ledger.options, text)
        if sources and (found := diagnose(model.predictor(), inputs, options, threads)) is None:
            raise DataError("The sources hold no rows. Leave them out for a report on the model alone.")
        parts = [*_sections(effects, found), *provenance(model.ledger, effects.table)]
        stream.write(document(f"Model of {shortened(', '.join(effects.targets), 80)}", parts).encode())
