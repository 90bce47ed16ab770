"""With `skip_bad_rows`, a fit equals the fit on the clean file. Without it, the first bad row is named."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_identical, assert_same, wait_for, write

import streamblr
from streamblr.checks.verify import verify
from streamblr.io.text import stream

MODEL = {"formula": "log(y) ~ x + k", "weight": "w"}
ROWS = [{"y": 1.5 + i % 7, "x": i * 0.37 % 5, "k": "abc"[i % 3], "w": 1 + i % 2, "note": "n"} for i in range(40)]
CLEAN = {
    "csv": [b"y,x,k,w,note"] + [",".join(map(str, row.values())).encode() for row in ROWS],
    "jsonl": [json.dumps(row).encode() for row in ROWS],
}
CELLS = [("2", "oops", "a", "1"), ("2", "1e999", "a", "1"), ("2", "1", "new", "-1"), ("0", "1", "new", "1")]
CELLS += [("2", "1", "z" * 1_001, "1"), ("one", "two", "a", "1")]
BAD = {
    "csv": [b"1,2", b"1,2,a,1,n,6", b'1,2,"a,1,n', b"1,2,\xff,1,n", b"1,2,a,1,\xe9", b"\0\0\0"]
    + [",".join([*cells, "n"]).encode() for cells in CELLS],
    "jsonl": [b'{"y": 1, "x', b"[1]", b'{"y":1,"y":2}', b'{"y":1,"k":"\xff"}', b'{"y":1}{"y":2}', b'{"y": one}']
    + [json.dumps(dict(zip("yxkw", cells, strict=True))).encode() for cells in CELLS],
}


def saved(path, lines):
    path.write_bytes(b"\n".join([*lines, b""]))
    return path


@pytest.mark.parametrize("form", CLEAN)
@settings(max_examples=20)
@given(faults=st.lists(st.tuples(st.integers(1, 40), st.integers(0, 11)), min_size=1, max_size=8))
def test_any_bad_lines_leave_the_fit_on_the_clean_file(tmp_path_factory, form, faults):
    path, lines = tmp_path_factory.getbasetemp() / f"bad.{form}", list(CLEAN[form])
    for place, kind in faults:
        lines.insert(place, BAD[form][kind])
    model = streamblr.fit(saved(path, lines), skip_bad_rows=True, **MODEL)
    clean = streamblr.Model(**MODEL)
    clean.update_table(ROWS)
    assert_same(model, clean)
    assert (model.n_bad, model.n_skipped) == (len(faults), 0)


@pytest.mark.parametrize("form", CLEAN)
def test_a_bad_line_is_named_with_or_without_the_option(tmp_path, caplog, form):
    for bad in BAD[form]:
        path = saved(tmp_path / f"a.{form}", [*CLEAN[form][:9], bad, *CLEAN[form][9:]])
        with pytest.raises(streamblr.DataError, match=r"line 10\b.*skip_bad_rows=True"):
            streamblr.fit(path, **MODEL)
        caplog.clear()
        streamblr.fit(path, skip_bad_rows=True, **MODEL)
        assert "line 10" in caplog.text


def test_the_option_is_remembered_through_resuming_growth_removal_and_verify(folder, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(stream, "PIECE_BYTES", 2_048)
    lines = CLEAN["csv"][:1] + (CLEAN["csv"][1:] + BAD["csv"]) * 6
    saved(folder / "a.csv", lines)
    monkeypatch.setattr("streamblr.ingest.reading.SMALL_FILE", 0)
    whole = streamblr.fit(folder, skip_bad_rows=True, **MODEL)
    assert caplog.text.count("Left out a bad row") == 5
    stop, path = threading.Event(), tmp_path / "m.blr"
    halting = {"stop": stop, "on_progress": lambda rows, *_: rows > 100 and stop.set()}
    assert streamblr.fit(folder, checkpoint=path, skip_bad_rows=True, **halting, **MODEL).ledger.unfinished
    assert_identical(streamblr.fit(folder, checkpoint=path), whole)

    saved(folder / "a.csv", [*lines, BAD["csv"][0]])
    saved(folder / "b.jsonl", CLEAN["jsonl"][:20] + BAD["jsonl"])
    model = streamblr.fit(folder, checkpoint=path)
    assert (model.n_rows, model.n_bad) == (260, 85)
    assert verify(model, folder).ok
    model.remove([folder / "b.jsonl"])
    assert_same(model, whole)
    assert model.n_bad == 73


@pytest.mark.parametrize(
    "options", [{}, {"by": "k"}, {"where": "w < 2"}, {"window": "30s", "time": "t"}, {"formula": "y ~ x + (1 | k)"}]
)
def test_typed_tables_and_every_kind_of_model(tmp_path, options):
    rows = [row | {"t": float(i), "x": str(row["x"])} for i, row in enumerate(ROWS)]
    bad = [rows[-2] | change for change in ({"y": np.inf}, {"x": "oops"}, {"w": -1}, {"k": "z" * 1_001})]
    options = {"formula": "y ~ x" if "by" in options else "y ~ x + k", "weight": "w"} | options
    start = [rows[0] | {"x": 0.5}]  # which makes x a number
    clean, dirty = (write(tmp_path / f"{len(own)}.parquet", pa.Table.from_pylist(own)) for own in (rows, rows + bad))
    models = []
    for source in clean, dirty:
        streamblr.fit(start, checkpoint=source.with_suffix(".blr"), **options)
        models.append(streamblr.fit(source, checkpoint=source.with_suffix(".blr"), skip_bad_rows=True))
    assert models[1].n_bad == len(bad)
    np.testing.assert_allclose(*(model.predict(ROWS).mean for model in models), rtol=1e-6)


def test_what_is_still_refused(tmp_path):
    mostly = saved(tmp_path / "mostly.csv", CLEAN["csv"][:5] + [b"1,2"] * 5)
    unclear = saved(tmp_path / "unclear.csv", [b"y,x,k,w", b"1,2,a,1", b"2,3,a,1", b'2,"1,234",a,1'])
    cut = write(tmp_path / "cut.parquet", pa.Table.from_pylist(ROWS))
    cut.write_bytes(cut.read_bytes()[:-20])
    for path, message in (mostly, "5 of 9 rows"), (unclear, "decimal="), (cut, "cannot be read"):
        with pytest.raises(streamblr.DataError, match=message):
            streamblr.fit(path, checkpoint=tmp_path / "m.blr", skip_bad_rows=True, **MODEL)
    assert not (tmp_path / "m.blr").exists()


@pytest.mark.parametrize("skip", [False, True])
def test_a_cell_in_a_row_that_is_filtered_out_is_no_fault(tmp_path, skip):
    path = saved(tmp_path / "a.csv", [*CLEAN["csv"], b"2,oops,test,1,n"])
    model = streamblr.fit(path, where='k != "test"', skip_bad_rows=skip, **MODEL)
    assert (model.n_rows, model.n_filtered, model.n_bad) == (40, 1, 0)
    assert verify(model, path).ok
    with pytest.raises(streamblr.DataError, match="line 42, column 'x'"):
        streamblr.fit(path, where='k != "a" and x > 1', **MODEL)


def test_a_bad_line_ends_a_watch_at_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("streamblr.ingest.watch._STILL_SECONDS", 0)
    (path := tmp_path / "log.csv").write_text("x,y\n1,2\n2,0")
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(streamblr.fit, path, formula="log(y) ~ x", watch=True, stop=(stop := threading.Event()))
        try:
            wait_for(lambda: "Waiting for" in caplog.text, 30)  # that line may be only half written
            with path.open("a") as log:
                log.write(".5\n3\n")
            with pytest.raises(streamblr.DataError, match=r"line 4 has 1 field.*skip_bad_rows=True"):
                run.result(30)
        finally:
            stop.set()
