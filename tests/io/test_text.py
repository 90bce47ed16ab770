"""Text files give the values that they hold, or an error that says where and what to do."""

import io
import os
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pytest

from streamblr.design.columns import Kind
from streamblr.errors import DataError, UsageError
from streamblr.io.text import TextOptions, TextTable
from streamblr.io.text.output import spreadsheet_safe


def table_of(data, wanted=("y",), **options):
    data = data.encode() if isinstance(data, str) else data
    return TextTable(lambda: io.BytesIO(data), "f", TextOptions(**options), wanted)


def read(data, wanted=("y",), kinds=None, **options):
    table = table_of(data, wanted, **options)
    kinds = table.kinds(table.names) if kinds is None else kinds
    rows = [row for piece in table.pieces(kinds) for row in piece.parse().batch.to_pylist()]
    return {name: [row[name] for row in rows] for name in kinds}


def column(*cells, delimiter="\t", **options):
    values = read("".join(f"{cell}{delimiter}y\n" for cell in ("x", *cells)), **options)["x"]
    return [value["instant"] if isinstance(value, dict) else value for value in values]


@pytest.mark.parametrize(
    "text",
    [
        "x,c,y\n1.5,a b,2\n-3,c,\n",
        "x,c,y\r\n1.5,a b,2\r-3,c,NA",
        "\ufeffx\tc\ty\n1.5\ta b\t2\n-3\tc\t nAn \n",
        "x;c;y\n1,5;a b;2\n\u22123;c;#N/A\n",
        "sep=:\nx:c:y\n1.5:a b:2\n-3:c:?\n",
        "y\nMade on 1 May, 2024\n\nx|c|y\n1.5|a b|2\n-3|c|-\n",
        "y,,\n,,\nx,c,y\n1.5,a b,2\n,,\n  \n\n-3,c,null\n,\n",
        'x,c,y\n1.5,a b,2\n"","",""\n-3,c,None\n',
        ' x , "c" , y \n 1.5 , "a b" , 2 \n -3 , c ,  \n',
        ",x,c,y,\n0,1.5,a b,2,\n1,-3,c,,\n",
        "x,c,y\n1.5,a b,2,\n-3,c,,\n",
        "x,c,y,\n1.5,a b,2\n-3,c,\n",
        '{"x": 1.5, "c": "a b", "y": 2}\n{"c": "c", "x": -3}\n',
        '\ufeff{"x": "1.5", "c": " a b", "y": 2}\r\n\r\n{"x": -3, "c": "c", "y": NaN}',
    ],
)
def test_spellings_of_one_table(text):
    assert read(text) == {"x": [1.5, -3], "c": ["a b", "c"], "y": [2, None]}


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,234", "2.5"], {}, [1234, 2.5]),
        (["1.234", "2,5"], {}, [1234, 2.5]),
        (["1.234"], {}, [1.234]),
        (["1 234,5", "1e3"], {}, [1234.5, 1000]),
        (["1,234"], {"decimal": ","}, [1.234]),
        (["1.234"], {"decimal": ","}, [1234]),
        (["1,234", "12,34,567"], {"decimal": "."}, [1234, 1234567]),
        (["TRUE", "false", ""], {}, [1, 0, None]),
        ([" NA", "None", "3.0", "007"], {"kinds": {"x": Kind.CATEGORY}}, [None, "None", "3.0", "007"]),
        (["2024-01-02", "NaT"], {}, [datetime(2024, 1, 2), None]),
        (["2024-01-02T03:00+01:00"], {}, [datetime(2024, 1, 2, 2, tzinfo=UTC)]),
        (["2024-01-02 03:00:00.123456789 UTC"], {}, [datetime(2024, 1, 2, 3, 0, 0, 123456, UTC)]),
        (["01/02/2024", "13/02/2024"], {}, [datetime(2024, 2, 1), datetime(2024, 2, 13)]),
        (
            ["1/2/2024 12:05 AM", "1/13/2024 1:00 pm"],
            {},
            [datetime(2024, 1, 2, 0, 5), datetime(2024, 1, 13, 13)],
        ),
        (["March 2nd, 2024", "02-Mar-2024", "2024/3/2"], {}, [datetime(2024, 3, 2)] * 3),
        (["20240102"], {"date_format": "%Y%m%d"}, [datetime(2024, 1, 2)]),
        (["2024-01-02"], {"date_format": "%Y-%d-%m"}, [datetime(2024, 2, 1)]),
        (["2024-01-02"], {"date_format": "%d/%m/%Y"}, [datetime(2024, 1, 2)]),
        (["1:00:01.5", "-1 days +23:00:00", "PT2M", "2 days"], {}, [3601.5, -3600, 120, 172800]),
    ],
)
def test_cells(cells, options, expected):
    assert column(*cells, **options) == expected


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "oops", "3"], "line 3, column 'x': 'oops' .*`categorical="),
        (["kg", "1"], "line 2.*'kg'"),
        (["?!", "?!", "?!", "1", "2"], "line 2"),
        *[([odd], "line 2.*no unit") for odd in ("(3.5)", "12 kg", "<0.1")],
        (["1", "1,234"], "line 3.*1234 or 1.234.*`decimal="),
        (["1.5", "2,5"], "line 3.*`decimal=','"),
        (["01/02/2024"], "line 2.*month first.*`date_format="),
        (["13/02/2024", "02/13/2024"], "line 3.*another order"),
        (["13/02/24"], "`date_format="),
        (["2024-01-01", "2024-02-30"], "line 3"),
        (["12:30"], "h:mm:ss"),
    ],
)
def test_refused_cells(cells, message):
    with pytest.raises(DataError, match=message):
        column(*cells)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "f is empty"),
        ("\ufeff \n\n", "f is empty"),
        ("x;y\n1.234;2\n", "line 2.*`decimal="),
        ('x,y\n"a\nb",1\n\n2\n', "line 5 has 1 field, not 2"),
        ("x,y\n1,2,\n1,2,3\n", "line 3 has 3 fields, not 2"),
        ('y,c\n1,"a\n2,"b"\n', "line 2: a quote is not closed"),
        ('y,c\n1,"a\n2,b\n3,c\n', "line 2: a quote is not closed"),
        ("y,y\n1,2\n", "2 columns called 'y'"),
        (b"c,y\n\xe9,1\n", "line 2 is not UTF-8.*`encoding="),
        ("c,y\n".encode("utf-16-le"), "`encoding="),
        ('{"y": 1}\n{"y": \n', "line 2 is not a JSON object"),
        ('{"y": 1}\n{"y": 1}{"y": 2}\n', "line 2 is not a JSON object"),
        ('[\n{"y": 1}\n]\n', "line 1 is not a JSON object"),
        ('# note\n{"x": 1, "y": 1}\n', "line 1 is not a JSON object"),
        ('{"y": 1}\n\n{"y": "a"}\n', "line 3, column 'y'"),
        ('{"y": [1, 2]}\n{"y": [1]}\n', "line 2.*array of 2"),
        ('{"y": {"a": 1}}\n', "nested.*`features="),
    ],
)
def test_refused_files(data, message):
    with pytest.raises(DataError, match=message):
        read(data)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_encodings(encoding):
    assert read("c,y\n\u00e9,1\n".encode(encoding), encoding=encoding) == {"c": ["\u00e9"], "y": [1]}


