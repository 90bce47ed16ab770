"""Pieces of HTML. Every function escapes the text that it is given, and takes markup only as `parts`."""

import html
import io
import re
import warnings
from collections.abc import Iterable, Sequence

import matplotlib
from matplotlib.figure import Figure

from streamblr.design.labels import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #252c35; background: #fff; max-width: 1120px; margin: 0 auto;
  padding: 20px 24px 60px; overflow-wrap: anywhere }
h1 { font-size: 26px; margin: 0 0 10px }
h2 { font-size: 19px; margin: 26px 0 6px; padding-top: 14px; border-top: 1px solid #dde1e6 }
h3 { font-size: 16px; margin: 18px 0 4px }
p, figcaption { color: #56606c; margin: 4px 0 10px }
figcaption { font-size: 13px; padding: 0 8px }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 1px 18px; margin: 0; padding: 12px 16px;
  background: #f4f6f8; border-radius: 8px }
dt { color: #56606c } dd { margin: 0 }
.columns { columns: 440px; column-gap: 28px } .columns > * { break-inside: avoid }
.row { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 14px }
figure { margin: 0 0 8px; max-width: 620px } svg { display: block; width: 100%; height: auto }
.table { max-height: 520px; overflow: auto; margin: 8px 0 14px }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 3px 12px; text-align: right; white-space: nowrap; border-bottom: 1px solid #e6e9ed }
th { position: sticky; top: 0; background: #f4f6f8 }
.name { text-align: left; white-space: normal; min-width: 6em; unicode-bidi: isolate }
summary { cursor: pointer; color: #1f66ad; padding: 3px 0 }
@media print { .table { max-height: none } }
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def tag(name: str, text: str) -> str:
    return f"<{name}>{_text(text)}</{name}>"


def box(style: str, parts: Iterable[str]) -> str:
    return f'<div class="{style}">{"".join(parts)}</div>'


def folded(summary: str, parts: Iterable[str], *, shown: bool = False) -> str:
    return f"<details{' open' * shown}>{tag('summary', summary)}{''.join(parts)}</details>"


def facts(pairs: Iterable[tuple[str, str]]) -> str:
    return f"<dl>{''.join(tag('dt', name) + tag('dd', text) for name, text in pairs)}</dl>"


def table(header: Sequence[str], rows: Iterable[Sequence[str]], names: int = 1) -> str:
    """The first `names` columns are text, and the others numbers."""

    def line(cell: str, texts: Sequence[str]) -> str:
        cells = (f"<{cell}{' class=name' * (i < names)}>{_text(text)}</{cell}>" for i, text in enumerate(texts))
        return f"<tr>{''.join(cells)}</tr>\n"

    return box("table", ["<table>", line("th", header), *(line("td", row) for row in rows), "</table>"])


def figure(drawing: Figure, caption: str = "") -> str:
    """Inline SVG whose text stays text, so the browser finds fonts for it and the reader can search it."""
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "streamblr"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawing.savefig(svg, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # Every figure numbers its groups from 1, and the page needs neither those names nor the namespaces.
    inline = re.sub(r'(?<=<g) id="[^"]*"', "", svg.getvalue().partition("<svg")[2])
    opening, _, rest = inline.partition(">")
    opening = re.sub(r' xmlns[:\w]*="[^"]*"', "", opening)
    return f"<figure><svg{opening}>{rest}{tag('figcaption', caption) * bool(caption)}</figure>"


def document(title: str, parts: Iterable[str]) -> str:
    head = (
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">{tag("title", title)}'
        f'<link rel="icon" href="data:,"><style>{_STYLE}</style>'
    )
    body = "\n".join([tag("h1", title), *parts])
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'
