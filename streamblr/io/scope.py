"""Which paths some named folders, globs and files stand for, whether or not anything is there now."""

import fnmatch
import glob
import os
from collections import defaultdict
from collections.abc import Sequence


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name)


def parts_of(path: str) -> list[str]:
    """Of a path or a URI."""
    return path.replace(os.sep, "/").rstrip("/").split("/")


def split_glob(pattern: str) -> tuple[str, tuple[str, ...]]:
    """The folder before the first wildcard, and the parts from there on."""
    parts = parts_of(pattern)
    fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    return pattern[: len("/".join(parts[:fixed]))] or pattern[0], tuple(parts[fixed:])


def is_selected(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether nothing on a relative path is hidden, and it or a folder above it matches the glob."""
    return not any(map(is_hidden, parts)) and _matches(parts, pattern)


def _matches(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


class Scope:
    """Holds absolute paths and URIs."""

    def __init__(self) -> None:
        self._patterns: dict[tuple[str, ...], set[tuple[str, ...]]] = defaultdict(set)

    def add(self, root: str, pattern: tuple[str, ...] = ()) -> None:
        """A file, a folder, or what matches a glob's `pattern` in a folder."""
        self._patterns[tuple(parts_of(root))].add(pattern)

    def __contains__(self, path: str) -> bool:
        parts = tuple(parts_of(path))
        return any(
            is_selected(parts[depth:], pattern)
            for depth in range(len(parts), 0, -1)
            for pattern in self._patterns.get(parts[:depth], ())
        )
