"""CSV, TSV and JSON Lines, cut into pieces that parse independently."""

from streamblr.io.text.options import Position, TextOptions
from streamblr.io.text.piece import Piece
from streamblr.io.text.table import TextTable

__all__ = ["Piece", "Position", "TextOptions", "TextTable"]
