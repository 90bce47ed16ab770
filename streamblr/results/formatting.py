"""Numbers and tables as text or JSON."""

import html
import math
from typing import Any

import numpy as np

from streamblr.design.labels import printable
from streamblr.linalg.arrays import Array


def jsonable(values: Array) -> Any:
    """Lists for JSON, which has no infinity or NaN."""
    finite = np.isfinite(values)
    return values.tolist() if finite.all() else np.where(finite, values, None).tolist()  # type: ignore[call-overload]


def number(value: float | None) -> str:
    return "" if value is None or math.isnan(value) else f"{value:.6g}"


def html_table(cells: list[list[str]]) -> str:
    """The first row is the header."""

    def row(tag: str, texts: list[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(text)}</{tag}>' for text in texts)}</tr>"

    body = "".join(row("td", texts) for texts in cells[1:])
    return f"<table><thead>{row('th', cells[0])}</thead><tbody>{body}</tbody></table>"


def aligned(rows: list[list[str]], left: int = 1) -> str:
    """Text in columns, of which the first `left` are names and the others numbers."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(c.ljust(w) if i < left else c.rjust(w) for i, (c, w) in enumerate(zip(row, widths, strict=True)))
        for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
