import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support import assert_same, fitted, houses, run, write

import streamblr
from streamblr import DataError, Model, UsageError

CODES = "-999.9,***,-1"


def coded_and_clean():
    clean = houses(60).astype({"area": "float32"}).replace({"city": {"Alta": "NA"}})
    coded = clean.copy()
    coded.loc[1, "area"], coded.loc[2, "city"], coded.loc[3, "floor"], coded.loc[4, "price"] = -999.9, "***", -1, -1
    return coded, clean.drop([1, 2, 3, 4])


@pytest.mark.parametrize("categorical", [None, "floor"])
def test_codes_are_missing_in_every_format(tmp_path, categorical):
    coded, clean = coded_and_clean()
    coded.to_csv(tmp_path / "a.csv", index=False)
    coded.to_json(tmp_path / "a.jsonl", orient="records", lines=True, double_precision=4)
    write(tmp_path / "a.parquet", coded)
    for source in *tmp_path.iterdir(), coded:
        model = streamblr.fit(source, target="price", missing_values=CODES, categorical=categorical, ridge=1)
        assert model.missing == {"area": 1, "city": 1, "floor": 1, "price": 1}
        assert_same(model, fitted(clean, "price", categorical=categorical, ridge=1), rtol=1e-3)


@pytest.mark.parametrize(
    "change", [{"area": -1}, {"area": "-1.0"}, {"area": np.float32(-999.9)}, {"area": "***"}, {"city": "***"}]
)
def test_a_code_in_a_dict_is_refused(change):
    model = fitted(houses(), "price", ["area", "city"], missing_values=[-999.9, "***", -1])
    row = {"area": 50.0, "city": "Oslo", "price": 3.0}
    model.update(row)
    for call in model.update, model.predict:
        with pytest.raises(DataError, match="is missing"):
            call(row | change)
    assert model.n_rows == 401


def test_typed_tables_have_no_default_words():
    assert "g=NA" in fitted({"g": ["NA", "b"], "y": [1, 2]}).names
    with pytest.raises(DataError, match="'NA' is not a number"):
        fitted(pa.table({"y": ["1", "NA"]}))
    model = fitted(pa.table({"t": ["***", "2024-01-01"], "y": [1, 2]}), missing_values="***")
    assert (model.names, model.missing) == (["intercept", "t"], {"t": 1})
    with pytest.raises(UsageError, match="`missing_values=`"):
        Model("y", missing_values=[None])


def test_the_checkpoint_remembers_and_a_run_overrides(tmp_path):
    checkpoint, first, second = tmp_path / "m.blr", tmp_path / "a.csv", tmp_path / "b.parquet"
    first.write_text("x,y\n1,1\n2,2.1\n3,2.9\n4,4\n-999.0,5\n***,6\n")
    write(second, {"x": [5, -999, -1], "y": [5.0, 6, 7]})
    run("fit", first, "--target", "y", "--checkpoint", checkpoint, "--missing-values", "-999,***")
    assert json.loads(run("verify", checkpoint, first, "--json").stdout)["rows"] == 4
    run("predict", checkpoint, second, "--missing-values", "-1", "-o", tmp_path / "p.csv")
    assert pd.read_csv(tmp_path / "p.csv").prediction.isna().tolist() == [False, False, True]
    model = streamblr.load(checkpoint)
    rows = [model.evaluate(second, missing_values=words).to_dict()["rows"] for words in (None, "", [-1, -999])]
    assert rows == [2, 3, 1]
    assert streamblr.fit(second, checkpoint=checkpoint, missing_values=[-999, -1]).n_rows == 5
    assert streamblr.load(checkpoint).settings.missing_values == ("-999", "-1")
