import io
import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape

import matplotlib
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats

from streamblr import Model, StreamblrError, UsageError, fit
from streamblr.checks import diagnostics
from streamblr.io.scan import Scan
from streamblr.ledger.entries import Entry
from streamblr.plots.effects import Effects
from streamblr.report import write
from streamblr.results.predictor import Predictor

AWKWARD = ["<script>alert(1)</script>", "$a_{$ & $x^$", "東京", "Ελλάδα", '"><img src=x>', "</svg>"]


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(50, 1000, 300), "b": random.normal(0, 0.01, 300)})
    frame["c"], frame["g"] = random.choice(["p", "q", "r"], 300, p=[0.6, 0.3, 0.1]), np.arange(300) % 3
    frame["y"] = 40 + frame.a / 500 - 300 * frame.b + 4 * (frame.c == "q") + frame.g + 3 * random.normal(size=300)
    return frame


def fitted(data, *columns, **options):
    model = Model(*columns, **options)
    model.update_table(data)
    return model


def drawn(figure):
    """Each row's name, with its dot and the ends of its bar."""
    rows = {}
    for axes in figure.axes:
        bars, dots = axes.collections
        for label, dot, bar in zip(axes.get_yticklabels(), dots.get_offsets(), bars.get_segments(), strict=True):
            rows[label.get_text()] = [dot[0], *bar[:, 0]]
    return rows


@pytest.fixture
def page(tmp_path):
    def page(model, *sources):
        model.save(tmp_path / "m.blr")
        write(str(tmp_path / "m.blr"), sources, str(tmp_path / "r.html"))
        return (tmp_path / "r.html").read_text(encoding="utf-8")

    return page


def stored(frame, folder):
    frame.to_parquet(folder / "rows.parquet")
    return str(folder / "rows.parquet")


def command(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "streamblr", *map(str, arguments)], capture_output=True, **options)


def test_effects_and_correlations_match_least_squares(frame):
    model, ols = fitted(frame, "y", ["a", "b", "c"], ridge=0), smf.ols("y ~ 0 + c + a + b", frame).fit()
    shares = np.full(3, 1 / 3)
    contrasts = np.zeros((6, 5))
    contrasts[0, :3], contrasts[3:, :3] = shares, np.eye(3) - shares
    contrasts[1, 3], contrasts[2, 4] = frame.a.std(ddof=0), frame.b.std(ddof=0)
    test, rows = ols.t_test(contrasts[1:]), drawn(model.plot(level=0.8))
    expected = np.column_stack([test.effect, test.conf_int(0.2)])
    assert_allclose([rows[name] for name in model.names[1:]], expected, rtol=1e-8)
    cov = contrasts @ ols.cov_params().to_numpy() @ contrasts.T
    sd = np.sqrt(cov.diagonal())
    assert_allclose(
        Effects(model.snapshot(summaries=True), 0.95).regression("", 0).correlations, cov / np.outer(sd, sd), atol=1e-9
    )


def test_slopes_by_level_are_per_sd_of_the_column(frame):
    rows = drawn(fitted(frame, formula="y ~ c + c:b", ridge=0).plot())
    slope = np.polyfit(frame.b[frame.c == "q"], frame.y[frame.c == "q"], 1)[0]
    assert rows["c=q:b"][0] == pytest.approx(slope * frame.b.std(ddof=0))


def test_groups_share_one_scale_whether_from_tables_or_events(frame):
    model = fitted(frame[:-1], "y", ["b"], by="g", ridge=0)
    model.update(frame.iloc[-1].to_dict())
    slopes = np.array([np.polyfit(own.b, own.y, 1)[0] for _, own in frame.groupby("g")]) * frame.b.std(ddof=0)
    assert_allclose(drawn(model.plot())["b"], np.quantile(slopes, [0.5, 0.05, 0.95]))
    assert drawn(model.plot(group=1))["b"][0] == pytest.approx(slopes[1])


