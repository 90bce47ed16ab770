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
formats = st.sampled_from(["csv", "csv.gz", "parquet"])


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

    @initialize(intent=st.sampled_from(["drop", "keep"]), most_parts=st.sampled_from([2, 512]))
    def begin(self, intent, most_parts):
        self.intent = intent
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
        return lake.day(seed, 3 + seed % 9)

    @rule(suffix=formats)
    def add(self, suffix):
        self._write(f"{(seed := next(self.seeds)) * 37 % 101}-{seed}.{suffix}", [seed])

    @rule(pick=picks)
    def append(self, pick):
        if name := self._pick(pick, (".csv", ".gz")):
            self.files[name].append(seed := next(self.seeds))
            lake.append(self.folder / name, self._batch(seed))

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
        if name := self._pick(pick, (".csv", ".gz")):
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
        if self._is_settled(name := self._pick(pick)) and (self.intent == "drop" or not name.startswith("log.0")):
            self.kept |= set(self._delete(name))
            if self.intent == "keep" and name.startswith("log"):
                self.rerun()

    @rule(ticks=st.integers(0, 3))
    def kill(self, ticks):
        counter = itertools.count()

        def die(*_):
            if next(counter) == ticks:
                os.kill(os.getpid(), signal.SIGKILL)

        if not (child := os.fork()):
            try:
                lake.fit(self.folder, deleted=self.answer, checkpoint_every=0, on_progress=die, threads=1)
            finally:
                os._exit(0)
        os.waitpid(child, 0)

    @rule()
    def rerun(self):
        before = self.checkpoint.exists() and self.checkpoint.read_bytes()
        try:
            model = lake.fit(self.folder, threads=1)
        except streamblr.DataError as refusal:
            assert (self.answer, self.checkpoint.read_bytes()) == (None, before), refusal
            assert "`deleted='drop'`" in str(refusal)
            model, self.answer = lake.fit(self.folder, deleted=self.intent), self.intent
        present = {seed for seeds in self.files.values() for seed in seeds}
        if self.intent == "drop" and self.answer is None and model.n_rows != sum(map(len, map(self._batch, present))):
            assert present <= self.counted or self.kept  # nothing new has come, so the rows of deleted files stay
            model, self.answer = lake.fit(self.folder, deleted="drop"), "drop"
        self.counted = present | (self.kept if self.intent == "keep" else set())
        for fitted in model, streamblr.load(self.checkpoint):
            lake.assert_holds(fitted, pd.concat(map(self._batch, self.counted)), rtol=1e-6)
        assert self.counted != present or verify(model, self.folder).ok


TestFolder = Folder.TestCase
TestFolder.settings = settings(max_examples=int(os.environ.get("STREAMBLR_HISTORIES", "25")), stateful_step_count=25)
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
