import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import r2_score, root_mean_squared_error
from support import FLIGHTS, STATED, fitted, houses, write

import streamblr
from streamblr.checks.verify import verify

close = np.testing.assert_allclose


def test_scores_match_their_definitions_overall_and_by_level():
    model = fitted(houses(30), "price", ["area", "city"], weight="w")
    frame = houses(150_000, 1).assign(price=lambda f: f.price.where(f.index > 9))
    scores = model.evaluate(frame, by="floor")
    assert (scores.skipped, list(scores.by)) == (10, [str(i) for i in range(1, 12)])
    for found, rows in (scores, frame[10:]), (scores.by["3"], frame[(frame.floor == 3) & (frame.index > 9)]):
        f = model.predict(rows)
        predictive = stats.t(model.dof, f.mean, np.sqrt(f.se_mean**2 + model.noise_sd**2 / rows.w))
        assert found.rows == len(rows)
        close([found.rmse, found.r2], [root_mean_squared_error(rows.price, f.mean), r2_score(rows.price, f.mean)])
        close(found.mean_log_density, predictive.logpdf(rows.price).mean())
        close(found.coverage["0.8"], np.mean(np.abs(predictive.cdf(rows.price) - 0.5) <= 0.4))


def test_flights_coverage_is_right_overall_and_uneven_by_carrier():
    model = streamblr.fit(FLIGHTS, target="arr_delay", features=["dep_delay", "distance", "carrier", "origin", "dest"])
    scores = model.evaluate(FLIGHTS, by="carrier").to_dict()
    shares = [level["coverage"]["0.95"] for level in scores["by"].values()]
    close([scores["coverage"]["0.95"], min(shares), max(shares)], [0.95, 0.87, 0.97], atol=0.005)


def test_progressive_scores_never_see_a_row_before_scoring_it(tmp_path):
    random = np.random.default_rng(0)
    noise = pd.DataFrame(random.normal(size=(300, 60))).add_prefix("x").rename(columns={"x0": "y"})
    path = write(tmp_path / "a.parquet", noise)
    model = streamblr.fit(path, target="y", ridge=0)
    progressive = model.evaluate(path, progressive=True)
    assert model.evaluate(noise, progressive=True).r2 == progressive.r2
    assert progressive.r2 < 0 < model.evaluate(path).r2
    assert (progressive.rows, progressive.unscored, model.n_rows) == (230, 70, 300)
    drifted = model.evaluate(noise.assign(y=noise.y + 100), progressive=True, warm=True)
    assert drifted.rows == 300
    assert drifted.rmse < 90 < model.evaluate(noise.assign(y=noise.y + 100)).rmse


@pytest.mark.parametrize(
    "options",
    [
        {"target": "price"},
        {"target": ["price", "w"], "ridge": 0, "intercept": False},
        {"formula": "log(price) ~ city * area + C(floor)", "ridge": 0, "weight": "w"},
        {"target": "price", "by": "city", "half_life": 100, "prior_mean": 1, **STATED},
        {"target": "price", "half_life": "30s", "time": "area"},
        {"formula": "price ~ I(area + 1e9) + I(area + 1e-5 * w)", "ridge": 0},
        {"formula": "I(2 * area) ~ area + city"},
    ],
)
def test_verify_agrees_with_sound_models(tmp_path, options):
    write(tmp_path / "b.parquet", houses(3000))
    streamblr.fit(tmp_path, checkpoint=tmp_path / "m.blr", **options)
    houses(200, 1).to_csv(tmp_path / "a.csv")
    write(tmp_path / "copy.parquet", houses(3000))
    verdict = verify(streamblr.fit(tmp_path, checkpoint=tmp_path / "m.blr"), tmp_path)
    assert (verdict.ok, verdict.rows, verdict.files) == (True, 3200, 2), str(verdict)


def test_verify_notices_other_rows_and_a_wrong_posterior(tmp_path):
    frame = houses()
    model = streamblr.fit(write(tmp_path / "a.parquet", frame), target="price")
    assert verify(model, frame).mean_digits > 11
    frame.loc[7, "price"] += 1e-4
    assert not verify(model, frame).agrees
    write(tmp_path / "a.parquet", frame)
    write(tmp_path / "b.parquet", houses(5).assign(city="Molde"))
    problems = "\n".join(verify(model, tmp_path).problems)
    for cause in "a.parquet has changed", "b.parquet is not in the ledger", "5 rows have a level of 'city'":
        assert cause in problems
