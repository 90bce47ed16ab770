"""Rotating a log leaves it empty, and the next rotation may keep and compress that. Neither is a damaged table."""

from streamblr.io.compression import codec_of, unpacked
from streamblr.io.files import File
from streamblr.io.suffixes import ROTATED
from streamblr.io.unreadable import reading

# Compressing nothing gives at most this many, with the file's name that gzip stores.
_MOST_BYTES_IF_EMPTY = 300


def _is_empty(file: File) -> bool:
    if not 0 < file.size <= _MOST_BYTES_IF_EMPTY:
        return not file.size
    with reading(file.path):
        return not unpacked(file, codec_of(file)).read(1)


def without_empty_logs(files: list[File]) -> list[File]:
    if all(file.size > _MOST_BYTES_IF_EMPTY for file in files):
        return files
    logs = set()
    for file in files:
        if match := ROTATED.search(file.path):
            logs |= {file.path, file.path[: match.end(1)]}
    return [file for file in files if file.path not in logs or not _is_empty(file)]
