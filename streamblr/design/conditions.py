"""The text of `where=` as tests joined by `and` and `or`, in SQL's three-valued logic.

A test on a missing value is undecided. With false < undecided < true, `and` is the minimum and `or` the maximum.
Each `not` is moved down into the tests, so that an upper bound on every test bounds the whole condition.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np

from streamblr.design.comparisons import Comparison, Literal, Values
from streamblr.design.expressions import DEEPEST, Expression, Refusal, column_named, links, syntax_tree
from streamblr.design.near_misses import UNQUOTED_DATE, outside_quotes, right_spelling
from streamblr.errors import UsageError

FALSE, UNDECIDED, TRUE = range(3)
LONGEST_CONDITION = 100_000
_EXAMPLE = """A filter looks like 'price > 0 and country == "NO"'."""


def _in_standard_spelling(node: ast.AST) -> Hashable:
    """The same for `x` and x, 1 and 1.0, or np.log and log."""
    if (column := column_named(node)) is not None:
        return column
    match node:
        case ast.Constant(value=str(constant) | int(constant) | float(constant)):
            return ast.Constant, Literal.of(constant).level
        case ast.Attribute(attr=name):
            return name
    return type(node), *map(_in_standard_spelling, ast.iter_child_nodes(node))


class Test:
    """An expression that must not be zero or, if it `tests_absence`, a column that must be missing."""

    def __init__(self, node: ast.expr, negated: bool, refusal: Refusal) -> None:
        self.negated, self.tests_absence = negated, False
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(value=None)]):
                if column_named(left) is None:
                    raise refusal("only a column can be None")
                node, self.tests_absence = left, True
                self.negated ^= isinstance(operator, ast.IsNot)
        self.expression = expression = Expression(node, refusal)
        self.inputs = list(dict.fromkeys(expression.inputs))
        self.wall_clocks = set(expression.wall_clocks)
        if not self.inputs and not (isinstance(node, ast.Constant) and isinstance(node.value, bool)):
            raise refusal(f"{ast.unparse(node)!r:.60} uses no column")
        # The same test, `not` included, where that is a column against constants.
        self.comparison: Comparison | None = None
        has_column = isinstance(node, ast.Compare) and any(map(column_named, [node.left, *node.comparators]))
        if has_column and len(expression.inputs) == len(expression.comparisons) == 1:
            self.comparison = expression.comparisons[0].opposite() if negated else expression.comparisons[0]
        if own := self.comparison:
            self.meaning: Hashable = own.column, own.relation, own.levels
        else:
            self.meaning = _in_standard_spelling(node), self.negated, self.tests_absence

    def holds(self, values: Values) -> Any:
        """For rows that have all of its inputs."""
        if self.tests_absence:
            return self.negated
        if self.comparison:
            return self.comparison.holds(values)
        with np.errstate(all="ignore"):
            return (self.expression.evaluate(values) != 0) ^ self.negated

    @property
    def if_missing(self) -> int:
        """Its truth for a row that lacks an input."""
        if self.tests_absence:
            return FALSE if self.negated else TRUE
        return UNDECIDED


class _Junction(NamedTuple):
    needs_all: bool
    parts: list[_Junction | Test]

    @property
    def meaning(self) -> Hashable:
        meanings = frozenset(part.meaning for part in self.parts)
        return (self.needs_all, meanings) if len(meanings) > 1 else self.parts[0].meaning

    def tests(self) -> Iterator[Test]:
        for part in self.parts:
            yield from [part] if isinstance(part, Test) else part.tests()

    def truth(self, of_test: Callable[[Test], Any]) -> Any:
        truths = [of_test(part) if isinstance(part, Test) else part.truth(of_test) for part in self.parts]
        if all(type(truth) is int for truth in truths):
            return min(truths) if self.needs_all else max(truths)
        return reduce(np.minimum if self.needs_all else np.maximum, truths)


class Condition:
    """Two conditions have the same `meaning` if they differ only in spelling and in the order of their parts."""

    def __init__(self, text: str) -> None:
        self.text = text
        if re.search(UNQUOTED_DATE, outside_quotes(text)):
            raise self.refusal("a date without quotes would be a subtraction")
        self._root = self._joined(True, [syntax_tree(text, self.refusal)], False, 0)
        self.meaning = self._root.meaning
        self.tests = list(self._root.tests())
        self.inputs = list(dict.fromkeys(name for test in self.tests for name in test.inputs))

    def __reduce__(self) -> tuple[Any, ...]:
        return condition_of, (self.text,)

    def refusal(self, reason: str) -> UsageError:
        return UsageError(f"`where=` cannot use {self.text!r:.200}: {reason}.{right_spelling(self.text)}")

    def truth(self, of_test: Callable[[Test], Any]) -> Any:
        """FALSE, UNDECIDED or TRUE, or an array of them, from the same for each test."""
        return self._root.truth(of_test)

    def _joined(self, needs_all: bool, nodes: list[ast.expr], negated: bool, depth: int) -> _Junction:
        parts: list[_Junction | Test] = []
        for node in nodes:
            part = self._part(node, negated, depth + 1)
            parts += part.parts if isinstance(part, _Junction) and part.needs_all == needs_all else [part]
        return _Junction(needs_all, parts)

    def _part(self, node: ast.expr, negated: bool, depth: int) -> _Junction | Test:
        if depth > DEEPEST:
            raise self.refusal(f"it nests more than {DEEPEST} deep")
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self._part(operand, not negated, depth + 1)
            case ast.BoolOp(connective, operands):
                return self._joined(isinstance(connective, ast.And) != negated, operands, negated, depth)
            case ast.Compare(ops=[_, _, *_]):
                return self._joined(not negated, [*links(node)], negated, depth)
        return Test(node, negated, self.refusal)


_parsed = lru_cache(maxsize=16)(Condition)


def condition_of(text: object) -> Condition:
    if not isinstance(text, str) or not text.strip() or len(text) > LONGEST_CONDITION:
        raise UsageError(f"`where=` takes a condition, as text of at most {LONGEST_CONDITION:,} characters. {_EXAMPLE}")
    return _parsed(text)


def same_meaning(first: str | None, second: str | None) -> bool:
    if first is None or second is None:
        return first is second
    return condition_of(first).meaning == condition_of(second).meaning
