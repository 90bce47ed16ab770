"""Names from the data as text in a figure: never as mathtext or TeX, and in a font that has their letters."""

from contextlib import suppress
from functools import cache
from typing import Any
from unicodedata import east_asian_width

from matplotlib import font_manager

from streamblr.design.labels import printable

_BUNDLED = "DejaVu Sans"


def width(text: str) -> float:
    """Roughly, in lower-case letters. The reader's fonts are unknown, so it cannot be measured."""
    return sum(1.6 if east_asian_width(c) in "WF" or c in "MWmw@%" else 1.1 if c.isupper() else 1.0 for c in text)


def shortened(text: str, most: int) -> str:
    """The middle goes, since levels of a column share their start and differ at the end."""
    text = printable(text)
    if width(text) <= most:
        return text
    half = max(int((most - 1) * len(text) / width(text) / 2), 1)
    return f"{text[:half]}…{text[-half:]}"


@cache
def _family_with(letter: str) -> str:
    bundled = font_manager.FontProperties(family=[_BUNDLED])
    installed = sorted((font.name, font.fname) for font in font_manager.fontManager.ttflist)
    for name, path in [(_BUNDLED, font_manager.findfont(bundled)), *installed]:
        with suppress(OSError, RuntimeError):  # a font that has gone, or that holds only bitmaps
            # The last-resort font claims every letter, and draws a box.
            if not name.startswith("Last") and font_manager.get_font(path).get_char_index(ord(letter)):
                return name
    return _BUNDLED


def literal(*texts: str) -> dict[str, Any]:
    """The properties for drawing these texts as they are."""
    others = {_family_with(letter) for letter in set("".join(texts)) if not letter.isascii()} - {_BUNDLED}
    return {"parse_math": False, "usetex": False, "fontfamily": [_BUNDLED, *sorted(others), "sans-serif"]}
