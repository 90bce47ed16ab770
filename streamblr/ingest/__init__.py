"""Reading sources into a model, with a ledger of what was read and checkpoints to resume from."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from streamblr.checkpoint import Writer
from streamblr.design.columns import Kind, listing
from streamblr.errors import DataError, UsageError
from streamblr.ingest.books import log
from streamblr.ingest.keeper import Keeper, OnProgress, Stopped
from streamblr.ingest.run import Run
from streamblr.ingest.watch import watch as keep_watching
from streamblr.io.files import File
from streamblr.io.opening import TEXT_OPTIONS
from streamblr.io.sources import Input, discover
from streamblr.model import Model

__all__ = ["fit"]


@contextmanager
def _deferred_signals(stop: threading.Event) -> Iterator[None]:
    """SIGINT and SIGTERM set `stop`, and take their usual course after the block. A second one does so at once."""
    numbers = [signal.SIGINT, signal.SIGTERM] if threading.current_thread() is threading.main_thread() else []
    usual = {
        number: handler for number in numbers if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }
    received: list[int] = []

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def defer(number: int, _: object) -> None:
        received.append(number)
        restore()
        stop.set()

    for number in usual:
        signal.signal(number, defer)
    try:
        yield
    finally:
        restore()
    if received:
        signal.raise_signal(received[0])


def _starting_model(writer: Writer | None, restart: bool, options: dict[str, Any]) -> Model:
    if writer is not None and restart:
        if not options.keys() & {"target", "formula"}:
            raise UsageError(
                "`restart=True` discards the checkpoint with its settings, so give `target=` or `formula=` again."
            )
        writer.discard()
    if writer is None or restart or (model := writer.load()) is None:
        return Model(**options)
    columns = model.design.columns if model.design else {}
    categories = [name for name, column in columns.items() if column.kind is Kind.CATEGORY]
    if (settings := model.settings.confirmed(options, writer.name, categories)) != model.settings:
        if settings.missing_values != model.settings.missing_values:
            model.ledger.unfinished = None
        model.restate(settings)
    return model


def _in_reading_order(sources: list[Input], model: Model) -> list[Input]:
    """Each file once, sorted by path. Where age counts rows, they stay in the order in which they were named."""
    files = list({source.path: source for source in sources if isinstance(source, File)}.values())
    forgetting = model.settings.forgetting
    if not forgetting or forgetting.timed:
        files.sort(key=lambda file: file.path)
    return files + [source for source in sources if not isinstance(source, File)]


def fit(
    sources: Any,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    checkpoint_every: float | None = None,
    restart: bool = False,
    count_duplicates: bool = False,
    allow_missing: bool = False,
    watch: bool = False,
    client: Any = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
    **options: Any,
) -> Model:
    """Fit a model to files, folders, globs, URIs, '-' or tables, going on from `checkpoint` if it exists.

    `options` are those of `Model`, and `encoding`, `delimiter`, `decimal` and `date_format` for text files.
    The checkpoint is saved every `checkpoint_every` seconds (by default 10), at the end, after an error, and
    on SIGINT or SIGTERM. With a Dask `client`, its workers read the files. With `watch`, new files are read
    as they land. Setting `stop` ends the run early. Messages go to the logger 'streamblr'.
    """
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise UsageError(f"`threads=` must be from 1 to 1,024, not {threads!r}.")
    if checkpoint_every is not None and not checkpoint_every >= 0:
        raise UsageError(f"`checkpoint_every=` must be 0 or more seconds, not {checkpoint_every!r}.")
    options = {name: value for name, value in options.items() if value is not None}
    text = {name: options.pop(name) for name in TEXT_OPTIONS if name in options}
    stop = stop or threading.Event()
    with ExitStack() as stack:
        writer = None if checkpoint is None else stack.enter_context(Writer(checkpoint))
        model = _starting_model(writer, restart, options)
        ledger, named_features = model.ledger, model.settings.terms is not None
        if not text.items() <= ledger.options.items():
            ledger.unfinished = None
        ledger.options |= text | ({"allow_missing": True} if allow_missing else {})
        ignored = set() if writer is None else {writer.place.path, os.path.abspath(writer.name)}

        def find() -> list[Input]:
            found = discover(sources, known=ledger.paths, ignored=ignored, may_be_empty=watch)
            if found.passed_over and not watch:
                log.info(f"Passed over files that are not tables: {listing(found.passed_over, 5)}.")
            return _in_reading_order(found.sources, model)

        inputs = find()
        piped = not all(isinstance(source, File) for source in inputs)
        if watch and piped:
            raise UsageError("`watch=True` needs files or folders, since a pipe cannot be read again.")
        keeper = Keeper(model, writer, checkpoint_every, stop, on_progress)
        run = Run(keeper, threads, client, count_duplicates, watch)
        keeper.may_save = not piped  # a pipe cannot be resumed, so such a run counts wholly or not at all
        if writer is not None and not piped:
            stack.enter_context(_deferred_signals(stop))
        try:
            keep_watching(run, find) if watch else run.read(inputs)
            keeper.refuse_mostly_missing()
            keeper.may_save = True
        except Stopped:
            pass
        except (DataError, OSError, CancelledError):
            keeper.save()
            raise
        keeper.save()
        if not named_features and model.design is not None:
            names = [term.name for term in model.design.terms]
            log.info(f"Features, by default every other column: {listing(names, 100)}.")
        log.info(str(keeper.counts))
    return model
