"""A call that is interrupted counts wholly or not at all, wherever the interrupt strikes."""

import pytest
from interrupts import assert_whole_or_nothing
from oracles import by_rows, regression
from support import STATED, fitted, houses

from streamblr import Model, SequentialPosterior


@pytest.mark.parametrize("rows", [5, 256])
@pytest.mark.parametrize("options", [{}, {"half_life": 50}])
def test_one_row_even_when_it_settles_or_wakes_a_column(rows, options):
    X, y = regression(rows + 2, 2)
    X[:rows, 1] = 0
    p = by_rows(SequentialPosterior(2, **options), X[:rows], y[:rows])
    assert_whole_or_nothing(p, lambda p: p.update(X[-2], y[-2]), lambda p: p.update(X[-1], y[-1]))


def test_a_block_that_settles():
    X, y = regression(10, 2)
    p = SequentialPosterior(2)
    for _ in range(63):
        p.update_batch(X, y)
    assert_whole_or_nothing(p, lambda p: p.update_batch(X, -y), lambda p: p.update(X[0], y[0]))


FRAME = houses(60).assign(floor=lambda f: f.floor % 3)
ROWS = FRAME.to_dict("records")
NEW = [ROWS[0], ROWS[1] | {"city": "Molde"}, ROWS[2] | {"floor": 99}, ROWS[3]]


@pytest.mark.parametrize("options", [{}, {"by": "floor", **STATED}])
@pytest.mark.parametrize(
    "call",
    [
        lambda model: model.update(NEW[1]),
        lambda model: model.update_many(NEW),
        lambda model: model.update_table({name: [*(row[name] for row in NEW), None] for name in FRAME}),
    ],
    ids=["update", "update_many", "update_table"],
)
def test_named_rows_with_new_levels_and_groups(call, options):
    model = fitted(FRAME, "price", ["area", "city"], **options)
    assert_whole_or_nothing(model, call, lambda model: model.update(ROWS[5]), most=30)


def test_the_first_rows():
    model = Model("price", ["area", "city"], **STATED)
    assert_whole_or_nothing(model, lambda model: model.update_many(NEW), lambda model: model.update(ROWS[5]), most=30)
