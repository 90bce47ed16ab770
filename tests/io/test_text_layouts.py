"""Tables as agencies, R and spreadsheets lay them out, and the words that mean a missing value."""

import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamblr.design.columns import Kind
from streamblr.errors import DataError
from tests.io.test_text import column, read, table_of

CLEAN = {"x": [1.5, -3, 10], "y": [2, 4, 6]}


@pytest.mark.parametrize(
    "text",
    [
        "# comment\n" * 51 + "x,y\n1.5,2\n-3,4\n10,6\n",
        '# x,y\n# y, in "ppm\n#\n' * 700 + "x,y\n1.5,2\n-3,4\n10,6\n",
        "A note about y and x\n" * 200 + "x;y\n1,5;2\n-3;4\n10;6\n",
        '"x" "y"\n"1" 1.5 2\n"2" -3 4\n"3" 10 6\n',
        '"x"\t"y"\n"Mazda RX4"\t1.5\t2\n"Fiat"\t-3\t4\n"Valiant"\t10\t6\n',
        '"x","y"\n"1",1.5,2\n"2",-3,4\n"3",10,6\n',
        '"x" "y"\n"1" 1,5 2\n"2" -3 4\n"3" 10 6\n',
        "x\ty\n1\t1.5\t2\n2\t-3\t4\n3\t10\t6\n",
        "x y\n1 1.5 2\n2 -3 4\n3 10 6\n",
        "x y\n1.5 2\n-3 4\n10 6",
        "    x     y\r\n  1.5     2  \r\n   -3     4\r\n   \r\n   10     6\r\n",
        "      x  y\n0   1.5  2\n1  -3.0  4\n2  10.0  6\n",
        "# Station 7, daily\n" * 60 + "x      y\n1.5    2\n-3     4\n10     6\n",
        "x\ty\n1.5\t2\t\n-3\t4\t\n10\t6\t\n",
    ],
    ids=lambda text: repr(text[-40:]),
)
def test_layouts_of_one_table(text):
    assert read(text, ["x", "y"]) == CLEAN


@pytest.mark.parametrize("delimiter", " \t,")
def test_row_names_beside_an_empty_last_column(delimiter):
    text = '"x" "y" "note"\n"1" 1.5 2 \n"2" -3 4 \n"3" 10 6 \n'.replace(" ", delimiter)
    assert read(text) == CLEAN | {"note": [""] * 3}


@pytest.mark.parametrize("delimiter", " \t")
def test_bare_row_numbers_beside_an_empty_last_column_are_ambiguous(delimiter):
    with pytest.raises(DataError, match="one field more than the header"):
        read("x y note\n1 1.5 2 \n2 -3 4 \n3 10 6 \n".replace(" ", delimiter))


def test_spaces_in_quotes_and_empty_cells():
    assert read('c        y\n"a  b"   1\nc        2\n') == {"c": ["a  b", "c"], "y": [1, 2]}
    assert read('"c" "x" "y"\n"1" "a b"  1\n"2" "c" 3 2\n') == {"c": ["a b", "c"], "x": [None, 3], "y": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2,5\n2,3,5\n", "line 2 has 3 fields, not 2"),
        ("# a\n" * 60 + "x   y\n1   2\n3   4\n5\n", "line 64 has 1 field, not 2"),
        ('c,y\n"a\r\nb",1\n,\n\n"c\nd",2,3\n', "line 6 has 3 fields"),
        ('{"y": 1}\n{"y": "2"}\n{"y": 3, "y": 4}\n', "line 3 has a key twice"),
        ('{"y": 1}\n{"y": "2"}\n{"y": 3x}\n', "line 3 is not a JSON object"),
        ('{"y": 1}\n{"y": [2]}\n{"y": 3}\n', "line 2, column 'y'"),
    ],
)
def test_errors_name_the_physical_line(text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_a_header_may_start_with_a_hash():
    assert read("#,y\n1,2\n") == {"#": [1], "y": [2]}
    assert read("#id,y\n1,2\n") == {"#id": [1], "y": [2]}


def test_too_many_columns_are_refused_unless_few_are_read():
    text = ",".join(f"c{i}" for i in range(25_000)) + "\n" + ",".join(["1"] * 25_000) + "\n"
    table = table_of(text, ["c7"])
    with pytest.raises(DataError, match=r"25,000 columns.*20,000.*`features="):
        table.kinds(table.names)
    assert [piece.parse().batch.to_pydict() for piece in table.pieces({"c7": Kind.NUMBER})] == [{"c7": [1]}]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,200", "-$5", "", "$ -7"], [1200, -5, None, -7]),
        (["NA", "5%", "1.1 %", "-120%"], [None, 0.05, 0.011, -1.2]),
        (["1.234,5 \u20ac", "2.000\u00a0\u20ac"], [1234.5, 2000]),
        (["R$ 2,50", "R$ 1.200"], [2.5, 1200]),
    ],
)
def test_a_symbol_on_every_cell(cells, expected):
    assert column(*cells) == expected


