"""The files that one folder, prefix or glob holds. Of a Delta table there, only the live ones."""

import glob
import os
import re
from collections.abc import Hashable
from contextlib import suppress

from streamblr.io import suffixes
from streamblr.io.files import File, local_file
from streamblr.io.filesystem import locate
from streamblr.io.managed import MARKERS
from streamblr.io.members import TableMembers
from streamblr.io.partitions import partition_of
from streamblr.io.scope import is_hidden, is_selected
from streamblr.io.unreadable import reading

_MARKER = re.compile(rf"/({'|'.join(map(re.escape, MARKERS))})/")


def _identity(folder: str) -> Hashable:
    """The same through any link. Some network and FUSE filesystems give every folder the inode 0."""
    status = os.stat(folder)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(folder)


class Listing:
    def __init__(self, members: TableMembers) -> None:
        self.files: list[File] = []
        self.met_table = False
        self._members = members
        self._visited: set[Hashable] = set()

    def _took(self, live: list[File] | None) -> bool:
        """Whether these are a table's files, which are then taken."""
        if live is not None:
            self.files += live
            self.met_table = True
        return live is not None

    def _add_file(self, file: File) -> None:
        if not self._took(self._members.of_file(file)):
            self.files.append(file)

    def add_folder(self, folder: str) -> None:
        if not self._took(self._members.in_folder(folder)):
            self._walk(folder)

    def _walk(self, folder: str) -> None:
        """For a folder whose parents are known to be no table."""
        with reading(folder):
            if (identity := _identity(folder)) in self._visited:
                return
            self._visited.add(identity)
            entries = list(os.scandir(folder))
        if any(entry.name in MARKERS for entry in entries) and self._took(self._members.in_folder(folder)):
            return
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                (self.add_folder if entry.is_symlink() else self._walk)(entry.path)
            elif entry.is_file() or (entry.is_symlink() and suffixes.DATA.search(entry.name)):
                self._add_entry(entry)

    def _add_entry(self, entry: os.DirEntry[str]) -> None:
        with reading(entry.path):
            if entry.is_symlink():
                return self._add_file(local_file(entry.path, entry.stat(), is_link=True))
            with suppress(FileNotFoundError):  # it was renamed since the listing
                self.files.append(local_file(entry.path, entry.stat(), is_link=False))

    def add_glob(self, folder: str, pattern: tuple[str, ...]) -> None:
        if self._took(self._members.in_folder(folder, pattern)):
            return
        tables = {}
        for match in glob.glob(os.path.join(*pattern), root_dir=folder, recursive=True):
            path = os.path.normpath(os.path.join(folder, match))
            if any(map(is_hidden, match.split(os.sep))):
                continue
            with reading(path):
                is_folder = os.path.isdir(path)
                if snapshot := self._members.snapshot_around(path if is_folder else os.path.dirname(path)):
                    tables[snapshot.root] = snapshot
                elif is_folder:
                    self.add_folder(path)
                else:
                    self._add_file(local_file(path, os.stat(path), os.path.islink(path)))
        for snapshot in tables.values():
            self._took(snapshot.selected(folder, pattern))

    def add_prefix(self, root: str, pattern: tuple[str, ...], query: str) -> None:
        """Files outside tables are left without a stamp, which takes a request for each."""
        from pyarrow import fs

        if self._took(self._members.in_folder(root, pattern, query)):
            return
        with reading(root):
            filesystem, base = locate(root, query)
            infos = filesystem.get_file_info(fs.FileSelector(base, recursive=True, allow_not_found=True))
        objects = {f"{root}/{info.path[len(base) :].lstrip('/')}": info for info in infos if info.is_file}
        marked = {path[: marker.start()] for path in objects for marker in _MARKER.finditer(path, len(root))}

        def is_wanted(path: str) -> bool:
            return is_selected(path[len(root) :].split("/")[1:], pattern)

        wanted = list(filter(is_wanted, objects))
        for folder in sorted(marked):
            outside = [path for path in wanted if not path.startswith(f"{folder}/")]
            reached = len(outside) < len(wanted) or is_wanted(folder)
            if reached and (snapshot := self._members.snapshot_around(folder, query)):
                self._took(snapshot.selected(root, pattern))
                wanted = outside
        for path in wanted:
            info = objects[path]
            self.files.append(File(path, info.size, "", (info.mtime_ns or 0) / 1e9, partition_of(path), query))
