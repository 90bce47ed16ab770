from typing import Any

import click

from . import options
from .terminal import print_json, say


def _files(model: Any) -> list[dict[str, Any]]:
    others: list[list[str]] = [[] for _ in model.ledger.entries]
    for path, (_, number) in model.ledger.paths.items():
        if path != model.ledger.entries[number].path:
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
        for e, also in zip(model.ledger.entries, others, strict=True)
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


@click.command()
@options.checkpoint_argument
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@click.option("--files", is_flag=True, help="List the files that were read instead.")
@options.level_option
def show(checkpoint: str, as_json: bool, as_csv: bool, files: bool, level: float) -> None:
    """Print the coefficients in a checkpoint.

    \b
    Example:
      streamblr show m.blr --json
    """
    from streamblr.loading import load_model

    if as_json and as_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    model = load_model(checkpoint)
    if unfinished := model.ledger.unfinished:
        say(f"{unfinished.path} is partly read, and none of its rows count until `streamblr fit` finishes it.")
    if files:
        _show_files(model, as_json, as_csv)
    elif as_json:
        print_json(model.summary(level).to_dict())
    elif as_csv:
        from streamblr.io.writers import write_tables

        write_tables([model.summary(level).to_arrow()], "-")
    else:
        click.echo(model.summary(level).text())
