"""What stands before the routes: who may call them, and the count of those who did."""

from __future__ import annotations

import hmac
import ipaddress
import re
import time
from functools import lru_cache

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from streamblr.server.bodies import refusal
from streamblr.server.metrics import REASON, Metrics

_PUBLIC = ("/health", "/docs", "/openapi.json")
# In a request's scope: whether it lacks the token that the server asks for.
STRANGER = "streamblr.stranger"


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=16)
def _names_this_machine(host: bytes) -> bool:
    name = re.sub(r":\d+$", "", host.decode("latin-1")).strip("[]").lower()
    return name == "localhost" or is_loopback(name)


class Guard:
    def __init__(self, app: ASGIApp, token: str | None, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._token = None if token is None else token.encode()

    def _objection(self, scope: Scope) -> tuple[int, str] | None:
        headers = dict(scope["headers"])
        host = headers.get(b"host", b"localhost")
        if self._token is None:
            # A web page can point its own name at loopback, but cannot hide that name. Nor can it know a token.
            if not _names_this_machine(host):
                return 403, "The Host header must be localhost or a loopback address. Other names need a token."
        else:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            scope[STRANGER] = not (hmac.compare_digest(given.strip(), self._token) and scheme.lower() == b"bearer")
            if scope[STRANGER] and scope["path"] not in _PUBLIC:
                return 401, "Send the server's token in the header 'Authorization: Bearer TOKEN'."
        if (origin := headers.get(b"origin")) is not None and origin.partition(b"://")[2] != host:
            return 403, "Requests from a web page of another Origin are refused."
        # Any page may post a form or plain text without asking first, but not JSON, and may not PUT at all.
        kind = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
        if scope["method"] == "POST" and kind != b"application/json":
            return 415, "Send the body with the header 'Content-Type: application/json'."
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        async def counted(message: Message) -> None:
            if "status" in message:
                self._metrics.observe(scope["path"], message["status"], scope.get(REASON), time.perf_counter() - start)
            await send(message)

        objection = self._objection(scope)
        await (refusal(*objection) if objection else self._app)(scope, receive, counted)
