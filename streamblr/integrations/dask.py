"""A Dask client for `streamblr.fit(..., client=)`."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from typing import Any

from distributed import Client, KilledWorker, LocalCluster

from streamblr import StreamblrError


@contextmanager
def connected(scheduler: str, workers: int) -> Iterator[Any]:
    """A client of the scheduler at an address, or of so many `workers` on this machine for 'local'."""
    with ExitStack() as stack:
        target: Any = scheduler
        if scheduler == "local":
            # Without the scheduler's own options, it would serve HTTP on every interface.
            quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs=quiet,
                silence_logs=logging.CRITICAL,
            )
            target = stack.enter_context(cluster)
        try:
            client = stack.enter_context(Client(target, timeout=10, set_as_default=False))
        except (OSError, ValueError) as error:
            raise StreamblrError(f"No Dask scheduler answers at {scheduler}: {error}. Check `scheduler=`.") from None
        try:
            yield client
        except (CancelledError, KilledWorker, OSError) as error:
            raise StreamblrError(
                f"The cluster failed ({type(error).__name__}). Run the same command again to go on from the checkpoint."
            ) from None
