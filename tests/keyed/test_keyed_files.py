"""Fitting keyed models from files: kills, threads, a cluster and a watched folder."""

import signal
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
from mixed import assert_alike, crowd, fit
from pyarrow import csv
from support import start, wait_for, write

import streamblr
from streamblr.integrations.dask import connected
from streamblr.results.keyed import KeyedSnapshot

PLAIN, BARS = "y ~ x + user + shop", "y ~ x + (x | user) + (1 | shop)"
# It kills itself at the first chance after saving rows that it has not read before.
KILLED_FIT = """
import os, signal, sys, streamblr
source, path, formula, half_life = sys.argv[1:]
seen = []
def kill(rows, *_):
    if len(set(seen) - {0}) > int(resumed_within_a_file):
        os.kill(os.getpid(), signal.SIGKILL)
    seen.append(rows)
resumed_within_a_file = os.path.exists(path) and streamblr.load(path).ledger.unfinished is not None
options = {"formula": formula, "half_life": half_life or None}
streamblr.fit(source, checkpoint=path, checkpoint_every=0, on_progress=kill, **options)
"""


def growing(rows, seed):
    """Its users are few enough for the dense form until after half of the rows."""
    random = np.random.default_rng(seed)
    user = random.integers(0, np.where(np.arange(rows) < 0.55 * rows, 40, 3_000))
    shop, x = random.integers(0, 5, rows), random.normal(size=rows).round(3)
    y = (x * (1 + np.cos(3 * user) / 2) + np.sin(user) + shop + random.normal(size=rows)).round(3)
    names = pa.array([f"u{i}" for i in range(3_000)])
    return pa.table({"user": names.take(user), "shop": pa.array(list("abcde")).take(shop), "x": x, "y": y})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each file is read in three pieces."""
    folder = tmp_path_factory.mktemp("growing")
    write(folder / "a.parquet", growing(1_500_000, 0), row_group_size=500_000)
    rows = growing(90_000, 1)
    csv.write_csv(rows.append_column("note", pa.repeat("-" * 950, len(rows))), folder / "b.csv")
    return folder


def assert_identical(a, b):
    assert a.summary().to_arrow().equals(b.summary().to_arrow())
    assert (a.n_rows, a.noise_sd, a.log_evidence) == (b.n_rows, b.noise_sd, b.log_evidence)


@pytest.mark.parametrize(
    ("name", "formula", "half_life"),
    [("a.parquet", PLAIN, None), ("b.csv", PLAIN, None), ("a.parquet", BARS, 20_000)],
)
def test_a_kill_after_every_piece_changes_no_bit(folder, tmp_path, name, formula, half_life):
    source, path, forms = folder / name, tmp_path / "m.blr", []
    command = [sys.executable, "-c", KILLED_FIT, source, path, formula, str(half_life or "")]
    while len(forms) < 10 and (code := subprocess.run(command, timeout=120).returncode) == -signal.SIGKILL:
        if unfinished := streamblr.load(path).ledger.unfinished:
            forms.append("keyed" if unfinished.summary.steps[0].parts else "dense")
    assert code == 0
    assert set(forms) == ({"dense", "keyed"} if formula == PLAIN else {"keyed"})
    assert_identical(streamblr.load(path), streamblr.fit(source, formula=formula, half_life=half_life, threads=1))


def test_threads_and_a_cluster_change_no_bit(folder):
    with connected("local", 2) as client:
        for source, formula in (folder, PLAIN), (folder / "a.parquet", BARS):
            expected = streamblr.fit(source, formula=formula, threads=1)
            assert_identical(streamblr.fit(source, formula=formula, threads=2), expected)
            assert_identical(streamblr.fit(source, formula=formula, client=client), expected)


def test_a_watched_folder_turns_keyed_and_follows_a_growing_log(tmp_path):
    frame, folder, path = crowd(5_000)[["user", "shop", "x", "y"]], tmp_path / "data", tmp_path / "m.blr"
    write(folder / "a.parquet", frame[:200])
    process = start("fit", folder, "--formula", PLAIN, "--checkpoint", path, "--watch")

    def has(rows):
        wait_for(lambda: process.poll() is not None or (path.exists() and streamblr.load(path).n_rows == rows))
        assert process.poll() is None, process.stderr.read()
        return streamblr.load(path)

    try:
        assert not isinstance(has(200).snapshot(), KeyedSnapshot)
        (folder / "log.csv").write_text(frame[200:4_000].to_csv(index=False))
        assert isinstance(has(4_000).snapshot(), KeyedSnapshot)
        with (folder / "log.csv").open("a") as log:
            log.write(frame[4_000:].to_csv(index=False, header=False))
        has(5_000)
    finally:
        process.terminate()
        assert "Traceback" not in process.communicate()[1]
    assert_alike(streamblr.load(path), fit(frame, PLAIN), 1e-6)
