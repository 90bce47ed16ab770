"""The adapters take numbers, so a large category reaches them as indicators. That gives the keyed form's answer."""

import numpy as np
import pandas as pd
from mixed import assert_close, crowd, fit
from scipy import sparse

from streamblr.integrations import river, sklearn
from streamblr.results.keyed import KeyedSnapshot


def test_indicators_of_a_large_category_give_the_keyed_models_predictions():
    frame = crowd(3_000, 1_150)
    model, X = fit(frame, "y ~ x + user", ridge=2), pd.get_dummies(frame[["x", "user"]], dtype=float)
    assert isinstance(model.snapshot(), KeyedSnapshot)
    expected, matrix = model.predict(frame[:20]), sparse.csr_array(X.to_numpy())
    regressor = sklearn.BayesianRegressor(ridge=2).fit(matrix, frame.y)
    assert_close(regressor.predict(matrix[:20], return_std=True), np.array([expected.mean, expected.se]))
    learner = river.BayesianRegressor(ridge=2)
    learner.learn_many(X, frame.y)
    event = {"x": 2.0, "user": "new", "y": 9.0}
    learner.learn_one({"x": 2.0, "user_new": 1}, 9.0)
    model.update(event)
    assert_close(learner.prediction_one({"x": 2.0, "user_new": 1})[:3], model.predict(event)[:3])
