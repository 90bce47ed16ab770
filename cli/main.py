"""The entry point: the commands, and how errors, messages and signals reach the user."""

import logging
import os
import signal
import sys

import click

from streamblr.errors import StreamblrError, UsageError

from .evaluate import evaluate
from .fit import fit
from .merge import merge
from .predict import predict
from .remove import remove
from .report import report
from .serve import serve
from .show import show
from .terminal import Interrupted, Notes, say
from .tune import tune
from .verify import verify


def _interrupt(number: int, _: object) -> None:
    raise Interrupted(number)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
            sys.stdout.flush()
        except StreamblrError as error:
            say(f"Error: {error}")
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except BrokenPipeError:
            raise
        except OSError as error:
            say(f"Error: {error.filename or 'The output'}: {error.strerror or error}.")
            os._exit(1)  # leaving in order would try to flush that output again
        except MemoryError:
            say("Error: Out of memory. Use fewer --threads, columns or levels.")
            ctx.exit(1)
        except Interrupted as interrupted:
            ctx.exit(128 + interrupted.number)


@click.group(
    cls=_Commands,
    commands=[fit, show, predict, evaluate, verify, report, tune, merge, remove, serve],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="streamblr")
def streamblr() -> None:
    """Exact Bayesian linear regression for data that never stops or never fits in memory.

    \b
    Example:
      streamblr fit sales/ --target price --checkpoint m.blr
      streamblr predict m.blr new.csv --output predictions.csv
    """


def main() -> None:
    # BLAS is held to one thread anyway, and this spares it from starting the others.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # closed by whoever started us
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("streamblr")
    logger.setLevel(logging.INFO)
    logger.addHandler(Notes())
    logger.propagate = False
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, _interrupt)
    streamblr(prog_name="streamblr")
