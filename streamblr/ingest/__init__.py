"""Reading sources into a model, with a ledger of what was read and checkpoints to resume from."""

from __future__ import annotations

import inspect
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Literal

from streamblr.checkpoint import Writer
from streamblr.design.bad_rows import BadRowError
from streamblr.design.columns import Kind, listing
from streamblr.design.settings import MissingWords, Names
from streamblr.errors import DataError, UsageError, names_unknown_arguments
from streamblr.inference.priors import Stated
from streamblr.ingest.checkpointer import Checkpointer, Counts, OnProgress, Stopped
from streamblr.ingest.pipeline import Pipeline
from streamblr.ingest.recorder import log
from streamblr.ingest.restart import anew, restarted, still_holds
from streamblr.ingest.watch import watch as keep_watching
from streamblr.io.files import File
from streamblr.io.opening import TEXT_OPTIONS
from streamblr.io.pipes import Pipe
from streamblr.io.prior_file import PriorFile, prior_arguments
from streamblr.io.skipping import may_match
from streamblr.io.sources import Found, Input, Sources, discover
from streamblr.model import Model
from streamblr.summaries.forgetting import HalfLife
from streamblr.summaries.window import Duration

__all__ = ["fit"]

# A pipe that is open for so long may be one that never ends.
_LONG_PIPE_SECONDS = 10.0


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


def _starting_model(writer: Writer | None, options: dict[str, Any]) -> Model:
    if writer is None or (stored := writer.load()) is None:
        return Model(**options)
    model = Model.from_checkpoint(stored)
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
    if not model.settings.forgetting.counts_rows:
        files.sort(key=lambda file: file.path)
    return files + [source for source in sources if not isinstance(source, File)]


def _lone_pipe(inputs: list[Input]) -> Pipe:
    if len(inputs) > 1 or not isinstance(inputs[0], Pipe):
        raise UsageError("`watch=True` follows files and folders, or else one pipe. Fit the other sources first.")
    return inputs[0]


@contextmanager
def _offering_to_watch(inputs: list[Input], *, at_once: bool) -> Iterator[None]:
    def offer() -> None:
        for pipe in inputs:
            if isinstance(pipe, Pipe) and not pipe.has_ended:
                log.warning(f"Nothing is saved until {pipe.path} ends. To save as it goes, it needs `watch=True`.")

    timer = threading.Timer(_LONG_PIPE_SECONDS, offer)
    (offer if at_once else timer.start)()
    try:
        yield
    finally:
        timer.cancel()


def _explain_missing_levels(model: Model, counts: Counts) -> None:
    """In a text file, a real level such as NA is taken for a missing value."""
    categories = [name for name in model.missing if model.columns[name].kind is Kind.CATEGORY]
    from_text = any(entry.length and entry.skipped for entry in model.ledger.entries)
    if counts.skipped and categories and from_text and model.settings.missing_values is None:
        log.info(
            f"In text files, words such as NA count as missing, also in {listing(categories, 5)}. If they are real "
            f"levels, fit again and list the words that do mean missing, if any, in `missing_values=`."
        )


