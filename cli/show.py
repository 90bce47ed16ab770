from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from . import options
from .tables import print_summary
from .terminal import print_json, say

if TYPE_CHECKING:
    from streamblr.results.level_effects import LevelEffects


def _files(model: Any) -> list[dict[str, Any]]:
    others: dict[int, list[str]] = {number: [] for number in model.ledger.numbered}
    for path, number in model.ledger.copies():
        others[number].append(path)
    return [
        {
            "path": e.path,
            "rows": e.rows,
            "skipped": e.skipped,
            "bytes": e.size,
            "digest": e.digest,
            "also_seen_as": also,
        }
        for e, also in zip(model.ledger.entries, others.values(), strict=True)
    ]


def _show_files(model: Any, as_json: bool, as_csv: bool) -> None:
    from streamblr.results.formatting import aligned

    files = _files(model)
    header = ["path", "rows", "skipped", "bytes", "digest"]
    if as_json:
        print_json({"files": files})
    elif as_csv:
        import pyarrow as pa

        from streamblr.design.labels import printable
        from streamblr.io.writers import write_tables

        paths = [printable(file["path"]) for file in files]
        write_tables([pa.table({name: [file[name] for file in files] for name in header} | {"path": paths})], "-")
    else:
        rows = [header]
        for file in files:
            rows.append([file["path"], *(f"{file[name]:,}" for name in header[1:4]), file["digest"]])
            rows += [[f"  also seen as {path}", "", "", "", ""] for path in file["also_seen_as"]]
        click.echo(aligned(rows))


def _show_effects(effects: LevelEffects, as_json: bool, as_csv: bool) -> None:
    if as_json:
        print_json({"effects": effects.to_records()})
    elif as_csv:
        from streamblr.io.writers import write_tables

        write_tables([effects.to_arrow()], "-")
    else:
        click.echo(effects.text())


@click.command()
@options.checkpoint_argument
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--files", is_flag=True, help="List the files that were read instead.")
@click.option("--effects", metavar="COLUMN", help="List every level of this category instead, with its rows.")
@options.level_option
def show(checkpoint: str, as_json: bool, as_csv: bool, files: bool, effects: str | None, level: float) -> None:
    """Print the terms and coefficients in a checkpoint.

    \b
    Example:
      streamblr show m.blr --json
    """
    from streamblr.loading import load_model

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    if files and effects is not None:
        raise click.UsageError("Give --files or --effects, not both.")
    model = load_model(checkpoint)
    if unfinished := model.ledger.unfinished:
        say(f"{unfinished.path} is partly read, and none of its rows count until `streamblr fit` finishes it.")
    if files:
        _show_files(model, as_json, as_csv)
    elif effects is not None:
        _show_effects(model.effects(effects), as_json, as_csv)
    elif as_json:
        print_json(model.summary(level).to_dict() | {"metadata": model.metadata})
    elif as_csv:
        from streamblr.io.writers import write_tables

        write_tables([model.summary(level).to_arrow()], "-")
    else:
        print_summary(model.summary(level), checkpoint, most=None)
