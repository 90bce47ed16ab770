"""The last line of a text file that may still be growing."""

from enum import StrEnum


class Tail(StrEnum):
    """What became of a text file's last line, if no line end followed it."""

    NONE = "none"
    CUT = "cut"  # half a row, so not read
    WAITING = "waiting"  # a whole row so far, but the file is being written
    COUNTED = "counted"
