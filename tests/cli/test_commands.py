import csv
import io
import json
import os
import pty
import re
import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from streamblr.cli.main import streamblr as group
from support import COMMAND, FLIGHTS, assert_same, fitted, houses, numbers, run, shown, write

import streamblr

close = np.testing.assert_allclose


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working folder with houses.parquet, and its fit in m.blr."""
    monkeypatch.chdir(tmp_path)
    streamblr.fit(write(tmp_path / "houses.parquet", houses()), target="price", checkpoint="m.blr")
    return tmp_path


def imported_by(*arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], *map(str, arguments)],
        capture_output=True,
        text=True,
        check=True,
    )
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_start_up_imports_only_what_it_needs(tmp_path):
    assert not imported_by("--help") & {"numpy", "pyarrow"}
    houses().to_csv(tmp_path / "a.csv")
    flights = FLIGHTS, "--target", "arr_delay", "--features", "dep_delay,distance,carrier,origin,dest"
    for arguments in flights, (tmp_path / "a.csv", "--target", "price"):
        modules = imported_by("fit", *arguments, "--checkpoint", tmp_path / "m.blr", "--restart")
        assert "pyarrow" in modules
        assert not modules & {"numba", "pandas", "scipy.stats"}


@pytest.mark.parametrize("name", group.commands)
def test_every_help_has_an_example(name):
    assert f"streamblr {name} " in run(name, "--help").stdout.partition("Example")[2]


def test_fit_and_show_give_what_python_gives(here):
    result = run("fit", "houses.parquet", "--target", "price", "--checkpoint", "cli.blr")
    model = fitted(houses(), "price")
    assert result.stdout == f"{model.summary()}\n" == run("show", "cli.blr").stdout
    assert "every other column: 'area', 'city', 'floor', 'w'" in result.stderr
    facts = shown("cli.blr")
    assert [facts[name] for name in ("rows", "skipped", "names", "dof")] == [400, 0, model.names, model.dof]
    for name in "mean", "se", "cov", "noise_sd", "log_evidence":
        assert facts[name] == np.array(getattr(model, name)).tolist()
    close(pd.read_csv(io.StringIO(run("show", "cli.blr", "--csv").stdout))["se"], model.se)
    assert f"{here / 'houses.parquet'}   400" in run("show", "cli.blr", "--files").stdout


def test_options_reach_the_model(here):
    options = "--no-intercept --weight w --categorical floor --prior-precision 2 --noise-precision 4 --half-life 90"
    run(
        "fit",
        "houses.parquet",
        "--target",
        "price",
        "--features",
        "area, floor",
        "--checkpoint",
        "o.blr",
        *options.split(),
    )
    stated = {"weight": "w", "categorical": "floor", "prior_precision": 2, "noise_precision": 4, "half_life": 90}
    assert_same(streamblr.load("o.blr"), fitted(houses(), "price", ["area", "floor"], intercept=False, **stated))
    assert shown("o.blr")["dof"] is None


def test_a_terminal_gets_a_progress_bar(tmp_path):
    write(tmp_path / "a.parquet", numbers(900_000), row_group_size=100_000)
    reader, terminal = pty.openpty()
    arguments = "fit", tmp_path, "--target", "y", "--checkpoint", tmp_path / "m.blr"
    subprocess.run([*COMMAND, *arguments], stderr=terminal, stdout=subprocess.DEVNULL, check=True)
    assert re.search(rb"\d%.*rows/s", os.read(reader, 1 << 16))
    piped = run(*arguments, "--restart", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "pyarrow" in piped and "tqdm" not in piped


def test_a_pipe_counts_wholly_once_or_not_at_all(here):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pa.table(houses()).schema) as writer:
        writer.write_table(pa.table(houses(seed=1)), 100)
    stream, text = sink.getvalue().to_pybytes(), houses(seed=2).to_csv().encode()
    arguments = "fit", "-", "--checkpoint", "m.blr", "--checkpoint-every", 0
    assert "no end marker" in run(*arguments, stdin=stream[:-8], code=1).stderr
    assert "line 402" in run(*arguments, stdin=text + b"400,3", code=1).stderr
    assert shown("m.blr")["rows"] == 400
    for piped in stream, text, write(here / "3.parquet", houses(seed=3)).read_bytes():
        run(*arguments, stdin=piped)
    assert "same content" in run(*arguments, stdin=text).stderr
    assert "same content" in run("fit", "3.parquet", "--checkpoint", "m.blr").stderr
    assert_same(streamblr.load("m.blr"), fitted(pd.concat([houses(seed=i) for i in range(4)]), "price"), rtol=1e-7)


def test_predict_keeps_every_row_in_order(here):
    frame = houses(150_000, 1).drop(columns="price").assign(id=lambda f: f.index)
    frame.loc[5, "area"], frame.loc[70_000, "city"] = None, "Molde"
    write(here / "new/b.parquet", frame[100:], row_group_size=40_000)
    write(here / "new/a.parquet", frame[:100])
    result = run("predict", "m.blr", "new", "--output", "out.parquet", "--level", 0.8, "--keep", "id,city")
    assert "1 more are null" in result.stderr
    out, expected = pq.read_table("out.parquet"), streamblr.load("m.blr").predict(frame)
    assert out.column_names == ["id", "city", "prediction", "se", "lower", "upper"]
    assert (out["id"].to_pylist(), out["lower"].null_count) == (list(frame.id), 1)
    close([out[name] for name in out.column_names[2:]], [expected.mean, expected.se, *expected.interval(0.8)])


def test_kept_columns_keep_their_values_or_are_refused(here):
    rows = pa.table(houses(1))
    write(
        here / "new/a.parquet",
        rows.append_column("id", pa.array([bytes(16)], pa.uuid())).append_column("n", pa.array([1], "f4")),
    )
    write(here / "new/b.parquet", rows.append_column("id", pa.nulls(1)).append_column("n", [[16777217.0]]))
    assert '"00000000-0000-0000-0000-000000000000",' in run("predict", "m.blr", "new", "--keep", "id").stdout
    assert "'n' is float in one input and double" in run("predict", "m.blr", "new", "--keep", "n", code=1).stderr


@pytest.mark.parametrize(("redirection", "code"), [(">&-", 0), ("2>&-", 0), (">/dev/full", 1), ("- <&-", 1)])
def test_closed_and_full_streams_give_no_traceback(here, redirection, code):
    command = f"{shlex.join(COMMAND)} predict m.blr houses.parquet {redirection}"
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (code, False)


def test_csv_output_is_safe_in_a_spreadsheet(here):
    houses(2).assign(note=["=1+1", "007"]).to_csv("new.csv")
    rows = list(csv.DictReader(io.StringIO(run("predict", "m.blr", "new.csv", "--keep", "note").stdout)))
    assert [row["note"] for row in rows] == ["'=1+1", "007"]
    houses()[:0].to_csv("empty.csv")
    assert run("predict", "m.blr", "empty.csv").stdout == '"prediction","se","lower","upper"\n'


def test_a_failed_prediction_leaves_the_old_output(here):
    houses(100_000).assign(area=lambda f: f.area.astype(object).where(f.index != 99_000, "big")).to_csv("new.csv")
    (here / "out.csv").write_text("old")
    assert "line 99002" in run("predict", "m.blr", "new.csv", "--output", "out.csv", code=1).stderr
    assert ((here / "out.csv").read_text(), list(here.glob(".*.tmp"))) == ("old", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '{"area": {"mean": 0.3, "sd": 0.001}, "city": {"sd": 2}}'),
        ("p.toml", "area = {mean = 0.3, sd = 0.001}\n[city]\nsd = 2"),
        ("p.csv", "name;Mean;SD\narea;0.3;0.001\n\ncity;;2\n"),
    ],
)
def test_tune_takes_a_prior_file(here, name, text):
    (here / name).write_text(text)
    (here / "houses.parquet").unlink()
    run("tune", "m.blr", "--prior", name)
    assert_same(
        streamblr.load("m.blr"),
        fitted(houses(), "price", prior_mean={"area": 0.3}, prior_cov={"area": 1e-6, "city": 4}),
    )


def test_merge_unites_checkpoints(here):
    streamblr.fit(write(here / "more.parquet", houses(seed=1)), target="price", checkpoint="more.blr")
    run("merge", "more.blr", "m.blr", "--output", "m.blr")
    assert_same(streamblr.load("m.blr"), streamblr.fit("*.parquet", target="price"), rtol=1e-7)
    run("merge", "m.blr", "more.blr", "--output", "x.blr")
    assert_same(streamblr.load("x.blr"), streamblr.load("m.blr"))
    assert json.loads(run("verify", "m.blr", ".", "--json").stdout)["mean_digits"] > 10
    assert "MISMATCH" in run("verify", "m.blr", "more.parquet", code=1).stdout


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("fit houses.parquet --target prize --checkpoint n.blr", 1, "no column 'prize'. Did you mean 'price'?"),
        ("fit houses.parquet --target city --checkpoint n.blr", 1, "column 'city': 'Oslo' is not a number"),
        ("fit nowhere --target price --checkpoint n.blr", 1, "nowhere does not exist"),
        ("fit houses.parquet --checkpoint n.blr", 2, "needs --target or --formula"),
        ("fit houses.parquet --target price --checkpoint n.blr --prior-precision -1", 2, "zero or positive"),
        ("fit houses.parquet --target price --checkpoint n.blr --ridge 1 --prior-precision 1", 2, "Give only one"),
        ("fit houses.parquet --target price --checkpoint n.blr --half-life 7d", 2, "--time"),
        ("fit houses.parquet --target price --checkpoint houses.parquet --restart", 1, "is not a checkpoint"),
        ("fit houses.parquet --checkpoint m.blr --ridge 1", 2, "contradicts m.blr"),
        ("show houses.parquet", 1, "not a streamblr checkpoint"),
        ("show n.blr", 1, "no checkpoint at n.blr"),
        ("tune m.blr --prior houses.parquet", 1, "does not parse"),
        ("predict m.blr houses.parquet --output nowhere/out.csv", 1, "Cannot write nowhere/out.csv"),
        ("predict m.blr houses.parquet --output out.xlsx", 2, "must end in"),
    ],
)
def test_bad_input_gets_one_message_and_loses_nothing(here, arguments, code, message):
    before = {path: path.read_bytes() for path in here.glob("[!.]*")}
    result = run(*arguments.split(), code=code)
    assert message in result.stderr
    assert (result.stderr.count("\n"), result.stdout) == (1, "")
    assert {path: path.read_bytes() for path in here.glob("[!.]*")} == before
