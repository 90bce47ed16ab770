"""The last line of a text file that may still be growing."""

from enum import StrEnum


class Tail(StrEnum):
    """What became of a text file's last line, if no line end followed it."""

    NONE = "none"
    CUT = "cut"  # not a whole row, so not counted
    COUNTED = "counted"  # in a part of its own, which is taken back if the line becomes longer
