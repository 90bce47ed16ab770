"""From the state of each released format to that of the next. docs/checkpoint-format.md describes the present one."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from streamblr.design.columns import columns_from_state
from streamblr.design.formula import parse
from streamblr.design.labels import is_value, kept_apart
from streamblr.design.settings import Settings, as_tuples
from streamblr.design.terms import Design
from streamblr.errors import UsageError
from streamblr.inference.penalty import Tuning
from streamblr.ledger.entries import Entry
from streamblr.ledger.history import mark_of
from streamblr.ledger.parts import Member, Part
from streamblr.linalg.arrays import Array

State = dict[str, Any]
_PACKED = re.compile(r"(?i)\.(gz|bz2|zst|lz4|xz)$")


class Version1:
    """It kept the groups that had only seen tables in one stack, and each of the others as a `member`.

    Each becomes a stack. A stated prior keeps its tuning. The automatic one had another rule, and is tuned afresh.
    """

    def __init__(self, values: Array) -> None:
        self._values = values

    def _array(self, stored: State) -> Array:
        return self._values[stored["at"] : stored["at"] + math.prod(stored["shape"])].reshape(stored["shape"])

    def _summary(self, stored: State) -> State:
        """Its cells were three counts, the weight, the clock, and the rest of the factor."""
        cells = self._array(stored)
        return {
            "width": stored["width"],
            "counts": cells[..., [0, 1, 2, 4]],
            "factor": np.delete(cells, [0, 1, 2, 4], -1),
        }

    def _part(self, stored: State | None) -> State | None:
        """One group's settled or recent summary."""
        return stored and {"groups": [0]} | self._summary(stored | {"shape": [1, *stored["shape"]]})

    def _tuning(self, stored: State) -> State:
        noise_sd, scales, level_scales = (self._array(stored[name]) for name in ("noise_sd", "scales", "level_scales"))
        return Tuning.stated(noise_sd, scales, np.hstack([scales[:, :1], level_scales]))._asdict()

    def _member(self, stored: State, automatic: bool) -> State:
        store = {
            "blocks": [stored["blocks"]],
            "settled": self._part(stored["settled"]),
            "recent": self._part(stored["recent"]),
        }
        solver: State = {"widened_at": [stored["widened_at"]], "held": [], "left": [], "current": []}
        if not automatic:
            solver |= {"held": [0], "left": [stored["left"]], "tuning": self._tuning(stored["tuning"])}
        return {"levels": stored["levels"], "posterior": {"groups": 1, "store": store, "solver": solver}}

    def _stacked(self, stored: State) -> State:
        count = len(stored["keys"])
        settled = {"groups": np.arange(count)} | self._summary(stored["summary"])
        store = {"blocks": np.zeros(count), "settled": settled, "recent": None}
        solver = {"widened_at": np.zeros(count), "held": [], "left": [], "current": []}
        return {"levels": stored["levels"], "posterior": {"groups": count, "store": store, "solver": solver}}

    def _groups(self, stored: State, design: Design) -> State:
        stacked, members, by = stored["stacked"], stored["members"], design.settings.by
        stacks = [] if by is None else [self._stacked(stacked)]
        places = [[0, group] for group in range(len(stacked["keys"]))]
        for member in members.values():
            places.append([len(stacks), 0])
            stacks.append(self._member(member, design.settings.prior.automatic))
        keys = [*stacked["keys"], *members]
        # Every spelling was a level of its own, and those that the model already holds twice stay so.
        apart = kept_apart(by or "", keys)
        for t, term in enumerate(design.sparse):
            for i, factor in enumerate(term.categorical):
                apart |= kept_apart(factor.name, (level[i] for stack in stacks for level in stack["levels"][t]))
        return {"stacks": stacks, "keys": keys, "places": places, "skipped": _skipped(stacked), "apart": apart}

    def _unfinished(self, stored: State | None) -> State | None:
        if stored is None:
            return None
        rows = stored.pop("tally")
        labels = [*rows["keys"], *(text for own in rows["levels"] for level in own for text in level)]
        if len(stored["cursor"]) == 2 and any(map(is_value, labels)):
            # This part of a text file was read with 3.0 as 3, and the rest would not be, so it starts again.
            return None
        summary = self._summary(rows["summary"])
        named = {"keys": rows["keys"], "levels": rows["levels"], "summary": summary, "skipped": _skipped(rows)}
        counts = {"rows": int(summary["counts"][:, 0, 0].sum()), "skipped": _skipped(rows), "digest": None}
        return stored | {"summary": {"steps": [[0, named]]} | counts}

    def _changes(self, stored: State) -> int:
        """The rows that were learned or skipped."""
        stacked, members = stored["stacked"], stored["members"].values()
        summaries = [stacked["summary"], *(member[name] for member in members for name in ("settled", "recent"))]
        return int(stacked["skipped"] + sum(self._array(own)[..., 0, 0].sum() for own in summaries if own))

    def migrated(self, manifest: State, branch: str) -> State:
        """`branch` follows from the bytes, so that whoever loads them has a copy of one model."""
        ledger, stored = manifest["ledger"], manifest["state"]
        settings = manifest["settings"] | {"formula": _formula_as_fitted(manifest["settings"])}
        state = {"settings": settings, "columns": {}, "groups": None, "arrays": manifest["unnamed"]}
        if stored is not None:
            # Without a zone, hours were told in UTC.
            state["columns"] = {
                name: column | {"zone": column["zone"] or "UTC"} if column["kind"] == "time" else column
                for name, column in stored["columns"].items()
            }
            columns = columns_from_state(state["columns"])
            state["groups"] = self._groups(stored, Design(Settings.from_state(state["settings"]), columns))
        ledger["unfinished"] = self._unfinished(ledger["unfinished"])
        journal = ledger.pop("journal")
        return state | {
            "journal": journal,
            "ledger": _with_one_part(ledger, self._changes(stored) if stored else 0, branch),
        }


