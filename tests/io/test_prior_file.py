"""A prior in a table is read as any table is."""

import pytest

from streamblr.errors import DataError
from streamblr.io.prior_file import read_prior


def prior_of(folder, text, name="p.csv"):
    (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return read_prior(str(folder / name))


@pytest.mark.parametrize("name", ["p.csv", "p.txt"])
@pytest.mark.parametrize(
    "text",
    [
        "name,mean,sd\nNA,0.5,2\n*,,3",
        'SD,notes,Name,Mean\n2,"from 2020, roughly",NA,0.5\n,,,\n3,, * ,\n',
        "\ufeffsep=;\r\nname;mean;sd\r\nNA;0,5;2\r\n*;;3\r\n",
        "Priors for the model\n\nterm\tmean\tsd\nNA\t0.5\t2\n*\t0\t3\n",
        ",mean,sd\nNA,0.5,2\n*,,3\n",
        '"mean" "sd"\n"NA" 0.5 2\n"*" NA 3\n',
    ],
)
def test_spellings_of_one_prior(tmp_path, text, name):
    assert prior_of(tmp_path, text, name) == {"prior_mean": {"NA": 0.5, "*": 0}, "prior_cov": {"NA": 4, "*": 9}}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.csv", "name,mean,sd\na,1\n", "line 2 has 2 fields, not 3"),
        ("p.csv", "name,mean,sd\na,1,2\na,1,2\n", "line 3: 'a' stands twice"),
        ("p.csv", "name,mean,sd\n,1,2\n", "line 2: the row has no name"),
        ("p.csv", "name,mean,sd\na,#DIV/0!,2\n", "line 2, column 'mean'.*not a number"),
        ("p.csv", "name;mean;sd\na;1.500;2\n", "line 2.*1.5 or 1500"),
        ("p.csv", "name,mu,sd\na,1,2\n", "no column 'mean'"),
        ("p.csv", "name,mean\na,1\n", "no column 'sd'"),
        ("p.csv", "mean,sd\n1,2\n", "no column 'name'"),
        ("p.csv", "name,mean,sd\na,1,0\n", "positive sd"),
        ("p.csv", "name,mean,sd\n", "names no column"),
        ("p.csv", b"name,sd\n\xe9,1\n", "Save it as UTF-8"),
        ("p.json", '{"a":\n{"sd": }}', "line 2 does not parse as JSON"),
        ("p.json", '{"a": {"mean": NaN, "sd": 1}}', "finite mean"),
        ("p.toml", "a = {sd = }\n", "line 1 does not parse as TOML"),
    ],
)
def test_refusals_name_the_cause_and_no_option_for_data_files(tmp_path, name, text, message):
    with pytest.raises(DataError, match=message) as refusal:
        prior_of(tmp_path, text, name)
    assert "`" not in str(refusal.value)
