"""Models with bars: against lme4, statsmodels, the dense batch formula and exact arithmetic."""

import json
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from mixed import assert_alike, assert_close, batch, columns, fit, prior_covariance, visits
from oracles import digits
from scipy.optimize import minimize
from support import FLIGHTS

import streamblr
from streamblr.errors import DataError, UndeterminedError, UsageError
from streamblr.linalg import strips

FORMULAS = [
    "y ~ x + (1 | user)",
    "y ~ x + z + (x | user)",
    "y ~ x + (x || user)",
    "y ~ z + (0 + x | user)",
    "y ~ 0 + (x + z | user)",
    "y ~ 0 + x + (1 | user) + (1 | shop)",
    "y ~ x + z + (x | user) + (z | shop) + (1 | day)",
    "y ~ x + (1 | shop/day) + (0 + x | user)",
]
CASES = "Dyestuff Dyestuff2 sleepstudy_intercept sleepstudy_full sleepstudy_diag InstEval flights".split()  # noqa: SIM905


@pytest.mark.parametrize("case", CASES)
def test_the_results_are_lme4s(reference, case):
    known = json.loads((reference / "mixed/lme4.json").read_text())[case]
    source = FLIGHTS if case == "flights" else reference / f"mixed/{known['data']}.csv"
    model, count = streamblr.fit(source, formula=known["formula"]), len(known["fixef"])
    close = {"rel": 5e-5, "abs": 1e-12}
    assert model.n_rows == known["n"]
    assert model.mean[:count] == pytest.approx(list(known["fixef"].values()), **close)
    assert model.se[:count] == pytest.approx(list(known["se"].values()), **close)
    assert model.noise_sd == pytest.approx(known["sigma"], **close)
    for entry in known["varcorr"][:-1]:
        component = model.components[entry["grp"].removesuffix(".1")]
        place = 0 if entry["var1"] == "(Intercept)" else 1
        found = component.correlation[0, 1] if entry["var2"] else component.sd[place]
        assert found == pytest.approx(entry["sdcor"], rel=5e-5, abs=0)
    for key, modes in known["modes"].items():
        effects = model.effects(key).to_pandas().set_index(["level", "term"])["mean"]
        for mode in modes:
            for term in set(mode) - {"level"}:
                assert effects[mode["level"], term.replace("(Intercept)", "intercept")] == pytest.approx(
                    mode[term], **close
                )


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("formula", FORMULAS)
def test_the_posterior_and_predictions_are_the_batch_formulas(formula, weight):
    frame = visits()
    model = fit(frame, formula, weight=weight)
    mean, cov = batch(model, frame, weights=weight and frame.w)
    assert_close(model.mean, mean)
    assert_close(model.cov, cov)
    assert_close(model.se, np.sqrt(cov.diagonal()), 1e-7)

    new = visits(40, 80, seed=1).assign(shop=lambda rows: rows.shop.replace("s0", "new"))
    names = list(dict.fromkeys(model.names + fit(new, formula).names))
    mean, cov = batch(model, frame, names, weight and frame.w)
    X = columns(new, names)
    for prediction in model.predict(new), model.predict(new.to_dict("records")):
        assert_close(prediction.mean, X @ mean)
        assert_close(prediction.se_mean**2, np.einsum("ij,jk,ik->i", X, cov, X))
        assert_close(prediction.se**2, prediction.se_mean**2 + model.noise_sd**2)
    draws = model.sample(20_000, seed=0, at=new[:12].to_dict("records"))
    spread = np.sqrt(np.einsum("ij,jk,ik->i", X, cov, X))[:12]
    assert np.abs((draws.mean(axis=0) - X[:12] @ mean) / spread).max() < 0.04
    assert np.abs((np.cov(draws.T) - X[:12] @ cov @ X[:12].T) / np.outer(spread, spread)).max() < 0.05


