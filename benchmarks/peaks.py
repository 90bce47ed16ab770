"""Peak resident memory, each figure from a process of its own. It is read from /proc, so this needs Linux."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from datasets import Dataset

_REPORT = """
import atexit, re, sys
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr))
"""
_COMMAND = "from streamblr.cli.main import main; main()"
_EVENTS = """
import numpy as np, streamblr
rows = [dict(zip("abcdefghy", row)) for row in np.random.default_rng(0).normal(size=(1000, 9)).tolist()]
model = streamblr.Model("y")
model.update(rows[0])
for i in range(int(sys.argv[1])):
    model.predict(rows[i % 1000])
    model.update(rows[i % 1000])
"""


def _peak(code: str, *arguments: object) -> int:
    command = [sys.executable, "-c", _REPORT + code, *map(str, arguments)]
    result = subprocess.run(
        command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True
    )
    return int(result.stderr.split()[-1]) >> 10


def of_contender(function: Callable[..., object], data: Dataset, cache: Path) -> int:
    code = f"""
import file_paths, pathlib
from datasets import Dataset
data = {data!r}
file_paths.{function.__name__}(data, data.paths(pathlib.Path({str(cache)!r})))
"""
    return _peak(code)


def flat_rows(cache: Path, scale: float) -> Iterator[tuple[str, ...]]:
    """Ten times the rows are ten links to one file, except for the single row group."""
    with tempfile.TemporaryDirectory(dir=cache) as name:
        folder = Path(name)

        def copies(data: Dataset, count: int) -> tuple[Path, Path]:
            (sources := folder / f"{data.suffix}{data.features}-{count}").mkdir(exist_ok=True)
            for i in range(count):
                if not (link := sources / f"{i}.{data.suffix}").exists():
                    os.link(data.scaled(scale).paths(cache)[0], link)
            return sources.with_suffix(".blr"), sources

        fit = "--target", "y", "--count-duplicates", "--restart", "--checkpoint"
        wide, text = Dataset(8_000_000, 32), Dataset(5_000_000, 16, group_rows=250_000, suffix="csv")
        commands = {
            "`fit`, 8M x 32": (wide, lambda model, sources: ("fit", sources, *fit, model)),
            "`predict`": (wide, lambda model, sources: ("predict", model, sources, "--output", folder / "out.parquet")),
            "`evaluate`": (wide, lambda model, sources: ("evaluate", model, sources)),
            "`verify`": (wide, lambda model, sources: ("verify", model, sources)),
            "`report`": (wide, lambda model, sources: ("report", model, sources, "--output", folder / "out.html")),
            "`fit`, CSV, 5M x 16": (text, lambda model, sources: ("fit", sources, *fit, model)),
        }
        for label, (data, arguments) in commands.items():
            yield label, *(str(_peak(_COMMAND, *arguments(*copies(data, count)))) for count in (1, 10))
        giants = [Dataset(rows, 32, group_rows=rows).scaled(scale).paths(cache)[0] for rows in (800_000, 8_000_000)]
        yield (
            "`fit`, one row group, 0.8M x 32",
            *(str(_peak(_COMMAND, "fit", path, *fit, folder / "m.blr")) for path in giants),
        )
    yield "1M events on dicts", *(str(_peak(_EVENTS, int(count * scale))) for count in (1e6, 1e7))
