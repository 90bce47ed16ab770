"""Raising KeyboardInterrupt at each step of a call."""

import copy
import itertools
import sys

import numpy as np

from streamblr import SequentialPosterior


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
