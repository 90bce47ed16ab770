"""A column whose mean dwarfs its spread is kept about an origin, which no answer may show."""

import numpy as np
import pytest

import streamblr


@pytest.mark.parametrize("right", ["x + (x | k)", "0 + x + (1 | k)", "x + (1 | k) + (1 | j)"])
def test_events_and_tables_predict_alike_far_from_zero(right):
    random = np.random.default_rng(0)
    k, x = random.integers(0, 20, 400), random.normal(50, 1, 400)
    y = 100 + x + random.normal(size=20)[k] + random.normal(size=400)
    model = streamblr.fit({"k": k, "j": np.arange(400) % 3, "x": x, "y": y}, formula=f"y ~ {right}")
    for level in 1, 1, 99:
        row = {"k": level, "j": 1, "x": 51.0}
        expected = model.predict({name: [value] for name, value in row.items()})
        np.testing.assert_allclose(model.predict(row)[:3], np.ravel(expected[:3]), rtol=1e-7)
        assert abs(model.sample(400, 0, at=row).mean() - expected.mean[0]) < 0.2 * expected.se_mean[0]
        model.update(row, 151.0)
