"""What the commands print on a terminal, and what they print to a pipe."""

import io
import json
import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress

import pandas as pd
from support import FLIGHTS, run

import streamblr


def on_terminal(*arguments):
    ours, theirs = pty.openpty()
    with subprocess.Popen([sys.executable, "-m", "streamblr", *map(str, arguments)], stdout=theirs) as process:
        os.close(theirs)
        printed = b""
        with suppress(OSError):  # Linux reports the end as an error
            while piece := os.read(ours, 4096):
                printed += piece
    os.close(ours)
    assert process.returncode == 0
    return printed.decode().splitlines()


def test_the_first_command_fits_on_one_screen_and_says_how_to_see_the_rest(tmp_path):
    path = tmp_path / "m.blr"
    features = "dep_delay,distance,carrier,origin,dest"
    lines = on_terminal("fit", FLIGHTS, "--target", "arr_delay", "--features", features, "--checkpoint", path)
    assert len(lines) <= 40
    assert max(len(line.replace(str(path), "m.blr")) for line in lines) <= 100
    assert on_terminal("show", path) == lines

    model = streamblr.load(path)
    ranked = model.effects("dest").to_pandas().sort_values("mean", ascending=False).level.tolist()
    assert [line.split()[0][5:] for line in lines if line.startswith("dest=")] == ranked[:3] + ranked[-3:]
    command = shlex.split(next(line for line in lines if "98 levels" in line).partition(": ")[2])[1:]
    assert len(run(*command).stdout.splitlines()) == 1 + 104
    assert pd.read_csv(io.StringIO(run(*command, "--csv").stdout)).rows.sum() == model.n_rows
    assert json.loads(run(*command, "--json").stdout)["effects"] == model.effects("dest").to_arrow().to_pylist()
    assert set(model.names) <= set(run("show", path).stdout.split())
