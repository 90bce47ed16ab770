import io
from html import unescape

import numpy as np
import pytest
from mixed import crowd, fit, visits
from numpy.testing import assert_allclose

from streamblr import UndeterminedError
from streamblr.report import write

AWKWARD = ["<script>alert(1)</script>", "$a_{$ & $x^$", '"><img src=x>', "</svg>"]


def bars(figure):
    """Each row's name, with its dot and the ends of its bar."""
    rows = {}
    for axes in (axes for axes in figure.axes if axes.collections):
        lines, dots = axes.collections
        for label, dot, line in zip(axes.get_yticklabels(), dots.get_offsets(), lines.get_segments(), strict=True):
            rows[label.get_text()] = [dot[0], *line[:, 0]]
    return rows


def page(model, folder, *sources):
    model.save(folder / "m.blr")
    write(str(folder / "m.blr"), sources, str(folder / "r.html"))
    return (folder / "r.html").read_text(encoding="utf-8")


def test_the_figure_has_each_interval_per_sd_and_the_pooling():
    frame = visits()
    model = fit(frame, "y + v ~ (x | user) + z + fixed(shop) + x")
    figure, table = model.plot(target="v", most=100, level=0.8), model.summary(0.8).to_pandas()
    table = table[table.target == "v"].set_index("name")[["mean", "lower", "upper"]].drop("intercept")
    rows = bars(figure)
    assert set(rows) == set(table.index)
    for name, drawn in rows.items():
        column = name.rpartition(":")[2]
        assert_allclose(drawn, table.loc[name] * (frame[column].std(ddof=0) if column in frame else 1), atol=1e-12)
    user, texts = model.components["user"], [text.get_text() for text in figure.texts]
    correlation = f"correlation {user.correlation[1, 0, 1]:.2f} with intercept"
    assert {f"Pooled with SD {user.sd[1, 1]:.3g} per unit of x, {correlation}", "Not pooled"} <= set(texts)


def test_a_large_key_shows_its_extremes_and_a_histogram_of_all():
    model = fit(crowd(), "y ~ user + x")
    figure, effects = model.plot(most=5), model.effects("user").to_pandas()
    furthest = effects.level[effects["mean"].abs().nlargest(5).index]
    assert set(bars(figure)) == {"x", *("user=" + furthest)}
    counts, edges, _ = figure.axes[-1].patches[0].get_data()
    assert counts.sum() == len(effects)
    assert (counts == np.histogram(effects["mean"], edges)[0]).all()


@pytest.mark.parametrize("formula", ["y ~ (1 | user)", "y ~ 0 + (0 + x | user)", "y ~ 0 + x + (x || shop/user)"])
@pytest.mark.parametrize("rows", [1, 3, 300])
def test_any_shape_of_model_can_be_drawn(formula, rows):
    model = fit(visits().head(rows), formula)
    model.plot(most=2).savefig(io.BytesIO(), format="svg")
    assert set(bars(model.plot(most=2))) <= {*model.names, "x (constant)"}


def test_an_undetermined_model_is_refused():
    with pytest.raises(UndeterminedError):
        fit(visits().assign(u=lambda f: 2 * f.x), "y ~ x + u + (1 | user)", ridge=0).plot()


def test_the_page_is_bounded_and_keeps_names_as_text(tmp_path):
    frame = crowd(24_000, 8_000)
    frame.loc[: len(AWKWARD) - 1, ["user", "y"]] = [[name, 60.0] for name in AWKWARD]
    frame.to_parquet(tmp_path / "rows.parquet")
    model = fit(frame, "y ~ (1 | user) + x + z")
    html = page(model, tmp_path, str(tmp_path / "rows.parquet"))
    assert len(html) < 400_000
    assert "<script" not in html
    assert "<img" not in html
    assert all(unescape(html).count(f"user={name}<") >= 1 for name in AWKWARD)
    for text in ">z</td>", f">{model.components['user'].sd[0]:.4g}</td>", f"All {len(model.names) - 3:,} levels":
        assert text in html
    assert f"and {len(model.names) - 203:,} more coefficients" in html
