"""Copies of one model merge with their shared past counted once, and none overwrites another's rows."""

import copy
import os
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lake import append, assert_holds, day, save
from support import STATED, assert_identical, assert_same, fitted, run, shown

import streamblr
from streamblr import CheckpointError, DataError

FORMULA = "y ~ x + g"


def learn(model, number, rows=1):
    for row in day(number, rows).to_dict("records"):
        model.update(row)
    return model


@pytest.fixture(params=["file", "events", "keyed"])
def base(request, tmp_path):
    """A checkpoint of day 0, and the options of its model."""
    options = {"formula": "y ~ x + (x | g)" if request.param == "keyed" else FORMULA}
    if request.param == "events":
        learn(streamblr.Model(**options), 0, 40).save(tmp_path / "m.blr")
    else:
        streamblr.fit(save(tmp_path / "0.parquet", day(0)), checkpoint=tmp_path / "m.blr", **options)
    return tmp_path / "m.blr", options | {"rtol": 1e-5}


def test_two_loads_merge_and_merging_again_changes_nothing(base):
    path, options = base
    first, second = (learn(streamblr.load(path), number) for number in (1, 2))
    first.merge(second)
    assert_holds(first, day(0), day(1, 1), day(2, 1), **options)
    before = copy.copy(first)
    for other in second, streamblr.load(path), before:
        first.merge(other)
        assert_identical(first, before)
    first.merge(learn(second, 3))
    assert_holds(first, day(0), day(1, 1), day(2, 1), day(3, 1), **options)


def test_the_second_to_save_is_refused_and_can_merge(base):
    path, options = base
    first, second = (learn(streamblr.load(path), number) for number in (1, 2))
    first.save(path)
    with pytest.raises(CheckpointError, match=r"rows from events.*`merge\(\)`.*`force=True`"):
        second.save(path)
    second.merge(streamblr.load(path))
    second.save(path)
    assert_holds(streamblr.load(path), day(0), day(1, 1), day(2, 1), **options)
    first.save(path, force=True)
    assert streamblr.load(path).n_rows == 41


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_a_copy_too(tmp_path):
    model = learn(streamblr.Model(formula=FORMULA), 0, 40)
    if not (child := os.fork()):
        try:
            learn(model, 1, 2).save(tmp_path / "child.blr")
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    learn(model, 2, 3).merge(streamblr.load(tmp_path / "child.blr"))
    assert_holds(model, day(0), day(1, 2), day(2, 3))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("ETMMCS"), st.integers(0, 2), st.integers(0, 2)), max_size=14))
def test_any_copying_learning_and_merging_counts_each_row_once(tmp_path_factory, steps):
    start, path = fitted(day(0), None, formula=FORMULA, ridge=1), tmp_path_factory.mktemp("copies") / "m.blr"
    models, held = [start, copy.copy(start), pickle.loads(pickle.dumps(start))], [{0}, {0}, {0}]
    for seed, (action, i, j) in enumerate(steps, 1):
        if action in "ET":
            learn(models[i], seed, 3) if action == "E" else models[i].update_table(day(seed, 3))
            held[i].add(seed)
        elif action == "M" and i != j:
            models[i].merge(models[j])
            held[i] |= held[j]
        elif action in "CS":
            models[j].save(path, force=True)
            models[i], held[i] = streamblr.load(path) if action == "S" else copy.copy(models[j]), set(held[j])
        assert_holds(models[i], *(day(seed, 3 if seed else 40) for seed in held[i]), ridge=1)


def test_copies_that_read_files_merge_as_the_folder_is(tmp_path):
    folder = tmp_path / "data"
    paths = [save(folder / f"{i}.csv", day(i)) for i in range(3)]
    streamblr.fit(folder, formula=FORMULA, checkpoint=tmp_path / "a.blr")
    shutil.copy(tmp_path / "a.blr", tmp_path / "b.blr")
    save(folder / "3.csv", day(3))
    append(paths[0], day(4))
    a = learn(streamblr.fit(folder, checkpoint=tmp_path / "a.blr"), 8)
    append(paths[0], day(5))
    save(paths[1], day(6))
    b = learn(streamblr.fit(folder, checkpoint=tmp_path / "b.blr", deleted="drop"), 9)
    ab, ba = copy.copy(a), copy.copy(b)
    ab.merge(b)
    ba.merge(a)
    ab.merge(ba)
    for model in ab, ba:
        assert_holds(model, *map(day, (0, 2, 3, 4, 5, 6)), day(8, 1), day(9, 1))
    ab.remove(folder / "3.csv")
    ab.merge(a)
    assert_holds(ab, *map(day, (0, 2, 4, 5, 6)), day(8, 1), day(9, 1))


def test_shards_with_terms_in_another_order_merge_and_part_again(tmp_path):
    paths = [save(tmp_path / f"{i}.parquet", day(i)) for i in range(4)]
    model = streamblr.fit(paths[:2], formula=FORMULA)
    model.merge(streamblr.fit(paths[2:], formula="y ~ g + x"))
    model.remove(paths[::3])
    assert_holds(model, day(1), day(2))


