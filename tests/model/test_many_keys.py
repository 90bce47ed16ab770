"""Events under `by=` with many keys: compiled factors, arrays that grow in place, and relearning in the background."""

import copy
import os
import pickle

import numpy as np
import pandas as pd
import pytest
from support import fitted

import streamblr
from streamblr import Model
from streamblr.checks.verify import verify
from streamblr.inference.population import relearning


def stream(keys, rows):
    """New keys arrive until the end."""
    random = np.random.default_rng(0)
    key = random.integers(0, np.linspace(keys / 2, keys, rows).astype(int))
    lines, x = 1 + 0.5 * random.normal(size=(keys, 2)), random.normal(size=rows)
    frame = pd.DataFrame({"key": key, "x": x + 1e6, "c": np.array(["a", "b"])[random.integers(0, 2, rows)]})
    frame["y"] = lines[key, 0] + lines[key, 1] * x + random.normal(size=rows)
    frame["z"], frame["at"] = random.normal(size=rows), pd.to_datetime(np.arange(rows), unit="m")
    return frame


def answers(model, frame):
    return np.array(model.predict(frame[::7].to_dict("records"))).tobytes()


def is_relearning(model):
    return model.to_checkpoint().state["groups"]["stacks"][0]["posterior"]["solver"]["relearning"] is not None


@pytest.fixture
def in_background(monkeypatch):
    monkeypatch.setattr(relearning, "_FEWEST_CELLS", 0)


@pytest.mark.parametrize("keys", [6, 1500])
@pytest.mark.parametrize(
    "options",
    [
        {"formula": "y ~ c*x"},
        {"formula": "y ~ 0 + z + c", "noise_precision": 2.0},
        {"formula": "y ~ x", "half_life": 5},
        {"formula": "y ~ x", "half_life": "10h", "time": "at"},
    ],
)
def test_a_dict_and_a_table_get_the_same_prediction(keys, options):
    frame = stream(keys, 4 * keys + 50)
    model, at = fitted(frame, None, by="key", **options), pd.concat([frame[-20:], frame[:1].assign(key=-1)])
    np.testing.assert_allclose(model.predict(at.to_dict("records")), model.predict(at), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize("options", [{"formula": "y ~ x + c"}, {"formula": "y + z ~ x", "half_life": 9}])
def test_relearning_in_the_background_is_exact_whatever_is_read_saved_or_copied(options, in_background, tmp_path):
    frame, path = stream(80, 420), tmp_path / "m.blr"
    frame.loc[345:, "c"] = "late"
    rows, caught = frame.to_dict("records"), 0
    quiet, busy = (fitted(frame[:200], None, by="key", **options) for _ in range(2))
    quiet.update_many(rows[200:])
    for i, row in enumerate(rows[200:]):
        busy.update(row)
        busy.predict([rows[i], row | {"key": "new"}])
        if i % 11 == 0:
            caught += is_relearning(busy)
            busy.save(path)
            busy = pickle.loads(pickle.dumps(streamblr.load(path))) if i % 2 else streamblr.load(path)
    assert caught > 3
    assert answers(busy, frame) == answers(quiet, frame)
    assert verify(quiet, frame).ok
    found, afresh = quiet.predict(frame), fitted(frame, None, by="key", **options).predict(frame)
    assert np.median(np.abs(found.mean - afresh.mean) / afresh.se_mean) < 0.3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_fork_and_an_interrupted_batch_lose_nothing_while_relearning(in_background, monkeypatch):
    frame = stream(200, 600)
    model, rows = fitted(frame[:300], "y", ["x"], by="key"), iter(frame[300:].to_dict("records"))
    while not is_relearning(model):
        model.update(next(rows))
    rest, untouched, learn_one = list(rows), copy.copy(model), streamblr.groups.learning._learn_one
    untouched.update_many(rest)
    if (child := os.fork()) == 0:
        try:
            model.update_many(rest)
            os._exit(int(answers(model, frame) != answers(untouched, frame)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0

    def interrupted(store, key, event):
        if key == "last":
            raise KeyboardInterrupt
        learn_one(store, key, event)

    monkeypatch.setattr(streamblr.groups.learning, "_learn_one", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.update_many([*rest, rest[0] | {"key": "last"}])
    model.update_many(rest)
    assert answers(model, frame) == answers(untouched, frame)


def test_a_copy_does_not_share_the_room_for_new_keys():
    frame = stream(300, 900)
    model = Model("y", ["x"], by="key", ridge=1)
    model.update_many(frame[:300].to_dict("records"))
    other = copy.copy(model)
    other.update_many(frame[300:].assign(y=0.0).to_dict("records"))
    model.update_many(frame[300:].to_dict("records"))
    assert verify(model, frame).ok
