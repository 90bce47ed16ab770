"""The library's messages name Python arguments. Here they become the flags and commands that the user types."""

import re

_ARGUMENT = re.compile(r"`([a-z_]+)=([^`]*)`")
_CALL = re.compile(r"`(fit|tune|merge|remove|show)\(\)`")
_WORD = re.compile(r"^'([a-z]+)'$")  # needs no quotes in a shell


def _flag(match: re.Match[str]) -> str:
    name, value = match[1].replace("_", "-"), match[2]
    if value in ("", "True"):
        return f"--{name}"
    return f"--no-{name}" if value == "False" else f"--{name} " + _WORD.sub(r"\1", value)


def as_flags(message: str) -> str:
    """`restart=True` becomes --restart, `decimal=','` becomes --decimal ',' and `tune()` becomes `streamblr tune`."""
    return _CALL.sub(r"`streamblr \1`", _ARGUMENT.sub(_flag, message))
