"""What a model is and what it has read, in the lines that stand above its coefficients."""

import numpy as np

from streamblr.design.columns import Kind
from streamblr.design.terms import Design
from streamblr.inference.mixed.posterior import MixedPosterior
from streamblr.inference.posterior import Posterior
from streamblr.results.formatting import number
from streamblr.results.keyed import AnySnapshot, KeyedSnapshot
from streamblr.results.population import population_components
from streamblr.results.snapshot import Snapshot

Fact = tuple[str, str]
_MOST_SDS = 6


def _formula(design: Design) -> str:
    settings = design.settings
    terms = [term.name for term in design.terms]
    right = " + ".join(terms if settings.intercept else ["0", *terms]) or "1"
    return settings.formula or f"{' + '.join(settings.target_names)} ~ {right}"


def _rows(snapshot: AnySnapshot) -> str:
    skipped, text = snapshot.skipped, f"{snapshot.rows:,} used"
    if snapshot.design.filter is not None:
        text += f", {skipped.filtered:,} filtered out"
    if skipped.bad:
        text += f", {skipped.bad:,} bad"
    if not skipped.rows:
        return text
    counts = sorted(skipped.by_column.items(), key=lambda item: (-item[1], item[0]))
    causes = ", ".join(f"{name} {count:,}" for name, count in counts)
    return f"{text}, {skipped.rows:,} skipped (missing: {causes})"


def _settings(design: Design) -> list[Fact]:
    settings = design.settings
    found = [] if settings.where is None else [("Where", " ".join(settings.where.splitlines()).strip())]
    found.append(("Prior", str(settings.prior)))
    if settings.weight:
        found.append(("Weights", settings.weight))
    if settings.forgetting:
        found.append(("Half-life", str(settings.forgetting)))
    if computed := [target.name for target in design.targets if target.column is None]:
        found.append(("Scale", f"coefficients and predictions are on the scale of {', '.join(computed)}"))
    plain = {factor.column for term in design.terms for factor in term.numeric}
    timed = [
        name for name, column in design.columns.items() if name in plain and column.kind in (Kind.TIME, Kind.DURATION)
    ]
    if timed:
        found.append(("Units", f"seconds for {', '.join(timed)}"))
    return found


def _groups(snapshot: Snapshot) -> list[Fact]:
    design = snapshot.design
    text = f"{sum(len(fit.keys) for fit in snapshot.fits):,} by {design.settings.by}"
    if lost := sum(int((~fit.posterior.determined).sum()) for fit in snapshot.fits) // len(design.targets):
        text += f", of which a flat prior leaves {lost:,} undetermined"
    if not snapshot.population:
        return [("Groups", text)]
    between = population_components(snapshot.fits[0].features, snapshot.population)[str(design.settings.by)]
    sds = ["/".join(map(number, np.ravel(sd))) for sd in between.sd]
    each = [f"{name} {sd}" for name, sd in zip(between.names, sds, strict=True)]
    rest = f" and {len(each) - _MOST_SDS:,} more" if len(each) > _MOST_SDS else ""
    return [("Groups", f"{text}, pooled"), ("SD between", ", ".join(each[:_MOST_SDS]) + rest)]


def _fit(posterior: Posterior | MixedPosterior) -> list[Fact]:
    dof = ", ".join(dict.fromkeys(f"{round(value, 1):,.12g}" for value in posterior.dof))
    shape = "Gaussian" if posterior.gaussian else f"Student-t with {dof} degrees of freedom"
    found = [("Noise SD", f"{', '.join(map(number, posterior.noise_sd))} ({shape})")]
    if np.isinf(posterior.noise_sd).all():
        cause = "too few rows" if np.isnan(posterior.constants).any() else "the target has not varied"
        found = [("Noise SD", f"unknown ({cause})")]
    if np.isfinite(posterior.log_evidence).all():
        found.append(("Log evidence", ", ".join(f"{value:,.3f}" for value in posterior.log_evidence)))
    return found


def facts(snapshot: AnySnapshot) -> list[Fact]:
    """Each a label and its text."""
    design = snapshot.design
    if isinstance(snapshot, KeyedSnapshot):
        outcome = _fit(snapshot.fit.posterior)
    else:
        outcome = _fit(snapshot.fits[0].posterior) if design.settings.by is None else _groups(snapshot)
    return [("Model", _formula(design)), ("Rows", _rows(snapshot)), *_settings(design), *outcome]
