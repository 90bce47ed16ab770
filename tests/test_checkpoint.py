import errno
import json
import os
import stat
import zlib

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from oracles import by_chunks, by_rows, regression
from support import ROOT, STATED, assert_identical, fitted, houses

import streamblr
from streamblr import CheckpointError, Model, SequentialPosterior
from streamblr.checkpoint import Writer, container

close = np.testing.assert_allclose


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.blr"


def test_pyarrow_and_duckdb_read_the_posterior(path):
    model = fitted(houses(), "price")
    model.save(path)
    table = pq.read_table(path).to_pydict()
    assert (table["name"], table["mean"], table["cov"]) == (model.names, model.mean.tolist(), model.cov.tolist())
    assert duckdb.execute("select sum(mean) from read_parquet(?)", [str(path)]).fetchall()[0][0] == pytest.approx(
        model.mean.sum()
    )


def test_each_group_has_its_own_rows(path):
    model = fitted(houses(60), "price", ["area", "city"], by="floor")
    model.save(path)
    for key, rows in pq.read_table(path).to_pandas().groupby("group"):
        assert rows["name"].tolist() == model.groups[key].names
        if model.groups[key].n_rows > 1:
            close(np.stack(rows["cov"]), model.groups[key].cov, rtol=1e-7, atol=1e-12)


@pytest.mark.parametrize("feed", [by_rows, by_chunks])
def test_no_raw_row_is_stored(path, feed):
    X, y = regression(30, 3)
    feed(SequentialPosterior(3), X, y).save(path)
    assert not any(value.tobytes() in path.read_bytes() for value in [*X.ravel(), *y])


@pytest.mark.parametrize(
    "options", [{}, STATED, {"ridge": 0}, {"prior_cov": np.eye(3) + 1}, {"half_life": 4}, {"n_targets": 2}]
)
@pytest.mark.parametrize(("rows", "stops"), [(6, range(7)), (700, [45, 256, 600])])
def test_saving_and_loading_changes_no_bit(path, options, rows, stops):
    X, y = regression(rows, 2)
    y = np.column_stack([y, y**2]) if "n_targets" in options else y
    straight = by_rows(SequentialPosterior(2, **options), X, y)
    for k in stops:
        saved = by_rows(SequentialPosterior(2, **options), X[:k], y[:k])
        saved.save(path)
        for p in saved, streamblr.load(path):
            by_rows(p, X[k:], y[k:])
            assert (p.mean == straight.mean).all()
            assert (p.cov == straight.cov).all()
            assert (p.predict(X[0]).se == np.array(straight.predict(X[0]).se)).all()


def test_a_model_with_growing_levels_resumes_identically(path):
    rows = houses(80).sort_values("city").to_dict("records")
    straight, saved = (Model(formula="log(price) ~ area + city + C(floor)") for _ in range(2))
    for row in rows:
        straight.update(row)
        saved.save(path)
        saved = streamblr.load(path)
        saved.update(row)
    assert_identical(saved, straight)


def test_draws_are_never_stale(path):
    X, y = regression(1010, 2)
    p = by_rows(SequentialPosterior(2, **STATED), X[:10], y[:10])
    early = p.sample(500, seed=0)
    by_rows(p, X[10:], y[10:]).save(path)
    assert (p.sample(500, seed=0).std(axis=0) < early.std(axis=0) / 5).all()
    assert (p.sample(500, seed=0) == streamblr.load(path).sample(500, seed=0)).all()


def test_every_truncation_and_bit_flip_is_refused(path):
    fitted(houses(), "price", ["area"]).save(path)
    data = path.read_bytes()
    damaged = [data[:size] for size in range(len(data))]
    damaged += [data[:i] + bytes([data[i] ^ 1 << bit]) + data[i + 1 :] for i in range(len(data)) for bit in range(8)]
    for each in damaged:
        with pytest.raises(CheckpointError, match=r"damaged|format version"):
            container.decode(pa.py_buffer(each), "m.blr")


@pytest.mark.parametrize("content", [b"", b"PAR1 cut"])
def test_a_damaged_checkpoint_is_never_a_fresh_start(path, content):
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match=r"m\.blr.*`restart="):
        streamblr.fit(houses(), target="price", checkpoint=path)
    assert path.read_bytes() == content


def test_a_newer_format_is_refused_by_name(path):
    fitted(houses(), "price").save(path)
    pq.write_table(pq.read_table(path).replace_schema_metadata({"streamblr.format": "3"}), path)
    with pytest.raises(CheckpointError, match=r"m\.blr has checkpoint format version 3.*Upgrade"):
        streamblr.load(path)


def test_a_formula_in_a_strangers_checkpoint_is_not_run(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    compress = zlib.compress
    monkeypatch.setattr(zlib, "compress", lambda text, _: compress(text.replace(b"log(area)", b"open('marker','w')")))
    fitted(houses(), None, formula="price ~ log(area)").save(path)
    with pytest.raises(CheckpointError, match="cannot use"):
        streamblr.load(path)
    assert not (path.parent / "marker").exists()


def test_a_failed_save_leaves_the_earlier_checkpoint_and_no_litter(path, monkeypatch):
    model = fitted(houses(), "price")
    model.save(path)
    before, files = path.read_bytes(), set(path.parent.iterdir())
    model.update_table(houses(seed=1))

    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(CheckpointError, match="No space left"):
        model.save(path)
    assert (path.read_bytes(), set(path.parent.iterdir())) == (before, files)


def test_saving_keeps_the_mode_and_a_link_and_spares_other_files(path):
    model = fitted(houses(), "price")
    model.save(path)
    path.chmod(0o640)
    (link := path.with_name("current.blr")).symlink_to(path)
    model.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    (data := path.with_name("data.csv")).write_text("precious")
    with pytest.raises(CheckpointError, match="is not a checkpoint"):
        model.save(data)
    with Writer(path), pytest.raises(CheckpointError, match="Another process"):
        model.save(link)


@pytest.mark.parametrize("name", ["categories", "groups", "arrays"])
def test_version_1_checkpoints_open_and_go_on(name):
    expected = json.loads((ROOT / "tests/data/version-1.json").read_text())[name]
    model = streamblr.load(ROOT / f"tests/data/version-1-{name}.blr")
    for step in "before", "after":
        result = model.groups["Oslo"] if name == "groups" else model
        if result.posterior().penalty.prior.automatic:  # the same rows, under today's rule
            assert (np.abs(result.mean - expected[step]["mean"]) < expected[step]["se"]).all()
        else:
            close(result.mean, expected[step]["mean"], rtol=1e-6)
            close(result.se, expected[step]["se"], rtol=1e-6)
        model.update(*expected["event"])
    if name == "categories":
        assert [entry.rows for entry in model.ledger.entries] == [200, 200]