@pytest.mark.parametrize("formula", FORMULAS)
def test_no_nearby_variances_have_more_evidence(formula):
    frame = visits(250, 25, seed=3)
    model = fit(frame, formula, weight="w")
    flat = np.array(["=" not in name for name in model.names])
    Z, y, prior = columns(frame, model.names), frame.y.to_numpy(), prior_covariance(model, model.names)

    def deviance(covariance, noise_sd):
        inverse = np.linalg.inv(Z @ covariance @ Z.T + np.diag(noise_sd**2 / frame.w))
        X = Z[:, flat]
        residuals = y - X @ np.linalg.solve(X.T @ inverse @ X, X.T @ inverse @ y)
        return np.linalg.slogdet(X.T @ inverse @ X)[1] - np.linalg.slogdet(inverse)[1] + residuals @ inverse @ residuals

    terms = np.array([":".join(part.partition("=")[0] for part in name.split(":")) for name in model.names])
    best = deviance(prior, model.noise_sd)
    for change in 0.99, 1.01:
        assert deviance(prior, change * model.noise_sd) > best
        for term in set(terms[~flat]):
            scale = np.where(terms == term, change, 1.0)
            assert deviance(prior * np.outer(scale, scale), model.noise_sd) > best - 1e-9


def test_a_correlation_of_one_is_reached():
    frame = visits(800, 30)
    noise = np.random.default_rng(2).normal(size=800)
    frame["y"] = (
        np.sin(frame.user) * (1 + frame.x) + noise - 0.9 * pd.Series(noise).groupby(frame.user).transform("mean")
    )
    model = fit(frame, "y ~ x + (x | user)")
    assert model.components["user"].correlation[0, 1] == pytest.approx(1.0, abs=1e-12)
    assert_close(model.mean, batch(model, frame)[0], 1e-6)


def test_coefficient_draws_follow_the_posterior():
    model = fit(visits(), "y ~ x + shop + (x | user)")
    draws = model.sample(20_000, seed=1)
    assert np.abs((draws.mean(axis=0) - model.mean) / model.se).max() < 0.04
    assert np.abs((np.cov(draws.T) - model.cov) / np.outer(model.se, model.se)).max() < 0.05


def test_sparse_levels_give_what_dense_ones_do(monkeypatch):
    frame, formula = visits(500, 150), "y ~ x + (x | user) + (z | shop) + (1 | shop:day)"
    dense = fit(frame, formula)
    assert dense.se.all()
    monkeypatch.setattr(strips, "STRIP_DENSE_FLOPS", 0)
    monkeypatch.setattr(strips, "STRIP_SLAB_CELLS", 300)
    sparse = fit(frame, formula)
    assert_alike(sparse, dense)
    assert_close(sparse.predict(frame).se_mean, dense.predict(frame.to_dict("records")).se_mean)


def test_each_target_has_its_own_variances():
    frame = visits()
    both = fit(frame, "y + v ~ x + (x | user) + (1 | shop)")
    for target, name in enumerate("yv"):
        alone = fit(frame, f"{name} ~ x + (x | user) + (1 | shop)")
        assert_close(both.mean[:, target], alone.mean)
        assert_close(both.cov[target], alone.cov)
        assert_close(both.components["user"].sd[:, target], alone.components["user"].sd)
        assert_close(both.predict(frame[:5]).se[:, target], alone.predict(frame[:5]).se)
        assert_close(both.predict(frame.iloc[0].to_dict()).mean[target], alone.predict(frame[:1]).mean)


def test_units_and_offsets_do_not_matter():
    frame, formula = visits(), "y ~ x + z + shop*z + (x | user)"
    moved = frame.assign(x=1.7e9 + 3600 * frame.x, z=1e-5 * frame.z - 1, y=1e6 + frame.y / 100)
    a, b = fit(frame, formula), fit(moved[:300], formula)
    b.update_table(moved[300:])
    assert_close(100 * (b.predict(moved).mean - 1e6), a.predict(frame).mean, 1e-6)
    assert_close(100 * b.predict(moved).se_mean, a.predict(frame).se_mean, 1e-6)


