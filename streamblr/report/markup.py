"""From Jinja2 templates and matplotlib figures to HTML. All text is escaped, and only a figure counts as markup."""

import io
import re
import warnings
from collections.abc import Mapping

import jinja2
import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure

from streamblr.design.labels import printable


def _shown(value: object) -> object:
    """Control characters in names are spelled out, since escaping leaves them invisible."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("streamblr.report"),
    autoescape=True,
    finalize=_shown,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters["thousands"] = "{:,}".format


def render(template: str, context: Mapping[str, object]) -> str:
    return _TEMPLATES.get_template(template).render(context)


def inline_svg(drawing: Figure) -> Markup:
    """Its text stays text, which matplotlib escapes, so the browser finds fonts for it and the reader can search it."""
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "streamblr"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawing.savefig(svg, format="svg", dpi=150, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # Every figure numbers its groups from 1, and the page needs neither those names nor the namespaces.
    inline = re.sub(r'(?<=<g) id="[^"]*"', "", svg.getvalue().partition("<svg")[2])
    opening, _, rest = inline.partition(">")
    opening = re.sub(r' xmlns[:\w]*="[^"]*"', "", opening)
    return Markup(f"<svg{opening}>{rest}")
