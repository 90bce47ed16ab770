"""A keyed model's tunings run beside its events, and nothing but the rows decides what they give."""

import copy
import itertools
import multiprocessing
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from interrupts import interrupted
from mixed import assert_close, batch, columns, fit, visits

import streamblr
from streamblr.design import key_labels
from streamblr.design.text_index import TextIndex
from streamblr.inference.mixed import reml
from streamblr.keyed import retuning

FORMULA = "y ~ x + (x | user) + (1 | shop)"
FRAME = visits(560, 200).assign(
    user=lambda rows: "u" + rows.user.astype(str),
    shop=lambda rows: rows.shop.where(rows.index % 41 > 0, rows.index.astype(str) + "n"),
)
ROWS = FRAME.to_dict("records")
# After a table of 320 rows, and without forgetting, a tuning begins at row 360 and takes effect at row 440.
START, CUT, HAND_OVER = 320, 360, 440


def stream(model, start, stop):
    found = []
    for row in ROWS[start:stop]:
        found.append(model.predict(row))
        model.update(row)
    return found


def started(**options):
    return fit(FRAME[:START], FORMULA, **options)


def ratio(model):
    return model.components["user"].sd / model.noise_sd


def test_a_tuning_takes_in_the_rows_up_to_its_start_and_takes_effect_later():
    model = started()
    before = ratio(model)
    stream(model, START, HAND_OVER - 1)
    assert_close(ratio(model), before, 1e-12)
    stream(model, HAND_OVER - 1, HAND_OVER)
    assert_close(ratio(model), ratio(fit(FRAME[:CUT], FORMULA)), 1e-6)
    assert not np.allclose(ratio(model), before, 1e-3)


def test_events_go_on_while_a_tuning_is_held_up_and_never_tune_themselves(monkeypatch):
    expected, model = stream(started(), START, len(ROWS)), started()
    model.predict(ROWS[0])
    may_go_on, threads, tune = threading.Event(), [], reml.tune

    def held_up(problem):
        threads.append(threading.current_thread())
        assert may_go_on.wait(60)
        return tune(problem)

    monkeypatch.setattr(reml, "tune", held_up)
    monkeypatch.setattr(retuning, "_LATE_SECONDS", 0.0)
    found = stream(model, START, HAND_OVER - 1)
    may_go_on.set()
    assert found + stream(model, HAND_OVER - 1, len(ROWS)) == expected
    assert len(threads) >= 2
    assert threading.current_thread() not in threads


@pytest.mark.parametrize("options", [{}, {"half_life": 400}, {"half_life": "6h", "time": "t"}])
def test_no_bit_depends_on_reading_or_saving_during_a_tuning(tmp_path, options):
    steady, silent, restless = (started(**options) for _ in range(3))
    expected = stream(steady, START, 470)
    silent.update_many(ROWS[START:460])
    assert stream(silent, 460, 470) == expected[-10:]
    found = []
    for start, stop in itertools.pairwise([START, CUT, 385, HAND_OVER - 1, 470]):
        found += stream(restless, start, stop)
        restless.save(tmp_path / "m.blr")
        restless = copy.copy(restless) if stop == 385 else streamblr.load(tmp_path / "m.blr")
    assert found == expected
    assert restless.summary().to_dict() == silent.summary().to_dict() == steady.summary().to_dict()


@pytest.mark.parametrize("count", [CUT, HAND_OVER])
def test_an_interrupt_at_either_end_of_a_tuning_changes_no_later_bit(count):
    model = started()
    expected = stream(copy.copy(model), START, HAND_OVER + 2)[-1]
    model.update_many(ROWS[START : count - 1])
    for step in itertools.count(70, 110):
        each = copy.copy(model)
        each.predict(ROWS[0])
        was_interrupted = interrupted(lambda each=each: each.update(ROWS[count - 1]), step)
        assert stream(each, each.n_rows, HAND_OVER + 2)[-1] == expected
        if not was_interrupted:
            break
    assert step > 70


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_child_that_is_forked_during_a_tuning_does_it_again():
    model, context = started(), multiprocessing.get_context("fork")
    stream(model, START, CUT + 1)
    ours, theirs = context.Pipe()
    child = context.Process(target=lambda: theirs.send(stream(model, CUT + 1, HAND_OVER + 5)), daemon=True)
    child.start()
    assert ours.poll(60)
    assert ours.recv() == stream(model, CUT + 1, HAND_OVER + 5)
    child.join()


def test_a_flood_of_new_levels_in_every_key_keeps_the_batch_formula():
    """The smaller key grows past the room in the live factor, and past the size at which LAPACK is called directly."""
    place = np.arange(START + 150)
    frame = FRAME[: len(place)].assign(
        user=lambda rows: rows.user.where(place < START, np.char.add("v", place.astype(str))),
        shop=lambda rows: rows.shop.where(place < START, np.char.add("t", (place * 2 // 3).astype(str))),
    )
    model, records = fit(frame[:START], "y ~ x + z + (x | user) + (z | shop)"), frame.to_dict("records")
    model.predict(records[0])
    for start, stop in itertools.pairwise([START, START + 70, len(frame)]):
        model.update_many(records[start:stop])
        (mean, cov), X = batch(model, frame[:stop]), columns(frame[:stop:9], model.names)
        found = model.predict(records[:stop:9])
        assert_close(found.mean, X @ mean, 1e-7)
        assert_close(found.se_mean**2, ((X @ cov) * X).sum(axis=1), 1e-7)
    model.tune()
    mean, cov = batch(model, frame)
    assert_close(model.mean, mean, 1e-7)
    assert_close(model.se, np.sqrt(cov.diagonal()), 1e-7)


def test_a_long_silence_brings_the_tuning_at_once():
    frame, options = FRAME[:371].assign(t=lambda rows: rows.t + 1e5 * (rows.index == 370)), {"half_life": "6h"}
    model = started(time="t", **options)
    model.update_many(frame[START:].to_dict("records"))
    assert_close(model.mean, fit(frame, FORMULA, time="t", **options).mean, 1e-6)


LEVELS = st.lists(st.tuples(*[st.text("a0é\0", max_size=3) | st.just("€" * 1_000)] * 2), min_size=1, max_size=12)


@settings(max_examples=40)
@given(LEVELS, LEVELS)
def test_the_index_of_labels_finds_what_a_dict_does(held, others):
    def as_bytes(levels):
        return key_labels.as_bytes(tuple(map(key_labels.of_texts, zip(*levels, strict=True))))

    places = {level: i for i, level in enumerate(dict.fromkeys(held))}
    index, expected = TextIndex(as_bytes(places)), [places.get(level, -1) for level in held + others]
    assert index.find_all(as_bytes(held + others)).tolist() == expected
    assert list(map(index.find, as_bytes(held + others).to_pylist())) == expected
