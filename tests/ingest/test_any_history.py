"""Whatever happens to a folder, a run gives the fit on the right rows, or is refused with nothing changed."""

import gzip
import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path

import lake
import pandas as pd
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import streamblr
from streamblr.checks.verify import verify
from streamblr.ledger import parts

picks = st.integers(0, 100)
formats = st.sampled_from(["csv", "csv.gz", "jsonl", "parquet"])
PLAIN, TEXT = (".csv", ".jsonl"), (".csv", ".jsonl", ".gz")
WINDOW_DAYS = 30


class Folder(RuleBasedStateMachine):
    """A file is a list of batches, each of which is a seed."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folder, self.checkpoint = self.root / "data", self.root / "m.blr"
        self.files, self.seeds, self.answer = {}, itertools.count(), None
        self.counted, self.kept = set(), set()  # batches as of the last whole run, and those of deleted files
        self.patch = pytest.MonkeyPatch()

    def teardown(self):
        self.patch.undo()
        shutil.rmtree(self.root)

    @initialize(intent=st.sampled_from(["drop", "keep"]), most_parts=st.sampled_from([2, 512]), windowed=st.booleans())
    def begin(self, intent, most_parts, windowed):
        self.intent, self.options = intent, {"threads": 1}
        if windowed:
            self.answer, self.options = intent, {"threads": 1, "window": f"{WINDOW_DAYS}d", "time": "t"}
        self.patch.setattr(parts, "_MOST_OF_FILES", most_parts if intent == "drop" else 512)
        for suffix in "csv", "parquet":
            self.add(suffix)
        self.rerun()

    def _write(self, name, seeds):
        self.files[name] = list(seeds)
        lake.save(self.folder / name, *map(self._batch, seeds))

    def _delete(self, name):
        (self.folder / name).unlink()
        return self.files.pop(name)

    def _pick(self, pick, suffixes=""):
        names = sorted(name for name in self.files if name.endswith(suffixes))
        return names[pick % len(names)] if names else None

    def _is_settled(self, *names):
        """An inbox cannot know the rows of a file that is half counted, once they are rewritten or gone."""
        return self.intent == "drop" or all(set(self.files[name]) <= self.counted for name in names)

    @staticmethod
    def _batch(seed):
        frame = lake.day(seed, 5 + seed % 9)
        days = pd.Timestamp("2024-01-01") + pd.to_timedelta(seed * 3 - frame.index % 4 * 5, "D")
        return frame.assign(t=days.strftime("%Y-%m-%d"))[["t", "x", "g", "y"]]

    def _rows(self, seeds):
        rows = pd.concat(map(self._batch, seeds))
        days = pd.to_datetime(rows.t)
        return rows[(days.max() - days).dt.days < WINDOW_DAYS] if "window" in self.options else rows

    def _fit(self, **options):
        return lake.fit(self.folder, **self.options | {"deleted": self.answer} | options)

    @rule(suffix=formats)
    def add(self, suffix):
        self._write(f"{(seed := next(self.seeds)) * 37 % 101}-{seed}.{suffix}", [seed])

    @rule(pick=picks, cut=st.none() | st.integers(1, 60))
    def append(self, pick, cut):
        """With a `cut`, a run comes while so many bytes are still unwritten."""
        if name := self._pick(pick, PLAIN if cut else TEXT):
            self.files[name].append(seed := next(self.seeds))
            data = lake.encoded(name, self._batch(seed), header=False)
            with (self.folder / name).open("ab", buffering=0) as file:
                if cut:
                    file.write(data[:-cut])
                    self.answer, data = self.intent, data[-cut:]
                    self._fit()
                file.write(data)

    @precondition(lambda self: self.intent == "drop")
    @rule(pick=picks, in_place=st.booleans())
    def rewrite(self, pick, in_place):
        seeds, seed = self._delete(name := self._pick(pick)), next(self.seeds)
        self._write(name if in_place else f"fixed{seed}.parquet", [*seeds[1:], seed])

    @rule(first=picks, second=picks, suffix=formats, split=st.booleans())
    def compact(self, first, second, suffix, split):
        if self._is_settled(*(names := sorted({self._pick(first), self._pick(second)}))):
            seeds = [seed for name in names for seed in self._delete(name)][::-1]
            for some in filter(None, (seeds[:1], seeds[1:]) if split else [seeds]):
                self._write(f"compacted{next(self.seeds)}.{suffix}", some)
            if self.intent == "keep":  # nor the rows of a rewritten file that grows before it is seen
                self.rerun()

    @rule(pick=picks)
    def compress(self, pick):
        if name := self._pick(pick, TEXT):
            data = (self.folder / name).read_bytes()
            other = name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz"
            if other not in self.files:
                self.files[other] = self._delete(name)
                (self.folder / other).write_bytes((gzip.decompress if name.endswith(".gz") else gzip.compress)(data))

    @rule(by_copy=st.booleans())
    def rotate(self, by_copy):
        for age in range(9, -1, -1):
            if (name := f"log.{age}.csv") in self.files and (older := f"log.{age + 1}.csv") not in self.files:
                (shutil.copyfile if by_copy and not age else os.rename)(self.folder / name, self.folder / older)
                self.files[older] = self.files.pop(name)
        if "log.0.csv" not in self.files:
            self._write("log.0.csv", [next(self.seeds)])

    @precondition(lambda self: len(self.files) > 2)
    @rule(pick=picks)
    def delete(self, pick):
        if self._is_settled(name := self._pick(pick)):
            is_log = self.intent == "keep" and name.startswith("log")
            if is_log:  # else its old path would seem to have changed in place
                self.answer = "keep"
                self.rerun()
            self.kept |= set(self._delete(name))
            if is_log:
                self.rerun()

    @rule(ticks=st.integers(0, 3))
    def kill(self, ticks):
        counter = itertools.count()

        def die(*_):
            if next(counter) == ticks:
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            try:
                self._fit(checkpoint_every=0, on_progress=die)
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    @rule()
    def rerun(self):
        before = self.checkpoint.exists() and self.checkpoint.read_bytes()
        try:
            model = self._fit()
        except streamblr.DataError as refusal:
            assert (self.answer, self.checkpoint.read_bytes()) == (None, before), refusal
            assert "`deleted='drop'`" in str(refusal)
            model, self.answer = self._fit(deleted=self.intent), self.intent
        present = {seed for seeds in self.files.values() for seed in seeds}
        if self.intent == "drop" and self.answer is None and model.n_rows != len(self._rows(present)):
            assert present <= self.counted or self.kept  # nothing new has come, so the rows of deleted files stay
            model, self.answer = self._fit(deleted="drop"), "drop"
        self.counted = present | (self.kept if self.intent == "keep" else set())
        for fitted in model, streamblr.load(self.checkpoint):
            lake.assert_holds(fitted, self._rows(self.counted), rtol=1e-6)
        assert self.counted != present or verify(model, self.folder).ok


TestFolder = Folder.TestCase
TestFolder.settings = settings(max_examples=int(os.environ.get("STREAMBLR_HISTORIES", "15")), stateful_step_count=25)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
