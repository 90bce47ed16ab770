"""Checkpoints that streamblr 0.1.0 wrote, against the results that it gave for them."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, assert_same

import streamblr
from streamblr.results.keyed import KeyedSnapshot

DATA = ROOT / "tests/data"
RELEASED = json.loads((DATA / "version-1-results.json").read_text())
PRIOR = {"prior_precision": 0.5, "noise_precision": 4.0}


def copied(name, folder):
    """With its journal, if it has one."""
    for path in DATA.glob(f"version-1-{name}.blr*"):
        shutil.copy(path, folder)
    return folder / f"version-1-{name}.blr"


def assert_results(model, expected):
    groups = dict(model.groups) if model.settings.by else {"": model}
    assert groups.keys() == expected.keys()
    for key, group in groups.items():
        assert (group.names, group.n_rows) == (expected[key]["names"], expected[key]["rows"])
        np.testing.assert_allclose(np.ravel(group.mean), expected[key]["mean"], rtol=1e-8)
        np.testing.assert_allclose(np.ravel(group.se), expected[key]["se"], rtol=1e-8)


@pytest.mark.parametrize("name", RELEASED)
def test_it_gives_the_released_results_and_goes_on_learning(name, tmp_path):
    path, released = copied(name, tmp_path), RELEASED[name]
    model = streamblr.load(path)
    assert_results(model, released["before"])
    for event in released["events"]:
        model.update(event)
    assert_results(model, released["after"])
    model.save(path)
    assert_results(streamblr.load(path), released["after"])


@pytest.mark.parametrize("name", ["spellings", "half-life", "targets", "difference", "crashed"])
def test_it_gives_the_released_results_in_the_keyed_form_too(name, tmp_path):
    """A lower limit stands in for a category of over a thousand levels, whose checkpoint is too large to keep."""
    path, released = copied(name, tmp_path), RELEASED[name]
    model = streamblr.load(path)
    model.restate(replace(model.settings, max_coefficients=3))
    assert_results(model, released["before"])
    model.save(path)
    model = streamblr.load(path)
    for event in released["events"]:
        model.update(event)
    assert isinstance(model.snapshot(), KeyedSnapshot)
    assert_results(model, released["after"])


@pytest.mark.parametrize("max_coefficients", [None, 3])
def test_a_half_read_file_goes_on_where_it_stopped(tmp_path, max_coefficients):
    source, note = tmp_path / "long.csv", "-" * 500  # long enough for two units
    source.write_text(
        "y,x,c,note\n" + "".join(f"{i % 11 + i / 1e6:.6f},{i % 7},{'abc'[i % 3]},{note}\n" for i in range(80_000))
    )
    path = copied("half-read", tmp_path)
    model, whole = streamblr.load(path), streamblr.fit(source, target="y", features=["x", "c"], **PRIOR)
    unfinished = model.ledger.unfinished
    assert 0 < unfinished.summary.rows < whole.n_rows
    # The file is made anew for each run, so the checkpoint must be told its path and time.
    ((unfinished.path, (unfinished.stamp, _)),) = whole.ledger.paths.items()
    model.save(path)
    progress = []
    resumed = streamblr.fit(
        source, checkpoint=path, max_coefficients=max_coefficients, on_progress=lambda rows, *_: progress.append(rows)
    )
    assert isinstance(resumed.snapshot(), KeyedSnapshot) == bool(max_coefficients)
    assert progress[0] == unfinished.summary.rows
    assert_same(resumed, whole)
    assert resumed.ledger.entries == whole.ledger.entries


def test_a_difference_that_fitted_its_first_column_does_not_pass_for_the_difference(tmp_path):
    path, rows = copied("difference", tmp_path), RELEASED["difference"]["events"]
    with pytest.raises(streamblr.UsageError, match=r"y ~ x \+ c:x - 1"):
        streamblr.fit(rows, checkpoint=path, formula="y - z ~ x + c:x - 1")
    assert streamblr.fit(rows, checkpoint=path, formula="y ~ x + c:x - 1").n_rows == 41
