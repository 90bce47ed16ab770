"""The language of `where=`, against Python's own evaluation and pandas' nullable logic."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import STATED, assert_same, fitted, houses

import streamblr
from streamblr.design.conditions import same_meaning
from streamblr.errors import DataError, UsageError

random = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "a": pd.array(random.choice([-1, 0, 1, 2, None], 60), "Int64"),
        "b": pd.array(random.choice([-1, 0, 1, 2, None], 60), "Int64"),
        "c": pd.array(random.choice(["NO", "SE", "a'b", None], 60), "string"),
        "y": random.normal(size=60),
    }
)
DICTS = [{name: None if pd.isna(value) else value for name, value in row.items()} for row in ROWS.to_dict("records")]
RELATIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


class Written:
    """An expression, and what pandas makes of it."""

    def __init__(self, text, values):
        self.text, self.values = text, values

    def __repr__(self):
        return self.text


def compared(left, relation, right):
    truth = getattr(left.values, RELATIONS[relation])(right.values)
    return Written(f"{left} {relation} {right}", truth.astype("boolean"))


def among(name, constants, wanted):
    found = ROWS[name].isin(constants).astype("boolean").mask(ROWS[name].isna())
    return Written(f"{name} {'in' if wanted else 'not in'} {constants!r}", found if wanted else ~found)


def chained(low, relation, middle, high):
    first = compared(low, relation, middle)
    return Written(f"{first} < {high}", first.values & compared(middle, "<", high).values)


def constant(value):
    return Written(repr(value), pd.Series([value] * len(ROWS), dtype="string" if isinstance(value, str) else "Int64"))


def one_of(values):
    return st.sampled_from([Written(*pair) for pair in values.items()])


NUMBERS = one_of({"a": ROWS.a, "`b`": ROWS.b, "a + b": ROWS.a + ROWS.b, "abs(a) * 2": abs(ROWS.a) * 2})
CONSTANTS = st.integers(-1, 2).map(constant)
WORDS = st.sampled_from(["NO", "SE", "a'b", "DK"])
ANY_RELATION = st.sampled_from(list(RELATIONS))
CONDITIONS = st.recursive(
    st.builds(compared, NUMBERS, ANY_RELATION, NUMBERS | CONSTANTS)
    | st.builds(compared, CONSTANTS, ANY_RELATION, NUMBERS)
    | st.builds(chained, CONSTANTS, ANY_RELATION, NUMBERS, CONSTANTS)
    | st.builds(compared, one_of({"c": ROWS.c}), st.sampled_from(["==", "!="]), WORDS.map(constant))
    | st.builds(among, st.just("c"), st.lists(WORDS, min_size=1, max_size=3), st.booleans())
    | st.builds(among, st.just("a"), st.lists(st.integers(-1, 2), min_size=1, max_size=3), st.booleans())
    | one_of({"c is None": ROWS.c.isna(), "a is not None": ROWS.a.notna(), "b": ROWS.b != 0}),
    lambda inner: (
        inner.map(lambda one: Written(f"not ({one})", ~one.values))
        | st.builds(lambda a, b: Written(f"({a}) and ({b})", a.values & b.values), inner, inner)
        | st.builds(lambda a, b: Written(f"({a}) or ({b})", a.values | b.values), inner, inner)
    ),
    max_leaves=5,
)


@settings(max_examples=60)
@given(CONDITIONS)
def test_tables_and_events_follow_three_valued_logic(condition):
    text, truth = condition.text, condition.values.astype("boolean")
    passing = truth.fillna(False).to_numpy(bool)
    counts = passing.sum(), (~truth).sum(), truth.isna().sum()
    table = fitted(ROWS, "y", [], where=text, **STATED)
    assert (table.n_rows, table.n_filtered, table.n_skipped) == counts
    assert table.mean[0] == pytest.approx(4 * ROWS.y[passing].sum() / (2 + 4 * passing.sum()))
    events, refused = streamblr.Model("y", [], where=text, **STATED), 0
    for row in DICTS:
        try:
            events.update(row)
        except DataError:
            refused += 1
    assert (events.n_rows, events.n_filtered, refused) == counts
    assert events.mean[0] == pytest.approx(table.mean[0])


@given(CONDITIONS.filter(lambda condition: "None" not in condition.text))
def test_a_term_holds_the_same_language(condition):
    whole = ROWS.dropna()
    expected = fitted(
        whole.assign(x=condition.values.astype("boolean")[whole.index].astype(float)), "y", ["x"], **STATED
    )
    formula = f"y ~ I(not not ({condition.text}))"
    events = streamblr.Model(formula=formula, **STATED)
    events.update_many([DICTS[i] for i in whole.index])
    for model in fitted(whole, None, formula=formula, **STATED), events:
        np.testing.assert_allclose(model.mean, expected.mean, atol=1e-12)


PIECES = """a c `b` 1 01 -2 1e999 "NO" '' "2024-03-01" == = < >= ( ) [ ] , and or not in is None True & . log hour
    __import__ lambda : ** ^ " ` # Q C"""


