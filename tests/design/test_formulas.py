import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from formulaic import Formula
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same, fitted, houses

import streamblr
from streamblr import DataError, Model, UsageError
from streamblr.design.formula import parse

close = np.testing.assert_allclose


@pytest.mark.parametrize("rows", [700, 20_000])
@pytest.mark.parametrize(
    "formula",
    [
        "np.log(price) ~ area + I(area**2) + city + city:area + C(floor)",
        "price ~ city * C(floor % 2) + area:w",
        "price ~ 0 + city:area + np.sqrt(w)",
        "price ~ city:C(floor > 5)",
        "I(price / area) ~ city * (area + w) - 1",
        "price ~ city:area + C(floor):area",
    ],
)
def test_fitted_values_are_least_squares(formula, rows):
    frame = houses(rows)
    model, peer = fitted(frame, None, formula=formula, ridge=0), smf.ols(formula, frame).fit()
    f, expected = model.predict(frame), peer.get_prediction()
    close(f.mean, peer.fittedvalues, rtol=1e-8)
    close(f.se, expected.se_obs, rtol=1e-8)
    assert model.dof == peer.df_resid


def test_events_evaluate_the_same_terms_and_levels_grow():
    frame = houses(300).sort_values(["city", "floor"]).rename(columns={"w": "a weight"})
    options = {"formula": "log(price) ~ log(`a weight`) + city:area + city:C(floor)", "ridge": 2}
    model = Model(**options)
    for row in frame.to_dict("records"):
        model.update(row, row.pop("price"))
    assert_same(model, fitted(frame, None, **options), rtol=1e-8)
    assert {"city=Oslo:area", "city=Oslo:floor=11", "log(`a weight`)"} <= set(model.names)
    assert "on the scale of log(price)" in str(model.summary())


def test_hour_weekday_and_month_follow_the_columns_time_zone():
    at = pd.Series(pd.date_range("1969-06-01", periods=2000, freq="431min", tz="America/New_York"))
    frame = pd.DataFrame({"at": at, "y": at.dt.hour + 10 * at.dt.day_of_week + 100 * at.dt.month})
    model = fitted(frame, None, formula="y ~ hour(at) + weekday(at) + month(at)", ridge=0)
    close(model.mean, [0, 1, 10, 100], atol=1e-9)
    assert fitted(frame, None, formula="y ~ C(weekday(at))").names[1] == "weekday(at)=0"


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("price ~ scale(area)", "pass over all the data"),
        ("price ~ poly(area, 3)", "pass over all the data"),
        ("price ~ I(area - np.mean(area))", "pass over all the data"),
        ("price ~ open('marker', 'w')", "terms hold only"),
        ("price ~ {__import__('os').mkdir('marker')}", "terms hold only"),
        ("price ~ I(area.__class__)", "terms hold only"),
        ("price ~ log(area, 2)", "terms hold only"),
        ("price ~ 2:area", "inside I()"),
        ("price ~ .", "every other column"),
        ("area + city", "needs a target"),
        ("price ~ area +", "does not parse"),
        ("price ~ (area", "does not parse"),
        ("price ~ price", "is the target"),
        ("price ~ " + "*".join(f"x{i}" for i in range(40)), "too many terms"),
        ("price ~ (" + "+".join(f"x{i}" for i in range(40)) + ")**9", "too many terms"),
    ],
)
def test_other_formulas_are_refused_and_never_run(formula, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=reason.replace("(", r"\(").replace(")", r"\)")):
        Model(formula=formula)
    assert not list(tmp_path.iterdir())


def test_a_value_outside_a_functions_domain_is_an_error_not_a_skipped_row():
    frame = houses(10)
    frame.loc[2, "price"], frame.loc[6, "area"] = None, -3
    with pytest.raises(DataError, match=r"row 7: 'log\(area\)' is .* at area = -3"):
        fitted(frame, None, formula="price ~ log(area)")
    with pytest.raises(DataError, match=r"log\(area\)"):
        Model(formula="price ~ log(area)").update({"area": 0}, 1)


