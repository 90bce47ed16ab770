import math
import re
import struct
from functools import reduce

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import houses

from streamblr.design import key_labels
from streamblr.design.chunks import encode
from streamblr.design.row_digest import Digester, RowDigest, level_hashes
from streamblr.design.settings import Settings
from streamblr.io.files import File
from streamblr.io.opening import first_design, open_table

seeded = settings(max_examples=40, derandomize=True, deadline=None)


def digest(source, formula=None, rows=10**6, keyed=False, **options):
    if isinstance(source, pd.DataFrame | dict):
        source = pa.table(source)
    elif not isinstance(source, pa.Table):
        source = File(str(source), source.stat().st_size, "")
    design = first_design(
        Settings.of(None if formula else "price", formula=formula, **options),
        [source],
        lambda one, hints: open_table(one, {}, hints),
    )
    chunks = (chunk for unit in open_table(source, {}, []).units(design.columns, rows) for chunk in unit.chunks())
    parts = (chunk.part(start, rows) for chunk in chunks for start in range(0, chunk.table.num_rows, rows))
    digests = (encode(design, part, learning=True, keyed=keyed, digest=True).digest for part in parts)
    return reduce(RowDigest.plus, digests, RowDigest())


def by_the_definition(rows):
    def mix(word):
        for multiplier in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:
            word = word * multiplier % 2**64
            word ^= word >> 32
        return word

    def text(value):
        data = value.encode()
        words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
        return reduce(lambda state, word: mix(state ^ word), words, 0x9E3779B97F4A7C15 + len(data))

    hashed = fine = 0
    for row in rows:
        key = bits = levels = 0
        for name, value in row.items():
            if isinstance(value, str):
                levels += mix(text(name) + (int(value) if value.isdigit() else text(value)))
                continue
            for i, number in enumerate(value if isinstance(value, list) else [value]):
                key += (mix(text(name) + i) >> 32 | 1) * (struct.unpack("I", struct.pack("f", number + 0.0))[0] // 251)
                bits += struct.unpack("Q", struct.pack("d", number))[0]
        own = mix(key % 2**32 + levels + 0x9E3779B97F4A7C15)
        hashed, fine = hashed + own, fine + ((own & 0x8FFE) - 0x4800) * bits
    return len(rows), hashed % 2**64, fine % 2**64


def test_the_stored_value_never_changes():
    rows = [
        {"price": -1.5, "area": 1e9, "city": "Tromsø og Finnmark", "v": [0.1, -0.0]},
        {"price": 0.0, "area": 3.0, "city": "12", "v": [1e-30, 7.0]},
    ]
    schema = pa.schema(
        {"price": pa.float64(), "area": pa.float64(), "city": pa.string(), "v": pa.list_(pa.float64(), 2)}
    )
    assert (
        digest(pa.Table.from_pylist(rows, schema))
        == by_the_definition(rows)
        == (2, 5713739707003023555, 8873586543129831364)
    )


def test_a_long_and_wide_chunk_follows_the_definition():
    values = np.random.default_rng(0).normal(size=(300, 20))
    frame = pd.DataFrame(values, columns=["price", *(f"x{i}" for i in range(19))])
    rows, hashed, fine = by_the_definition(frame.to_dict("records"))
    long = pd.concat([frame, frame[:7].assign(x3=np.nan)] * 220, ignore_index=True)
    expected = 220 * rows, 220 * hashed % 2**64, 220 * fine % 2**64
    assert digest(long) == expected
    digester = Digester({name: slice(i, i + 1) for i, name in enumerate(frame)})
    assert digester.digest(long.to_numpy().T.copy(), {}, np.flatnonzero(long.x3.isna())) == expected


@seeded
@given(st.integers(0, 2**32), st.integers(1, 80), st.booleans())
def test_any_order_split_form_and_formula_give_one_digest(seed, rows, keyed):
    frame = houses(60, seed)
    shuffled = frame.sample(frac=1, random_state=seed).reset_index(drop=True).astype({"floor": "f4"})
    expected = digest(frame, "price ~ area + city + floor + w")
    assert digest(shuffled, "log(price) ~ floor:area + city + log(w) + area", rows, keyed) == expected
    assert digest(shuffled, "price ~ floor + area", rows, weight="w", by="city") == expected
    assert digest(shuffled, "price ~ w + floor + (area | city)", rows) == expected


@pytest.mark.parametrize("formula", ["price ~ area + floor", "price ~ area + city", "price ~ area + (1 | city)"])
@pytest.mark.parametrize("options", [{}, {"weight": "w"}, {"where": "w > 1"}])
def test_only_used_rows_count(formula, options):
    frame = houses(100)
    frame.loc[::9, "area"], frame.loc[::11, "w"] = np.nan, 0.0
    frame.loc[5::13, ["city", "floor"]] = None
    used = frame.dropna().query(options.get("where", "w > 0" if options else "w >= 0")).reset_index(drop=True)
    found = digest(frame, formula, **options)
    assert found == digest(used, formula, **options)
    assert found.rows == len(used)


@pytest.mark.parametrize("levels", [5, 3000])
def test_any_format_and_spelling_give_one_digest(tmp_path, levels):
    frame = houses(6000).assign(
        key=np.arange(6000) % levels - 2, day=pd.date_range("2024-01-01", periods=6000, freq="h")
    )
    frame.to_csv(tmp_path / "a.csv", index=False)
    pq.write_table(pa.table(frame.astype({"key": str})), tmp_path / "a.parquet", row_group_size=2500)
    sources = [frame, frame.astype({"key": float}), tmp_path / "a.csv", tmp_path / "a.parquet"]
    assert len({digest(source, "price ~ area + city + day + C(key)") for source in sources}) == 1


@seeded
@given(
    st.lists(
        st.text(max_size=30).map(str.strip)
        | st.integers(-(10**40), 10**40).map(str)
        | st.sampled_from(["007", "-0", "1.0", "1e+3", "true", "2024-01-01T00:00", "-", "1.5", ""]),
        min_size=1,
    )
)
def test_labels_hash_alike_in_a_list_and_in_arrow(labels):
    assert level_hashes("k", labels).tolist() == level_hashes("k", key_labels.of_texts(labels)).tolist()


@pytest.mark.parametrize("scale", [1e-3, 1, 1e9])
def test_an_inexact_conversion_agrees(tmp_path, scale):
    """Some parsers read 17 digits, leading zeros included, and spreadsheets write 15."""
    frame = pd.DataFrame(np.random.default_rng(1).normal(size=(10_000, 4)) * scale, columns=["price", "a", "b", "c"])
    cut = frame.map(
        lambda number: math.copysign(float(re.sub(r"^([.0-9]{18})[0-9]+", r"\1", repr(abs(number)))), number)
    )
    frame.to_csv(tmp_path / "a.csv", index=False, float_format="%.15g")
    exact, moved = digest(frame), digest(cut if scale < 1e9 else tmp_path / "a.csv")
    assert exact != moved
    assert exact.agrees(moved)
    assert moved.agrees(exact)


@pytest.mark.parametrize(
    "edit",
    [
        lambda frame: {(0, "price"): frame.price[1], (1, "price"): frame.price[0]},
        lambda frame: {(0, "price"): -frame.price[0], (1, "price"): -frame.price[1]},
        lambda frame: {(0, "price"): -frame.price[0], (0, "area"): -frame.area[0]},
        lambda frame: {(0, "price"): frame.area[0], (0, "area"): frame.price[0]},
        lambda frame: {(0, "city"): "Olso"},
        lambda frame: {(0, "big"): frame.big[0] + 1},
        lambda frame: {(0, "big"): frame.big[50], (50, "big"): frame.big[0]},
    ],
)
def test_a_small_edit_is_noticed(edit):
    frame = houses(20_000).assign(big=1e9 + np.arange(20_000))
    edited = frame.copy()
    for cell, value in edit(frame).items():
        edited.loc[cell] = value
    assert not digest(frame).agrees(digest(edited))


def test_numbers_beyond_float32_are_told_apart():
    assert not digest({"price": [1e60], "x": [1e-60]}).agrees(digest({"price": [1e61], "x": [1e-60]}))
    assert digest({"price": [0.0], "x": [1]}) == digest({"price": [-0.0], "x": [1.0]})


def test_very_many_groups_give_the_digest_of_a_few_at_a_time():
    frame = houses(20_000).assign(shop=[f"s{i}" if i % 2 else str(i) for i in range(20_000)])
    assert digest(frame, "price ~ area", by="shop") == digest(frame, "price ~ area", 5000, by="shop")