@pytest.mark.parametrize("terms", ["fixed(user)", "fixed(user) + fixed(shop)", "fixed(shop) * x"])
def test_fixed_effects_in_the_keyed_form_are_least_squares(terms):
    frame = visits()
    model = fit(frame, f"y ~ x + z + {terms}", weight="w", max_coefficients=12)
    known = smf.wls(f"y ~ x + z + {terms.replace('fixed', 'C')}", frame, weights=frame.w).fit()
    assert model.mean[2] == pytest.approx(known.params["z"], rel=1e-10)
    assert model.se[2] == pytest.approx(known.bse["z"], rel=1e-10)
    assert (model.dof, model.noise_sd) == (known.df_resid, pytest.approx(known.scale**0.5, rel=1e-10))
    for rows in frame[:50], frame[:50].to_dict("records"):
        assert_close(model.predict(rows).mean, known.fittedvalues[:50])
        assert_close(model.predict(rows).se_mean, known.get_prediction().se_mean[:50])
    dense = fit(frame, f"y ~ x + z + {terms}", weight="w")
    assert_alike(model, dense, 1e-5)
    stranger = {"x": 1.0, "z": 2.0, "user": 99, "shop": "new"}
    for found in model.predict(stranger), model.predict(pd.DataFrame([stranger])):
        assert (found.mean, found.se) == (pytest.approx(model.mean[:3] @ [1, 1, 2]), np.inf)


def test_what_flat_priors_leave_open_is_named():
    frame = visits().assign(chain=lambda rows: rows.shop > "s3", age=lambda rows: rows.user * 2.0)
    for formula, options, cause in [
        ("y ~ fixed(shop) + fixed(chain) + (1 | user)", {}, "collinear"),
        ("y ~ age + fixed(user)", {"ridge": 0, "max_coefficients": 5}, "'age'"),
        ("y ~ x + I(2 * x) + (1 | user)", {"ridge": 0}, "'x' and 'I"),
    ]:
        model = fit(frame, formula, **options)
        with pytest.raises(UndeterminedError, match=cause):
            model.summary()
        with pytest.raises(UndeterminedError, match=cause):
            model.predict(frame.iloc[0].to_dict())


def test_duplicates_constants_and_few_rows_give_no_false_certainty():
    frame = visits().assign(copy=lambda rows: rows.x, one=1.0)
    model, plain = fit(frame, "y ~ x + copy + one + (1 | user)"), fit(frame, "y ~ x + (1 | user)")
    assert model.mean[1:4] == pytest.approx([plain.mean[1] / 2, plain.mean[1] / 2, 0], rel=1e-6, abs=1e-9)
    assert_close(model.predict(frame).se, plain.predict(frame).se, 1e-6)
    for rows in frame[:1], frame[:3], frame.assign(y=7.0):
        assert fit(rows, "y ~ x + z + (x | user)").predict(frame.iloc[0].to_dict()).se == np.inf
    assert fit(frame.assign(y=7.0), "y ~ x + (1 | user)").sample(50, 0, frame.iloc[0].to_dict()).std() > 0.01


