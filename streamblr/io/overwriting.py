"""What an output must never replace: a counted file, an input, a checkpoint or a journal."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from streamblr.errors import DataError, UsageError
from streamblr.io.files import File, stamped_file
from streamblr.io.opening import open_table
from streamblr.io.sources import Input
from streamblr.io.unreadable import NotData
from streamblr.io.uris import is_remote, real_path, split_uri

_OUR_OWN = re.compile(r"(\.blr|\.journal(-\w+)?)$")


def _place(name: str) -> tuple[str, str]:
    """A real path or a bare URI, and the URI's options."""
    return split_uri(name) if is_remote(name) else (real_path(name), "")


def leading_to(name: str, paths: Iterable[str]) -> list[str]:
    """Those of the absolute paths or URIs that are the named file, through any links. It need not exist."""
    place, real_folder = _place(name)[0], cache(os.path.realpath)

    def real(path: str) -> str:
        if is_remote(path):
            return path
        folder, base = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), base)

    return [path for path in paths if real(path) == place]


def _is_passed_over(file: File, used: Sequence[str]) -> bool:
    try:
        open_table(file, {}, used)
    except DataError as error:
        return isinstance(error, NotData)
    return False


def _is_checkpoint(place: str, query: str) -> bool:
    """Nothing else is passed over when it is asked for by itself."""
    file = stamped_file(place, query)
    return file is not None and _is_passed_over(replace(file, deliberate=True), ())


def require_replaceable(output: str, counted: Iterable[str], inputs: Iterable[Input], used: Sequence[str]) -> None:
    """`counted` are the paths in a model's ledger, and `used` its columns, by which earlier output is no input."""
    if output == "-":
        return
    place, query = _place(output)

    def refusal(what: str) -> UsageError:
        return UsageError(f"`output=` {place if query else output} is {what}. Write it somewhere else.")

    if _OUR_OWN.search(place) or _is_checkpoint(place, query):
        raise refusal("a checkpoint or its journal")
    files = {one.path: one for one in inputs if isinstance(one, File)}
    if any(not _is_passed_over(files[path], used) for path in leading_to(output, files)):
        raise refusal("also an input")
    if leading_to(output, counted):
        raise refusal("a file that the model has counted")


def is_standard_output(source: Input) -> bool:
    """For `> data/out.csv`, the shell makes an empty file among the sources before we start."""
    if not isinstance(source, File) or source.remote or source.size:
        return False
    try:
        return os.path.samestat(os.stat(source.path), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False
