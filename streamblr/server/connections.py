"""Connections that a stalled client cannot hold for long, and that never use up the file descriptors.

uvicorn itself times out only the silence between two requests.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SWEEP_SECONDS = 0.25
_SLOWEST_BYTES_A_SECOND = 1024
_SPARE_DESCRIPTORS = 64  # for the journal, checkpoints, children and late imports


def _most_connections() -> float:
    try:
        import resource
    except ImportError:  # Windows has no such limit
        return math.inf
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return math.inf if limit == resource.RLIM_INFINITY else max(limit - _SPARE_DESCRIPTORS, limit // 2)


class Connections:
    """`protocol` is for uvicorn, and `run` drops the clients that have kept the server waiting for `timeout` seconds.

    Each byte of a body or an answer that moves earns a little time back, so a large one may take as long as it needs.
    """

    def __init__(self, timeout: float, count_drop: Callable[[str], None]) -> None:
        self._timeout, self._count_drop, self._most = timeout, count_drop, _most_connections()
        self._open: set[_Connection] = set()

    def protocol(self, **arguments: Any) -> asyncio.Protocol:
        connection = _Connection(**arguments)
        connection.opened, connection.closed = self._admit, self._open.discard
        return connection

    def _admit(self, new: _Connection) -> None:
        self._open.add(new)
        if len(self._open) > self._most:
            waited_for = (one for one in self._open if one.is_clients_turn)
            self._drop(min(waited_for, key=lambda one: one.heard_at), "too_many_connections")

    def _drop(self, connection: _Connection, reason: str) -> None:
        self._open.discard(connection)
        connection.transport.abort()
        self._count_drop(reason)

    async def run(self) -> None:
        # Time is counted in sweeps, so that a pause of the server's own is not held against its clients.
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            for connection in list(self._open):
                if connection.stalled_after(_SWEEP_SECONDS) > self._timeout:
                    self._drop(connection, "timeout")


class _Connection(HttpToolsProtocol):
    opened: Callable[[_Connection], None]
    closed: Callable[[_Connection], None]
    heard_at = _stalled = 0.0
    _unanswered = _unsent = _body_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = time.monotonic()
        self.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed(self)
        super().connection_lost(exc)

    def on_body(self, body: bytes) -> None:
        self._body_bytes += len(body)
        self.heard_at = time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._unanswered += 1
        super().on_message_complete()

    def on_response_complete(self) -> None:
        self._unanswered -= 1
        self._stalled, self.heard_at = 0.0, time.monotonic()
        super().on_response_complete()

    @property
    def is_clients_turn(self) -> bool:
        """To send a request or the rest of one, or to read an answer."""
        return self._unanswered <= 0 or self.transport.get_write_buffer_size() > 0

    def stalled_after(self, seconds: float) -> float:
        """For how long the client has kept the server waiting, now that so many more seconds have passed."""
        unsent = self.transport.get_write_buffer_size()
        moved = self._body_bytes + abs(self._unsent - unsent)
        self._body_bytes, self._unsent = 0, unsent
        is_between_requests = self.timeout_keep_alive_task is not None and not unsent  # which uvicorn times out
        if self.is_clients_turn and not is_between_requests:
            self._stalled = max(0.0, self._stalled + seconds - moved / _SLOWEST_BYTES_A_SECOND)
        return self._stalled
