"""From what the user names, such as folders, globs and URIs, to the inputs themselves."""

from __future__ import annotations

import glob
import io
import os
import re
import stat
import sys
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from streamblr.errors import DataError, UsageError
from streamblr.io.arrow import is_table
from streamblr.io.files import File, local_file
from streamblr.io.filesystem import locate, remote_stamp
from streamblr.io.partitions import partition_of
from streamblr.io.pipes import Pipe
from streamblr.io.scope import Scope, is_hidden, is_selected, split_glob
from streamblr.io.unreadable import reading
from streamblr.io.uris import is_remote, split_uri, without_file_scheme
from streamblr.runtime.threads import thread_map

# A file, a pipe, or any object for which `is_table` holds.
Input = Any
# What a user names: a path, a glob, a URI, '-' or a table, or several of them.
Sources = object

_DATA = re.compile(r"(?i)\.(parquet|parq|pq|arrows?|feather|ipc|(csv|tsv|jsonl|ndjson)(\.(gz|bz2|zst|lz4|xz))?)$")
# Other .json files are more often a prior, a schema or settings than a table.
_SPARK_JSON = re.compile(r"[/\\]part-\d{5,}[^/\\]*\.json(\.(gz|bz2|zst))?$")
_UNFINISHED = re.compile(r"(?i)(\.(tmp|temp|part|partial|crdownload|lock|bak)|~)$")
# Never tables, even when named: a shell expands data/* to these too.
_BESIDE_DATA = re.compile(
    r"(?i)(\.(blr|blr\.journal(-\w+)?|crc|md|rst|py|html?)|[/\\](_SUCCESS|(README|LICEN[CS]E|NOTES)(\.txt)?))$"
)
_MAGIC = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")
_MANAGED = {
    "Delta": r"(^|/)_delta_log(/|$)",
    "Iceberg": r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$",
    "Hudi": r"(^|/)\.hoodie(/|$)",
}


def _refuse_managed(root: str, relative: str) -> None:
    for kind, pattern in _MANAGED.items():
        if re.search(pattern, relative):
            raise DataError(
                f"{root} holds a table in the {kind} format, whose folder also keeps deleted rows. Read it "
                f"with its own library and pipe it in as an Arrow stream (streamblr fit - ...), or pass "
                f"its Arrow reader to streamblr.fit."
            )


def _identity(folder: str) -> Hashable:
    """The same through any link. Some network and FUSE filesystems give every folder the inode 0."""
    status = os.stat(folder)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


def _walk(folder: str, root: str, visited: set[Hashable]) -> Iterator[File]:
    with reading(folder):
        if (identity := _identity(folder)) in visited:
            return
        visited.add(identity)
        entries = list(os.scandir(folder))
    for entry in entries:
        if entry.name.endswith(("_delta_log", ".json", ".json.gz", ".hoodie")):
            _refuse_managed(root, f"{os.path.basename(folder)}/{entry.name}")
    for entry in entries:
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, root, visited)
        elif entry.is_file() or (entry.is_symlink() and _DATA.search(entry.name)):
            with reading(entry.path):
                try:
                    yield local_file(entry.path, entry.stat(), entry.is_symlink())
                except FileNotFoundError:
                    if entry.is_symlink():  # any other file was renamed since the listing
                        raise


@dataclass
class Found:
    """The inputs in the order named, each folder's sorted by path, and the files there that hold no table."""

    sources: list[Input] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    named: Scope = field(default_factory=Scope)
    tables: Scope = field(default_factory=Scope)

    def covers(self, path: str) -> bool:
        """Whether a file at this absolute path or URI, which need not exist, would lie within the named sources."""
        return path in self.named

    def mirrors(self, path: str) -> bool:
        """Whether it would also lie in a Delta table, whose log says which files count."""
        return path in self.tables and self.covers(path)


