"""Mixed models from Parquet to their estimates, beside mixedlm-rs, mixedlm and lme4. Ours also saves a checkpoint.

    python benchmarks/run.py --only mixed [--workloads A,C] [--contenders streamblr,mixedlm] [--scale 0.1]

Each contender runs in processes of its own. "Seconds" is the best of several fits in one process, so it leaves out
imports. "Whole process" and "Peak MiB" are those of a process that fits once. A fit of over 10 seconds is run once,
and that one process gives all three. Peaks are read from /proc, so this needs Linux.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import FLIGHTS, arrays
from pyarrow import csv

HEADER = ["Workload", "Contender", "Seconds", "Over ours", "Whole process", "Peak MiB", "Digits that agree"]
CONTENDERS = ["streamblr", "mixedlm-rs", "mixedlm", "lme4"]
_GROUP_ROWS = 250_000
_LONG_SECONDS = 10.0
# The peers' optimizers stop at three or four digits. An answer with fewer is marked.
_FEWEST_DIGITS = 3


class NoResult(Exception):
    """Why a contender has no figures for a workload."""


@dataclass(frozen=True)
class Workload:
    target: str
    features: list[str]
    keys: list[str]
    slopes: int = 0  # this many of the first features vary by the first key, correlated with its intercept
    by: str | None = None

    @property
    def formula(self) -> str:
        if self.by:
            return f"{self.target} ~ {' + '.join([*self.features, *self.keys])}"
        varying = " + ".join(["1", *self.features[: self.slopes]])
        pooled = [f"({varying} | {self.keys[0]})", *(f"(1 | {key})" for key in self.keys[1:])]
        return f"{self.target} ~ {' + '.join([*self.features, *pooled])}"


@dataclass(frozen=True)
class Simulated:
    """Rows of y, x0, x1, ..., the large column `key`, and the smaller keys `crossed0`, `crossed1`, ..."""

    rows: int
    features: int
    levels: int
    zipf: bool = False  # a level's share of the rows falls as one over its rank; otherwise shares are equal
    text: bool = False
    slopes: int = 0
    crossed: tuple[int, ...] = ()  # the levels of each smaller key
    grouped: bool = False  # fit with `by="key"`

    @property
    def workload(self) -> Workload:
        features = [f"x{i}" for i in range(self.features)]
        crossed = [f"crossed{i}" for i in range(len(self.crossed))]
        if self.grouped:
            return Workload("y", features, crossed, by="key")
        return Workload("y", features, ["key", *crossed], self.slopes)

    def _table(self) -> pa.Table:
        random = np.random.default_rng(12)
        X, y = arrays(self.rows, self.features)
        shares = 1 / random.permutation(np.arange(1, self.levels + 1)) if self.zipf else np.ones(self.levels)
        # Every level gets one row, and the other rows are drawn.
        drawn = random.choice(self.levels, self.rows - self.levels, p=shares / shares.sum())
        codes = random.permutation(np.concatenate([np.arange(self.levels), drawn]))
        sd = np.array([0.7] + [0.3] * self.slopes)
        correlation = 0.3 + 0.7 * np.eye(len(sd))
        effects = random.standard_normal((self.levels, len(sd))) @ np.linalg.cholesky(correlation).T * sd
        y += effects[codes, 0] + (effects[codes, 1:] * X[:, : self.slopes]).sum(axis=1)
        keys = {"key": _labels("user", self.levels).take(codes) if self.text else codes}
        for i, levels in enumerate(self.crossed):
            codes = random.integers(0, levels, self.rows)
            y += 0.5 * random.standard_normal(levels)[codes]
            keys[f"crossed{i}"] = _labels("item", levels).take(codes) if self.grouped else codes
        return pa.table({"y": y} | dict(zip(self.workload.features, X.T, strict=True)) | keys)

    def paths(self, cache: Path, scale: float) -> list[Path]:
        """The large key shrinks with the rows, so that its levels keep their sizes."""
        scaled = replace(self, rows=int(self.rows * scale), levels=int(self.levels * scale))
        fields = [*vars(replace(scaled, crossed=len(self.crossed))).values(), *self.crossed]
        path = cache / f"mixed-{'-'.join(str(int(field)) for field in fields)}.parquet"
        if not path.exists():
            _write(scaled._table(), path)
        return [path]


class InstEval:
    workload = Workload("y", ["service"], ["s", "d", "dept"])

    def paths(self, cache: Path, scale: float) -> list[Path]:
        if not (reference := os.environ.get("STREAMBLR_REFERENCE_DATA")):
            raise NoResult("skipped: STREAMBLR_REFERENCE_DATA is not set")
        if not (path := cache / "mixed-InstEval.parquet").exists():
            _write(csv.read_csv(Path(reference, "mixed/InstEval.csv")), path)
        return [path]


class Flights:
    workload = Workload("arr_delay", ["dep_delay", "distance"], ["tailnum", "dest", "carrier"])

    def paths(self, cache: Path, scale: float) -> list[Path]:
        return sorted(FLIGHTS.resolve().glob("*.parquet"))


_A = Simulated(5_000_000, 8, 200_000, zipf=True)
DATA = {
    "A": ("5M x 8, 200,000 integer keys", _A),
    "A-text": ("5M x 8, 200,000 text keys", replace(_A, text=True)),
    "B": ("A crossed with 1,000 and 20 levels", replace(_A, crossed=(1000, 20))),
    "C": ("2M x 3, 20,000 keys, 3 correlated slopes", Simulated(2_000_000, 3, 20_000, slopes=3)),
    "InstEval": ("73,421 ratings, 3 crossed keys", InstEval()),
    "flights": ("tailnum, dest and carrier", Flights()),
    "million": ("5M x 8, 1M keys", Simulated(5_000_000, 8, 1_000_000)),
    "by": ("1M x 3, 5,000 groups, a 100-level category", Simulated(1_000_000, 3, 5000, crossed=(100,), grouped=True)),
}


def _labels(prefix: str, count: int) -> pa.Array:
    return pa.array([f"{prefix}-{i:07}" for i in range(count)])


def _write(table: pa.Table, path: Path) -> None:
    """An interrupted run must not leave half a file in the cache."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, partial := path.with_suffix(".partial"), row_group_size=_GROUP_ROWS)
    partial.replace(path)