@pytest.mark.parametrize(
    ("left", "name", "expected"),
    [
        ("a - b", "a - b", lambda f: f.a - f.b),
        ("log(a)-log(b)", "log(a) - log(b)", lambda f: np.log(f.a / f.b)),
        ("a**2", "a ** 2", lambda f: f.a**2),
        ("-a^2 + b", "-a ** 2 + b", lambda f: f.b - f.a**2),
        ("a / b", "a / b", lambda f: f.a / f.b),
        ("a * b", "a * b", lambda f: f.a * f.b),
        ("(a + b)", "a + b", lambda f: f.a + f.b),
        ("a + 1e-1", "a + 0.1", lambda f: f.a + 0.1),
        ("a.b - class", "`a.b` - `class`", lambda f: f["a.b"] - f["class"]),
        ("(a)", "a", lambda f: f.a),
    ],
)
def test_the_left_side_is_arithmetic(left, name, expected):
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (50, 5)), columns=["a", "b", "a.b", "class", "x"])
    model = fitted(frame, None, formula=f"{left} ~ x", ridge=0)
    assert model.settings.target_names == [name]
    close(model.mean, np.polyfit(frame.x, expected(frame), 1)[::-1])


def test_a_plain_sum_on_the_left_is_several_targets():
    assert parse("log(y) + z + `a b` ~ x")[0] == (("log(y)", False), ("z", True), ("a b", True))


def test_backticks_hold_keywords_and_names_that_differ_only_in_punctuation():
    names = ["yield", "a b 2", "a b", "a-b", "a_b"]
    f = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (50, 5)), columns=names).assign(**{"class": [1, 2] * 25})
    f["y"] = np.log(f["yield"]) + 2 * f["a b 2"] / f["a b"] + 3 * (f["a-b"] - f["a b"] * f.a_b) + 4 * f["class"]
    terms = ["log(`yield`)", "I(`a b 2` / `a b`)", "I(`a-b` - `a b` * a_b)"]
    model = fitted(f, None, formula=f"y ~ 0 + {' + '.join(terms)} + C(`class`)", ridge=0)
    assert model.names == [*terms, "class=1", "class=2"]
    close(model.mean, [1, 2, 3, 4, 8])


FACTORS = [
    "a",
    "b",
    "c",
    "d.e",
    "`f g`",
    "`a`",
    "log( a+1 )",
    "C(b%2)",
    "I(`f g`**2)",
    "{a*1e3}",
    'Q("h")',
    "np.abs(c)",
]
TERMS = st.recursive(
    st.sampled_from(FACTORS),
    lambda inner: st.one_of(
        st.tuples(inner, st.sampled_from(["+", " + ", "-", "*", ":", "/", " %in% "]), inner).map("".join),
        st.tuples(inner, st.sampled_from(["", "**2", "^3"])).map(lambda parts: "({}){}".format(*parts)),
    ),
    max_leaves=7,
)


@settings(max_examples=120, derandomize=True, deadline=None)
@given(st.sampled_from(["", "0 + ", "-1 + ", "1 + ", "-"]), TERMS, st.sampled_from(["", " - 1", "+0", "+ 1", " - 0"]))
def test_terms_are_those_of_formulaic(before, terms, after):
    text = f"y ~ {before}{terms}{after}"
    try:
        oracle = Formula(text, _ordering="none").rhs
    except TypeError:  # it cannot nest within terms that cancel
        return
    expected = [tuple((f.expr, f.eval_method.value == "lookup") for f in term.factors) for term in oracle]
    intercept = (("1", False),)
    assert parse(text)[1:3] == (tuple(term for term in expected if term != intercept), intercept in expected)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(*[st.lists(st.sampled_from([*"ab01 +-*/:^()`{}'|.,", "log(", "C(", "**"]), max_size=8).map("".join)] * 2)
def test_any_text_parses_or_is_refused_with_a_message(left, right):
    for text in f"{left} ~ x", f"y ~ {right}":
        try:
            assert parse(text)[0]
        except UsageError as error:
            assert str(error).startswith("The formula")


@pytest.mark.parametrize(("first", "second"), [("y ~ x", "y ~ x - 1"), ("y ~ x - 1", "y ~ x")])
def test_a_checkpoint_refuses_a_formula_with_another_intercept(first, second, tmp_path):
    rows, path = {"x": [1.0, 2.0, 4.0], "y": [1.0, 3.0, 2.0]}, tmp_path / "m.blr"
    streamblr.fit(rows, checkpoint=path, formula=first)
    with pytest.raises(streamblr.UsageError, match="formula"):
        streamblr.fit(rows, checkpoint=path, formula=second)
    assert streamblr.fit(rows, checkpoint=path, formula=first.replace(" ", "")).n_rows == 6