def _with_one_part(ledger: State, changes: int, branch: str) -> State:
    """All files and any other rows are members of the only part, which needs no summary."""
    entries, paths, members = [], ledger["paths"], dict[str, Member]()
    for number, stored in enumerate(ledger["entries"]):
        entry = {name: value for name, value in stored.items() if name != "inode"}
        entry |= {"mark": mark_of(f"{branch}f", number + 1), "piped": paths.get(entry["path"], [None])[0] == ""}
        if entry["piped"]:
            del paths[entry["path"]]
        if entry["tail"] == "waiting":  # a rule on the clock held this line back, and the next run will count it
            entry["tail"], paths[entry["path"]] = "cut", ["", number]
        if entry["end"] and _PACKED.search(entry["path"]):
            entry["text"] = ["", entry["length"]]
        members |= {name: Member(entry["size"]) for name in Entry.from_state(entry).members}
        entries.append(entry)
    if others := changes - sum(entry["rows"] + entry["skipped"] for entry in entries):
        members[branch] = Member(others)
    of_files = not others and not any(entry["piped"] for entry in entries)
    parts = [Part(members, None, of_files).to_state()] if members else []
    history = {branch: others, f"{branch}f": len(entries)}
    return ledger | {"entries": entries, "parts": parts, "history": history, "running": branch}


def _formula_as_fitted(settings: State) -> str | None:
    """`after - before ~ x` fitted `after`. It becomes `after ~ x`, so that it cannot pass for the difference."""
    formula: str | None = settings["formula"]
    if formula is None:
        return None
    targets = " + ".join(
        f"`{text}`" if is_column and not text.isidentifier() else text for text, is_column in settings["targets"]
    )
    fitted = re.sub(r"^(`[^`]*`|[^`~])*", lambda _: f"{targets} ", formula, count=1)
    with suppress(UsageError):  # syntax that has been dropped cannot be mistaken for another meaning
        if parse(fitted)[0] == as_tuples(settings["targets"]) != parse(formula)[0]:
            return fitted
    return formula


def _skipped(stored: State) -> State:
    return {"rows": stored["skipped"], "by_column": stored["missing"]}