class _Finder:
    def __init__(self, known: Container[str], ignored: Container[str], may_be_empty: bool) -> None:
        self.found, self.known, self.ignored, self.may_be_empty = Found(), known, ignored, may_be_empty
        self._checked: set[str] = set()

    def _is_data(self, file: File) -> bool:
        if file.path in self.ignored or _UNFINISHED.search(file.path) or _BESIDE_DATA.search(file.path):
            return False
        if file.path in self.known or _DATA.search(file.path):
            return True
        if _SPARK_JSON.search(file.path):
            return file.size > 0  # Spark writes an empty file for a task without rows
        with reading(file.path):
            if file.peek(8).startswith(_MAGIC):  # Hive and Athena write tables without a suffix
                return True
        self.found.passed_over.append(file.path)
        return False

    def _add_all(self, name: str, files: list[File], wanted: Callable[[File], bool] = lambda _: False) -> list[File]:
        data = [file for file in sorted(files, key=lambda file: file.path) if wanted(file) or self._is_data(file)]
        if not data and not self.may_be_empty:
            raise DataError(
                f"{name} holds no Parquet, Arrow, CSV, TSV or JSON Lines file. To read a file with "
                f"another suffix, name the file itself."
            )
        return data

    def _refuse_managed_around(self, folder: str) -> None:
        """For a part of a table: its folder, and those above it through its partitions."""
        while folder not in self._checked:
            self._checked.add(folder)
            for pattern in "_delta_log", ".hoodie", "metadata/*.json*":
                for marker in glob.glob(pattern, root_dir=folder):
                    _refuse_managed(folder, marker)
            if "=" in os.path.basename(folder) or os.path.basename(folder) == "data":
                folder = os.path.dirname(folder)

    def _add_glob(self, name: str) -> None:
        pattern, files, visited = os.path.expanduser(name), list[File](), set[Hashable]()
        base = os.path.dirname(re.split(r"[*?[]", pattern)[0]) or "."
        self.found.named.add(os.path.abspath(base), tuple(os.path.relpath(pattern, base).split(os.sep)))
        for match in glob.glob(pattern, recursive=True):
            if not any(map(is_hidden, os.path.relpath(match, base).split(os.sep))):
                self._refuse_managed_around(os.path.dirname(path := os.path.abspath(match)))
                with reading(path):
                    files += (
                        _walk(path, path, visited)
                        if os.path.isdir(path)
                        else [local_file(path, os.stat(path), os.path.islink(path))]
                    )
        if not files and not self.may_be_empty:
            raise DataError(f"No file matches {name}. Check the pattern.")
        suffix = os.path.splitext(name)[1]  # a pattern such as *.txt asks for those files
        asked = suffix not in ("", ".blr") and not glob.has_magic(suffix)
        self.found.sources += self._add_all(name, list(set(files)), lambda file: asked and file.path.endswith(suffix))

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
                self._refuse_managed_around(path)
                self.found.sources += self._add_all(name, list(_walk(path, name, set())))
            elif not stat.S_ISREG(status.st_mode):
                self.found.sources.append(Pipe(name, open(path, "rb")))  # noqa: SIM115
            elif path in self.ignored or _BESIDE_DATA.search(path):
                self.found.passed_over.append(path)
            else:
                self._refuse_managed_around(os.path.dirname(path))
                self.found.sources.append(local_file(path, status, os.path.islink(path)))

    def add_remote(self, name: str) -> None:
        from pyarrow import fs

        uri, query = split_uri(name)
        root, pattern = split_glob(uri)
        self.found.named.add(root, pattern)
        with reading(uri):
            filesystem, base = locate(root, query)
            if (top := filesystem.get_file_info(base)).is_file:
                infos = [top]
            else:
                selector = fs.FileSelector(base, recursive=True, allow_not_found=self.may_be_empty)
                infos = filesystem.get_file_info(selector)
        files = []
        for info in infos:
            relative = info.path[len(base) :].lstrip("/")
            _refuse_managed(uri, relative)
            if info.is_file and is_selected(relative.split("/"), pattern):
                path = f"{root}/{relative}" if relative else root
                files.append(File(path, info.size, "", (info.mtime_ns or 0) / 1e9, partition_of(path), query))

        def stamped(file: File) -> File:
            with reading(file.path):
                stamp, size = remote_stamp(file.path, query)
            return File(file.path, size, stamp, file.modified, file.partition, query)

        self.found.sources += thread_map(stamped, self._add_all(uri, files, lambda _: top.is_file), 16)


def file_at(path: str, query: str = "") -> File | None:
    """The file at an absolute path or URI as it is now, or None if there is none."""
    with reading(path):
        try:
            if not is_remote(path):
                status = os.stat(path)
                return local_file(path, status, os.path.islink(path)) if stat.S_ISREG(status.st_mode) else None
            stamp, size = remote_stamp(path, query)
        except (FileNotFoundError, NotADirectoryError):
            return None
    return File(path, size, stamp, partition=partition_of(path), query=query)


def discover(
    sources: Sources, *, known: Container[str] = (), ignored: Container[str] = (), may_be_empty: bool = False
) -> Found:
    """`known` paths are taken for data without a look inside, and `ignored` ones never are."""
    finder = _Finder(known, ignored, may_be_empty)
    single = isinstance(sources, str | os.PathLike | dict) or is_table(sources)
    for source in sources if isinstance(sources, Iterable) and not single else [sources]:
        if is_table(source):
            finder.found.sources.append(source)
        elif not isinstance(source, str | os.PathLike):
            raise UsageError(f"A source is a path, a URI, '-' or a table, not {source!r:.60}.")
        elif (name := os.fsdecode(source)) == "-":
            finder.found.sources.append(Pipe("standard input", sys.stdin.buffer if sys.stdin else io.BytesIO()))
        elif is_remote(name):
            finder.add_remote(name)
        else:
            finder.add_local(without_file_scheme(name))
    if not finder.found.sources and not may_be_empty:
        raise UsageError("There is no table to read. Name a data file, a folder, a glob, a URI or '-'.")
    return finder.found
