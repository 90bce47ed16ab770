"""The columns that a model takes: as JSON Schema, in an example, and picked out of a row.

The schema is public, so it holds the columns' names and kinds, and never a level or a value that a row has had.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from streamblr.design.columns import Column, Kind, find_column
from streamblr.design.events import design_for, has_column, passes
from streamblr.errors import StreamblrError
from streamblr.model import Model
from streamblr.server.bodies import Rows

_SCHEMAS: dict[Kind, dict[str, Any]] = {
    Kind.NUMBER: {"type": "number"},
    Kind.TIME: {"type": "string", "format": "date-time"},
    Kind.DURATION: {"type": "number", "description": "A duration, in seconds."},
    Kind.CATEGORY: {"type": "string", "description": "A level or a group. An integer or a boolean will do too."},
}
_EXAMPLES = {Kind.NUMBER: 1.5, Kind.TIME: "2025-01-31T12:00:00Z", Kind.DURATION: 90, Kind.CATEGORY: "example"}


def _columns(model: Model, *, learning: bool) -> dict[str, Column]:
    """Before the first row their kinds are guesses, and a model of every other column knows none of them."""
    design = model.design
    if design is None and model.settings.terms is not None:
        with suppress(StreamblrError):
            design = design_for(model.settings, [])
    return {} if design is None else design.columns if learning else design.inputs


def _schema(column: Column) -> dict[str, Any]:
    if column.width:
        return {"type": "array", "items": _SCHEMAS[column.kind], "minItems": column.width, "maxItems": column.width}
    return _SCHEMAS[column.kind]


def example_row(model: Model, *, learning: bool) -> dict[str, Any]:
    return {
        name: [_EXAMPLES[column.kind]] * column.width if column.width else _EXAMPLES[column.kind]
        for name, column in _columns(model, learning=learning).items()
    }


def row_schema(model: Model, *, learning: bool) -> dict[str, Any]:
    """Of a row to learn from, or else of one to predict at."""
    columns, is_settled = _columns(model, learning=learning), model.design is not None
    properties = {name: _schema(column) if is_settled else {} for name, column in columns.items()}
    # A row that a filter leaves out needs only the columns that decide that.
    required = [] if learning and model.settings.where else list(columns)
    return {"type": "object", "properties": properties, "required": required}


def used(model: Model, rows: Rows) -> Rows:
    """The rows without the columns that the model ignores, which have no business on the disk.

    Of a row that fails the filter, that is all but the filter's own columns. The filter may not need all of those.
    """
    if (design := model.design) is None:
        return rows

    def loosely(row: dict[str, Any], name: str) -> Any:
        return list(row.values())[find_column(name, list(row), "The row")]

    def needed(row: dict[str, Any]) -> Iterable[str]:
        if (where := design.filter) is None:
            return design.columns
        return [name for name in (design if passes(where, row) else where).columns if has_column(row, name)]

    return [{name: row[name] if name in row else loosely(row, name) for name in needed(row)} for row in rows]


def warmed(model: Model) -> Model:
    """The model, once it has done the solving that its first prediction would otherwise wait for."""
    with suppress(StreamblrError):
        model.predict_rows([example_row(model, learning=False)], warn=False)
    return model
