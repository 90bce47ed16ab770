"""`streamblr serve`: a model behind HTTP, whose updates are durable before they are acknowledged."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from streamblr.checkpoint import Writer, missing
from streamblr.checkpoint.places import OnDisk
from streamblr.errors import UsageError
from streamblr.sequential import warm_up
from streamblr.server.bodies import Limits
from streamblr.server.guard import Guard, is_loopback
from streamblr.server.metrics import Metrics
from streamblr.server.routes import application
from streamblr.server.store import Store

__all__ = ["Limits", "serve"]

log = logging.getLogger("streamblr")
UVICORN: dict[str, Any] = {
    "access_log": False,
    "lifespan": "off",
    "log_config": None,
    "log_level": "critical",
    "proxy_headers": False,
    "timeout_graceful_shutdown": 5,
    "ws": "none",
}


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda info: info[0] != socket.AF_INET)
        if token is None and not is_loopback(str(address[0])):
            raise UsageError(
                f"Other machines can reach {host}, so it needs a bearer token. Set STREAMBLR_TOKEN or give "
                f"`token_file=`, or keep the default `host=`."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise UsageError(f"Cannot listen on {host} port {port}: {reason}. Choose another `port=` or `host=`.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _run(server: uvicorn.Server, listener: socket.socket, store: Store) -> None:
    committing = asyncio.create_task(store.run())
    committing.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        store.stop()
        await committing


def serve(
    path: str,
    host: str,
    port: int,
    token: str | None,
    limits: Limits,
    checkpoint_every: float,
    reword: Callable[[str], str] = str,
) -> None:
    """Serve until SIGINT or SIGTERM, and then fold the journal into the checkpoint. For the main thread.

    `reword` is applied to each refusal, so that it can name a limit as whoever started the server would set it.
    """
    writer = Writer(path)
    if not isinstance(writer.place, OnDisk):
        raise UsageError(f"Serving needs a local disk for its journal. Copy {writer.name} to one and serve that.")
    if not os.path.exists(writer.place.path):
        raise missing(writer.name)
    with _listen(host, port, token) as listener, writer:
        warm_up()
        store = Store(writer, checkpoint_every)
        metrics = Metrics(store)
        app = Guard(application(store, limits, metrics, reword), token, metrics)
        server = uvicorn.Server(uvicorn.Config(app, **UVICORN))
        # uvicorn raises its signal again after serving, and that must not cut the last fold short.
        usual = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            address, port = listener.getsockname()[:2]
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            log.info(f"Serving {writer.name} ({store.model.n_rows:,} rows) at {url}, with its routes at /docs.")
            with asyncio.Runner(loop_factory=_new_loop) as runner:
                runner.run(_run(server, listener, store))
            log.info(f"Saved {writer.name} with {store.model.n_rows:,} rows.")
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # it does not exist for Windows
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
