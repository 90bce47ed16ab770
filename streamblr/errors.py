"""Every error that a user can cause.

A message names an argument as `name=` or `name=value`, in backticks, and a method as `name()`. The command line
rewrites these as its flags and commands, so the library never needs to know their spelling.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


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


class UnknownArgumentError(UsageError, TypeError):
    """A keyword argument that does not exist."""


def names_unknown_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make a misspelt keyword a UsageError that offers the right spelling."""
    code = function.__code__
    known = [name for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if name != "self"]

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> R:
        if unknown := [name for name in keywords if name not in known]:
            from difflib import get_close_matches

            close = get_close_matches(unknown[0], known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The arguments are {', '.join(known)}."
            raise UnknownArgumentError(f"There is no argument {unknown[0]!r}. {hint}")
        return function(*arguments, **keywords)

    return checked
