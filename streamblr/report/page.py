"""The report's numbers and charts. templates/page.html lays them out, and holds the words."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib.style
import numpy as np

from streamblr.checks.diagnostics import Diagnostics, diagnose
from streamblr.design.settings import MissingWords
from streamblr.errors import DataError, UsageError
from streamblr.io.overwriting import require_replaceable
from streamblr.io.scan import Scan
from streamblr.io.writers import open_output
from streamblr.ledger.entries import Ledger
from streamblr.loading import load_model
from streamblr.plots import charts
from streamblr.plots.effects import Effects, Panel, Regression
from streamblr.plots.keyed_effects import AnyEffects, KeyedEffects, effects_of
from streamblr.plots.text import shortened
from streamblr.report.markup import inline_svg, render
from streamblr.report.provenance import provenance
from streamblr.results.formatting import number
from streamblr.results.predictor import Predictor

# What keeps the page small and quick for any model. It says so wherever it leaves something out.
_MOST_TARGETS, _MOST_PANELS, _MOST_PAIRS = 6, 12, 10
_MOST_GROUPS_DRAWN, _MOST_GROUPS_LISTED, _MOST_COEFFICIENTS = 4, 200, 5_000
_MOST_LEVELS_LISTED = 200  # of each term of a keyed model

# What a template is given. Its keys are the names that the template uses.
Context = dict[str, object]


def _drawn_targets(effects: AnyEffects) -> list[tuple[int, str]]:
    return list(enumerate(effects.targets[:_MOST_TARGETS]))


def _intervals(panels: list[Panel]) -> Context:
    return {
        "charts": [inline_svg(charts.intervals([panel])) for panel in panels[:_MOST_PANELS]],
        "left_out": max(0, len(panels) - _MOST_PANELS),
        "any_infinite": any(np.isinf(panel.values).any() for panel in panels),
    }


def _correlations(effects: AnyEffects, regression: Regression) -> Context | None:
    if len(regression.names) < 2:
        return None
    pairs = regression.strongest_pairs(_MOST_PAIRS, {term.name for term in effects.design.sparse})
    return {"chart": inline_svg(charts.correlations(regression)), "pairs": [[a, b, f"{r:+.3f}"] for a, b, r in pairs]}


def _regressions(effects: AnyEffects, key: str) -> list[Context]:
    """One for each target that is drawn, of the group `key` or, for "", of a model without groups."""
    found = [(name, effects.regression(key, target)) for target, name in _drawn_targets(effects)]
    return [
        {"target": name, "intervals": _intervals(one.panels), "correlations": _correlations(effects, one)}
        for name, one in found
    ]


def _across_groups(effects: Effects) -> list[Context]:
    return [
        {"target": name, "intervals": _intervals(effects.across_groups(target)), "correlations": None}
        for target, name in _drawn_targets(effects)
    ]


def _coefficients(effects: AnyEffects) -> Context:
    if isinstance(effects, KeyedEffects):
        header, *rows = effects.table.cells_of(effects.extremes(_MOST_LEVELS_LISTED)[:_MOST_COEFFICIENTS])
    else:
        header, *rows = effects.table.cells(_MOST_COEFFICIENTS)
    rest = effects.table.rest(len(rows))
    return {"header": header, "rows": rows, "rest": rest, "unfolded": len(rows) <= charts.MOST_ROWS}


def _groups(effects: Effects) -> Context:
    groups = effects.groups  # the largest first
    determined = [key for key, _, noise in groups if noise is not None]
    return {
        "by": effects.design.settings.by,
        "sizes": [count for _, count, _ in groups],
        "listed": [
            [key, f"{count:,}", "undetermined" if noise is None else ", ".join(map(number, noise))]
            for key, count, noise in groups[:_MOST_GROUPS_LISTED]
        ],
        "drawn": [(key, _regressions(effects, key)) for key in determined[:_MOST_GROUPS_DRAWN]],
    }


def _checks(effects: AnyEffects, found: Diagnostics) -> Context:
    scores = found.scores
    counts: Context = {"scored": scores.rows, "skipped": found.skipped, "unscored": found.unscored}
    if not scores.rows:
        return counts
    header = ["scale", "RMSE", "R²", "mean log density", *(f"in {float(p):.0%} interval" for p in scores.coverage)]
    columns = [[f"{v:.4g}" for v in np.ravel(one)] for one in (scores.rmse, scores.r2, scores.mean_log_density)]
    columns += [[f"{v:.1%}" for v in np.ravel(share)] for share in scores.coverage.values()]
    drawn = [
        {
            "target": name,
            "calibration": inline_svg(charts.calibration(found, target)),
            "errors": inline_svg(charts.errors(found, target)),
            "residuals": inline_svg(charts.residuals(found, target, name)),
        }
        for target, name in _drawn_targets(effects)
    ]
    rows = list(zip(effects.targets, *columns, strict=True))
    return counts | {"header": header, "rows": rows, "drawn": drawn, "sampled": found.sample.shape[-1]}


def _page(effects: AnyEffects, found: Diagnostics | None, ledger: Ledger) -> Context:
    grouped = effects if isinstance(effects, Effects) and effects.design.settings.by is not None else None
    keyed = {"terms": effects.table.terms(), "most_levels": _MOST_LEVELS_LISTED}
    return {
        "title": f"Model of {shortened(', '.join(effects.targets), 80)}",
        "facts": [(name, shortened(text, 300)) for name, text in effects.table.facts()],
        "n_targets": len(effects.targets),
        "regressions": _across_groups(grouped) if grouped else _regressions(effects, ""),
        "keyed": keyed if isinstance(effects, KeyedEffects) else None,
        "coefficients": _coefficients(effects),
        "groups": _groups(grouped) if grouped else None,
        "checks": None if found is None else _checks(effects, found),
        "read": provenance(ledger, effects.snapshot),
    }


def write(
    checkpoint: str,
    sources: Sequence[str],
    output: str,
    *,
    level: float = 0.95,
    threads: int | None = None,
    missing_values: MissingWords = None,
    **text: str | None,
) -> None:
    """Write the page atomically. Any sources are read once, and `text` takes the options of `fit` for them."""
    model = load_model(checkpoint)
    snapshot = model.snapshot(summaries=True, missing_values=missing_values)
    scan = Scan.of(sources, snapshot.design, model.ledger.options, text, threads) if sources else None
    require_replaceable(output, model.ledger.paths, scan.inputs if scan else [], list(snapshot.design.columns))
    if output != "-" and not output.partition("?")[0].lower().endswith((".html", ".htm")):
        raise UsageError("`output=` must end in .html, or be '-' for standard output.")
    effects, found = effects_of(snapshot, level), None
    # Opened first, so that a folder that cannot be written is found before a long pass.
    with open_output(output) as stream, matplotlib.style.context("default"):
        if scan and (found := diagnose(Predictor(snapshot), scan.filtered(snapshot.design))) is None:
            raise DataError("The sources hold no rows. Leave them out for a report on the model alone.")
        stream.write(render("page.html", _page(effects, found, model.ledger)).encode())
