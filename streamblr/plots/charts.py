"""The figures. None touches pyplot or matplotlib's settings."""

from __future__ import annotations

from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy import special

from streamblr.checks.diagnostics import EDGES, STATED, Diagnostics
from streamblr.errors import UndeterminedError, UsageError
from streamblr.linalg.arrays import Array
from streamblr.plots.effects import Effects, Panel, Regression
from streamblr.plots.keyed_effects import effects_of
from streamblr.plots.text import literal, shortened, width
from streamblr.results.keyed import AnySnapshot

BLUE, ORANGE, GREY, FAINT, INK = "#1f66ad", "#d0661a", "#8b95a1", "#e6e9ed", "#252c35"
MOST_ROWS = 30
# Sizes in inches. They are fixed by hand because a layout engine measures every label, which takes seconds.
_WIDTH, _ROW, _ABOVE, _BELOW, _LETTER = 6.2, 0.2, 0.4, 0.6, 0.08
_HISTOGRAM, _BINS = 1.2, 60
_NAMED_CELLS = 30
_POINTS = 4_000


def _axes(figure: Figure, box: tuple[float, float, float, float], title: str, x: str = "", y: str = "") -> Axes:
    """`box` is the left, bottom, width and height in inches."""
    across, up = figure.get_size_inches()
    axes = figure.add_axes((box[0] / across, box[1] / up, box[2] / across, box[3] / up))
    title, x, y = shortened(title, int(across * 10)), shortened(x, int(across * 11)), shortened(y, 40)
    top = (box[1] + box[3] + 0.13) / up
    figure.text(0.08 / across, top, title, size=10, weight="bold", color=INK, **literal(title))
    axes.set_xlabel(x, size=8.5, color=INK, **literal(x))
    axes.set_ylabel(y, size=8.5, color=INK, **literal(y))
    axes.tick_params(labelsize=8.5, length=0, labelcolor=INK)
    axes.spines[:].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(color=FAINT)
    return axes


