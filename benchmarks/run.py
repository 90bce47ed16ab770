"""The whole benchmark: streamblr beside its peers, in alternating runs, with the answers compared.

    pip install '.[bench]'    # on Python 3.12 or later, for polars-online
    python benchmarks/run.py [--only files,events] [--scale 0.1] [--cache FOLDER]

It prints Markdown. At full scale its inputs take 20 GB in the cache folder.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import accuracy
import costs
import file_paths as files
import memory_paths as in_memory
import mixed_models
import numpy as np
import peaks
from datasets import Dataset
from timing import race, table

M = 1_000_000
LOOPS = {"River": files.river, "bayesianbandits": files.bayesianbandits, "NumPy loop": files.numpy_loop}
ONLINE = {"polars-online": files.polars_online} if find_spec("polars_online") else {}
FILES = {
    "Parquet, 24M x 8": (Dataset(24 * M, 8), LOOPS | ONLINE),
    "Parquet, 8M x 32": (Dataset(8 * M, 32), LOOPS | ONLINE),
    "Parquet, 1M x 256": (Dataset(M, 256, group_rows=65_536), LOOPS | ONLINE),
    "Parquet, 250,000 x 8": (Dataset(250_000, 8, group_rows=250_000), LOOPS | ONLINE),
    "Flights, 24M x 6, zstd, nulls": (Dataset(24 * M, 6, "flights"), LOOPS | ONLINE),
    "Ill-conditioned, 8M x 32": (Dataset(8 * M, 32, "ill", 250_000), LOOPS | ONLINE),
    "Weights, 24M x 8": (Dataset(24 * M, 8, "weights"), LOOPS | ONLINE),
    "One row group, 24M x 8": (Dataset(24 * M, 8, group_rows=24 * M), LOOPS | ONLINE),
    "1,000-row groups, 8M x 8": (Dataset(8 * M, 8, group_rows=1000), LOOPS | ONLINE),
    "5,000 files, 5M x 8": (Dataset(5 * M, 8, group_rows=250_000, files=5000), LOOPS | ONLINE),
    "float32 and int16, 12M x 20": (Dataset(12 * M, 20, "mixed", 122_880), LOOPS | ONLINE),
    "520 levels, 8M x 8": (Dataset(8 * M, 8, "levels", 250_000), {"tabmat": files.tabmat, "glum": files.glum}),
    "CSV, 5M x 16": (Dataset(5 * M, 16, group_rows=250_000, suffix="csv"), {"NumPy loop": files.numpy_loop}),
    "10,000 groups, 10M x 8": (Dataset(10 * M, 8, "groups", 250_000), ONLINE),
}


def ratios(times: dict[str, float], wrong: set[str]) -> str:
    """Each peer's time over ours, the fastest first."""
    peers = sorted((time, name) for name, time in times.items() if name != "streamblr")
    return ", ".join(f"{name} {time / times['streamblr']:.1f}x{' (wrong)' * (name in wrong)}" for time, name in peers)


def _chosen(options: argparse.Namespace):
    return [
        (name, data.scaled(options.scale), peers)
        for name, (data, peers) in FILES.items()
        if re.search(options.match, name)
    ]


def _slopes(contender, data: Dataset, paths: list[Path]):
    """Of two columns that nearly agree, only the sum is well determined."""
    slopes = contender(data, paths)
    return np.append(slopes[0] + slopes[1], slopes[2:]) if data.kind == "ill" and slopes is not None else slopes


def file_rows(options: argparse.Namespace):
    for name, data, peers in _chosen(options):
        paths = data.paths(options.cache)
        extras = {"one": partial(files.ours, threads=1), "floor": files.decode_only}
        extras |= {"ungrouped": files.ungrouped} if data.kind == "groups" else {}
        entries = {"streamblr": files.ours, **peers, **extras}
        # A group's thousand rows feel the automatic prior, which the peers do not have.
        tolerance = 1e-2 if data.kind == "groups" else 1e-4
        times, wrong = race(
            {who: partial(_slopes, f, data, paths) for who, f in entries.items()}, options.rounds, tolerance
        )
        ours, one, floor = times["streamblr"], times.pop("one"), times.pop("floor")
        if ungrouped := times.pop("ungrouped", None):
            name += f" ({ours / ungrouped:.1f}x the ungrouped time)"
        yield name, f"{ours:.3g}", ratios(times, wrong), f"{ours / floor:.1f}x", f"{one / ours:.1f}x"


