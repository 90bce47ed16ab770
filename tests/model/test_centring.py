"""Under the automatic prior a level's effect is its difference from the average level."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamblr import Model

close = np.testing.assert_allclose
FORMULAS = ["a", "a + b + x", "a * x", "a * b", "a / b", "a * b * c", "a * b * x", "0 + a + b", "a:b + a:c"]
FORMULAS += ["fixed(a) * x", "fixed(a) * b"]


def table(seed, rows=60):
    """Few enough rows to leave cells empty."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {name: random.choice(list(own), rows) for name, own in {"a": "pqrs", "b": "tuvw", "c": "kl"}.items()}
    )
    frame["x"] = 3 + random.normal(size=rows)
    frame["y"] = 5 + frame.x * (frame.a == "p") + 2 * (frame.b == "t") + random.normal(size=rows)
    return frame


def fit(right, frame, **options):
    model = Model(formula=f"y ~ {right}", **options)
    model.update_table(frame)
    return model


def design(names, frame):
    def column(factor):
        name, _, level = factor.partition("=")
        return np.ones(len(frame)) if name == "intercept" else frame[name] == level if level else frame[name]

    return np.column_stack([np.prod([column(factor) for factor in name.split(":")], axis=0) for name in names])


@pytest.mark.parametrize("right", FORMULAS)
@given(seed=st.integers(0, 1000))
@settings(max_examples=4, deadline=None, derandomize=True)
def test_the_coefficients_still_give_each_rows_prediction_and_its_error(right, seed):
    frame = table(seed)
    model = fit(right, frame)
    X, prediction = design(model.names, frame), model.predict(frame)
    close(X @ model.mean, prediction.mean, atol=1e-7)
    close(np.sqrt(np.einsum("ni,ij,nj->n", X, model.cov, X)), prediction.se_mean, rtol=1e-5)
    close(model.se**2, model.cov.diagonal(), atol=1e-14)


@pytest.mark.parametrize("right", ["a * b * x", "fixed(a) * b * x"])
def test_effects_and_their_draws_sum_to_zero_over_every_margin(right):
    model = fit(right, table(1, 40))
    terms = [[factor.partition("=")[0] for factor in name.split(":")] for name in model.names]
    for values in model.mean, *model.sample(2, seed=0), *model.cov[:3]:
        for summed in "ab":
            rest = [
                f"{term} {[factor for factor in name.split(':') if factor[0] != summed]}" if summed in term else None
                for name, term in zip(model.names, terms, strict=True)
            ]
            close(pd.Series(values).groupby(rest).sum(), 0, atol=1e-8)


def test_each_group_is_centred_over_its_own_levels():
    frame = table(2, 200).query("not (c == 'k' and a == 'p')")
    model = fit("a + x", frame, by="c", ard=True)
    for key, rows in frame.groupby("c"):
        group, alone = model.groups[key], fit("a + x", rows, ard=True)
        assert group.names == alone.names
        close([group.mean, group.se], [alone.mean, alone.se], atol=1e-3)
        close(group.mean[1:-1].sum(), 0, atol=1e-12)


def test_two_arms_have_one_narrow_interval_everywhere(tmp_path):
    noise = np.random.default_rng(0).normal(size=10_000)
    model = fit("arm", pd.DataFrame({"arm": ["a", "b"] * 5_000, "y": np.tile([0, 100], 5_000) + noise}))
    close(model.mean, [50, -50, 50], atol=0.05)
    close(model.se, 0.01, rtol=0.02)
    close(model.sample(4_000, seed=0).std(axis=0), model.se, rtol=0.05)
    model.save(tmp_path / "m.blr")
    for shown in model.summary().to_arrow(), pq.read_table(tmp_path / "m.blr"):
        close([shown["mean"], shown["se"]], [model.mean, model.se])
    # A new arm is as uncertain as the arms are apart, in a prediction and in a draw.
    assert model.predict({"arm": "c"}).se_mean > 50
    assert model.sample(500, seed=0, at={"arm": "c"}).std() > 50


def test_an_only_level_has_no_effect_and_a_stated_prior_is_left_as_it_stands():
    frame = table(3).assign(c="k")
    model = fit("c", frame)
    assert (model.mean[1], model.se[1]) == (0, 0)
    assert fit("c", frame, ridge=1).se[1] > 0.5
