"""From what the user names, such as folders, globs and URIs, to the inputs themselves."""

from __future__ import annotations

import glob
import io
import logging
import os
import re
import stat
import sys
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

from streamblr.design.columns import listing
from streamblr.errors import DataError, UsageError
from streamblr.io import suffixes
from streamblr.io.arrow import is_table
from streamblr.io.files import File, local_file, stamped_file
from streamblr.io.filesystem import locate, remote_stamp
from streamblr.io.listing import Listing
from streamblr.io.members import TableMembers
from streamblr.io.partitions import partition_of
from streamblr.io.pipes import Pipe
from streamblr.io.rotation import without_empty_logs
from streamblr.io.scope import Scope, split_glob
from streamblr.io.unreadable import reading
from streamblr.io.uris import is_remote, split_uri, without_file_scheme
from streamblr.runtime.threads import thread_map

log = logging.getLogger("streamblr")

# A file, a pipe, or any object for which `is_table` holds.
Input = Any
# What a user names: a path, a glob, a URI, '-' or a table, or several of them.
Sources = object

TYPED_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")


class Found:
    """The inputs in the order named, each folder's sorted by path, and the files there that hold no table."""

    def __init__(self) -> None:
        self.sources: list[Input] = []
        self.passed_over: list[str] = []
        self.named = Scope()
        self.members = TableMembers(self.named)

    def covers(self, path: str) -> bool:
        """Whether a file at this absolute path or URI, which need not exist, would lie within the named sources."""
        return path in self.named or self.mirrors(path)

    def mirrors(self, path: str) -> bool:
        """Whether it would lie in the named part of a Delta table, whose log says which files count."""
        return self.members.mirrors(path)


def _order(file: File) -> tuple[float, str]:
    """By path. A Delta table's files have random names, so they follow in the order in which they were written."""
    return file.modified if file.in_table else 0.0, file.path


def _with_stamp(file: File) -> File:
    if file.stamp:
        return file
    with reading(file.path):
        stamp, size = remote_stamp(file.path, file.query)
    return replace(file, stamp=stamp, size=size)


