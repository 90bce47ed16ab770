"""A call that is interrupted counts wholly or not at all, wherever the interrupt strikes."""

import copy
import itertools
import sys

import numpy as np
import pytest
from oracles import by_rows, regression
from support import STATED, fitted, houses

from streamblr import Model, SequentialPosterior


def interrupted(call, at):
    """Raise KeyboardInterrupt at the library's `at`th call or return, where a signal's handler would run.

    False if the call ends first.
    """
    count = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and "streamblr" in frame.f_globals.get("__name__", "") and next(count) == at:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def outcome(model, follow):
    follow(model)
    if isinstance(model, SequentialPosterior):
        return (model.n_rows, model.names), np.append(model.mean, model.se)
    table = model.summary().to_arrow()
    labels = model.n_rows, model.n_skipped, table.drop_columns(["mean", "se", "lower", "upper"]).to_pylist()
    return labels, np.append(table["mean"], table["se"])


def assert_whole_or_nothing(model, call, follow, most=60):
    done, steps = copy.deepcopy(model), itertools.count()
    call(copy.deepcopy(model))  # so that nothing is imported or compiled below
    sys.setprofile(
        lambda frame, event, _: (
            event in ("call", "c_return") and "streamblr" in frame.f_globals.get("__name__", "") and next(steps)
        )
    )
    call(done)
    sys.setprofile(None)
    total, allowed, found = next(steps), [outcome(each, follow) for each in (copy.deepcopy(model), done)], set()
    for at in sorted({*range(0, total, 1 + total // most), *range(max(0, total - most), total)}):
        each = copy.deepcopy(model)
        interrupted(lambda each=each: call(each), at)
        labels, numbers = outcome(each, follow)
        matching = [
            i for i, one in enumerate(allowed) if one[0] == labels and np.allclose(one[1], numbers, 1e-9, 1e-12, True)
        ]
        assert matching, f"an interrupt at step {at} of {total} left part of the call"
        found.update(matching)
    assert found == {0, 1}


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
