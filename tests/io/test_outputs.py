"""Predictions are not taken for data, and no output replaces what a model depends on."""

import logging
import subprocess

import pandas as pd
import pytest
from streamblr.cli.main import streamblr as group
from support import COMMAND, assert_same, fitted, numbers, write

import streamblr
from streamblr import UsageError
from streamblr.checks.verify import verify
from streamblr.io.opening import open_table
from streamblr.io.sources import file_at


def command(name, *arguments):
    """In this process, and with the error itself."""
    group.commands[name].main(list(map(str, arguments)), standalone_mode=False)


@pytest.fixture
def lake(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "lake/a.parquet", numbers(50))
    streamblr.fit("lake", target="y", checkpoint="m.blr")
    return tmp_path / "lake"


@pytest.mark.parametrize("keep", [[], ["--keep", "x0,x1,x2,y"]])
@pytest.mark.parametrize("name", ["0.csv", "0.tsv", "0.parquet", "0.arrow"])
def test_predictions_among_the_sources_are_passed_over(lake, name, keep):
    for _ in range(2):  # the second run neither reads the first one's output nor refuses to replace it
        command("predict", "m.blr", "lake", "--output", lake / name, *keep)
    assert streamblr.fit(lake / name, target="prediction", features=[]).n_rows == 50
    for source in "lake", "lake/*", ["lake/a.parquet", lake / name]:
        assert_same(streamblr.fit(source, target="y"), fitted(numbers(50)))
    model = streamblr.fit("lake", checkpoint="m.blr")
    assert model.n_rows == model.evaluate("lake").rows == 50


def test_redirected_predictions_of_several_targets(lake, caplog):
    caplog.set_level(logging.INFO, "streamblr")
    model = streamblr.fit("lake", target=["y", "x2"], checkpoint="two.blr")
    with open(lake / "out.csv", "wb") as output:
        subprocess.run([*COMMAND, "predict", "two.blr", "lake", "--keep", "x0,x1,x2,y"], stdout=output, check=True)
    assert len(pd.read_csv(lake / "out.csv")) == 50
    assert streamblr.fit("lake", checkpoint="two.blr").n_rows == 50
    model.evaluate("lake")
    assert not verify(streamblr.load("two.blr"), "lake").problems
    assert "out.csv holds streamblr's own predictions" in caplog.text


def test_predictions_are_data_when_they_are_asked_for(lake):
    (lake.parent / "scored").mkdir()
    command("predict", "m.blr", "lake", "--output", "scored/a.csv", "--keep", "x0,y")
    assert streamblr.fit("scored/a.csv", target="y", features=["x0"]).n_rows == 50
    assert streamblr.fit("scored", target="y", features=["x0"], weight="se").n_rows == 50
    assert streamblr.fit("scored", formula="y ~ prediction", checkpoint="stacked.blr").n_rows == 50
    assert "prediction" in open_table(file_at(str(lake.parent / "scored/a.csv")), {}, ["y"]).names
    with pytest.raises(UsageError, match="also an input"):
        command("predict", "stacked.blr", "scored", "--output", "scored/a.csv")
    write(lake / "b.parquet", numbers(10, 1).to_pandas().assign(prediction=1, lower=0, upper=2))
    assert streamblr.fit("lake", target="y").n_rows == 60


def test_no_output_replaces_a_counted_file_or_a_checkpoint(lake):
    new, counted = write(lake.parent / "new.parquet", numbers(5, 1)), lake / "a.parquet"
    streamblr.fit(write(lake / "gone.parquet", numbers(5, 2)), checkpoint="m.blr")
    (lake / "gone.parquet").unlink()
    (lake.parent / "linked.parquet").symlink_to(behind := write(lake.parent / "behind.parquet", numbers(5, 3)))
    streamblr.fit("linked.parquet", checkpoint="m.blr").save("other.parquet")
    for link, target in ("alias", lake), ("a.html", counted), ("m.csv", "m.blr"), ("j.csv", "m.blr.journal"):
        (lake.parent / link).symlink_to(target)
    before = {path: path.read_bytes() for path in lake.parent.rglob("*") if path.is_file()}
    for output in counted, counted.as_uri(), "alias/a.parquet", "lake/gone.parquet", behind:
        with pytest.raises(UsageError, match="the model has counted"):
            command("predict", "m.blr", new, "--output", output)
    with pytest.raises(UsageError, match="the model has counted"):
        command("report", "m.blr", "--output", "a.html")
    for output in "other.parquet", "m.csv", "j.csv":
        with pytest.raises(UsageError, match="a checkpoint or its journal"):
            command("predict", "m.blr", new, "--output", output)
    assert before == {path: path.read_bytes() for path in lake.parent.rglob("*") if path.is_file()}


def test_no_checkpoint_replaces_a_counted_file(lake):
    before = (counted := lake / "a.parquet").read_bytes()
    for attempt in (
        lambda: streamblr.load("m.blr").save(counted),
        lambda: command("merge", "m.blr", "--output", counted),
        lambda: streamblr.fit("lake", target="y", checkpoint=counted),
        lambda: streamblr.fit("lake", target="y", checkpoint=counted, restart=True),
    ):
        with pytest.raises(streamblr.CheckpointError, match=r"not a (streamblr )?checkpoint"):
            attempt()
    assert counted.read_bytes() == before


def test_outputs_in_a_bucket(bucket, tmp_path):
    uri, put, _ = bucket
    put("lake/a.parquet", numbers(50))
    streamblr.fit(f"{uri}/lake", target="y", checkpoint=(model := tmp_path / "m.blr"))
    for _ in range(2):
        command("predict", model, f"{uri}/lake", "--output", f"{uri}/lake/out.csv", "--keep", "x0,x1,x2,y")
    assert streamblr.fit(f"{uri}/lake", checkpoint=model).n_rows == 50
    new = write(tmp_path / "new.parquet", numbers(5))
    with pytest.raises(UsageError, match="the model has counted"):
        command("predict", model, new, "--output", f"{uri}/lake/a.parquet?region=us-east-1")