@pytest.mark.parametrize("name", ["both.csv.gz", "both.parquet"])
def test_unrelated_shards_that_hold_the_same_rows_are_refused(tmp_path, name):
    model = streamblr.fit([save(tmp_path / f"{i}.csv", day(i)) for i in range(2)], formula=FORMULA)
    with pytest.raises(DataError, match="count them twice"):
        model.merge(streamblr.fit(save(tmp_path / name, day(0), day(1)), formula=FORMULA))
    assert model.n_rows == 80


def test_backups_keep_working_and_an_unrelated_output_is_kept(tmp_path):
    folder, model, backup = tmp_path / "data", tmp_path / "m.blr", tmp_path / "backup.blr"
    for number in range(3):
        save(folder / f"{number}.parquet", day(number))
        (folder / f"{number - 2}.parquet").unlink(missing_ok=True)
        streamblr.fit(folder, formula=FORMULA, checkpoint=model, deleted="drop")
        streamblr.load(model).save(backup)
    streamblr.fit(folder, formula=FORMULA, checkpoint=model, restart=True)
    run("merge", model, "--output", backup)
    fitted(day(9, 7), None, formula=FORMULA).save(backup)
    assert "--force" in run("merge", model, "--output", backup, code=1).stderr
    assert streamblr.load(backup).n_rows == 7
    run("merge", model, model, "--output", backup, "--force")
    assert shown(backup)["rows"] == 80


def test_a_stale_copy_does_not_bring_a_removed_file_back(tmp_path):
    paths = [save(tmp_path / f"{i}.parquet", day(i)) for i in range(2)]
    stale = streamblr.fit(paths, formula=FORMULA, checkpoint=tmp_path / "m.blr")
    (model := streamblr.load(tmp_path / "m.blr")).remove(paths[0])
    model.save(tmp_path / "m.blr")
    with pytest.raises(CheckpointError, match="the removal of"):
        stale.save(tmp_path / "m.blr")


def test_workers_from_an_empty_checkpoint_merge(tmp_path):
    streamblr.Model(formula=FORMULA).save(tmp_path / "m.blr")
    first, second = (learn(streamblr.load(tmp_path / "m.blr"), number, 20) for number in (1, 2))
    first.save(tmp_path / "m.blr")
    with pytest.raises(CheckpointError):
        second.save(tmp_path / "m.blr")
    for order in (streamblr.Model(formula=FORMULA), first, second), (second, streamblr.Model(formula=FORMULA), first):
        for other in order[1:]:
            order[0].merge(other)
        assert_holds(order[0], pd.concat([day(1, 20), day(2, 20)]))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("EBMMCS"), st.integers(0, 2), st.integers(0, 2)), max_size=14))
def test_copies_of_a_sequential_posterior_count_each_row_once(tmp_path_factory, steps):
    def rows(seed):
        values = np.random.default_rng(seed).normal(size=(300 if seed % 5 == 0 else 3, 4))
        return values[:, :2], values[:, 2:]

    def fresh(*seeds):
        posterior = streamblr.SequentialPosterior(2, n_targets=2, **STATED)
        posterior.update_batch(*map(np.vstack, zip(*map(rows, seeds), strict=True)))
        return posterior

    start, path = fresh(0), tmp_path_factory.mktemp("copies") / "m.blr"
    models, held = [start, copy.copy(start), pickle.loads(pickle.dumps(start))], [{0}, {0}, {0}]
    for seed, (action, i, j) in enumerate(steps, 1):
        if action in "EB":
            for x, y in zip(*rows(seed), strict=True) if action == "E" else [rows(seed)]:
                (models[i].update if action == "E" else models[i].update_batch)(x, y)
            held[i].add(seed)
        elif action == "M" and i != j:
            models[i].merge(models[j])
            held[i] |= held[j]
        elif action in "CS":
            models[j].save(path, force=True)
            models[i], held[i] = streamblr.load(path) if action == "S" else copy.copy(models[j]), set(held[j])
        assert_same(models[i], fresh(*held[i]))


def test_sequential_posteriors_do_not_overwrite_each_other_and_merge_on_the_command_line(tmp_path):
    posterior, path, other = streamblr.SequentialPosterior(1), tmp_path / "m.blr", tmp_path / "other.blr"
    posterior.update_batch(np.arange(1000.0)[:, None], np.sin(np.arange(1000.0)))
    posterior.save(path)
    first, second = streamblr.load(path), streamblr.load(path)
    first.update(np.ones(1), 1.0)
    second.update([2], 0)
    first.save(path)
    with pytest.raises(CheckpointError, match="another copy"):
        second.save(path)
    second.save(other)
    run("merge", path, other, "--output", path)
    assert streamblr.load(path).n_rows == 1002
