"""A model's `where=`, with the kinds of its columns."""

from streamblr.errors import DataError


def no_row_passes(where: str, rows: int, missing: dict[str, int], files: int) -> DataError:
    counts = [f"{rows:,} rows fail it"] if rows else []
    counts += [f"{count:,} lack {name!r}" for name, count in missing.items()]
    counts += [f"{files:,} files lie in folders that cannot match it"] if files else []
    return DataError(
        f"`where=` {where!r:.200} leaves no row: {', and '.join(counts)}. Check its values and their case."
    )


class Filter:
    """Which rows a model learns from."""
