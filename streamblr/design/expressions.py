"""The row-wise arithmetic that a formula may hold. Text is parsed into a fixed set of operations, never run."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from streamblr.errors import UsageError

# Values by column name, and under (name, WALL) the same times as a local clock shows them.
Values = Mapping[Any, Any]
WALL = "wall"
_Evaluate = Callable[[Values], Any]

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
_DEEPEST = 100


class Factor:
    """A column, or an expression over columns. `C(...)` or `fixed(...)` around either makes it categorical."""

    def __init__(self, text: str, is_column: bool = True) -> None:
        self.source = text, is_column
        self.name = text
        self.column: str | None = text  # None for an expression
        self.categorical = False
        self.fixed = False  # whether its levels are not to be pooled
        self.inputs = [text] if is_column else []
        self.clocks: list[str] = []  # the inputs whose hour, weekday or month is taken
        self.evaluate: _Evaluate = lambda values: values[text]
        if not is_column:
            self._compile(text)

    def __reduce__(self) -> tuple[Any, ...]:
        return Factor, self.source

    def _compile(self, text: str) -> None:
        code = re.sub(r"`([^`]*)`", lambda match: f"Q({match[1]!r})", text)
        try:
            node = ast.parse(code.strip(), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("it is not valid arithmetic") from None
        if isinstance(node, ast.Call) and (wrapper := self._called(node)) in ("C", "fixed"):
            if len(node.args) != 1 or node.keywords:
                raise self._refusal(f"{wrapper}() takes one argument, since every level gets a coefficient")
            node, self.name = node.args[0], text.strip().partition("(")[2][:-1]
            self.categorical, self.fixed = True, wrapper == "fixed"
        self.column = self._named(node)
        self.name = self.column or self.name
        self.evaluate = self._build(node, 0)
        if not self.inputs:
            raise self._refusal("it uses no column")

    def _refusal(self, reason: str) -> UsageError:
        return UsageError(f"The formula cannot use {self.source[0]!r:.80}: {reason}.")

    @staticmethod
    def _called(node: ast.Call) -> str:
        match node.func:
            case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="np"), attr=name):
                return name
        return ""

    @staticmethod
    def _named(node: ast.expr) -> str | None:
        match node:
            case ast.Name(id=name) | ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=str(name))]):
                return name
        return None

    def _build(self, node: ast.expr, depth: int) -> _Evaluate:
        if depth > _DEEPEST:
            raise self._refusal(f"it nests more than {_DEEPEST} deep")
        if (column := self._named(node)) is not None:
            self.inputs.append(column)
            return lambda values: values[column]
        match node:
            case ast.Constant(value=int(number) | float(number)) if abs(number) < 1e300:
                return lambda _: float(number)
            case ast.Attribute(value=ast.Name(id="np"), attr="pi"):
                return lambda _: np.pi
            case ast.UnaryOp(op=operator, operand=operand):
                function, operands = _OPERATORS.get(type(operator)), [operand]
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                function, operands = _OPERATORS.get(type(operator)), [left, right]
            case ast.Call() if (name := self._called(node)) in _NEED_ALL_ROWS:
                raise self._refusal(
                    f"{name}() needs a pass over all the data, and each row is seen once. Write the term "
                    f"out with fixed numbers, as in I((x - 10) / 2) or I(x**2)"
                )
            case ast.Call(args=[argument], keywords=[]) if (name := self._called(node)) in _CALENDAR:
                if (clock := self._named(argument)) is None:
                    raise self._refusal(f"{name}() takes a timestamp column")
                self.inputs.append(clock)
                self.clocks.append(clock)
                return lambda values: _CALENDAR[name](values[clock, WALL])
            case ast.Call(args=operands, keywords=[]):
                function = _FUNCTIONS.get(self._called(node))
            case _:
                function, operands = None, []
        if function is None or function.nin != len(operands):
            known = ", ".join(sorted([*_FUNCTIONS, *_CALENDAR, "C", "fixed"]))
            raise self._refusal(f"terms hold only columns, numbers, arithmetic, comparisons and {known}")
        parts = [self._build(operand, depth + 1) for operand in operands]
        if isinstance(node, ast.Compare):
            return lambda values: function(*(part(values) for part in parts)) * 1.0
        return lambda values: function(*[part(values) for part in parts])
