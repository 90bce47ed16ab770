"""The part of the page that says what was read and skipped."""

from collections import defaultdict
from collections.abc import Iterator
from os.path import commonprefix, dirname

from streamblr.io.tail import Tail
from streamblr.ledger.entries import Entry, Ledger
from streamblr.report.markup import folded, table, tag
from streamblr.tables.coefficients import Coefficients

_MOST_FILES = 50


def _listing(what: str, sets: dict[str, list[Entry]]) -> Iterator[str]:
    """Where there are too many to list, those that skipped the most rows come first and the others are added up."""
    if len(sets) > _MOST_FILES:
        names = sorted(sets, key=lambda name: -sum(entry.skipped for entry in sets[name]))
        others = [entry for name in names[_MOST_FILES:] for entry in sets[name]]
        sets = {name: sets[name] for name in names[:_MOST_FILES]} | {f"{len(names) - _MOST_FILES:,} others": others}
        yield tag("p", f"The {_MOST_FILES} {what}s with the most skipped rows:")
    rows = (
        [name, *(f"{sum(getattr(entry, field) for entry in own):,}" for field in ("rows", "skipped", "size"))]
        for name, own in sets.items()
    )
    yield table([what, "rows used", "skipped", "bytes"], rows)


def provenance(ledger: Ledger, summary: Coefficients) -> Iterator[str]:
    entries = sorted(ledger.entries, key=lambda entry: entry.path)
    # The page is for sharing, so paths start at the last folder that they have in common.
    start = len(dirname(dirname(commonprefix([entry.path for entry in entries]))))  # noqa: RUF071 (URIs too)
    files, folders = defaultdict(list), defaultdict(list)
    for entry in entries:
        files[name := entry.path[start:].lstrip("/")].append(entry)
        folders[dirname(name)].append(entry)
    from_files = sum(entry.rows for entry in entries)
    notes = [f"Rows used: {summary.rows:,}. Skipped for a missing value: {summary.skipped:,}. Files: {len(entries):,}."]
    if summary.rows > from_files:
        notes.append(f"Rows from events, pipes or tables in memory: {summary.rows - from_files:,}.")
    if cut := sum(entry.tail in (Tail.CUT, Tail.WAITING) for entry in entries):
        notes.append(f"Files whose unfinished last line was left out: {cut:,}.")
    if ledger.unfinished is not None:
        notes.append(f"{ledger.unfinished.path.rpartition('/')[2]} is partly read, and its rows do not count yet.")
    yield tag("h2", "What was read")
    yield tag("p", " ".join(notes))
    if missing := sorted(summary.missing.items(), key=lambda item: -item[1]):
        yield table(["column", "rows that lack it"], ([name, f"{count:,}"] for name, count in missing))
    if len(files) > _MOST_FILES and 1 < len(folders) < len(files):
        yield from _listing("folder", folders)
        yield folded("By file", _listing("file", files))
    elif files:
        yield from _listing("file", files)