@pytest.mark.parametrize("text", ["x,y", "x,y\n"])
def test_header_only(text):
    table = table_of(text)
    assert table.kinds(table.names) == {"x": None, "y": None}
    assert not list(table.pieces({"y": Kind.NUMBER}))


def test_header_is_found_despite_case_or_a_typo():
    for wanted in ("PRICE", "prise"):
        assert table_of("Report\n\nArea;Price\n1,5;2,5\n3,5;4,5\n", [wanted]).names == ["Area", "Price"]


def test_a_row_with_only_unused_values_counts():
    assert read("c,y\na,\n,\nb,1\n", kinds={"y": Kind.NUMBER}) == {"y": [None, 1]}
    assert [piece.parse().batch.num_rows for piece in table_of("c,y\na,\n,\nb,1\n").pieces({})] == [2]


def test_text_passes_through():
    assert read("c,y\n NA ,1.50\n", kinds={"y": None, "c": None}) == {"y": ["1.50"], "c": [" NA "]}


@pytest.mark.parametrize("last", ["3", '"3"'])
def test_json_arrays_and_absent_keys(last):
    text = f'{{"v": null, "c": 1, "y": true}}\n{{"v": [1, null], "c": 2}}\n{{"v": [3, 4], "c": {last}}}\n'
    kinds = {"v": Kind.NUMBER, "c": Kind.CATEGORY, "y": Kind.NUMBER, "z": Kind.NUMBER}
    assert table_of(text).width("v") == 2
    assert read(text, kinds=kinds) == {
        "v": [None, [1, None], [3, 4]],
        "c": ["1", "2", "3"],
        "y": [1, None, None],
        "z": [None] * 3,
    }


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": "hex"},
        {"delimiter": ";;"},
        {"decimal": ";"},
        {"date_format": "dd/mm"},
        {"date_format": "%Q"},
    ],
)
def test_bad_options(options):
    with pytest.raises(UsageError, match="=`"):
        TextOptions(**options)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())])
