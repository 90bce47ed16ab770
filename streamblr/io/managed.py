"""Finding the Delta, Iceberg or Hudi table that a path lies in. Such a table's folders also keep deleted rows."""

import os
import re
from collections.abc import Iterator

from streamblr.errors import DataError
from streamblr.io.filesystem import locate
from streamblr.io.unreadable import reading
from streamblr.io.uris import is_remote
from streamblr.runtime.threads import thread_map

DELTA_LOG = "_delta_log"
# The folder that each format keeps in a table's root. Delta is first, since its tables may carry the others' too.
MARKERS = {DELTA_LOG: "Delta", ".hoodie": "Hudi", "metadata": "Iceberg"}
_ICEBERG_METADATA = (".metadata.json", ".metadata.json.gz")
# pyarrow gives a refused request no error number.
_REFUSED = re.compile(r"ACCESS_DENIED|AccessDenied|Authorization\w*(Mismatch|Failure)")

PIPE_IT_IN = (
    "Read it with its own library and pipe it in as an Arrow stream (streamblr fit - ...), or pass its Arrow reader "
    "to streamblr.fit."
)


def _and_above(folder: str) -> Iterator[str]:
    """The folder and its parents, as far as the root or the bucket."""
    yield folder
    while (parent := os.path.dirname(folder)) != folder and is_remote(parent) == is_remote(folder):
        yield (folder := parent)


def _holds_marker_on_disk(folder: str, marker: str) -> bool:
    if not os.path.isdir(path := os.path.join(folder, marker)):
        return False
    return MARKERS[marker] != "Iceberg" or any(name.endswith(_ICEBERG_METADATA) for name in os.listdir(path))


def _holds_marker_in_storage(folder: str, marker: str, query: str) -> bool:
    from pyarrow import fs

    filesystem, path = locate(f"{folder}/{marker}", query)
    if filesystem.get_file_info(path).type != fs.FileType.Directory:
        return False
    return MARKERS[marker] != "Iceberg" or any(
        info.path.endswith(_ICEBERG_METADATA) for info in filesystem.get_file_info(fs.FileSelector(path))
    )


def _holds_marker(folder: str, marker: str, query: str) -> bool:
    """False where we may not look: people are often given one prefix of a bucket and nothing above it."""
    with reading(folder):
        try:
            if is_remote(folder):
                return _holds_marker_in_storage(folder, marker, query)
            return _holds_marker_on_disk(folder, marker)
        except OSError as error:
            if isinstance(error, PermissionError) or _REFUSED.search(str(error)):
                return False
            raise


class TableRoots:
    """Looks in each folder once."""

    def __init__(self) -> None:
        self._formats: dict[str, str | None] = {}  # of the table whose root each folder is
        self._around: dict[str, str | None] = {}

    def _look_in(self, folders: list[str], query: str) -> None:
        places = [(folder, marker) for folder in folders for marker in MARKERS]

        def holds(place: tuple[str, str]) -> bool:
            return _holds_marker(*place, query)

        held = list(thread_map(holds, places, 16) if is_remote(folders[0]) else map(holds, places))
        self._formats |= dict.fromkeys(folders)
        for (folder, marker), is_held in zip(places, held, strict=True):
            if is_held and not self._formats[folder]:
                self._formats[folder] = MARKERS[marker]

    def delta_around(self, folder: str, query: str = "") -> str | None:
        """The root of the Delta table that the folder is, or lies in. Refuses a table of another format."""
        if folder not in self._around:
            folders = list(_and_above(folder))
            if unknown := [one for one in folders if one not in self._formats]:
                self._look_in(unknown, query)
            root = next(filter(self._formats.get, folders), None)
            if root and (kind := self._formats[root]) != "Delta":
                raise DataError(
                    f"{root} holds a table in the {kind} format, whose folder also keeps deleted rows. {PIPE_IT_IN}"
                )
            self._around[folder] = root
        return self._around[folder]