def _draw(axes: Axes, panel: Panel, names: list[str]) -> None:
    estimate, lower, upper = panel.values
    finite = np.append(panel.values[np.isfinite(panel.values)], 0.0)
    margin = 0.05 * (np.ptp(finite) or 20.0)
    left, right, rows = finite.min() - margin, finite.max() + margin, np.arange(len(names))
    colours = np.where(lower > 0, BLUE, np.where(upper < 0, ORANGE, GREY)).tolist()
    styles = ["solid" if np.isfinite(end) else "dotted" for end in upper]
    axes.axvline(0, color=GREY, linewidth=0.9)
    axes.hlines(rows, np.maximum(lower, left), np.minimum(upper, right), colours, linestyles=styles, linewidth=1.8)  # type: ignore[arg-type]
    axes.scatter(estimate, rows, s=20, c=colours, zorder=3)
    axes.set(xlim=(left, right), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.set_yticks(rows, names, **literal(*names))
    axes.grid(False, axis="y")
    for row, value in enumerate(estimate):
        text = f"{value:,.0f}" if 100 <= abs(value) < 1e6 else f"{value:z.3g}"
        axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", size=8, color=INK)


def _draw_histogram(axes: Axes, estimates: Array) -> None:
    """The counts are on a log scale, so that the few extreme levels show beside a million ordinary ones."""
    margin = 1e-6 * (np.abs(estimates).max() or 1.0)  # equal estimates still need bins of some width
    counts, edges = np.histogram(estimates, _BINS, (estimates.min() - margin, estimates.max() + margin))
    axes.stairs(counts, edges, fill=True, color=BLUE, alpha=0.75)
    axes.set(yscale="log", ylim=(0.5, max(2 * counts.max(), 12)))
    axes.minorticks_off()
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter("{x:,.0f}")


def intervals(panels: list[Panel], most: int = MOST_ROWS) -> Figure:
    """A dot and a bar for each row, grey where the bar includes zero and dotted where it has no end."""
    largest = [panel.largest(most) for panel in panels]
    names = [[shortened(name, 28) for name in panel.names] for panel in largest]
    left = 0.3 + _LETTER * max(10, *(width(name) for own in names for name in own))
    heights = [_ROW * (len(own) + 0.2) for own in names]
    histograms = [panel.with_histogram and len(panel.names) > most for panel in panels]
    top = sum(heights) + (len(panels) + sum(histograms)) * (_ABOVE + _BELOW) + sum(histograms) * _HISTOGRAM
    top += sum(_ROW for panel in panels if panel.note)
    figure, across = Figure((_WIDTH, top)), _WIDTH - left - 0.8
    for whole, panel, own, height, has_histogram in zip(panels, largest, names, heights, histograms, strict=True):
        top -= _ABOVE + height + _BELOW
        axes = _axes(figure, (left, top + _BELOW, across, height), panel.title, panel.axis)
        axes.xaxis.set_label_coords(0.5, (top + 0.3) / figure.get_figheight(), figure.transFigure)
        _draw(axes, panel, own)
        if note := shortened(panel.note, 75):
            figure.text(0.5, top / figure.get_figheight(), note, ha="center", size=8.5, color=INK, **literal(note))
            top -= _ROW
        if has_histogram:
            top -= _ABOVE + _HISTOGRAM + _BELOW
            box, title = (left, top + _BELOW, across, _HISTOGRAM), f"All {len(whole.names):,} levels"
            _draw_histogram(_axes(figure, box, title, "Estimated effect", "Levels"), whole.values[0])
    return figure


def plot(snapshot: AnySnapshot, level: float, most: int, target: str | None, key: str | None) -> Figure:
    """See `Model.plot`."""
    effects = effects_of(snapshot, level)
    if not isinstance(most, int | np.integer) or most < 1:
        raise UsageError(f"most must be a positive integer, not {most!r}.")
    if target not in (None, *effects.targets):
        raise UsageError(f"There is no target {target!r}. The model has {', '.join(map(repr, effects.targets))}.")
    panels: list[Panel] = []
    for t, name in enumerate(effects.targets):
        if target not in (None, name):
            continue
        if isinstance(effects, Effects) and snapshot.design.settings.by is not None and key is None:
            panels += effects.across_groups(t)
        else:
            panels += effects.regression(key or "", t).panels
    if not panels:
        raise UndeterminedError("A flat prior leaves every group undetermined. Add rows, or use the default prior.")
    return intervals(panels, most)


def correlations(regression: Regression) -> Figure:
    """Each coefficient is named where there is room, and otherwise each wide term."""
    count = len(regression.names)
    ticks: dict[float, str] = dict(enumerate(regression.names))
    if count > _NAMED_CELLS:
        runs = [list(run) for _, run in groupby(range(count), regression.terms.__getitem__)]
        wide = {(run[0] + run[-1]) / 2: regression.terms[run[0]] for run in runs if len(run) * _NAMED_CELLS >= count}
        spaced = range(0, count, -(-count // 15))
        ticks = wide or {i: regression.names[i] for i in spaced}
    names = [shortened(name, 20) for name in ticks.values()]
    margin = 0.3 + _LETTER * max(map(width, names))
    side = min(_WIDTH - margin - 1.0, 1.0 + 0.4 * count)
    figure = Figure((_WIDTH, margin + side + _ABOVE))
    axes = _axes(figure, (margin, margin, side, side), "Correlations between the effects")
    style = {"cmap": "RdBu", "vmin": -1, "vmax": 1, "interpolation": "none" if count <= 600 else "antialiased"}
    image = axes.imshow(regression.correlations.astype(np.float32), **style)  # type: ignore[arg-type]
    axes.set_xticks(list(ticks), names, rotation=90, **literal(*names))
    axes.set_yticks(list(ticks), names, **literal(*names))
    axes.grid(False)
    bar = figure.colorbar(image, axes.inset_axes((1 + 0.15 / side, 0, 0.12 / side, 1)), ticks=[-1, 0, 1])
    bar.ax.tick_params(labelsize=8.5, length=0)
    bar.ax.spines[:].set_visible(False)
    return figure


def _small(title: str, x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure((4.1, 3.3))
    return figure, _axes(figure, (0.8, 0.55, 3.05, 2.3), title, x, y)


def calibration(found: Diagnostics, target: int) -> Figure:
    figure, axes = _small("Calibration", "Stated probability of the interval", "Rows inside it")
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="dashed", linewidth=1)
    axes.plot(STATED, found.coverage(target), color=BLUE, linewidth=2)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_formatter(PercentFormatter(1))
    return figure


def errors(found: Diagnostics, target: int) -> Figure:
    figure, axes = _small("Size of the errors", "Standard errors from the prediction", "Rows")
    counts = found.errors[target]
    axes.stairs(counts, EDGES, fill=True, color=BLUE, alpha=0.75)
    expected = counts.sum() * np.diff(special.ndtr(EDGES))
    axes.plot((EDGES[1:] + EDGES[:-1]) / 2, expected, color=INK, linestyle="dashed", linewidth=1)
    return figure


def residuals(found: Diagnostics, target: int, name: str) -> Figure:
    figure, axes = _small("Residuals", f"Predicted {name}", "Outcome less prediction")
    sample = found.sample[:, target]
    points = sample[:, :: -(-sample.shape[1] // _POINTS)]
    alpha = float(np.clip(300 / points.shape[1], 0.2, 0.8))
    axes.axhline(0, color=GREY, linewidth=0.9)
    axes.scatter(points[0], points[1], s=7, color=BLUE, alpha=alpha, linewidths=0, rasterized=True)
    if (bins := min(sample.shape[1] // 200, 40)) > 1:
        parts = np.array_split(sample[:, np.argsort(sample[0])], bins, axis=1)
        centres = [np.median(part[0]) for part in parts]
        low, middle, high = np.array([np.quantile(part[1], [0.05, 0.5, 0.95]) for part in parts]).T
        for line, thickness in (low, 1), (middle, 2), (high, 1):
            axes.plot(centres, line, color=ORANGE, linewidth=thickness)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    return figure
