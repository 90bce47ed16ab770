"""A condition on rows, with the kinds of its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from streamblr.design.columns import Column, Kind
from streamblr.design.conditions import Condition, Test
from streamblr.design.expressions import Expression
from streamblr.design.near_misses import if_meant_as_value
from streamblr.errors import DataError

Describe = Callable[[list[str]], dict[str, Column | None]]


def require_words(expressions: Iterable[Expression], describe: Describe) -> None:
    """In `country == NO`, the likely fault is the lack of quotes, and not of a column."""
    for word in (word for expression in expressions for word in expression.words):
        try:
            describe([word])
        except DataError as error:
            raise DataError(f"{error} {if_meant_as_value(word)}") from None


def kind_by_text(name: str, expressions: Sequence[Expression]) -> Kind | None:
    """What the text that a column is compared with suggests it to be."""
    kinds = {kind for one in expressions for c in one.comparisons if c.column == name for kind in c.text_kinds}
    if kinds in ({Kind.TIME}, {Kind.DURATION}):
        return kinds.pop()
    return Kind.CATEGORY if kinds else None


def compared_column(name: str, described: Column | None, expressions: Sequence[Expression]) -> Column:
    """The kind of a column that has no other role. Digits that are compared with text are codes."""
    if any(name in expression.clocks for expression in expressions):
        return described if described and described.kind is Kind.TIME else Column(Kind.TIME)
    if described is None or described == Column(Kind.NUMBER):
        return Column(kind_by_text(name, expressions) or Kind.NUMBER)
    return described


def misfit(test: Test, columns: Mapping[str, Column]) -> str | None:
    """Why a test makes no sense for columns of these kinds, if it does not."""
    if vectors := [name for name in test.inputs if columns[name].width]:
        return f"{vectors[0]!r} holds vectors"
    if untimed := [name for name in test.expression.clocks if columns[name].kind not in (Kind.TIME, Kind.CATEGORY)]:
        return f"{untimed[0]!r} is not a time"
    reasons = (one.misfit(columns[one.column], times_are_numbers=False) for one in test.expression.comparisons)
    return next(filter(None, reasons), None)


class Filter:
    """A column that the model uses keeps its kind, so a filter never changes what a term means."""

    def __init__(
        self, condition: Condition, columns: Mapping[str, Column], missing_values: tuple[str, ...] | None
    ) -> None:
        self.condition, self.missing_values = condition, missing_values
        self.columns = {name: columns[name] for name in condition.inputs}
        self.clocks = {name for test in condition.tests for name in test.wall_clocks}
        for test in condition.tests:
            if reason := misfit(test, self.columns):
                raise condition.refusal(reason)


def filter_columns(condition: Condition, known: Mapping[str, Column], describe: Describe) -> dict[str, Column]:
    """The kinds of the condition's columns that are not `known`."""
    expressions = [test.expression for test in condition.tests]
    require_words(expressions, describe)
    described = describe([name for name in condition.inputs if name not in known])
    measured = {name for test in condition.tests if not test.tests_absence for name in test.inputs}
    for name in described.keys() - measured:
        described[name] = described[name] or Column(Kind.CATEGORY)  # which takes whatever values come later
    return {name: compared_column(name, column, expressions) for name, column in described.items()}


def no_row_passes(where: str, rows: int, missing: Mapping[str, int], files: int) -> DataError:
    counts = [f"{rows:,} rows fail it"] if rows else []
    counts += [f"{count:,} rows lack {name!r}" for name, count in missing.items()]
    counts += [f"{files:,} files lie in folders that cannot match it"] if files else []
    return DataError(f"`where=` {where!r:.200} leaves no row: {'; '.join(counts)}. Check its values and their case.")