def test_spreadsheet_safe(kind):
    cells = pa.array(["=1+1", "-3.5", "-3+A1", "@a", "\tb", "a=b", None], kind)
    assert spreadsheet_safe(pa.record_batch({"=c": cells, "n": [-1.0] * 7})).to_pydict() == {
        "'=c": ["'=1+1", "-3.5", "'-3+A1", "'@a", "'\tb", "a=b", None],
        "n": [-1.0] * 7,
    }


def test_pandas_is_never_imported():
    script = r"""
import io, sys
from streamblr.io.text import TextOptions
from streamblr.io.text import TextTable
from streamblr.io.text.output import spreadsheet_safe
def batches(data, kinds=None):
    table = TextTable(lambda: io.BytesIO(data), "f", TextOptions(), ["y"])
    return [piece.parse().batch for piece in table.pieces(kinds or table.kinds(table.names))]
from streamblr.design.columns import Kind
batches(b"c,y\na,1\n", {"c": Kind.CATEGORY, "y": Kind.NUMBER})
assert not {"pyarrow.compute", "pyarrow.json"} & set(sys.modules)
for data in (
    b"y;c;t;u;d\n1,5; =a;13/01/2024;2024-01-01;1:00:00\n;;;;\ntrue;NA;;;\n",
    b"y,x\n-nAn,\n,1\n1,1\n",
    b'{"y": [1, 2], "c": "a", "b": true}\n{}\n',
    b'{"y": [1, 2], "x": 1}\n{"x": "2"}\n',
    b"y\n\n",
):
    for batch in batches(data):
        spreadsheet_safe(batch)
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[1])


def reference(name):
    if not (folder := os.environ.get("STREAMBLR_REFERENCE_DATA")):
        pytest.skip("STREAMBLR_REFERENCE_DATA is not set")
    return Path(folder, "tables", name)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("winequality-red.csv", "quality"),
        ("auto-mpg.csv", "mpg"),
        ("auto-mpg-cr-endings.csv", "mpg"),
        ("penguins.csv", "body_mass_g"),
        ("bike-day.csv", "cnt"),
    ],
)
def test_reference_tables_agree_with_pandas(name, target):
    path = reference(name)
    frame = pytest.importorskip("pandas").read_csv(
        path,
        sep=";" if "wine" in name else ",",
        na_values="?",
        parse_dates=["dteday"] if "bike" in name else None,
    )
    assert read(path.read_bytes(), [target]) == pa.Table.from_pandas(frame).to_pydict()


def test_ragged_reference_table():
    with pytest.raises(DataError, match="line 34 has 10 fields, not 9"):
        read(reference("auto-mpg-ragged.csv").read_bytes(), ["mpg"])
