import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from support import FLIGHTS, houses

from streamblr.design.settings import Settings
from streamblr.io.files import File
from streamblr.io.opening import first_design, open_table
from streamblr.ledger.likeness import are_twins, could_be_chance, share_rows


def open_file(file, hints=()):
    return open_table(file, {}, hints)


def design_of(file, formula="y ~ x", **options):
    return first_design(Settings.of(formula=formula, **options), [file], open_file)


@pytest.fixture
def save(tmp_path):
    def save(name, columns, index=False, partition=()):
        frame, path = pd.DataFrame(columns), tmp_path / name
        path.parent.mkdir(exist_ok=True)
        (frame.to_parquet if name.endswith("parquet") else frame.to_csv)(path, index=index)
        return File(str(path), path.stat().st_size, "", partition=partition)

    return save


def coarse(rows, seed=0, values=2):
    return pd.DataFrame(np.random.default_rng(seed).integers(0, values, (rows, 2)), columns=["x", "y"])


def precise(rows, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(rows, 2)), columns=["x", "y"])


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (coarse(5), True),
        (coarse(6, values=10), True),
        (coarse(1000), True),
        ({"x": [0.1234567] * 500, "y": [0] * 497 + [1, 1, 2]}, True),
        ({"x": [1 / 3, 2 / 3, 0.1 + 0.2], "y": [0, 1, 0]}, True),
        ({"x": pd.date_range("2024-03-05", periods=4), "y": [0, 1, 0, 0]}, True),
        ({"x": [0.123456789, 0.987654321, 1], "y": [None, None, 1]}, True),
        (precise(3), False),
        ({"x": [1, 2] * 5, "y": [19.99, 4.5, 7.25, 12, 3.49, 8.99, 24.9, 1.75, 5.6, 15]}, False),
        (coarse(1000, values=10), False),
        (pd.concat([coarse(300_000, values=1), precise(5)]), False),
    ],
)
def test_only_few_and_coarse_rows_could_be_chance(save, columns, expected):
    file = save("a.parquet", columns)
    assert could_be_chance(design_of(file), [file], open_file) is expected


def test_files_are_judged_together(save):
    files = [save(f"{i}.csv", coarse(4, i, values=10)) for i in range(12)]
    assert could_be_chance(design_of(files[0]), files[:1], open_file)
    assert not could_be_chance(design_of(files[0]), files, open_file)


def test_flights(save):
    flights = pq.read_table(min(FLIGHTS.glob("*.parquet"))).slice(0, 2000).to_pandas()
    a, b, later = save("a.csv", flights[:1000]), save("b.parquet", flights[:1000]), save("c.csv", flights[1000:])
    design = design_of(a, "arr_delay ~ dep_delay + carrier")
    assert not could_be_chance(design, [a], open_file)
    assert are_twins(design, a, b, open_file)
    assert not share_rows(design, a, later, open_file)


@pytest.mark.parametrize("options", [{}, {"by": "city"}, {"where": "floor > 3"}])
def test_a_conversion_in_any_order_is_a_twin(save, options):
    frame = houses().assign(day=pd.date_range("2024-01-01", periods=400), note=["None", "a", None, "b"] * 100)
    frame.loc[::7, "w"] = np.nan
    a = save("a.csv", frame, index=True)
    converted = pd.read_csv(a.path).sample(frac=1, random_state=0).assign(more=1).astype({"w": "f4"})
    b = save("b.parquet", converted.assign(**{"Unnamed: 0": range(400)}), index=True)
    assert are_twins(design_of(a, "price ~ area", **options), a, b, open_file)


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        (range(50), range(50, 100)),
        (range(50), range(49, -1, -1)),
        (range(10**15, 10**15 + 50), range(10**15 + 50, 10**15 + 100)),
        ("north", "south"),
        (pd.Timestamp("2024-01-01"), pd.Timestamp("2024-01-02")),
    ],
)
def test_another_column_tells_files_apart(save, mine, theirs):
    a, b = save("a.csv", precise(50).assign(id=mine)), save("a.parquet", precise(50).assign(id=theirs))
    assert not are_twins(design_of(a), a, b, open_file)


def test_a_partition_tells_files_apart(save):
    a, b = (save(f"day={day}/a.csv", precise(50), partition=(("day", day),)) for day in "12")
    assert not are_twins(design_of(a), a, b, open_file)


def test_columns_that_cannot_be_compared_are_ignored(save):
    frame = precise(50).assign(nested=[[1, 2]] * 50, long="a" * 2000, stray=["oops", *map(str, range(49))])
    a, b, c = save("a.csv", frame), save("b.parquet", frame), save("c.csv", frame.assign(id=1))
    assert are_twins(design_of(a), a, b, open_file)
    assert not are_twins(design_of(a), c, save("d.csv", frame.assign(id=2)), open_file)


@pytest.mark.parametrize(
    ("mine", "theirs", "expected"),
    [
        ("a.csv.gz", "a.parquet", True),
        ("a.csv", "b.csv", False),
        ("a.mon.csv", "a.tue.csv", False),
        ("mon/a.csv", "tue/a.csv", False),
    ],
)
def test_coarse_files_are_twins_only_by_name(save, mine, theirs, expected):
    a, b = save(mine, coarse(5)), save(theirs, coarse(5))
    assert are_twins(design_of(a), a, b, open_file) is expected


@pytest.mark.parametrize("rows", [6, 300, 20_000])
def test_an_edit_shares_rows_and_the_next_log_does_not(save, rows):
    frame = precise(rows)
    edited = pd.concat([frame[rows // 2 :], precise(rows // 2, 1)]).sample(frac=1, random_state=0)
    a, b, later = save("a.csv", frame), save("b.parquet", edited), save("c.csv", precise(rows, 2))
    assert share_rows(design_of(a), a, b, open_file)
    assert not share_rows(design_of(a), a, later, open_file)


@pytest.mark.parametrize("values", [2, 10, 30])
@pytest.mark.parametrize("rows", [10, 100, 1000])
def test_coarse_rows_in_common_are_no_evidence(save, values, rows):
    first, *later = (save(f"{seed}.parquet", coarse(rows, seed, values)) for seed in range(6))
    assert not any(share_rows(design_of(first), first, other, open_file) for other in later)


def test_an_edit_of_many_coarse_rows_is_seen(save):
    a, b = save("a.csv", coarse(1000, values=30)), save("b.csv", coarse(1000, values=30)[10:])
    assert share_rows(design_of(a), a, b, open_file)
