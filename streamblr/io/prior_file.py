"""A prior written in a file, as a mean and an SD for each column or coefficient name."""

import csv
import json
import tomllib
from pathlib import Path
from typing import Any

from streamblr.errors import DataError

_EXAMPLE = 'An entry looks like "area": {"mean": 5, "sd": 2}, or in CSV has the columns name, mean and sd.'


def _entries(path: str, text: str) -> Any:
    if text.lstrip().startswith("{") or path.lower().endswith(".json"):
        return json.loads(text)
    if not path.lower().endswith((".csv", ".tsv")):
        return tomllib.loads(text)
    lines = text.strip().splitlines() or [""]
    header, *rows = csv.reader(lines, delimiter=max(",;\t", key=lines[0].count), skipinitialspace=True)
    rows = [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    if len({row[0] for row in rows}) < len(rows):
        raise ValueError("a name stands twice")
    return {row[0]: {key: cell for key, cell in zip(header[1:], row[1:], strict=True) if cell} for row in rows}


def read_prior(path: str) -> dict[str, dict[str, float]]:
    """The arguments `prior_mean` and `prior_cov`. The name '*' stands for every other, which otherwise is flat."""
    try:
        entries = _entries(path, Path(path).read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DataError(f"Cannot read the prior file {path}: {error.strerror}.") from None
    except (ValueError, csv.Error, RecursionError) as error:
        raise DataError(f"The prior file {path} does not parse: {error}. {_EXAMPLE}") from None
    if not entries or not isinstance(entries, dict):
        raise DataError(f"The prior file {path} names no column. {_EXAMPLE}")
    means, variances = {}, {}
    for name, entry in entries.items():
        try:
            stated = {key.strip().lower(): float(value) for key, value in entry.items()}
            means[name], sd = stated.pop("mean", 0.0), stated.pop("sd")
            if stated or not sd > 0:
                raise ValueError
            variances[name] = sd * sd
        except (AttributeError, KeyError, TypeError, ValueError):
            raise DataError(
                f"{path}: {name!r} needs a positive sd, a mean if not 0, and nothing else. {_EXAMPLE}"
            ) from None
    return {"prior_mean": means, "prior_cov": variances}
