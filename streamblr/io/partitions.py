"""Columns that are written in the names of folders, as in sales/year=2024/part-0.parquet."""

import os
from urllib.parse import unquote

# Each folder's key and value, outermost first. None is Hive's mark for a missing value.
Partition = tuple[tuple[str, str | None], ...]


def partition_of(path: str) -> Partition:
    """The key=value folders right above a file, which do not depend on how the file was named.

    Ledgers store this to tell equal files apart, so the same path must give the same answer in every version.
    """
    pairs = []
    for folder in reversed(path.replace(os.sep, "/").split("/")[:-1]):
        key, equals, value = folder.partition("=")
        if not (key and equals):
            break
        pairs.append((unquote(key), None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)))
    return tuple(reversed(pairs))
