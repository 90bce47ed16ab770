"""Real processes, real signals, and disks that refuse."""

import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import assert_identical, numbers, run, shown, start, wait_for, write

import streamblr

KILLS = int(os.environ.get("STREAMBLR_KILLS", "8"))


def saved_at(path):
    return path.stat().st_mtime_ns if path.exists() else None


def test_kills_at_random_moments_change_no_bit(large, tmp_path):
    folder, expected = large
    path, chance = tmp_path / "m.blr", random.Random(0)
    kills = fits = within_a_file = during_a_save = 0
    while kills < KILLS or path.exists():
        before = saved_at(path)
        process = start(
            "fit",
            folder,
            "--target",
            "y",
            "--checkpoint",
            path,
            "--checkpoint-every",
            0,
            "--threads",
            chance.randint(1, 3),
        )
        if kills < KILLS:
            wait_for(lambda p=process, before=before: saved_at(path) != before or p.poll() is not None)
            time.sleep(chance.uniform(0, 0.15))
            aim = chance.random() < 0.4
            while aim and process.poll() is None and not any(name.endswith(".tmp") for name in os.listdir(tmp_path)):
                pass
            process.kill()
        process.communicate()
        if process.returncode == -signal.SIGKILL:
            kills += 1
            within_a_file += streamblr.load(path).ledger.unfinished is not None
            during_a_save += any(tmp_path.glob(".*.tmp"))
        else:
            assert process.returncode == 0
            assert_identical(streamblr.load(path), expected)
            assert not any(tmp_path.glob(".*.tmp"))
            path.unlink()
            fits += 1
    print(f"{kills} kills over {fits} fits: {within_a_file} with a file partly read, {during_a_save} during a save")
    assert fits
    assert within_a_file


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_progress(large, tmp_path, number):
    folder, expected = large
    script = f"""
import os, streamblr
def signal_midway(rows, *_):
    if rows > 1_000_000:
        os.kill(os.getpid(), {int(number)})
streamblr.fit({str(folder)!r}, target="y", checkpoint={str(tmp_path / "m.blr")!r}, on_progress=signal_midway)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == -number
    assert streamblr.load(tmp_path / "m.blr").ledger.unfinished.summary.rows > 1_000_000
    assert "partly read" in run("show", tmp_path / "m.blr", "--files").stderr
    assert_identical(streamblr.fit(folder, checkpoint=tmp_path / "m.blr"), expected)


def test_watch_waits_for_files_being_written_and_admits_only_readers(tmp_path):
    folder, path = tmp_path / "data", tmp_path / "m.blr"
    folder.mkdir()
    whole = write(tmp_path / "whole.parquet", numbers(100)).read_bytes()
    process = start("fit", folder, "--target", "y", "--checkpoint", path, "--watch")

    def has(rows):
        wait_for(lambda: path.exists() and streamblr.load(path).n_rows == rows)

    try:
        (folder / "a.parquet").write_bytes(whole[:500])
        write(folder / "b.parquet", numbers(10, 1))
        has(10)
        assert "Another process is writing" in run("fit", folder, "--checkpoint", path, code=1).stderr
        assert shown(path)["rows"] == 10
        (folder / "a.parquet").write_bytes(whole)
        (folder / "log.csv").write_text("x0,x1,x2,y\n1,2,3,4\n2,3,4,5")
        has(112)
        with (folder / "log.csv").open("a") as log:
            log.write("6\n3,4,5,6\n")
        has(113)
    finally:
        process.terminate()
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert errors.count("Waiting for") == 1
    run("verify", path, folder)


def test_a_full_disk_leaves_the_checkpoint_whole(tmp_path):
    write(tmp_path / "a.parquet", numbers(10))
    arguments = "fit", tmp_path, "--target", "y", "--checkpoint", tmp_path / "m.blr"
    run(*arguments)
    write(tmp_path / "b.parquet", numbers(10, 1))
    full = run(*arguments, code=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)))
    assert "Cannot write" in full.stderr
    assert (shown(tmp_path / "m.blr")["rows"], list(tmp_path.glob(".*.tmp"))) == (10, [])
    run(*arguments)
    assert shown(tmp_path / "m.blr")["rows"] == 20


def test_a_read_only_folder_is_refused_before_reading_and_still_shows():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        streamblr.fit(write(folder / "a.parquet", numbers(10)), target="y", checkpoint=folder / "m.blr")
        folder.chmod(0o555)
        # Root may write anywhere, so the process gives that up once it has imported everything.
        script = f"""
import os, streamblr
streamblr.fit({name!r}, target="y").summary()
streamblr.load({name!r} + "/m.blr")
if os.geteuid() == 0:
    os.setuid(65534)
print(streamblr.load({name!r} + "/m.blr").n_rows)
try:
    streamblr.fit({name!r}, checkpoint={name!r} + "/m.blr")
except streamblr.CheckpointError as error:
    print(error)
"""
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
        folder.chmod(0o755)
    assert result.stdout.startswith("10\nCannot write"), result.stderr
