"""A prior written in a file, as a mean and an SD for each column or coefficient name."""

import io
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from streamblr.design.columns import Kind, listing, matches
from streamblr.errors import DataError, UsageError

_EXAMPLE = 'An entry looks like "area": {"mean": 5, "sd": 2}, or in CSV has the columns name, mean and sd.'
# The reader's options are for data files, so its advice to give one does not apply here.
_ADVICE = re.compile(r"(?<=[.]) (?:Give|Name|Correct|Write|Repair|If) [^`]*`.*")


# A file, or what one would hold.
PriorFile = str | os.PathLike[str] | Mapping[str, Mapping[str, float]] | None


def prior_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, with any `prior` read into `prior_mean` and `prior_cov`."""
    others = {name: value for name, value in arguments.items() if name != "prior"}
    if (prior := arguments.get("prior")) is None:
        return others
    for rival in "prior_mean", "prior_precision", "prior_cov", "ridge", "ard":
        if others.get(rival) is not None and others[rival] is not False:
            raise UsageError(f"`prior=` and `{rival}=` each set the prior. Give only one.")
    if isinstance(prior, Mapping):
        return others | _means_and_variances("`prior=`", dict(prior))
    if not isinstance(prior, str | os.PathLike):
        raise UsageError(f"`prior=` takes a file, or a dict of what one holds, not {prior!r:.60}. {_EXAMPLE}")
    return others | read_prior(os.fsdecode(prior))


def read_prior(path: str) -> dict[str, dict[str, float]]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read the prior file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DataError(f"The prior file {path} does not parse as text. Save it as UTF-8.") from None
    return _means_and_variances(path, _entries(path, text))


def _means_and_variances(path: str, entries: Any) -> dict[str, dict[str, float]]:
    """The name '*' stands for every other, which otherwise is flat."""
    if not entries or not isinstance(entries, dict):
        raise DataError(f"The prior file {path} names no column. {_EXAMPLE}")
    means, variances = {}, {}
    for name, entry in entries.items():
        try:
            stated = {key.strip().lower(): float(value) for key, value in entry.items()}
            means[name], sd = stated.pop("mean", 0.0), stated.pop("sd")
            if stated or not sd > 0 or not math.isfinite(means[name]):
                raise ValueError
            variances[name] = sd * sd
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            raise DataError(
                f"{path}: {name!r} needs a positive sd, a finite mean if not 0, and nothing else. {_EXAMPLE}"
            ) from None
    return {"prior_mean": means, "prior_cov": variances}


def _entries(path: str, text: str) -> Any:
    import tomllib

    suffix = Path(path).suffix.lower()
    is_json = text.lstrip().startswith("{") or suffix == ".json"
    if is_json or suffix not in (".csv", ".tsv"):
        try:
            return json.loads(text) if is_json else tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            if is_json or suffix == ".toml" or not re.search(r"(?i)\bsd\b(?! *=)", text):
                place = re.search(r"line \d+", str(error))
                where = f"{path}, {place[0]}" if place else path
                raise DataError(f"{where} does not parse as {'JSON' if is_json else 'TOML'}. {_EXAMPLE}") from None
    try:
        rows = list(_table_rows(path, text))
    except DataError as error:
        problem, advised = _ADVICE.subn("", str(error))
        way_out = " In a prior file each row fits the header, and numbers are plain, such as 1234.5." if advised else ""
        raise DataError(problem + way_out) from None
    entries = {}
    for line, name, entry in rows:
        if not name or name in entries:
            problem = f"{name!r} stands twice. Keep one of them" if name else "the row has no name. Give it one"
            raise DataError(f"{path}, line {line}: {problem}.")
        entries[name] = entry
    return entries


def _table_rows(path: str, text: str) -> Iterator[tuple[int, str, dict[str, float]]]:
    """Each row's line, its name and the numbers that it states."""
    from streamblr.io.text import TextOptions, TextTable

    # R writes NA, and pandas NaN, for a mean that is left out. A spreadsheet's #DIV/0! must not pass for one.
    options = TextOptions(missing_values=("NA", "NaN"))
    table = TextTable(lambda: io.BytesIO(text.encode()), path, options, ["name", "mean", "sd"])
    numbers = [name for name in ("mean", "sd") if matches(name, table.names)]
    others = [name for name in table.names if not matches(name, numbers)]
    kinds = table.kinds(others)
    # Beside a column of numbers with another name, such as `mu`, a mean of 0 is unlikely to be what was meant.
    if "sd" not in numbers or ("mean" not in numbers and Kind.NUMBER in kinds.values()):
        lacking = "mean" if "sd" in numbers else "sd"
        raise DataError(f"{path} has no column {lacking!r}. Its columns are {listing(table.names)}. {_EXAMPLE}")
    # The names may also be in a first column that is called something else or, as pandas writes it, nothing.
    key = "name" if matches("name", table.names) else table.header[0]
    if key != "name" and matches(key, numbers):
        raise DataError(f"{path} has no column 'name'. Its columns are {listing(table.names)}.")
    for piece in table.pieces({key: None} | dict.fromkeys(numbers, Kind.NUMBER)):
        batch, line_of, _ = piece.parse()
        for place, row in enumerate(batch.to_pylist()):
            yield line_of(place), row[key].strip(), {name: row[name] for name in numbers if row[name] is not None}