@settings(max_examples=250)
@given(st.lists(st.sampled_from(PIECES.split()), max_size=7).map(" ".join) | st.text(max_size=12))
def test_any_text_filters_or_is_refused(text):
    try:
        model = fitted(ROWS, "y", [], where=text)
    except (UsageError, DataError) as error:
        assert "\n" not in str(error)
    else:
        assert model.n_rows + model.n_filtered + model.n_skipped == len(ROWS)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('city = "Oslo"', "Write == to compare"),
        ("area > 1 && floor > 1", "Write and"),
        ("(area > 1) & (floor > 1)", "Write and"),
        ("area > 1 AND floor > 1", "Write and"),
        ("area > 1 || floor > 1", "Write or"),
        ("city <> 'Oslo'", "Write !="),
        ("~(area > 1)", "Write not"),
        ("city IN ('Oslo')", "Write x in"),
        ("city.isin(['Oslo'])", "Write x in"),
        ("area BETWEEN 1 AND 2", "1 <= x <= 9"),
        ("area IS NOT NULL", "x is not None"),
        ("area != None", "x is not None"),
        ("city == Oslo", 'put it in quotes: "Oslo"'),
        ("city == Mo i Rana", "Put text in quotes"),
        ("city in (Oslo, Alta)", "text in quotes"),
        ("floor == true", "write True"),
        ("city == 'Oslo' or 'Alta'", 'x in ("a", "b")'),
        ("floor == 1 or 2", "'2' uses no column"),
        ("floor == 01", "leading zero"),
        ("sold >= 2024-10-11", "Put a date in quotes"),
        ("sold >= 20241011", "'sold' is a time, so compare it with ISO 8601"),
        ("sold == '11/10/2024'", "'sold' is a time"),
        ("area == 'big'", "'area' is a number"),
        ("city > 'M'", "has no order"),
        ("city > 3", "'city' holds the text"),
        ("city == \u201cOslo\u201d", "straight quotes"),
        ("city == 'Oslo", "not closed"),
        ("class == 1", "backticks"),
        ("aera > 1", "Did you mean 'area'?"),
        ("area > mean(area)", "pass over all the data"),
        ("__import__('os').getpid()", "terms hold only"),
        pytest.param("not " * 200 + "area", "nests more than", id="deep"),
        pytest.param('"\\' * 40_000, "not closed", id="many open quotes"),
        (" ", "takes a condition"),
    ],
)
def test_a_near_miss_gets_the_right_spelling(text, advice):
    frame = houses(20).assign(sold=pd.Timestamp("2024-10-11"))
    with pytest.raises((UsageError, DataError), match=re.escape(advice)):
        fitted(frame, "price", ["area"], where=text)


def test_a_formula_and_an_event_get_it_too():
    with pytest.raises(UsageError, match="Write == to compare"):
        streamblr.Model(formula='price ~ I(city = "Oslo")')
    with pytest.raises(DataError, match='put it in quotes: "Oslo"'):
        fitted(houses(20), None, formula="price ~ I(city == Oslo)")
    with pytest.raises(DataError, match='put it in quotes: "Oslo"'):
        streamblr.Model("price", where="city == Oslo").update({"city": "Oslo", "price": 1.0})


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("a>1 and c=='NO'", '(c in ["NO"])\n and 1.0 < `a`', True),
        ("not (a <= 1 or b == 2)", "b != 2 and a > 1", True),
        ("1 <= a < 3", "a < 3 and a >= 1", True),
        ("month in ('01', '02')", "month in (2, 1)", True),
        ("np.log(a) ^ 2 > 1", "log(`a`)**2.0 > 1", True),
        ("a > 1", "a >= 1", False),
        ("a > 1 and b > 1", "a > 1 or b > 1", False),
        ("c == 'NO'", "c == 'no'", False),
        ("a - b > 1", "b - a > 1", False),
        ("a is None", "a is not None", False),
        ("a is None", "a", False),
    ],
)
def test_meaning(first, second, same):
    assert same_meaning(first, second) == same


def test_terms_that_compare_text_and_times_predict_and_reload(tmp_path):
    frame = houses().assign(sold=pd.date_range("2024-01-01", periods=400, freq="D", tz="Europe/Oslo"))
    frame.loc[::17, "city"] = None
    formula = """price ~ area:I(city == "Oslo") + I(city in ('Alta', 'Tromsø')) + I(sold >= "2024-03-01")"""
    fitted(frame, None, formula=formula).save(tmp_path / "m.blr")
    model, whole = streamblr.load(tmp_path / "m.blr"), frame.dropna()
    X = pd.DataFrame({"a": whole.area * (whole.city == "Oslo"), "b": whole.city.isin(["Alta", "Tromsø"])})
    X["c"] = whole.sold >= "2024-03-01"
    expected = fitted(X.assign(y=whole.price))
    assert model.missing == {"city": 24}
    np.testing.assert_allclose(model.mean, expected.mean)
    np.testing.assert_allclose(model.predict(whole).mean, expected.predict(X).mean)
    np.testing.assert_allclose(model.predict(whole.to_dict("records")).mean, expected.predict(X).mean)
    events = streamblr.Model(formula=formula)
    events.update_many(whole.to_dict("records"))
    assert_same(events, model)
