"""Starting and stopping the server."""

from __future__ import annotations

import asyncio
import logging
import os
import signal
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import uvicorn

from streamblr.checkpoint import Writer, missing
from streamblr.checkpoint.places import OnDisk, place_of
from streamblr.errors import UsageError
from streamblr.sequential import warm_up
from streamblr.server.bodies import Limits
from streamblr.server.connections import Connections
from streamblr.server.guard import Guard, is_loopback
from streamblr.server.metrics import Metrics
from streamblr.server.replica import Replica
from streamblr.server.routes import application
from streamblr.server.store import Store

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


async def _run(server: uvicorn.Server, listener: socket.socket, source: Store | Replica, clients: Connections) -> None:
    running, sweeping = asyncio.create_task(source.run()), asyncio.create_task(clients.run())
    running.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        sweeping.cancel()
        source.stop()
        await running


def serve(
    path: str,
    host: str,
    port: int,
    token: str | None,
    limits: Limits,
    checkpoint_every: float,
    *,
    read_only: bool = False,
    reword: Callable[[str], str] = str,
) -> None:
    """Serve until SIGINT or SIGTERM, and then fold the journal into the checkpoint. For the main thread.

    `reword` is applied to each refusal, so that it can name a limit as whoever started the server would set it.
    """
    place = place_of(path)
    if not (read_only or isinstance(place, OnDisk)):
        raise UsageError(
            f"Taking updates needs a local disk for the journal. Copy {place.name} to one, or pass `read_only=True`."
        )
    if isinstance(place, OnDisk) and not place.exists():
        raise missing(place.name)
    with _listen(host, port, token) as listener, ExitStack() as stack:
        source: Store | Replica
        if isinstance(place, OnDisk) and not read_only:
            stack.enter_context(Writer(path))
            source = Store(place, checkpoint_every)
        else:
            source = Replica(path)
        warm_up(groups=source.model.settings.by is not None)
        metrics = Metrics(source)
        app = Guard(application(source, limits, metrics, reword), token, metrics)
        clients = Connections(limits.stalled_seconds, metrics.count_refusal)
        server = uvicorn.Server(uvicorn.Config(app, http=clients.protocol, **UVICORN))  # type: ignore[arg-type]
        # uvicorn raises its signal again after serving, and that must not cut the last fold short.
        usual = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            address, port = listener.getsockname()[:2]
            url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
            log.info(f"Serving {place.name} ({source.model.n_rows:,} rows) at {url}, with its routes at /docs.")
            with asyncio.Runner(loop_factory=_new_loop) as runner:
                runner.run(_run(server, listener, source, clients))
        finally:
            for number, handler in usual.items():
                signal.signal(number, handler)


def _new_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:  # it does not exist for Windows
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()
