"""The part of the page that says what was read and skipped."""

from collections import defaultdict
from os.path import commonprefix, dirname

from streamblr.io.tail import Tail
from streamblr.ledger.entries import Entry, Ledger
from streamblr.results.keyed import AnySnapshot

_MOST_FILES = 50


def _listing(sets: dict[str, list[Entry]]) -> dict[str, object]:
    """Where there are too many to list, those that skipped the most rows come first and the others are added up."""
    if is_cut := len(sets) > _MOST_FILES:
        names = sorted(sets, key=lambda name: -sum(entry.skipped for entry in sets[name]))
        others = [entry for name in names[_MOST_FILES:] for entry in sets[name]]
        sets = {name: sets[name] for name in names[:_MOST_FILES]} | {f"{len(names) - _MOST_FILES:,} others": others}
    rows = [
        [name, *(f"{sum(getattr(entry, field) for entry in own):,}" for field in ("rows", "skipped", "size"))]
        for name, own in sets.items()
    ]
    return {"rows": rows, "cut_to": _MOST_FILES if is_cut else None}


def provenance(ledger: Ledger, snapshot: AnySnapshot) -> dict[str, object]:
    """What templates/provenance.html shows."""
    entries = sorted(ledger.entries, key=lambda entry: entry.path)
    # The page is for sharing, so paths start at the last folder that they have in common.
    start = len(dirname(dirname(commonprefix([entry.path for entry in entries]))))  # noqa: RUF071 (URIs too)
    files, folders = defaultdict(list), defaultdict(list)
    for entry in entries:
        files[name := entry.path[start:].lstrip("/")].append(entry)
        folders[dirname(name)].append(entry)
    missing = sorted(snapshot.skipped.by_column.items(), key=lambda item: -item[1])
    by_folder = len(files) > _MOST_FILES and 1 < len(folders) < len(files)
    return {
        "rows": snapshot.rows,
        "skipped": snapshot.skipped.rows,
        "filtered": None if snapshot.design.filter is None else snapshot.skipped.filtered,
        "n_files": len(entries),
        "rows_from_elsewhere": 0 if snapshot.design.settings.window else snapshot.rows - sum(e.rows for e in entries),
        "n_unended": sum(entry.tail is Tail.CUT for entry in entries),
        "partly_read": None if ledger.unfinished is None else ledger.unfinished.path.rpartition("/")[2],
        "missing": [[name, f"{count:,}"] for name, count in missing],
        "files": _listing(files) if files else None,
        "folders": _listing(folders) if by_folder else None,
    }
