"""Pieces cover each record once, wherever reading starts and however the bytes arrive."""

import csv
import io
import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamblr.design.columns import Column, Kind
from streamblr.errors import DataError
from streamblr.io.text import TextOptions, TextTable, stream
from streamblr.io.text.arriving import ArrivingText

COLUMNS = {"y": Kind.NUMBER, "c": None}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(stream, "HEAD_BYTES", 48)
    monkeypatch.setattr(stream, "PIECE_BYTES", 64)
    monkeypatch.setattr(stream, "LONGEST_RECORD", 256)


class Pipe(io.BytesIO):
    def read(self, size):
        return super().read(min(size, 5))

    def seekable(self):
        return False


def table_of(text, how="file"):
    options = TextOptions(encoding="utf-16" if how == "utf-16" else "utf-8")
    data = text.encode(options.encoding)
    if how == "stdin":
        return TextTable([Pipe(data)].pop, "f", options, ["y"], reopenable=False)
    return TextTable(lambda: (Pipe if how == "pipe" else io.BytesIO)(data), "f", options, ["y"])


def contents(pieces):
    return [
        (piece.end, [(piece.parse().line_of(i), row) for i, row in enumerate(piece.parse().batch.to_pylist())])
        for piece in pieces
    ]


def rows(pieces):
    return [row for _, found in contents(pieces) for row in found]


def awkward(seed):
    rng = random.Random(seed)
    cells = ["a", "\u00e9", '5"', 'a""', '""', '"a,b"', '"a\nb"', '"\r\n"', '"""a"""', '",""\n"', '"a"b"', ""]
    ends = ["\n", "\r\n", "\r", "\n\n", "\n,,\n"]
    body = (f"{rng.choice(cells)},{i},{rng.choice(cells)}{rng.choice(ends)}" for i in range(40))
    return "b,y,c\n" + "".join(body)


@pytest.mark.parametrize("how", ["file", "pipe", "stdin", "utf-16"])
@pytest.mark.parametrize("seed", range(3))
def test_pieces_agree_with_the_csv_module_and_resume_anywhere(seed, how):
    text = awkward(seed)
    reader, expected, line = csv.reader(io.StringIO(text, newline="")), [], 1
    for cells in reader:
        if any(cells) and line > 1:
            expected.append((line, {"y": float(cells[1]), "c": cells[2]}))
        line = reader.line_num + 1
    assert rows(table_of(text, how).pieces(COLUMNS)) == expected
    found = contents(table_of(text).pieces(COLUMNS))
    for done, (end, _) in enumerate(found, 1):
        assert contents(table_of(text, how).pieces(COLUMNS, end)) == found[done:]


@pytest.mark.parametrize(
    "text",
    ['y,c\r\n1,a\r\n2,"b\r\nc"\r\n3,\u00e9\r\n', '{"y": 1, "c": "\u00e9"}\r\n{"y": 2}\r\n{"y": 3}\r\n'],
)
def test_a_file_that_grew_continues_after_its_last_line_end(text):
    table = table_of(text)
    for size in range(len(text.encode())):
        early = [piece for piece in table.pieces(COLUMNS, stop=size) if piece.terminated]
        late = table.pieces(COLUMNS, early[-1].end if early else None)
        assert rows([*early, *late]) == rows(table.pieces(COLUMNS))


@pytest.mark.parametrize(
    ("text", "whole"),
    [
        ("y,c\n1,a\n2,b", True),
        ("y,c\n1,a\n2", False),
        ('y,c\n1,a\n2,"b\n', False),
        ('{"y": 1}\n{"y": 2}', True),
        ('{"y": 1}\n{"y": 2', False),
    ],
)
def test_a_last_record_with_no_line_end_stands_alone(text, whole):
    pieces = table_of(text).pieces(COLUMNS)
    assert [(piece.terminated, piece.whole) for piece in pieces] == [(True, True), (False, whole)]


@pytest.mark.parametrize("how", ["file", "stdin"])
@pytest.mark.parametrize(
    ("header", "empty", "full"),
    [("y,c,z\n", "1,,\n", "2,a,\n"), ("", '{"y": 1, "c": null, "z": null}\n', '{"y": 2, "c": "a"}\n')],
)
def test_a_type_that_shows_late(how, header, empty, full):
    table = table_of(header + empty * 50 + full * 50, how)
    assert table.kinds(["c"]) == {"c": Kind.CATEGORY}
    kinds = table.kinds(table.names)
    assert kinds == {"y": Kind.NUMBER, "c": Kind.CATEGORY, "z": None}
    assert [row["c"] for _, row in rows(table.pieces(kinds))] == [None] * 50 + ["a"] * 50


@pytest.mark.parametrize(
    ("early", "late", "kind"),
    [
        ("1,5", "2.5", Kind.NUMBER),
        ("1.5", "2,5", Kind.NUMBER),
        ("1", "1.234", Kind.NUMBER),
        ("13/01/2024", "01/13/2024", Kind.TIME),
    ],
)
def test_a_convention_never_flips(early, late, kind):
    pieces = table_of("c;y\n" + f"a;{early}\n" * 50 + f"a;{late}\n" * 50).pieces({"y": kind})
    with pytest.raises(DataError, match=r"line 52.*="):
        rows(pieces)


def test_an_endless_record_is_refused():
    with pytest.raises(DataError, match="line 3: a record is longer"):
        rows(table_of('y,c\n1,a\n2,"b\n' + "3,c\n" * 100).pieces(COLUMNS))


def test_an_array_that_shows_late():
    table = table_of('{"y": 1}\n' * 20 + '{"v": [1, 2]}\n' + '{"y": 1}\n' * 20)
    found = [row["v"] for _, row in rows(table.pieces({"v": Kind.NUMBER}))]
    assert found == [None] * 20 + [[1, 2]] + [None] * 20


@given(st.lists(st.sampled_from(["\n", "\r", "\r\n"]), min_size=4, max_size=4), st.sets(st.integers(1, 45)))
def test_text_that_arrives_in_any_blocks_gives_the_same_rows_and_lines(ends, cuts):
    data = "".join(map("".join, zip(["y,c", '1,"a\nb"', "2,é", '3,"x,""y"""'], ends, strict=True))).encode()
    text, found = ArrivingText("pipe", {}), []
    for start, end in pairwise([0, *sorted(cuts), 100]):
        if text.extend(data[start:end], is_last=end == 100):
            text.read_as({"y": Column(Kind.NUMBER), "c": None}, None)
        while text.head_lines and (arrived := text.take()):
            for chunk in arrived.unit.chunks():
                found += [(chunk.locate(i), *row.values()) for i, row in enumerate(chunk.table.to_pylist())]
    assert found == [("line 2", 1, "a\nb"), ("line 4", 2, "é"), ("line 5", 3, 'x,"y"')]
