"""The table of terms, the pooled terms' SDs, and the effects of a column's levels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from streamblr import Model, UsageError

close = np.testing.assert_allclose


def sales(rows=3_000):
    random = np.random.default_rng(0)
    store, effects = random.integers(0, 60, rows), random.normal(size=(2, 60))
    frame = pd.DataFrame({"store": store, "price": random.normal(size=rows), "w": random.uniform(1, 2, rows)})
    frame["region"] = random.choice(["east", "west"], rows)
    return frame.assign(y=3 * effects[0, store] + 0.5 * effects[1, store] * frame.price + random.normal(size=rows))


def fit(formula, frame, **options):
    model = Model(formula=formula, **options)
    model.update_table(frame)
    return model


def test_components_are_the_sds_of_a_mixed_model():
    frame = sales()
    model = fit("y ~ C(store) * price + fixed(region)", frame)
    peer = smf.mixedlm("y ~ price + region", frame, groups="store", re_formula="1", vc_formula={"p": "0 + price"}).fit()
    assert list(model.components) == ["store"]
    store = model.components["store"]
    assert store.names == ["intercept", "price"]
    close(store.sd, np.sqrt([peer.cov_re.iloc[0, 0], peer.vcomp[0]]), rtol=0.03)
    close(store.correlation, np.eye(2))
    assert model.summary().to_dict()["components"] == {"store": store.to_dict()}
    assert model.summary().terms()[1:] == [
        ["store", "pooled", "60", f"{store.sd[0]:.4g}"],
        ["price", "numeric", "", ""],
        ["store:price", "pooled", "60", f"{store.sd[1]:.4g}"],
        ["region", "fixed", "2", ""],
    ]


def test_a_stated_prior_is_reported_as_stated():
    frame = sales(200)
    close(fit("y ~ region", frame, prior_cov=4).components["region"].sd, [2])
    assert np.isnan(fit("y ~ region", frame, ridge={"region=east": 1, "*": 2}).components["region"].sd).all()
    flat = fit("y ~ region", frame, ridge=0)
    assert (flat.components, flat.summary().terms()[1][1]) == ({}, "fixed")


def test_effects_have_each_levels_rows_and_coefficients():
    frame = sales()
    model = fit("y ~ C(store) * price", frame, half_life=500)
    effects = model.effects("store").to_pandas()
    assert list(effects) == ["level", "term", "rows", "mean", "se"]
    names = "store=" + effects.level + effects.term.map({"intercept": "", "price": ":price"})
    at = [model.names.index(name) for name in names]
    close(effects[["mean", "se"]].T, [model.mean[at], model.se[at]])
    assert effects.rows.tolist() == 2 * frame.groupby("store").size().tolist()
    close(fit("y ~ region", frame, weight="w").effects("region").to_pandas().rows, frame.groupby("region").w.sum())
    assert fit("y ~ region:price", frame).effects("region").to_arrow()["rows"].null_count == 2
    with pytest.raises(UsageError, match=r"no category 'price'\. Its categories are 'store'"):
        model.effects("price")


def test_groups_and_targets_each_have_their_own():
    frame = sales(400)
    model = fit("y + w ~ C(store) * price", frame[:-1], by="region", ard=True)
    model.update(frame.iloc[-1].to_dict() | {"store": 99, "price": 0.0})
    frame.loc[399, ["store", "price"]] = 99, 0.0
    effects = model.effects("store").to_pandas().query("term == 'intercept' and target == 'y'")
    assert effects.rows.tolist() == frame.groupby(["region", "store"]).size().tolist()
    for key, record in model.summary().to_dict()["groups"].items():
        store = model.groups[key].components["store"]
        assert (store.sd.shape, store.correlation.shape) == ((2, 2), (2, 2, 2))
        close(record["components"]["store"]["sd"], store.sd)
        assert store.sd[0, 0] > 2 > 0.2 > store.sd[0, 1]


def test_an_unknown_noise_is_called_so():
    summary = fit("y ~ region", sales(20).assign(y=1.0)).summary()
    assert ("Noise SD", "unknown (the target has not varied)") in summary.facts()
    assert summary.terms()[1] == ["region", "pooled", "2", "unknown"]


def test_a_model_without_rows_still_prints():
    for by in None, "region":
        model = Model(formula="y ~ C(store) + fixed(shop)", by=by)
        assert [row[1] for row in model.summary().terms()[1:]] == ["pooled", "fixed"]
        assert "pooled" in str(model.summary())
