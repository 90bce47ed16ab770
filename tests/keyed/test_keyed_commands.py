"""The commands that read a keyed model, as real processes."""

import json

import numpy as np
import pandas as pd
import pytest
from mixed import assert_alike, assert_close, crowd, fit
from support import run, shown, write

import streamblr

FORMULA = "y ~ x + z + user + (z | shop)"
FRAME = crowd(14_000, 6_000)
FRAME, LATER = FRAME[:12_000], FRAME[12_000:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    write(folder / "data/a.parquet", FRAME[:300])
    FRAME[300:].to_csv(folder / "data/b.csv", index=False)
    write(folder / "later/a.parquet", LATER[:1_000])
    write(folder / "later/b.parquet", LATER[1_000:])
    run("fit", folder / "data", "--formula", FORMULA, "--checkpoint", folder / "m.blr")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return streamblr.load(folder / "m.blr")


def test_shards_merge_into_the_single_fit_which_verify_confirms(folder, model, tmp_path):
    shards = [tmp_path / "a.blr", tmp_path / "b.blr"]
    for source, shard in zip(["a.parquet", "b.csv"], shards, strict=True):
        streamblr.fit(folder / "data" / source, formula=FORMULA, checkpoint=shard)
    run("merge", *shards, "--output", tmp_path / "m.blr")
    assert_alike(streamblr.load(tmp_path / "m.blr"), model, 1e-6)
    assert run("verify", tmp_path / "m.blr", folder / "data").stdout.endswith("\nOK\n")
    assert not json.loads(run("verify", shards[0], folder / "data", "--json", code=1).stdout)["ok"]


def test_tune_gives_the_fit_under_that_prior(model, tmp_path):
    model.save(path := tmp_path / "m.blr")
    run("tune", path, "--ridge", 2)
    assert_alike(streamblr.load(path), fit(FRAME, FORMULA, ridge=2), 1e-6)
    saved = path.read_bytes()
    assert "cannot have --ard" in run("tune", path, "--ard", code=2).stderr
    assert path.read_bytes() == saved


def test_show_has_the_components_and_the_effects_and_no_large_covariance(folder, model):
    found = shown(folder / "m.blr")
    assert "cov" not in found
    assert (found["names"], found["mean"]) == (model.names, model.mean.tolist())
    assert found["components"] == {key: one.to_dict() for key, one in model.components.items()}
    assert found["components"]["shop"]["names"] == ["intercept", "z"]
    effects = pd.DataFrame(json.loads(run("show", folder / "m.blr", "--effects", "user", "--json").stdout)["effects"])
    assert effects.set_index("level").rows.to_dict() == FRAME.user.value_counts().to_dict()
    means = dict(zip(model.names, model.mean, strict=True))
    assert effects["mean"].tolist() == [means[f"user={level}"] for level in effects.level]


def test_predict_answers_every_row_as_events_do(folder, model, tmp_path):
    result = run("predict", folder / "m.blr", folder / "later", "--output", tmp_path / "p.parquet")
    found, expected = pd.read_parquet(tmp_path / "p.parquet"), model.predict(LATER.to_dict("records"))
    assert_close(found.prediction, expected.mean)
    assert_close(found.se, expected.se)
    unseen = ~LATER.user.isin(FRAME.user).to_numpy()
    assert f"{unseen.sum():,}" in result.stderr
    assert found.se[unseen].mean() > found.se[~unseen].mean()


def test_evaluate_scores_by_a_column_and_progressively(folder, model):
    def scores(*options):
        return json.loads(run("evaluate", folder / "m.blr", folder / "later", "--json", *options).stdout)

    errors = LATER.y - model.predict(LATER).mean
    found = scores("--by", "shop")
    assert_close(found["rmse"], np.sqrt(np.mean(errors**2)))
    for shop, own in errors.groupby(LATER.shop):
        assert_close(found["by"][shop]["rmse"], np.sqrt(np.mean(own**2)))
    found = scores("--progressive", "--by", "user")
    assert (found["rows"], len(found["by"])) == (len(LATER), LATER.user.nunique())
    assert 0.93 < found["coverage"]["0.95"] < 0.97


def test_progressive_scores_from_the_prior_cross_into_the_keyed_form():
    frame = crowd(2_000, 400)
    scores = fit(frame, "y ~ x + user", max_coefficients=50).evaluate(frame, progressive=True)
    assert scores.rows > 0.98 * len(frame)
    assert 0.92 < scores.coverage["0.95"] < 0.98
