"""What a folder, a glob or a file inside a Delta table stands for: live files of one version of that table."""

import os
from functools import cache

from streamblr.io import suffixes
from streamblr.io.delta import Snapshot, latest_snapshot
from streamblr.io.files import File
from streamblr.io.managed import TableRoots
from streamblr.io.scope import Scope
from streamblr.io.uris import is_remote


class TableMembers:
    """For one look at the sources, which are in `named`. A table that cannot be read rightly is refused.

    A link into a table stands for the files under their real paths, which are added to `named`.
    """

    def __init__(self, named: Scope) -> None:
        self._named, self._roots = named, TableRoots()
        self._snapshots: dict[str, Snapshot] = {}
        self._tables = Scope()
        self._beside_named: dict[str, Snapshot] = {}  # by the folders in which single files were named
        self._real_path = cache(os.path.realpath)

    def snapshot_around(self, folder: str, query: str = "") -> Snapshot | None:
        if (root := self._roots.delta_around(folder, query)) is None:
            return None
        if root not in self._snapshots:
            self._snapshots[root] = latest_snapshot(root, query)
            self._tables.add(root)
        return self._snapshots[root]

    def in_folder(self, folder: str, pattern: tuple[str, ...] = (), query: str = "") -> list[File] | None:
        """The live files there that match, or None if the folder lies in no table."""
        for place in [folder] if is_remote(folder) else [folder, self._real_path(folder)]:
            if snapshot := self.snapshot_around(place, query):
                self._named.add(place, pattern)
                return snapshot.selected(place, pattern)
        return None

    def of_file(self, file: File) -> list[File] | None:
        """The file if it is live, nothing if it is dead, or None if it is not a table's."""
        folder, name = os.path.split(file.path)
        if suffixes.TEXT.search(name):  # a table's own files are never text
            return None
        places = [(folder, name)]
        if not file.remote:
            places.append(os.path.split(file.target) if file.target else (self._real_path(folder), name))
        for folder, name in places:
            if snapshot := self.snapshot_around(folder, file.query):
                path = file.path if (folder, name) == places[0] else os.path.join(folder, name)
                self._named.add(path)
                self._beside_named[folder] = snapshot
                return snapshot.files([path] if path in snapshot.live else [])
        return None

    def mirrors(self, path: str) -> bool:
        """A shell expands table/* to the files that still exist, so the dead ones beside a named file count too."""
        if not self._snapshots:
            return False
        if (snapshot := self._beside_named.get(os.path.dirname(path))) and path not in snapshot.live:
            return not suffixes.TEXT.search(path)
        return path in self._tables and path in self._named