@pytest.mark.parametrize("pieces", [1, 7, "events"])
@pytest.mark.parametrize(("term", "strength"), [("(1 | user)", 2.0**-20), ("fixed(user)", 0)])
def test_a_column_almost_constant_within_levels_keeps_the_digits_of_qr(term, strength, pieces):
    random, user = np.random.default_rng(0), np.random.default_rng(1).integers(0, 60, 900)
    x, z = 1e3 * random.normal(size=60)[user] + 1e-4 * random.normal(size=900), random.normal(size=900)
    frame = pd.DataFrame({"user": user, "x": x, "z": z, "y": 2 * x - z + np.sin(user) + 1e-5 * random.normal(size=900)})
    model = streamblr.Model(formula=f"y ~ 0 + x + z + {term}", ridge={"user": strength}, max_coefficients=5)
    if pieces == "events":
        model.update_many(frame.to_dict("records"))
    for part in np.array_split(np.arange(900), pieces) if pieces != "events" else ():
        model.update_table(frame.iloc[part])

    exact = np.array([[Fraction(value) for value in row] for row in frame[["x", "z", "y"]].to_numpy()])
    products = exact.T @ exact
    for level in range(60):
        total = exact[user == level].sum(axis=0)
        products -= np.outer(total, total) / (int((user == level).sum()) + Fraction(strength))
    (a, b, p), (_, c, q) = products[:2]
    truth = np.array([float((c * p - b * q) / (a * c - b * b)), float((a * q - b * p) / (a * c - b * b))])
    rows = np.vstack([np.column_stack([np.eye(60)[user], frame[["x", "z", "y"]]]), np.sqrt(strength) * np.eye(60, 63)])
    triangle = np.linalg.qr(rows, mode="r")[60:, 60:]
    assert digits(model.mean[:2], truth) >= digits(np.linalg.solve(triangle[:2, :2], triangle[:2, 2]), truth) - 1


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x + 1 | user", {}, "a bar stands in brackets"),
        ("y ~ x * (1 | user)", {}, "a bar stands in brackets"),
        ("y ~ x - (1 | user)", {}, "a bar stands in brackets"),
        ("y ~ (0 | user)", {}, "needs an effect"),
        ("y ~ (1 | )", {}, "out of place"),
        ("y ~ (1 | fixed(user))", {}, "cannot be"),
        ("y ~ (shop | user)", {}, r"\(1 \| user\) \+ \(1 \| user:shop\)"),
        ("y ~ (1 | user) + (x | user)", {}, "'user' twice"),
        ("y ~ shop + (1 | shop)", {}, "'shop' twice"),
        ("y ~ (y | user)", {}, "is the target"),
        ("y ~ (1 | y)", {}, "is the target"),
        ("y ~ (1 | user)", {"by": "shop"}, "`by=` cannot"),
        ("y ~ (1 | user)", {"ard": True}, "ard=True"),
        ("y ~ (1 | user)", {"ridge": {"user=3": 2}}, "single levels"),
    ],
)
def test_what_a_bar_cannot_do_is_refused_by_name(formula, options, message):
    with pytest.raises((UsageError, DataError), match=message):
        fit(visits(), formula, **options)


@pytest.mark.parametrize("seed", range(12))
def test_the_search_ends_at_the_optimum_when_variances_are_singular_or_far_apart(seed):
    random, levels = np.random.default_rng(seed), [6, 12, 60][seed % 3]
    user, X = random.integers(0, levels, 12 * levels), random.normal(3 * (seed % 2), 1, (12 * levels, 2))
    effects = random.normal(size=(levels, 3)) * random.choice([0, 0.1, 1, 30], 3) @ random.normal(size=(3, 3))
    y = (effects[user] * np.column_stack([np.ones(len(X)), X])).sum(axis=1) + random.normal(size=len(X))
    model = fit(pd.DataFrame({"user": user, "x": X[:, 0], "z": X[:, 1], "y": y}), "y ~ x + z + (x + z | user)")
    rows = [np.column_stack([np.ones(len(X)), X, y])[user == level] for level in range(levels)]
    products = np.array([own.T @ own for own in rows])

    def deviance(entries):
        root = entries.reshape(3, 3)
        inner, across = np.eye(3) + root.T @ products[:, :3, :3] @ root, root.T @ products[:, :3]
        left = np.linalg.cholesky((products - across.transpose(0, 2, 1) @ np.linalg.solve(inner, across)).sum(axis=0))
        return np.linalg.slogdet(inner)[1].sum() + 2 * np.log(left.diagonal()) @ [1, 1, 1, len(X) - 3]

    found = model.components["user"]
    sizes, axes = np.linalg.eigh(np.outer(found.sd, found.sd) * found.correlation / model.noise_sd**2)
    root = axes * np.sqrt(np.maximum(sizes, 0))
    assert deviance(root) < minimize(deviance, (root + 0.03 * np.eye(3)).ravel(), options={"maxiter": 40}).fun + 1e-5
