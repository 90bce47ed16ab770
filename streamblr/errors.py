"""Every error that a user can cause.

A message names an argument as `name=` or `name=value`, in backticks, and a method as `name()`. The command line
rewrites these as its flags and commands, so the library never needs to know their spelling.
"""


class StreamblrError(Exception):
    """Base class. The message names the cause and the way out."""


class UsageError(StreamblrError, ValueError):
    """Arguments that are invalid, or contradict each other or the checkpoint."""


class DataError(StreamblrError, ValueError):
    """Input that cannot be used. The state is as it was."""


class UndeterminedError(DataError):
    """The rows so far and the prior do not determine what was asked for. More rows may."""


class CheckpointError(StreamblrError):
    """A checkpoint cannot be read, written or locked."""