def _command(contender: str, options: argparse.Namespace) -> list[str] | None:
    """The interpreter and the script of a contender, or None where it is not installed."""
    script = Path(__file__).with_name("mixed_fits.py")
    if contender == "streamblr":
        return [sys.executable, str(script)]
    if contender == "lme4":
        script = script.with_suffix(".R")
        probe = [options.rscript, "-e", "find.package(c('lme4', 'nanoparquet', 'jsonlite'))"]
    else:
        python = options.mixedlm_python if contender == "mixedlm" else options.mixedlm_rs_python
        probe = [python, "-c", f"import {contender.replace('-', '_')}, pandas, pyarrow"]
    installed = shutil.which(probe[0]) and subprocess.run(probe, capture_output=True).returncode == 0
    return [probe[0], str(script)] if installed else None


def _process(command: list[str], job: dict, limit: float | None) -> dict:
    start = time.perf_counter()
    try:
        done = subprocess.run([*command, json.dumps(job)], capture_output=True, text=True, timeout=limit)
    except subprocess.TimeoutExpired:
        raise NoResult(f"over {limit:g}") from None
    seconds = time.perf_counter() - start
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        raise NoResult(f"failed with status {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1]) | {"process_seconds": seconds}


def _measure(command: list[str], job: dict, options: argparse.Namespace) -> dict:
    limit = None if job["contender"] == "streamblr" else options.peer_seconds
    repeated = _process(command, job | {"laps": 1 + options.rounds}, limit)
    single = repeated if len(repeated["laps"]) == 1 else _process(command, job | {"laps": 1}, limit)
    return single | {"seconds": min(repeated["laps"])}


def _agreement(estimates: dict, reference: dict) -> str:
    """The fewest digits that agree, and in what. A coefficient near zero is judged against its standard error."""
    sizes = {name: np.abs(values) for name, values in reference.items()}
    sizes |= {"mean": np.maximum(sizes["mean"], sizes["se"]), "correlation": 1.0}
    errors = {
        name: np.nan_to_num(np.abs(np.subtract(estimates[name], reference[name])) / size, nan=1.0).max()
        for name, size in sizes.items()
    }
    worst = max(errors, key=errors.__getitem__)
    digits = -np.log10(max(errors[worst], 1e-16))
    return f"{digits:.1f} ({worst})" if digits >= _FEWEST_DIGITS else f"**{digits:.1f} ({worst}): differs**"


def _workload_rows(job: dict, commands: dict[str, list[str]], options: argparse.Namespace) -> Iterator[list[str]]:
    """Answers are compared with the first one found, which is ours wherever we take part."""
    results = {}
    for contender, command in commands.items():
        if (job["by"] and contender != "streamblr") or (contender == "mixedlm-rs" and len(job["keys"]) > 1):
            continue  # it has no such model
        try:
            result = results[contender] = _measure(command, job | {"contender": contender}, options)
        except NoResult as reason:
            yield [contender, str(reason), "", "", "", ""]
            continue
        first = next(iter(results))
        compared = "" if contender == first else _agreement(result["estimates"], results[first]["estimates"])
        yield [
            contender,
            f"{result['seconds']:.3g}",
            f"{result['seconds'] / results['streamblr']['seconds']:.1f}x" if first == "streamblr" else "",
            f"{result['process_seconds']:.3g}",
            f"{result['peak_kib'] >> 10:,}",
            f"{compared} with {first}" if compared and first != "streamblr" else compared,
        ]


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    options.cache.mkdir(parents=True, exist_ok=True)
    commands = {}
    for contender in sorted(options.contenders, key=CONTENDERS.index):
        if command := _command(contender, options):
            commands[contender] = command
        else:
            yield ["All", contender, "skipped: not installed (see `--help`)", "", "", "", ""]
    for name in options.workloads:
        description, data = DATA[name]
        label = f"{name}: {description}"
        try:
            paths = data.paths(options.cache, options.scale)
        except NoResult as reason:
            yield [label, "All", str(reason), "", "", "", ""]
            continue
        job = vars(data.workload) | {
            "formula": data.workload.formula,
            "paths": [str(path) for path in paths],
            "cache": str(options.cache),
            "long_seconds": _LONG_SECONDS,
        }
        for cells in _workload_rows(job, commands, options):
            yield [label, *cells]


def add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the mixed section")
    for flag, known in ("--workloads", list(DATA)), ("--contenders", CONTENDERS):

        def names(text: str, known: list[str] = known) -> list[str]:
            if unknown := set(text.split(",")) - set(known):
                raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
            return text.split(",")

        group.add_argument(flag, type=names, default=",".join(known), help="default: %(default)s")
    for peer in "mixedlm-rs", "mixedlm":
        group.add_argument(
            f"--{peer}-python",
            default=sys.executable,
            help=f"a Python with {peer}, pandas and pyarrow (default: this one)",
        )
    group.add_argument("--rscript", default="Rscript", help="an Rscript with lme4, nanoparquet and jsonlite")
    group.add_argument("--peer-seconds", type=float, default=300, help="a peer's time limit (default: %(default)s)")
