import os
from typing import IO

import click

from streamblr.errors import UsageError
from streamblr.runtime.lazy import needing_extra

from . import options
from .flags import as_flags


def _token(file: IO[str] | None) -> str | None:
    """Never an argument, which other users could read in the list of processes."""
    token = (os.environ.get("STREAMBLR_TOKEN") or None) if file is None else file.read(4096)
    if token is None:
        return None
    if not (token := token.strip()) or not (token.isascii() and token.isprintable()):
        raise UsageError("The token must be one line of printable ASCII. `openssl rand -hex 32` makes a good one.")
    return token


@click.command(context_settings={"show_default": True})
@options.checkpoint_argument
@click.option("--host", default="127.0.0.1", help="Address to listen on. Any but loopback needs a token.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="Port to listen on. 0 picks a free one.")
@click.option(
    "--token-file",
    type=click.File(errors="replace"),
    help="File with the bearer token that callers must send.  [default: $STREAMBLR_TOKEN]",
)
@click.option(
    "--checkpoint-every",
    type=click.FloatRange(0),
    default=10,
    metavar="SECONDS",
    help="How often the journal is folded into the checkpoint.",
)
@click.option("--max-body-bytes", type=click.IntRange(1), default=4 << 20, help="Largest request body.")
@click.option("--max-rows", type=click.IntRange(1), default=10_000, help="Most rows in a request.")
@click.option("--max-new-levels", type=click.IntRange(0), default=200, help="Most new levels and groups in a request.")
@click.option("--max-model-bytes", type=click.IntRange(1), default=8 << 30, help="Largest checkpoint for PUT /model.")
@click.option(
    "--client-timeout",
    type=click.FloatRange(0, min_open=True),
    default=10,
    metavar="SECONDS",
    help="How long a client may stall in a request or an answer.",
)
@click.option("--read-only", is_flag=True, help="Take no updates and no lock, and follow CHECKPOINT as it is replaced.")
def serve(
    checkpoint: str,
    host: str,
    port: int,
    token_file: IO[str] | None,
    checkpoint_every: float,
    max_body_bytes: int,
    max_rows: int,
    max_new_levels: int,
    max_model_bytes: int,
    client_timeout: float,
    read_only: bool,
) -> None:
    """Serve predictions and durable updates over HTTP.

    An update is acknowledged once it is in CHECKPOINT.journal, so a crash loses none. /docs describes the routes.

    \b
    Example:
      streamblr serve m.blr --port 8000
      streamblr serve m.blr --port 8001 --read-only
    """
    with needing_extra("serve"):
        from streamblr.server import serving
        from streamblr.server.bodies import Limits

    limits = Limits(max_body_bytes, max_rows, max_new_levels, max_model_bytes, client_timeout)
    token = _token(token_file)
    serving.serve(checkpoint, host, port, token, limits, checkpoint_every, read_only=read_only, reword=as_flags)
