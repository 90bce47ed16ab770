"""Rotating a log leaves it empty, and the next rotation may keep and compress that. Neither is a damaged table."""

import os
from bisect import bisect_left
from collections.abc import Container

from streamblr.io.compression import codec_of, unpacked
from streamblr.io.files import File
from streamblr.io.suffixes import ROTATED, TEXT
from streamblr.io.unreadable import reading

# Compressing nothing gives at most this many, with the file's name that gzip stores.
_MOST_BYTES_IF_EMPTY = 300


def _is_empty(file: File) -> bool:
    if not file.size or file.path.endswith((".csv", ".tsv", "json", "jsonl")):
        return not file.size
    with reading(file.path):
        return not unpacked(file, codec_of(file)).read(1)


def _stem(path: str) -> str:
    """The path up to its name's first dot."""
    return path[: len(path) - len(os.path.basename(path))] + os.path.basename(path).partition(".")[0]


def without_empty_logs(files: list[File], known: Container[str]) -> list[File]:
    """A text file is a log if it has been counted, or if another's name starts as its own does."""
    small = [file.path for file in files if file.size <= _MOST_BYTES_IF_EMPTY and TEXT.search(file.path)]
    paths = sorted(file.path for file in files) if small else []

    def has_sibling(path: str) -> bool:
        first = bisect_left(paths, stem := _stem(path))
        return first + 1 < len(paths) and paths[first + 1].startswith(stem)

    logs = {path for path in small if path in known or ROTATED.search(path) or has_sibling(path)}
    return [file for file in files if file.path not in logs or not _is_empty(file)]
