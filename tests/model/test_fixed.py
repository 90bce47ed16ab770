"""fixed(state) against statsmodels' C(state)."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.linalg import null_space
from scipy.optimize import minimize_scalar
from scipy.stats import multivariate_normal

import streamblr
from streamblr import Model, UndeterminedError, UsageError

close = np.testing.assert_allclose


def panel(rows=600):
    random = np.random.default_rng(3)
    frame = pd.DataFrame({"x": random.normal(size=rows), "year": random.integers(2020, 2024, rows)})
    frame["state"] = random.choice(["CA", "NY", "TX", "WY"], rows, p=[0.5, 0.3, 0.17, 0.03])
    frame["y"] = 2 * frame.x + 0.2 * (frame.state == "NY") + random.normal(size=rows)
    return frame


def fit(formula, frame, **options):
    model = Model(formula=formula, **options)
    model.update_table(frame)
    return model


@pytest.mark.parametrize(
    "right",
    ["x + fixed(state)", "0 + x + fixed(state)", "x + fixed(state) * fixed(year)", "x + fixed(year % 2)"],
)
@pytest.mark.parametrize("options", [{}, {"ridge": 0}])
def test_fixed_effects_are_those_of_statsmodels(right, options):
    frame = panel()
    model, peer = fit(f"y ~ {right}", frame, **options), smf.ols(f"y ~ {right.replace('fixed', 'C')}", frame).fit()
    x = model.names.index("x")
    close([model.mean[x], model.se[x]], [peer.params["x"], peer.bse["x"]], rtol=1e-5)
    close(model.noise_sd**2, peer.scale, rtol=1e-5)
    close(model.dof, peer.df_resid, atol=1e-3)
    close(np.transpose(model.predict(frame).interval()), peer.get_prediction().conf_int(obs=True), atol=1e-5)


def test_fixed_slopes_are_those_of_statsmodels_with_sum_coding():
    frame = panel()
    model, peer = fit("y ~ fixed(state) * x", frame), smf.ols("y ~ C(state, Sum) * x", frame).fit()
    names = peer.params.index.str.replace(r"C\(state, Sum\)\[S\.(\w+)\]", r"state=\1", regex=True)
    at = [0, *map(model.names.index, names[1:])]
    close([model.mean[at], model.se[at]], [peer.params, peer.bse], rtol=1e-6)
    close(model.dof, peer.df_resid, atol=1e-3)


def test_differences_between_levels_are_not_shrunk_by_any_prior_that_does_not_name_them():
    frame = panel()
    peer = smf.ols("y ~ C(state)", frame).fit()
    for options in {}, {"ridge": 50}, {"ridge": {"*": 50}}, {"prior_precision": 50, "prior_mean": 1}:
        model = fit("y ~ fixed(state)", frame, **options)
        assert model.names == ["intercept", "state=CA", "state=NY", "state=TX", "state=WY"]
        contrast = np.array([0, -1, 0, 0, 1])
        close(contrast @ model.mean, peer.params["C(state)[T.WY]"], rtol=1e-9)
        close(np.sqrt(contrast @ model.cov @ contrast), peer.bse["C(state)[T.WY]"], rtol=1e-4)
        assert model.predict({"state": "OH"}).interval() == (-np.inf, np.inf)
    assert fit("y ~ fixed(state)", frame, ridge={"state": 50}).strengths[1:] == pytest.approx([50] * 4)


def test_events_groups_and_checkpoints_agree_with_a_table(tmp_path):
    frame = panel(200)
    whole, events = fit("y ~ fixed(state)", frame, by="year"), Model(formula="y ~ fixed(state)", by="year")
    for row in frame.to_dict("records"):
        events.update(row)
    events.save(tmp_path / "m.blr")
    for year, rows in frame.groupby("year"):
        peer = smf.ols("y ~ C(state)", rows).fit()
        for model in whole, streamblr.load(tmp_path / "m.blr"):
            close(model.predict(rows).mean, peer.fittedvalues, atol=1e-9)
            close([model.groups[year].dof, model.groups[year].noise_sd ** 2], [peer.df_resid, peer.scale])


def test_contradictions_are_refused():
    frame = panel().assign(region=lambda frame: frame.state < "O")
    with pytest.raises(UndeterminedError, match=r"collinear.*dropping fixed\(\)"):
        fit("y ~ fixed(state) + fixed(region)", frame).summary()
    with pytest.raises(UsageError, match="both pooled and in fixed"):
        fit("y ~ fixed(state) + state", frame)
    with pytest.raises(UsageError, match=r"fixed\(\) takes one argument"):
        Model(formula="y ~ fixed(state, year)")


@pytest.mark.parametrize("prior", [{}, {"ridge": 1.0}, {"prior_precision": 1.0}], ids=str)
@pytest.mark.parametrize("right", ["fixed(state) * x", "0 + fixed(state) + x"])
def test_an_unseen_level_is_predicted_as_the_average_one(right, prior):
    model = fit(f"y ~ {right}", panel(), **prior)
    average = model.predict([{"state": state, "x": 3.0} for state in ("CA", "NY", "TX", "WY")]).mean.mean()
    for new in {"state": "AK", "x": 3.0}, {"state": ["AK"], "x": [3.0]}:
        close(model.predict(new).mean, average)
        assert model.predict(new).se == np.inf
    if not prior and model.names[0] == "intercept":
        close(average, model.mean[0] + 3 * model.mean[model.names.index("x")])


def test_a_level_that_a_group_lacks_is_predicted_as_its_average_one():
    frame = panel().query("year != 2020 or state != 'WY'")
    model = fit("y ~ fixed(state) * x", frame, by="year", ridge=1.0)
    average = model.predict([{"state": state, "x": 3.0, "year": 2020} for state in ("CA", "NY", "TX")]).mean.mean()
    for state in "WY", "AK":
        for new in {"state": state, "x": 3.0, "year": 2020}, {"state": [state], "x": [3.0], "year": [2020]}:
            close(model.predict(new).mean, average)
            assert model.predict(new).se == np.inf


@pytest.mark.parametrize(("offset", "form"), [(0, {}), (1e9, {}), (0, {"max_coefficients": 20})], ids=str)
def test_the_noise_maximises_the_evidence_whatever_the_fixed_levels_explain(offset, form):
    random = np.random.default_rng(0)
    h, g, w = random.integers(0, 4, 30), random.integers(0, 8, 30), random.uniform(0.5, 2, 30)
    y = h + random.normal(size=30)
    contrasts = null_space(np.eye(4)[h].T)
    pooled = np.column_stack([np.eye(8)[g], np.eye(32)[8 * h + g]])

    def deviance(sd):
        covariance = contrasts.T @ (pooled @ pooled.T + np.diag(sd**2 / w)) @ contrasts
        return -multivariate_normal(cov=covariance).logpdf(contrasts.T @ y)

    frame = pd.DataFrame({"h": h, "g": g, "w": w, "y": y + offset})
    model = fit("y ~ fixed(h) * C(g)", frame, weight="w", prior_precision=1.0, **form)
    close(model.noise_sd, minimize_scalar(deviance, bounds=(0.01, 100)).x, rtol=1e-3)