@pytest.mark.filterwarnings("ignore:Glyph")
def test_plot_keeps_names_as_text_and_leaves_no_global_state():
    model = fitted(pa.table({"$y_{$": np.arange(12.0), "k": AWKWARD * 2}), "$y_{$")
    before = dict(dict.items(matplotlib.rcParams))
    figure = model.plot()
    figure.savefig(io.BytesIO(), format="png")
    assert set(drawn(figure)) == {f"k={level}" for level in AWKWARD}
    assert figure.canvas.manager is None
    assert dict(dict.items(matplotlib.rcParams)) == before


@pytest.mark.parametrize("options", [{"level": 95}, {"most": 0}, {"target": "z"}, {"group": "north"}])
def test_bad_plot_options(frame, options):
    with pytest.raises(UsageError):
        fitted(frame, "y").plot(**options)


def test_a_model_is_a_table_in_a_notebook():
    html = fitted(pa.table({"y": np.arange(12.0), "k": AWKWARD * 2}), "y")._repr_html_()
    assert html.count("<tr>") == 2 + 2 + len(AWKWARD)
    assert "<script" not in html


def test_diagnostics_over_many_chunks_match_statsmodels(frame, monkeypatch):
    monkeypatch.setattr(diagnostics, "SAMPLED", 100)
    model, ols = fitted(frame[:12], "y", ["a", "b"], ridge=0), smf.ols("y ~ a + b", frame[:12]).fit()
    parts = [pa.table(frame[start : start + 70]) for start in range(0, 300, 70)]
    found = diagnostics.diagnose(Predictor(model.snapshot()), Scan(parts, {}, 2))
    expected = ols.get_prediction(frame)
    error = frame.y.to_numpy() - expected.predicted_mean
    t = error / expected.se_obs
    assert_allclose(found.coverage(0), [np.mean(abs(t) <= stats.t.ppf((1 + p) / 2, 9)) for p in diagnostics.STATED])
    assert_allclose(found.errors[0], np.histogram(stats.norm.ppf(stats.t.cdf(t, 9)), diagnostics.EDGES)[0])
    assert found.scores.rmse == pytest.approx(np.sqrt(np.mean(error**2)))
    places = np.abs(found.sample[1, 0][:, None] - error).argmin(axis=1)
    assert_allclose(found.sample[:, 0], [expected.predicted_mean[places], error[places]])
    assert len(set(places)) == 100
    assert 120 < places.mean() < 180


def test_six_hundred_coefficients(page):
    X = np.random.default_rng(1).normal(size=(900, 600))
    html = page(fitted(pa.table({f"x{i}": X[:, i] for i in range(600)} | {"y": 9 * X[:, 417]}), "y", ridge=1.0))
    assert "largest 30 of 600" in html
    assert ">x417</text>" in html
    assert all(f">x{i}</td>" in html for i in range(600))
    assert len(html) < 2_000_000


def test_ten_thousand_groups_and_files(page):
    x = np.random.default_rng(2).normal(size=50_000)
    model = fitted(pa.table({"g": np.arange(50_000) % 10_000, "x": x, "y": x + np.roll(x, 1)}), "y", by="g")
    for i in range(10_000):
        model.ledger.record(Entry(f"/home/me/lake/day={i % 100}/{i}.csv", str(i), 10, (), 5, 7 * (i == 4321)), "")
    html = page(model)
    for text in "largest 200 of 10,000", "Files: 10,000", "lake/day=21/4321.csv", "9,950 others", "50 others":
        assert text in html
    assert "/home/me" not in html
    assert len(html) < 1_500_000


def test_several_targets_and_a_transformed_one(frame, page, tmp_path):
    html = page(fitted(frame, formula="log(y) + a ~ b + c"), stored(frame, tmp_path))
    for text in "on the scale of log(y)", "Effect on log(y)", "Predicted log(y)", "Effect on a", "Predicted a":
        assert text in html


@pytest.mark.parametrize(
    ("rows", "options", "text"),
    [
        (1, {"target": "y"}, "interval is infinite"),
        (7, {"target": "y", "features": ["a", "b"], "by": "g", "ridge": 0}, "undetermined"),
        (3, {"target": "y", "features": ["a", "b"], "by": "g", "ridge": 0}, "undetermined"),
        (300, {"formula": "y ~ 1"}, "Intercept"),
        (300, {"formula": "y ~ 0 + c", "weight": "g", "half_life": 50}, "Levels of c<"),
    ],
)
def test_thin_models(frame, page, tmp_path, rows, options, text):
    html = page(fitted(frame[:rows], **options), stored(frame, tmp_path))
    assert text in html
    assert not re.search(r"\bnan\b", re.sub(r'"data:[^"]*"', "", html))


