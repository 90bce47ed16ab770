"""What a user's name for a file means: a path on this machine, or a URI in object storage."""

import os
import re
from urllib.parse import unquote_to_bytes

from streamblr.errors import UsageError

# Java, and so Spark, writes file:/data where others write file:///data.
_FILE_SCHEME = re.compile(r"file:(//(localhost(?=/))?|(?=/))", re.IGNORECASE)


def is_remote(name: str) -> bool:
    return "://" in name and re.match(r"(?!file:)[a-z][a-z0-9]+://", name) is not None


def without_file_scheme(name: str) -> str:
    """The path that a file:// URI stands for, with its escapes decoded. Any other name stays as it is."""
    if (scheme := _FILE_SCHEME.match(name)) is None:
        return name
    path = os.fsdecode(unquote_to_bytes(os.fsencode(name[scheme.end() :])))
    return path[1:] if os.path.splitdrive(path[1:])[0] else path  # /C:/data on Windows


def real_path(name: str) -> str:
    """The file on this machine that a path or a file:// URI leads to, through any links."""
    return os.path.realpath(os.path.expanduser(without_file_scheme(name)))


def split_uri(uri: str) -> tuple[str, str]:
    """The URI without its options, such as ?region=..., and those options. Neither holds a credential."""
    match = re.fullmatch(r"(.*?)(\?\w+=.*)?", uri, re.DOTALL)
    assert match is not None
    address, query = match[1], match[2] or ""
    if re.match(r"\w+://[^/@]*:.*@|s3://[^/]*@", address) or re.search(r"(?i)key|secret|token|sig|password", query):
        raise UsageError(
            "A URI cannot hold credentials, which would end up in checkpoints and messages. "
            "Put them in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return address.rstrip("/"), query
