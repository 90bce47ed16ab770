"""Forks, threads and the host's BLAS, each in a process of its own."""

import os
import subprocess
import sys
import threading
import weakref

import pytest
from support import fitted, houses

import streamblr
from streamblr.runtime import locks


def printed(script, **environment):
    environment = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name} | environment
    result = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_during_updates_and_saves_has_a_whole_model(tmp_path):
    script = f"""
import itertools, os, signal, threading
import streamblr

names = [f"x{{i}}" for i in range(40)]
model = streamblr.Model("y", names, intercept=False, prior_precision=1, noise_precision=1)
row = dict.fromkeys(names, 0.0) | {{"x0": 1.0, "y": 1.0}}
model.update_many([row] * 3), model.predict(row).interval(), model.save({str(tmp_path / "m.blr")!r})

def forever(step):
    threading.Thread(target=lambda: [step() for _ in itertools.count()], daemon=True).start()

forever(lambda: model.update_many([row] * 3))
forever(lambda: model.save({str(tmp_path / "m.blr")!r}))
for child in range(20):
    if not (pid := os.fork()):
        signal.alarm(20)
        rows, mean = model.n_rows, model.predict(row).mean
        model.save({str(tmp_path / "child.blr")!r})
        os._exit(int(rows % 3 or abs(mean - rows / (rows + 1)) > 1e-12))
    print(os.waitpid(pid, 0)[1], end="", flush=True)
os._exit(0)
"""
    assert printed(script) == "0" * 20


def test_threads_take_turns_to_save(tmp_path):
    model, row, failures = fitted(houses(), "price"), houses(1).iloc[0].to_dict(), []

    def work():
        try:
            for _ in range(15):
                model.update(row)
                model.save(tmp_path / "m.blr")
        except streamblr.StreamblrError as error:
            failures.append(error)

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (failures, streamblr.load(tmp_path / "m.blr").n_rows) == ([], 445)


def test_any_thread_gets_the_same_bits_and_the_host_keeps_its_blas():
    script = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import streamblr
from threadpoolctl import threadpool_info, threadpool_limits

X = np.random.default_rng(0).normal(size=(30_000, 150))

def fit(_=None):
    p = streamblr.SequentialPosterior(149)
    p.update_batch(X[:, 1:], X[:, 0])
    return p.cov.tobytes() + p.predict(X[:999, 1:]).se.tobytes()

def limits():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}

results, before = {fit()}, limits()
with ThreadPoolExecutor(2) as pool:
    results |= {pool.submit(fit).result(), *pool.map(fit, range(4))}
    assert limits() == before
    pool.submit(lambda: threadpool_limits(3, "blas")).result()  # a thread of the host may still choose
    results |= {fit()}
print(len(results), limits())
"""
    assert printed(script) == "1 {3}"


def test_the_row_kernels_work_where_no_cache_can_be_written():
    script = """
import streamblr
p = streamblr.SequentialPosterior(1, intercept=False, prior_precision=1, noise_precision=1)
p.update([1], 4)
print(round(p.predict([1]).mean, 9))
"""
    # This locator serves only code that was typed into IPython, so Numba finds no cache folder at all.
    assert printed(script, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator") == "2.0"


def test_dropping_a_lock_runs_no_python_code_that_could_swallow_an_interrupt():
    lock, calls = locks.fork_safe_lock(), []
    registered = weakref.ref(lock)
    assert registered in locks._locks
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        del lock
    finally:
        sys.setprofile(None)
    assert not calls
    assert all(ref() is not None for ref in locks._locks)
