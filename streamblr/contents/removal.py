"""Taking out the counted files that a user names."""

from __future__ import annotations

import os
from collections.abc import Iterable

from streamblr.contents import files
from streamblr.contents.contents import Contents
from streamblr.errors import DataError, UsageError
from streamblr.io.scope import Scope, split_glob
from streamblr.io.uris import is_remote, real_path, split_uri, without_file_scheme
from streamblr.ledger.entries import Ledger

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def _named(ledger: Ledger, name: str) -> list[int]:
    """A path that has held several files in turn means the one that it holds now."""
    remote = is_remote(name)
    path = split_uri(name)[0] if remote else os.path.abspath(os.path.expanduser(without_file_scheme(name)))
    if (number := ledger.number_at(path)) is not None and ledger.numbered[number].path == path:
        return [number]
    scope = Scope()
    scope.add(path)
    scope.add(*split_glob(path))
    found = [n for n, entry in ledger.numbered.items() if entry.path in scope or (entry.piped and entry.path == name)]
    if not found and not remote:  # the same files through a link
        scope.add(real_path(path))
        found = [n for n, entry in ledger.numbered.items() if not entry.piped and real_path(entry.path) in scope]
    if found:
        return found
    for copy, number in ledger.copies():
        if copy in scope:
            raise DataError(
                f"{copy} was not counted, since its rows are those of {ledger.numbered[number].path}. To take those "
                f"out, name that file."
            )
    raise DataError(f"The model has counted no file at {path}, so nothing was changed. Check the path.")


def remove_paths(contents: Contents, paths: Paths, threads: int | None) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) or not isinstance(paths, Iterable) else list(paths)
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in given):
        raise UsageError(f"remove takes the paths of counted files or folders, not {paths!r:.80}.")
    names, ledger = list(map(os.fsdecode, given)), contents.ledger
    if not (numbers := list(dict.fromkeys(number for name in names for number in _named(ledger, name)))):
        return []
    removed = [ledger.numbered[number].path for number in numbers]
    query = next((split_uri(name)[1] for name in names if is_remote(name)), "")
    # A window that moves back may find a file gone only after the others have left, so the work is done on a copy.
    contents.seal()
    edited = Contents(contents.settings, contents.store, ledger.copy())
    files.remove(edited, reader := edited.reader(threads, query), numbers)
    edited.catch_up(reader)
    contents.become(edited.store, edited.ledger.parts, edited.ledger)
    return removed
