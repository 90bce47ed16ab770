"""The row-wise expressions of formulas and filters. Text is parsed into a fixed set of operations, never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from streamblr.design.columns import Kind
from streamblr.design.comparisons import ORDERS, TEXT, WALL, Comparison, Literal, Values
from streamblr.design.near_misses import QUOTED_OR_OPEN, right_spelling
from streamblr.errors import UsageError

_Evaluate = Callable[[Values], Any]
# Makes the error for a reason that an expression cannot be used.
Refusal = Callable[[str], UsageError]

_FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name)
    for name in "abs ceil cos exp floor log log10 log1p log2 maximum minimum sin sqrt tanh".split()  # noqa: SIM905
} | {"I": np.positive}
_OPERATORS: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
    ast.Not: np.logical_not,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_CALENDAR: dict[str, Callable[[Any], Any]] = {
    "hour": lambda seconds: seconds // 3600 % 24,
    "weekday": lambda seconds: (seconds // 86400 + 3) % 7,
    "month": lambda seconds: (
        np.asarray(seconds // 86400).astype(int).astype("M8[D]").astype("M8[M]").astype(int) % 12 + 1.0
    ),
}
_NEED_ALL_ROWS = {"bs", "cc", "center", "cr", "cs", "lag", "max", "mean", "median", "min", "poly", "scale"}
_NEED_ALL_ROWS |= {"standardize", "std", "sum", "te"}
_RELATIONS = {ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "in", ast.NotEq: "not in"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
DEEPEST = 100


def syntax_tree(text: str, refusal: Refusal) -> ast.expr:
    """A name in backticks becomes Q('name'), and ^ a power."""

    def for_python(match: re.Match[str]) -> str:
        if match[0].startswith("`"):
            return f" Q({match[0][1:-1]!r})"
        return "**" if match[0] == "^" else " " if match[0].isspace() else match[0]

    try:
        return ast.parse(re.sub(rf"{QUOTED_OR_OPEN}|\^|\s", for_python, text).strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refusal("it is not a valid expression") from None


def column_named(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name) | ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
            return name
    return None


def links(chain: ast.Compare) -> list[ast.Compare]:
    """a < b < c as a < b and b < c."""
    pairs = pairwise([chain.left, *chain.comparators])
    return [ast.Compare(left, [operator], [right]) for operator, (left, right) in zip(chain.ops, pairs, strict=True)]


def _called(node: ast.Call) -> str:
    match node.func:
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np"), attr=name):
            return name
    return ""


def _constant(node: ast.expr) -> str | float | None:
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e300:
            return number
        case ast.UnaryOp(ast.USub(), ast.Constant(value=int(number) | float(number))) if abs(number) < 1e300:
            return -number
    return None


class Expression:
    """`evaluate` gives a number for each row. A comparison gives 1 or 0."""

    def __init__(self, node: ast.expr, refusal: Refusal) -> None:
        self._refusal = refusal
        self.inputs: list[str] = []
        self.clocks: list[str] = []  # the inputs whose hour, weekday or month is taken
        self.numbers: list[str] = []  # the inputs that are not only compared with text
        self.words: list[str] = []  # the inputs that may be text that has lost its quotes
        self.comparisons: list[Comparison] = []  # of a column with constants
        self.evaluate = self._build(node, 0)

    @property
    def wall_clocks(self) -> list[str]:
        """The inputs that, if they are times, are also needed as their local clocks show them."""
        return self.clocks + [one.column for one in self.comparisons if one.needs_wall_clock]

    def _build(self, node: ast.expr, depth: int) -> _Evaluate:
        if depth > DEEPEST:
            raise self._refusal(f"it nests more than {DEEPEST} deep")
        if (column := column_named(node)) is not None:
            self.inputs.append(column)
            self.numbers.append(column)
            return lambda values: values[column]
        if isinstance(constant := _constant(node), str):
            raise self._refusal('text can only be compared with a column, as in x == "a" or x in ("a", "b")')
        if constant is not None:
            return lambda _: float(constant)
        match node:
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return lambda _: np.pi
            case ast.Compare(left, [operator], [right]):
                return self._compare(left, operator, right, depth)
            case ast.Compare():
                return self._join(np.logical_and, [*links(node)], depth)
            case ast.BoolOp(connective, operands):
                return self._join(np.logical_and if isinstance(connective, ast.And) else np.logical_or, operands, depth)
            case ast.UnaryOp(op=operator, operand=operand):
                function, operands = _OPERATORS.get(type(operator)), [operand]
            case ast.BinOp(left, operator, right):
                function, operands = _OPERATORS.get(type(operator)), [left, right]
            case ast.Call() if (name := _called(node)) in _NEED_ALL_ROWS:
                raise self._refusal(
                    f"{name}() needs a pass over all the data, and each row is seen once. Write it "
                    f"out with fixed numbers, as in I((x - 10) / 2) or I(x**2)"
                )
            case ast.Call(args=[argument], keywords=[]) if (name := _called(node)) in _CALENDAR:
                if (clock := column_named(argument)) is None:
                    raise self._refusal(f"{name}() takes a timestamp column")
                for role in self.inputs, self.numbers, self.clocks:
                    role.append(clock)
                return lambda values: _CALENDAR[name](values[clock, WALL])
            case ast.Call(args=operands, keywords=[]):
                function = _FUNCTIONS.get(_called(node))
            case _:
                function, operands = None, []
        if function is None or function.nin != len(operands):
            known = ", ".join(sorted([*_FUNCTIONS, *_CALENDAR]))
            raise self._refusal(f"terms hold only columns, constants, arithmetic, comparisons, logic and {known}")
        parts = [self._build(operand, depth + 1) for operand in operands]
        if function is np.logical_not:
            return lambda values: function(parts[0](values)) * 1.0
        return lambda values: function(*[part(values) for part in parts])

    def _join(self, connective: np.ufunc, operands: list[ast.expr], depth: int) -> _Evaluate:
        parts = [self._build(operand, depth + 1) for operand in operands]
        return lambda values: reduce(connective, (part(values) for part in parts)) * 1.0

    def _compare(self, left: ast.expr, operator: ast.cmpop, right: ast.expr, depth: int) -> _Evaluate:
        if isinstance(operator, ast.In | ast.NotIn):
            return self._among(left, right, isinstance(operator, ast.In), depth)
        if (relation := _RELATIONS.get(type(operator))) is None:
            raise self._refusal("compare with == or !=. Only a filter has x is None, as a condition of its own")
        first, second = column_named(left), column_named(right)
        if first is not None and (constant := _constant(right)) is not None:
            return self._against(first, relation, [constant])
        if second is not None and (constant := _constant(left)) is not None:
            return self._against(second, _MIRRORED.get(relation, relation), [constant])
        function, sides = _OPERATORS[type(operator)], [self._build(side, depth + 1) for side in (left, right)]
        are_columns = first is not None and second is not None and relation not in ORDERS
        if are_columns and isinstance(right, ast.Name):
            self.words.append(right.id)

        def compare(values: Values) -> Any:
            if are_columns and (first, TEXT) in values and (second, TEXT) in values:
                return (values[first, TEXT].equals(values[second, TEXT]) ^ (relation == "not in")) * 1.0
            return function(sides[0](values), sides[1](values)) * 1.0

        return compare

    def _among(self, left: ast.expr, right: ast.expr, wanted: bool, depth: int) -> _Evaluate:
        items = right.elts if isinstance(right, ast.Tuple | ast.List | ast.Set) else [right]
        constants = [constant for item in items if (constant := _constant(item)) is not None]
        if not items or len(constants) < len(items):
            raise self._refusal('in takes a list of numbers or of text in quotes, as in x in ("a", "b")')
        if (column := column_named(left)) is not None:
            return self._against(column, "in" if wanted else "not in", constants)
        if any(isinstance(constant, str) for constant in constants):
            raise self._refusal("text can only be compared with a column")
        own, numbers = self._build(left, depth + 1), np.array(constants, float)
        return lambda values: np.isin(own(values), numbers, invert=not wanted) * 1.0

    def _against(self, column: str, relation: str, constants: list[str | float]) -> _Evaluate:
        try:
            comparison = Comparison(column, relation, map(Literal.of, constants))
        except ValueError as error:
            raise self._refusal(f"it {error}") from None
        if relation in ORDERS and comparison.literals[0].kind is Kind.CATEGORY:
            raise self._refusal(
                f'text such as {constants[0]!r:.60} has no order. Write a time as "2024-03-01 12:30" and a duration as '
                f'"1:30:00", or list the levels, as in x in ("a", "b")'
            )
        self.comparisons.append(comparison)
        self.inputs.append(column)
        if not any(isinstance(constant, str) for constant in constants):
            self.numbers.append(column)
        return lambda values: comparison.holds(values) * 1.0


class Factor(Expression):
    """A column, or an expression over columns. `C(...)` or `fixed(...)` around either makes it categorical."""

    def __init__(self, text: str, is_column: bool = True) -> None:
        self.source = text, is_column
        self.name = text
        self.categorical = False
        self.fixed = False  # whether its levels are not to be pooled
        node = ast.Name(text) if is_column else syntax_tree(text, self.refusal)
        if isinstance(node, ast.Call) and (wrapper := _called(node)) in ("C", "fixed"):
            if len(node.args) != 1 or node.keywords:
                raise self.refusal(f"{wrapper}() takes one argument, since every level gets a coefficient")
            node, self.name = node.args[0], text.strip().partition("(")[2][:-1]
            self.categorical, self.fixed = True, wrapper == "fixed"
        self.column = column_named(node)  # None for an expression
        self.name = self.column or self.name
        super().__init__(node, self.refusal)
        if not self.inputs:
            raise self.refusal("it uses no column")

    def __reduce__(self) -> tuple[Any, ...]:
        return Factor, self.source

    def refusal(self, reason: str) -> UsageError:
        text = self.source[0]
        return UsageError(f"The formula cannot use {text!r:.80}: {reason}.{right_spelling(text)}")
