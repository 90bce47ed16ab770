"""CSV, TSV and JSON Lines, cut into pieces that parse independently."""

from streamblr.tables.text.options import Position, TextOptions
from streamblr.tables.text.table import Piece, TextTable

__all__ = ["Piece", "Position", "TextOptions", "TextTable"]