class _Finder:
    def __init__(self, known: Container[str], ignored: Container[str], may_be_empty: bool) -> None:
        self.found, self.known, self.ignored, self.may_be_empty = Found(), known, ignored, may_be_empty
        self.named_files: list[File] = []
        self.dead_files: list[str] = []  # those of Delta tables that were named themselves
        self.empty_tables: list[str] = []  # the sources that reach a Delta table and no live file

    def _is_data(self, file: File) -> bool:
        if file.in_table:
            return True
        name = os.path.basename(file.path)
        if file.path in self.ignored or suffixes.UNFINISHED.search(name) or suffixes.BESIDE_DATA.search(name):
            return False
        if file.path in self.known or suffixes.DATA.search(name) or suffixes.ROTATED.search(name):
            return True
        if suffixes.SPARK_JSON.search(name):
            return file.size > 0  # Spark writes an empty file for a task without rows
        with reading(file.path):
            if file.peek(8).startswith(TYPED_MAGIC):  # Hive and Athena write tables without a suffix
                return True
        self.found.passed_over.append(file.path)
        return False

    def _data_in(self, name: str, listed: Listing, suffix: str | None = None) -> list[File]:
        """Files that end in `suffix` are data, whatever it is."""
        files = sorted({file.path: file for file in listed.files}.values(), key=_order)
        data = [file for file in files if (suffix and file.path.endswith(suffix)) or self._is_data(file)]
        data = without_empty_logs(data, self.known)
        if not data and listed.met_table:
            self.empty_tables.append(name)
        elif not data and not self.may_be_empty:
            raise DataError(
                f"{name} holds no Parquet, Arrow, CSV, TSV or JSON Lines file. To read a file with "
                f"another suffix, name the file itself."
            )
        return data

    def _add_file(self, file: File) -> None:
        if (live := self.found.members.of_file(file)) == []:
            self.dead_files.append(file.path)
        else:
            self.found.sources += live or [file]
            self.named_files += live or [file]

    def _add_glob(self, name: str) -> None:
        whole = os.path.expanduser(name)
        base = os.path.dirname(re.split(r"[*?[]", whole)[0]) or "."
        folder, pattern = os.path.abspath(base), tuple(os.path.relpath(whole, base).split(os.sep))
        if name.endswith(("/", os.sep)):  # only folders match
            pattern += ("*",)
        self.found.named.add(folder, pattern)
        listed = Listing(self.found.members)
        listed.add_glob(folder, pattern)
        if not (listed.files or listed.met_table or self.may_be_empty):
            raise DataError(f"No file matches {name}. Check the pattern.")
        suffix = os.path.splitext(name)[1]  # a pattern such as *.txt asks for those files
        asked = suffix != ".blr" and not glob.has_magic(suffix)
        self.found.sources += self._data_in(name, listed, suffix if asked else None)

    def add_local(self, name: str) -> None:
        path = os.path.abspath(os.path.expanduser(name))
        if not name:
            raise UsageError("A source is empty, perhaps from a variable that is not set. For this folder, write '.'.")
        if not os.path.exists(path):
            if not glob.has_magic(name):
                raise DataError(f"{name} does not exist. Check the path.")
            return self._add_glob(name)
        self.found.named.add(path)
        with reading(name):
            status = os.stat(path)
            if stat.S_ISDIR(status.st_mode):
                listed = Listing(self.found.members)
                listed.add_folder(path)
                self.found.sources += self._data_in(name, listed)
            elif not stat.S_ISREG(status.st_mode):
                self.found.sources.append(Pipe(name, open(path, "rb")))  # noqa: SIM115
            elif path in self.ignored or suffixes.BESIDE_DATA.search(os.path.basename(path)):
                self.found.passed_over.append(path)
            else:
                self._add_file(local_file(path, status, os.path.islink(path)))

    def add_remote(self, name: str) -> None:
        from pyarrow import fs

        uri, query = split_uri(name)
        root, pattern = split_glob(uri)
        self.found.named.add(root, pattern)
        with reading(uri):
            filesystem, path = locate(root, query)
            top = filesystem.get_file_info(path)
        if top.is_file and not pattern:
            modified = (top.mtime_ns or 0) / 1e9
            return self._add_file(_with_stamp(File(root, top.size, "", modified, partition_of(root), query)))
        if top.type == fs.FileType.NotFound and not self.may_be_empty:
            raise DataError(f"{root} does not exist. Check the path.")
        listed = Listing(self.found.members)
        if top.type == fs.FileType.Directory:
            listed.add_prefix(root, pattern, query)
        self.found.sources += thread_map(_with_stamp, self._data_in(uri, listed), 16, lambda file: not file.stamp)

    def report_tables(self) -> None:
        if self.dead_files:
            log.warning(f"Left out files that their Delta table does not list: {listing(self.dead_files, 5)}.")
        if self.empty_tables:
            log.warning(f"The Delta table lists no file in {listing(self.empty_tables, 5)}.")


def file_at(path: str, query: str = "") -> File | None:
    """The file at an absolute path or URI as it is now, or None if there is none. It is data, whatever it holds."""
    if (file := stamped_file(path, query)) is None:
        return None
    if not suffixes.TEXT.search(path) and (snapshot := Found().members.snapshot_around(os.path.dirname(path), query)):
        file = snapshot.as_member(file)
    return replace(file, deliberate=True)


def discover(
    sources: Sources,
    *,
    known: Container[str] = (),
    ignored: Container[str] = (),
    may_be_empty: bool = False,
    quiet: bool = False,
) -> Found:
    """`known` paths are taken for data without a look inside, and `ignored` ones never are. `quiet` logs nothing."""
    finder = _Finder(known, ignored, may_be_empty)
    found, single = finder.found, isinstance(sources, str | os.PathLike | dict) or is_table(sources)
    given = list(sources) if isinstance(sources, Iterable) and not single else [sources]
    for source in given:
        if not isinstance(source, str) and is_table(source):
            found.sources.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise UsageError(f"A source is a path, a URI, '-' or a table, not {source!r:.60}.")
        elif (name := os.fsdecode(source)) == "-":
            found.sources.append(Pipe("standard input", sys.stdin.buffer if sys.stdin else io.BytesIO()))
        elif is_remote(name):
            finder.add_remote(name)
        else:
            finder.add_local(without_file_scheme(name))
    if not (found.sources or finder.empty_tables or may_be_empty):
        if finder.dead_files:
            raise DataError(
                f"{finder.dead_files[0]} lies in a Delta table that does not list it, so it may hold deleted rows. "
                f"Name the table's folder instead."
            )
        raise UsageError("There is no table to read. Name a data file, a folder, a glob, a URI or '-'.")
    if not quiet:
        finder.report_tables()
    if len(given) == 1 and finder.named_files:
        found.sources = [replace(finder.named_files[0], deliberate=True)]
    return found
