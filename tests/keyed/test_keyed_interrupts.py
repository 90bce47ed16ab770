"""An interrupted call to a keyed model counts wholly or not at all."""

import copy

import pytest
from interrupts import assert_whole_or_nothing, interrupted
from mixed import assert_close, fit, visits

FRAME = visits(340, 12)[["y", "x", "user", "shop"]]
ROWS = FRAME.to_dict("records")
NEW = [ROWS[0], ROWS[1] | {"user": 99}, ROWS[2] | {"shop": "new"}, ROWS[3]]
CALLS = {
    "update": lambda model: model.update(NEW[1]),
    "update_many": lambda model: model.update_many(NEW),
    "update_table": lambda model: model.update_table({name: [*(row[name] for row in NEW), None] for name in FRAME}),
}


def after_events(count):
    model = fit(FRAME[:300], "y ~ x + (1 | user) + shop")
    model.update_many((ROWS * 2)[300 : 300 + count])
    return model


def before_a_tuning():
    return after_events(300 // 8 - 1)


def before_a_hand_over():
    return after_events(300 // 8 + 300 // 4 - 1)


def before_turning_keyed():
    return fit(FRAME, "y ~ x + user + shop", ridge=1, max_coefficients=2 + FRAME.user.nunique() + FRAME.shop.nunique())


@pytest.mark.parametrize("start", [before_a_tuning, before_a_hand_over, before_turning_keyed])
@pytest.mark.parametrize("call", CALLS)
def test_rows_with_new_levels(start, call):
    assert_whole_or_nothing(start(), CALLS[call], lambda model: model.update(ROWS[5]), most=10)


def test_a_prediction_that_catches_up_with_events():
    model = fit(FRAME, "y ~ x + (x | user) + shop", ridge=1)
    model.predict(NEW[0])
    model.update_many(NEW)
    expected = copy.copy(model).predict(NEW[1])
    steps = 0
    while interrupted(lambda: model.predict(NEW[1]), steps):
        steps += 1 + steps // 10
    assert steps
    assert_close(model.predict(NEW[1])[:3], expected[:3], 1e-12)