@names_unknown_arguments
def fit(
    sources: Sources,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    target: Names = None,
    features: Names = None,
    formula: str | None = None,
    categorical: Names = None,
    weight: str | None = None,
    by: str | None = None,
    where: str | None = None,
    intercept: bool | None = None,
    prior: PriorFile = None,
    prior_mean: Stated = None,
    prior_precision: Stated = None,
    prior_cov: Stated = None,
    ridge: Stated = None,
    noise_precision: Stated = None,
    ard: bool | None = None,
    half_life: HalfLife = None,
    window: Duration = None,
    time: str | None = None,
    allow_future: bool | None = None,
    missing_values: MissingWords = None,
    max_coefficients: int | None = None,
    max_levels: int | None = None,
    max_groups: int | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    threads: int | None = None,
    checkpoint_every: float | None = None,
    restart: bool = False,
    deleted: Literal["keep", "drop"] | None = None,
    count_duplicates: bool = False,
    allow_missing: bool = False,
    skip_bad_rows: bool = False,
    watch: bool = False,
    client: Any = None,
    on_progress: OnProgress | None = None,
    stop: threading.Event | None = None,
) -> Model:
    """Fit a model to files, folders, globs, URIs, '-' or tables, going on from `checkpoint` if it exists.

    The arguments from `target` to `max_groups` are those of `Model`, and the next four describe text files. One that
    is None keeps the checkpoint's setting, or else the default.
    The checkpoint is saved every `checkpoint_every` seconds (by default 10), at the end, after an error, and
    on SIGINT or SIGTERM. With a Dask `client`, its workers read the files. With `watch`, new files are read
    as they land, or a pipe's rows as they arrive. `deleted` says whether the rows of counted files that have left
    the sources are to `'keep'` or to `'drop'`. `skip_bad_rows` leaves out and counts the rows that would be errors.
    Both are remembered. Setting `stop` ends the run early. Messages go to the logger 'streamblr'.
    """
    given = {name: value for name, value in locals().items() if value is not None}
    if threads is not None and not (isinstance(threads, int) and 1 <= threads <= 1024):
        raise UsageError(f"`threads=` must be from 1 to 1,024, not {threads!r}.")
    if checkpoint_every is not None and not checkpoint_every >= 0:
        raise UsageError(f"`checkpoint_every=` must be 0 or more seconds, not {checkpoint_every!r}.")
    if deleted not in (None, "keep", "drop"):
        raise UsageError(f"`deleted=` must be 'keep' or 'drop', not {deleted!r:.60}.")
    options = prior_arguments({name: given[name] for name in inspect.signature(Model).parameters if name in given})
    text = {name: given[name] for name in TEXT_OPTIONS if name in given}
    reading = {"count_duplicates": count_duplicates}
    stop, counts = stop or threading.Event(), Counts()
    with ExitStack() as stack:
        writer = None if checkpoint is None else stack.enter_context(Writer(checkpoint))
        model = restarted(writer, options, text | reading) if writer and restart else _starting_model(writer, options)
        if writer and not restart and writer.has_staged():
            log.info(f"A restart of {writer.name} is unfinished. To go on with that, pass `restart=True` again.")
        ignored = set() if writer is None else {writer.place.path, os.path.abspath(writer.name)}
        date_format = date_format or model.ledger.options.get("date_format")

        def find() -> tuple[Found, list[Input]]:
            found = discover(sources, known=model.ledger.paths, ignored=ignored, may_be_empty=watch, quiet=watch)
            if found.passed_over and not watch:
                log.info(f"Passed over files that are not tables: {listing(found.passed_over, 5)}.")
            every = _in_reading_order(found.sources, model)
            wanted = [one for one in every if may_match(model.settings, one, date_format)]
            counts.ruled_out = len(every) - len(wanted)
            return found, wanted

        found, inputs = find()
        if restart and not still_holds(model, inputs):
            model = anew(model, options)
        ledger, named_features = model.ledger, model.settings.terms is not None
        if not text.items() <= ledger.options.items():
            ledger.unfinished = None
        checkpointer = Checkpointer(model, writer, counts, checkpoint_every, stop, on_progress)
        remembered = {name: given[name] for name in ("allow_missing", "deleted", "skip_bad_rows") if given.get(name)}
        checkpointer.has_new_answer = bool(model.n_rows) and not remembered.items() <= ledger.options.items()
        ledger.options |= text | remembered
        if model.settings.allow_future and "time_limit" in ledger.options:
            raise UsageError(
                "This model has left out times in the future as bad rows, so `allow_future=True` needs `restart=True`."
            )
        piped = not all(isinstance(source, File) for source in inputs)
        endless = _lone_pipe(inputs) if watch and piped else None
        pipeline = Pipeline(checkpointer, threads, client, count_duplicates)
        # A pipe cannot be resumed, so unless it is watched, its run counts wholly or not at all.
        checkpointer.may_save, checkpointer.is_watching = watch or not piped, watch
        if writer is not None and checkpointer.may_save:
            stack.enter_context(_deferred_signals(stop))
        elif writer is not None:
            stack.enter_context(_offering_to_watch(inputs, at_once=checkpoint_every is not None))
        try:
            if endless:
                from streamblr.ingest.endless import follow

                follow(checkpointer, endless, threads)
            elif watch:
                keep_watching(pipeline, find)
            else:
                pipeline.read(found, inputs)
            checkpointer.refuse_all_filtered()
            checkpointer.refuse_mostly_missing()
            checkpointer.may_save = finished = True
        except Stopped:
            finished = bool(endless and model.n_rows)
            model.contents.catch_up(checkpointer.reader)
        except (DataError, OSError, CancelledError) as error:
            with suppress(DataError):  # the first error is the one to report
                checkpointer.save(finished=bool(endless and model.n_rows))
            if isinstance(error, BadRowError) and not ledger.options.get("skip_bad_rows"):
                raise BadRowError(f"{error} To leave out such rows and go on, pass `skip_bad_rows=True`.") from None
            raise
        checkpointer.save(finished=finished)
        if not named_features and model.design is not None:
            names = [term.name for term in model.design.terms]
            log.info(f"Features, by default every other column: {listing(names, 100)}.")
        log.info(str(counts))
        if window_of_model := model.settings.window:
            log.info(f"The window of {window_of_model} holds {model.n_rows:,} rows.")
        _explain_missing_levels(model, checkpointer.counts)
        model.report_unused_prior()
    return model