def test_names_stay_text_in_every_section(page, tmp_path):
    random, mark = np.random.default_rng(3), "<i>&\x07"
    frame = pd.DataFrame({f"{name}{mark}": random.normal(size=60) for name in "xyz"})
    frame[f"g{mark}"] = [f"a{mark}", f"b{mark}"] * 30
    frame.iloc[0, 0] = None
    frame.to_parquet(source := tmp_path / f"{mark}.parquet")
    html = page(fit(source, target=[f"y{mark}", f"z{mark}"], by=f"g{mark}"), str(source))
    assert not re.search("<i>|\x07|&amp;lt;", html)
    for place in "<title>Model of y", "<h3>z", "<summary>g", '<td class="name">x', f"{tmp_path.name}/":
        assert f"{place}&lt;i&gt;&amp;" in html


def test_a_refused_report_changes_no_file(frame, tmp_path):
    frame.to_csv(source := tmp_path / "rows.csv", index=False)
    fitted(frame, "y").save(checkpoint := tmp_path / "m.blr")
    Model("y").save(tmp_path / "empty.blr")
    (tmp_path / "link.html").symlink_to(checkpoint)
    (tmp_path / "old.html").write_text("earlier")
    lacking = stored(frame.drop(columns="a"), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for model, sources, output, message in [
        ("m.blr", [], "m.blr", "is a checkpoint"),
        ("m.blr", [], "link.html", "is a checkpoint"),
        ("m.blr", [str(source)], "rows.csv", "also an input"),
        ("m.blr", [], "rows.parquet", "must end in .html"),
        ("m.blr", [], "nowhere/r.html", "Cannot write"),
        ("m.blr", [lacking], "old.html", "'a'"),
        ("empty.blr", [], "old.html", "no rows yet"),
    ]:
        with pytest.raises(StreamblrError, match=message):
            write(str(tmp_path / model), sources, str(tmp_path / output))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_command_reads_standard_input_once(frame, tmp_path):
    model = fitted(frame, "y")
    model.save(tmp_path / "m.blr")
    done = command("report", tmp_path / "m.blr", "-", "--output", "-", input=frame.to_csv(index=False).encode())
    assert done.returncode == 0, done.stderr
    assert b"Rows scored: 300." in done.stdout
    assert f"<td>{model.evaluate(frame).rmse:.4g}</td>".encode() in done.stdout


# The report allows no script, so a copy without that policy measures itself.
PROBE = """<script>onload = () => {
  const all = selector => [...document.querySelectorAll(selector)];
  const outside = text => {
    const a = text.getBoundingClientRect(), b = text.closest("svg").getBoundingClientRect();
    return a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
  };
  document.body.textContent = JSON.stringify({
    charts: all("svg").filter(svg => svg.getBoundingClientRect().height > 50).length,
    labels: all("svg text").map(text => text.textContent),
    clipped: all("svg text").filter(outside).map(text => text.textContent),
    foreign: all("script, img, iframe").length - 1,
    requests: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth > innerWidth,
  });
}</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(frame, page, tmp_path):
    frame["c"] = [*(AWKWARD * 50)[:-1], "LONG WM " * 40]
    html = page(fit(source := stored(frame, tmp_path), target="y", checkpoint=tmp_path / "fitted.blr"), source)
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:href="|src="|url\()([^")]*)', html))
    (probed := tmp_path / "probed.html").write_text(re.sub("<meta http-equiv[^>]*>", PROBE, html, count=1), "utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    arguments = ["chromium", *flags, "--dump-dom", probed.as_uri()]
    dom = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert {f"c={level}" for level in AWKWARD} <= set(seen.pop("labels"))
    assert seen == {"charts": 6, "clipped": [], "foreign": 0, "requests": 0, "overflow": False}