@pytest.mark.parametrize("cells", [["5%", "5"], ["5", "5%"], ["$5", "\u20ac5"], ["$5", "5%"], ["$5", "($5)"]])
def test_mixed_symbols_are_refused(cells):
    with pytest.raises(DataError, match=r"line 3.*in one way"):
        column(*cells)


def test_a_price_that_may_have_three_decimals_asks_for_the_mark():
    with pytest.raises(DataError, match="`decimal="):
        column("1,459 \u20ac")


def test_the_users_missing_values_replace_the_defaults():
    words = ("-999", "***")
    assert column("1", "-999", "-999.00", " *** ", "", missing_values=words) == [1, None, None, None, None]
    assert column("1", "-999.0", missing_values=words) == [1, None]
    assert column("NA", "NO", "***", "", missing_values=words) == ["NA", "NO", None, None]
    assert read('{"y": -999, "v": [1, -999]}\n', kinds=dict.fromkeys("yv", Kind.NUMBER), missing_values=words) == {
        "y": [None],
        "v": [[1, None]],
    }
    for cells, options in ((["1", "***"], {}), (["1", "NA"], {"missing_values": words})):
        with pytest.raises(DataError, match=r"line 3.*`missing_values="):
            column(*cells, **options)


def test_json_numbers_are_levels_by_value_and_strings_as_written():
    def levels(*values):
        return read("".join(f'{{"y": {value}}}\n' for value in values), kinds={"y": Kind.CATEGORY})["y"]

    assert levels("250", "250.0", "2.5e2", "0.5") == ["250", "250", "250", "0.5"]
    assert levels('"250"', '"250.0"', "250.0", "9007199254740993") == ["250", "250.0", "250", "9007199254740993"]


AWKWARD = st.text(' ,"\\\n\r:{}[]a1\u00e9', max_size=6)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(AWKWARD, AWKWARD), max_size=6), st.sampled_from(["\n", "\r\n", "\n,\n"]), st.booleans())
def test_csv_cells_and_lines_survive_padding_and_blank_rows(rows, end, padded):
    text, lines = "c,y,d\n", []
    for number, cells in enumerate(rows):
        lines.append(len(io.StringIO(text, newline="").readlines()) + 1)
        first, last = (" " * padded + '"' + cell.replace('"', '""') + '"' for cell in cells)
        text += f"{first},{number},{last}{end}"
    expected = [row for row in csv.reader(io.StringIO(text, newline=""), skipinitialspace=True) if any(row)][1:]
    pieces = list(table_of(text).pieces(dict.fromkeys("cyd")))
    assert [list(row.values()) for piece in pieces for row in piece.parse().batch.to_pylist()] == expected
    assert [line for piece in pieces for line in map(piece.parse().line_of, range(len(piece.parse().batch)))] == lines


NESTED = st.recursive(
    AWKWARD | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["y", "z"]), inner),
    max_leaves=4,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.floats(-1e300, 1e300), st.booleans(), NESTED), min_size=1, max_size=5), AWKWARD)
def test_json_values_survive_changes_of_type(rows, suffix):
    key = f"k{suffix}k"
    text = "".join(json.dumps({key: other, "y": repr(y) if quoted else y}) + "\n" for y, quoted, other in rows)
    assert table_of(text).names == [key, "y"]
    assert read(text, kinds={"y": Kind.NUMBER, key: None}) == {
        "y": [y for y, _, _ in rows],
        key: [other if other is None or isinstance(other, str) else json.dumps(other) for _, _, other in rows],
    }


@pytest.mark.parametrize("end", ["", "\n", "\r\n,\r\n"])
def test_a_row_of_totals_is_refused_only_if_it_holds_the_sum(end):
    text = "c,y\nEsso,1\nShell,2.5\nBP,4\nTotal,"
    with pytest.raises(DataError, match="line 5 is a row of totals"):
        read(f"{text}7.5{end}", kinds={"y": Kind.NUMBER})
    assert read(f"{text}3{end}")["y"] == [1, 2.5, 4, 3]
