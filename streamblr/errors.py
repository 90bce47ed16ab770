"""Every error that a user can cause."""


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
