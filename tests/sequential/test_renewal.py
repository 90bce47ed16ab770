"""Retuning in the background, and spare columns for new levels, change nothing that can be read."""

import copy
import pickle
import time

import numpy as np
import pandas as pd
import pytest
from support import STATED, assert_identical, assert_same, fitted

import streamblr
from streamblr import sequential
from streamblr.checks.verify import verify
from streamblr.inference import learner
from streamblr.linalg import lapack, triangles
from streamblr.linalg.block_update import block_update


def stream(rows, numeric, levels, seed=0):
    """New levels come all along, in no order of their names."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, numeric))).add_prefix("x")
    codes = random.integers(1 + np.arange(rows) * levels // rows)
    frame = frame.assign(y=frame.x0 + np.sin(codes) + random.normal(size=rows), g=[f"g{c * 37 % 101}" for c in codes])
    return frame if levels else frame.drop(columns="g")


@pytest.mark.parametrize(
    ("numeric", "levels", "options"),
    [(2, 30, {}), (2, 30, {"half_life": 400}), (70, 0, {}), (70, 12, STATED), (70, 0, {"half_life": 300, "ridge": 1})],
)
def test_reading_saving_copying_and_timing_change_no_bit(tmp_path, monkeypatch, numeric, levels, options):
    rows, renewals, plain = stream(900, numeric, levels).to_dict("records"), [], learner._successor
    calm, disturbed = streamblr.Model("y", **options), streamblr.Model("y", **options)
    for row in rows:
        calm.update(row)
    monkeypatch.setattr(learner, "_successor", lambda *given: time.sleep(0.01) or plain(*given))
    for i, row in enumerate(rows):
        disturbed.update(row)
        disturbed.predict(row | {"g": "unseen"})
        if i > 200 and i % 23 == 0:
            renewals.append(disturbed.contents.stacks[0].posterior._learner.renewal is not None)
            disturbed.summary()
            disturbed.save(tmp_path / "m.blr")
            disturbed = copy.copy(disturbed) if i % 2 else streamblr.load(tmp_path / "m.blr")
    assert any(renewals)
    assert_identical(disturbed, calm)
    assert disturbed.predict(rows[0]) == calm.predict(rows[0])


def test_a_pickle_in_the_middle_of_a_renewal_goes_on_alike():
    frame = stream(800, 70, 0).to_numpy()
    posterior, others = streamblr.SequentialPosterior(70), []
    for row in frame:
        if posterior._learner.renewal and len(posterior._learner.renewal.rows) == 20:
            others.append(pickle.loads(pickle.dumps(posterior)))
        for one in posterior, *others:
            one.update(row[:-1], row[-1])
    assert others
    assert all(np.array_equal(other.mean, posterior.mean) for other in others)


@pytest.mark.parametrize("options", [STATED, {"ridge": 2, "half_life": 500}, {"ridge": 2, "weight": "x1sq"}])
@pytest.mark.parametrize("formula", ["y ~ x0 + g", "y ~ g + x0 + g:x1 + C(h)", "y + x1 ~ x0 + g"])
def test_levels_in_spare_columns_give_the_batch_fit(formula, options):
    frame = stream(700, 2, 60).assign(h=np.arange(700) // 100, x1sq=lambda frame: 1 + frame.x1**2)
    model = streamblr.Model(formula=formula, **options)
    for row in frame[:650].to_dict("records"):
        model.update(row)
    assert model.contents.stacks[0].features.has_room
    batch, last = fitted(frame[:650], None, formula=formula, **options), frame.iloc[-1].to_dict()
    assert_same(model, batch)
    for row in last, last | {"g": "g0"}, last | {"g": "\U0010ffff00000059"}:
        np.testing.assert_allclose(model.predict(row)[:3], batch.predict(row)[:3], rtol=1e-8)
    model.update_table(frame[650:])
    assert_same(model, fitted(frame, None, formula=formula, **options))


def test_the_automatic_prior_is_tuned_as_if_there_were_no_spares():
    frame, model = stream(1_500, 2, 40), streamblr.Model("y")
    for row in frame.to_dict("records"):
        model.update(row)
    batch, row = fitted(frame), frame.iloc[0].to_dict()
    assert model.names == batch.names
    assert (np.abs(model.mean - batch.mean) < 0.2 * batch.se).all()
    assert verify(model, frame).ok
    for one in row, row | {"g": "unseen"}:
        np.testing.assert_allclose(model.predict(one)[:3], [own[0] for own in model.predict(pd.DataFrame([one]))[:3]])


def test_a_refused_batch_frees_the_spare_columns_that_it_took(monkeypatch):
    frame, model = stream(600, 2, 30), streamblr.Model("y", ridge=1)
    model.update_many(frame.to_dict("records"))
    new = [frame.iloc[0].to_dict() | {"g": name} for name in ("new", "newer", "newest")]
    plain, calls = sequential.SequentialPosterior.update, iter([False, False, True])

    def interrupted(*given):
        if next(calls, False):
            raise KeyboardInterrupt
        plain(*given)

    monkeypatch.setattr(sequential.SequentialPosterior, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.update_many(new)
    model.update(new[1])
    assert_same(model, fitted(pd.concat([frame, pd.DataFrame(new[1:2])]), ridge=1))


def test_lapack_without_the_gil_gives_the_same_bits(monkeypatch):
    random = np.random.default_rng(0)
    rows, right = random.normal(size=(300, 140)), random.normal(size=(1, 140, 3))
    top, gram = triangles.triangle_of(rows.copy()), rows.T @ rows

    def results():
        found = block_update(top, rows), triangles.invert(top[None]), triangles.solve(top[None], right)
        return [*found, *lapack.cholesky(gram), *lapack.cholesky(-gram)[1:], *lapack.pivoted_cholesky(gram, 1e-9)]

    released = results()
    monkeypatch.setattr(lapack, "_LARGE", 1_000)
    assert all(np.array_equal(*pair) for pair in zip(released, results(), strict=True))