def batch_rows(options: argparse.Namespace):
    for rows, features in (100, 8), (100, 32), (1000, 8), (10_000, 8), (10_000, 32), (M, 32), (10 * M, 8):
        rows = rows if rows < M else int(rows * options.scale)
        found = [race(in_memory.batches(rows, features, order), options.rounds, 1e-3) for order in "CF"]
        yield f"{rows:,} x {features}", *(ratios(*each) for each in found)


def event_rows(options: argparse.Namespace):
    for features, count in (8, 50_000), (32, 50_000), (128, 20_000), (512, 5_000):
        cells = []
        for prior, events in (in_memory.STATED, count), ({}, 100_000):
            events = max(int(events * options.scale), 4 * features)
            arrays, dicts = (in_memory.event_loops(features, events, as_dicts, prior) for as_dicts in (False, True))
            times, wrong = race(
                {"streamblr": arrays["streamblr"], "dicts": dicts["streamblr"], "River": dicts["River"]},
                options.rounds,
                1e-2,
            )
            assert not wrong
            cells += [
                f"{times[who] / events * 1e6:.1f} ({times['River'] / times[who]:.1f}x)"
                for who in ("streamblr", "dicts")
            ]
            if prior:
                tails = f"{in_memory.p99(arrays['streamblr']):.0f}, {in_memory.p99(dicts['streamblr']):.0f}"
                tails += f" (River {in_memory.p99(dicts['River']):.0f})"
        yield str(features), *cells, tails


def prediction_rows(options: argparse.Namespace):
    for rows, features in (100, 8), (M, 8), (M, 32), (100_000, 256):
        yield (
            f"In memory, {rows:,} x {features}",
            ratios(*race(in_memory.predictions(rows, features), options.rounds, 1e-3)),
        )
    for name in "Parquet, 24M x 8", "Parquet, 8M x 32":
        contenders = in_memory.file_predictions(FILES[name][0].scaled(options.scale), options.cache)
        yield f"{name}, to Parquet", ratios(*race(contenders, options.rounds, 1e-3))


def peak_rows(options: argparse.Namespace):
    for name, data, peers in _chosen(options):
        each = {
            who: peaks.of_contender(f, data, options.cache) for who, f in ({"streamblr": files.ours} | peers).items()
        }
        yield name, f"{each.pop('streamblr'):,}", ", ".join(f"{who} {peak:,}" for who, peak in each.items())


SECTIONS = {
    "accuracy": (["Correct digits", *accuracy.CASES], lambda _: accuracy.rows()),
    "files": (["Path", "Seconds", "Peers take", "Over the decode floor", "Gain from a second thread"], file_rows),
    "batches": (["`update_batch`", "Peers take, C order", "Peers take, Fortran order"], batch_rows),
    "events": (
        [
            "Features",
            "Arrays, stated prior",
            "Dicts, stated",
            "Arrays, automatic",
            "Dicts, automatic",
            "p99: arrays, dicts",
        ],
        event_rows,
    ),
    "predict": (["`predict` with intervals", "The peer takes"], prediction_rows),
    "flat": (
        ["Peak MiB", "Usual size", "Ten times the rows"],
        lambda options: peaks.flat_rows(options.cache, options.scale),
    ),
    "peaks": (["Peak MiB", "streamblr", "Peers"], peak_rows),
    "mixed": (mixed_models.HEADER, mixed_models.rows),
    "sizes": (["Coefficients", *costs.OPERATIONS], lambda _: costs.size_rows()),
    "costs": (["Cost", "Measured"], lambda options: costs.other_rows(options.cache, options.scale)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join([*SECTIONS, "service"]), help="sections (default: %(default)s)")
    parser.add_argument("--match", default="", help="only the file paths whose names match this pattern")
    parser.add_argument("--scale", type=float, default=1.0, help="share of the usual number of rows")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir(), "streamblr-benchmark"))
    mixed_models.add_options(parser)
    options = parser.parse_args()
    np.seterr(all="ignore")
    for section in options.only.split(","):
        if section == "service":
            subprocess.run(
                [sys.executable, Path(__file__).with_name("service.py"), "--folder", options.cache], check=True
            )
        else:
            header, rows = SECTIONS[section]
            table(header, rows(options))


if __name__ == "__main__":
    main()
