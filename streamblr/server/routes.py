"""The routes. They read their own bodies, so that the limits apply before anything is parsed."""

from __future__ import annotations

import asyncio
import copy
import logging
import math
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import lru_cache
from importlib.metadata import version
from typing import Any

import numpy as np
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.routing import APIRoute
from pydantic import BaseModel

from streamblr.errors import CheckpointError, StreamblrError, UndeterminedError
from streamblr.groups.views import Group
from streamblr.inference.prediction import quantile
from streamblr.model import Model
from streamblr.results.formatting import jsonable
from streamblr.server import bodies
from streamblr.server.bodies import Limits, Refusal, read, refusal, reply
from streamblr.server.child import Child
from streamblr.server.columns import example_row, row_schema
from streamblr.server.guard import STRANGER
from streamblr.server.metrics import CONTENT_TYPE, REASON, Metrics
from streamblr.server.replica import Replica
from streamblr.server.store import Store
from streamblr.server.upload import received_model

log = logging.getLogger("streamblr")

_FIELDS = tuple(bodies.Interval.model_fields)
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A request that repeats a key of the last 24 hours is applied once.",
    "schema": {"type": "string", "minLength": 1, "maxLength": bodies.LONGEST_KEY},
}
_CHECKPOINT = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
_reach = lru_cache(maxsize=64)(lambda level, dof: float(quantile(level, dof)))


def _scale(model: Model) -> str | list[str]:
    names = model.settings.target_names
    return names[0] if len(names) == 1 else names


def _intervals(model: Model, body: bodies.Predict) -> list[dict[str, Any]]:
    each: Any
    if len(body.rows) == 1 and len(model.settings.targets) == 1 and isinstance(body.rows[0], dict):
        # The usual request stays clear of arrays, which would cost it more than the prediction does.
        mean, se, _, dof = model.predict(body.rows[0])
        reach = _reach(body.level, dof) * float(se)
        each = [[value if math.isfinite(value) else None for value in (mean, se, mean - reach, mean + reach)]]
    else:
        found = model.predict_rows(body.rows, warn=False)
        with np.errstate(all="ignore"):
            each = jsonable(np.stack([found.mean, found.se, *found.interval(body.level)], axis=1))
    return [dict(zip(_FIELDS, values, strict=True)) for values in each]


def _drawn_from(model: Model, group: str | int | None) -> Model | Group:
    if model.settings.by is None and group is None:
        return model
    if model.settings.by is None or group is None or group not in model.groups:
        raise Refusal(422, "To draw coefficients, give a known 'group' if the model has groups, and otherwise none.")
    return model.groups[group]


def _draws(model: Model, body: bodies.Sample) -> dict[str, Any]:
    if body.rows is not None and body.group is not None:
        raise Refusal(422, "Give 'rows' or 'group', not both: each row names its own group.")
    source = model if body.rows else _drawn_from(model, body.group)
    names = None if body.rows else source.names
    if (count := body.n * len(body.rows or names or ()) * len(model.settings.targets)) > bodies.MOST_DRAWN_NUMBERS:
        raise Refusal(413, f"The draws hold {count:,} numbers, past the limit of {bodies.MOST_DRAWN_NUMBERS:,}.")
    with np.errstate(all="ignore"):
        draws = model.sample(body.n, body.seed, body.rows) if body.rows else source.sample(body.n, body.seed)
    return {"draws": jsonable(draws), "names": names, "scale": _scale(model)}


def _key(request: Request) -> str | None:
    keys = request.headers.getlist("idempotency-key")
    if keys and not (len(keys) == 1 and 0 < len(keys[0]) <= bodies.LONGEST_KEY):
        raise Refusal(400, f"Send one Idempotency-Key of 1 to {bodies.LONGEST_KEY} characters.")
    return keys[0] if keys else None


def _writable(source: Store | Replica) -> Store:
    if isinstance(source, Replica):
        raise Refusal(403, "This server is read-only. Send changes to one started without `read_only=`.", "read_only")
    return source


async def _summary(source: Store | Replica) -> Response:
    if source.is_large and await asyncio.to_thread(source.is_on_disk):
        child = Child("summary", source.path)
        try:
            with suppress(CheckpointError, OSError):  # the model in memory can still answer, or say what is wrong
                pieces = await asyncio.to_thread(list, child.output())
                if await asyncio.to_thread(source.is_on_disk):
                    return StreamingResponse(_one_by_one(pieces), media_type="application/json")
        finally:
            child.kill()
    table = source.model.summary()
    return await asyncio.to_thread(lambda: reply(table.to_dict()))


async def _one_by_one(pieces: list[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)


def _with_columns(schema: dict[str, Any], model: Model) -> dict[str, Any]:
    """The OpenAPI document, with rows as this model takes them."""
    schema = copy.deepcopy(schema)
    for path, learning in ("/update", True), ("/predict", False), ("/sample", False):
        body = schema["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        rows = body["schema"]["properties"]["rows"]
        rows.get("anyOf", [rows])[0]["items"] = row_schema(model, learning=learning)
        body["example"] = {"rows": [example_row(model, learning=learning)]}
    return schema


class _RequestOnlyRoute(APIRoute):
    """For endpoints that take the request and return the response, which leaves FastAPI no arguments to resolve."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        return self.endpoint


def _answer_errors(app: FastAPI, reword: Callable[[str], str]) -> None:
    @app.exception_handler(Refusal)
    async def refused(request: Request, error: Refusal) -> Response:
        request.scope[REASON] = error.reason
        return refusal(error.status, reword(str(error)))

    @app.exception_handler(StreamblrError)
    async def rejected(request: Request, error: StreamblrError) -> Response:
        request.scope[REASON] = "undetermined" if isinstance(error, UndeterminedError) else None
        status = 503 if isinstance(error, CheckpointError) else 409 if isinstance(error, UndeterminedError) else 422
        return refusal(status, reword(str(error)))

    @app.exception_handler(Exception)
    async def failed(request: Request, error: Exception) -> Response:
        log.error(f"Error: {request.scope['path']} failed with {error!r:.300}")
        answer = refusal(500, "The server failed, and its log says why.")
        answer.headers["Connection"] = "close"  # Starlette raises the error again, and uvicorn then hangs up
        return answer


def _described(body: type[BaseModel] | None = None, answer: type[BaseModel] | None = None, **more: Any) -> Any:
    """The arguments that tell OpenAPI about a route."""
    if body is not None:
        more["requestBody"] = {"required": True, "content": {"application/json": {"schema": body.model_json_schema()}}}
    return {
        "response_model": answer,
        "responses": {"4XX": {"model": bodies.Problem, "description": "Refused, and nothing has changed."}},
        "openapi_extra": more | {"security": [{}, {"token": []}]},
    }


def application(source: Store | Replica, limits: Limits, metrics: Metrics, reword: Callable[[str], str]) -> FastAPI:
    app = FastAPI(
        title="streamblr",
        version=version("streamblr"),
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        # Otherwise every request looks for an OpenTelemetry provider, which this process never sets up.
        telemetry={"tracing": False, "metrics": False, "logs": False},
    )
    app.router.route_class = _RequestOnlyRoute
    _answer_errors(app, reword)
    summarising, loading = asyncio.Lock(), asyncio.Lock()  # each takes about as much memory as the model

    @app.post("/update", **_described(bodies.Update, bodies.Updated, parameters=[_KEY]))
    async def update(request: Request) -> Response:
        """Learn all of the rows or none. The answer comes once they are durable."""
        store = _writable(source)
        rows = (await read(request, bodies.Update, limits)).rows
        repeated = await store.update(rows, _key(request), limits.new_levels)
        return reply({"accepted": len(rows), "repeated": repeated})

    @app.put("/model", **_described(None, bodies.Swapped, requestBody=_CHECKPOINT))
    async def model(request: Request) -> Response:
        """Serve this checkpoint from now on, in place of the model and all that it has learned."""
        store = _writable(source)
        new = await received_model(request, store.path, limits.model_bytes, loading)
        rows = new.n_rows
        await store.swap(new)
        return reply({"rows": rows})

    @app.post("/predict", **_described(bodies.Predict, bodies.Predictions))
    async def predict(request: Request) -> Response:
        """The prediction for each row, with its standard error and a central interval."""
        body = await read(request, bodies.Predict, limits)
        model = source.model
        return reply({"predictions": _intervals(model, body), "level": body.level, "scale": _scale(model)})

    @app.post("/sample", **_described(bodies.Sample, bodies.Draws))
    async def sample(request: Request) -> Response:
        """Thompson draws of the mean, jointly at the rows, or draws of the coefficients."""
        body = await read(request, bodies.Sample, limits)
        return reply(_draws(source.model, body))

    @app.get("/summary", **_described())
    async def summary(_: Request) -> Response:
        """What `streamblr show --json` prints."""
        async with summarising:
            return await _summary(source)

    @app.get("/health")
    async def health(_: Request) -> Response:
        """Answers once the model is loaded. It needs no token."""
        return reply({"status": "ok"})

    @app.get("/metrics", response_class=Response, **_described())
    async def prometheus(_: Request) -> Response:
        """Counts and timings in Prometheus' text format."""
        return Response(metrics.text(), media_type=CONTENT_TYPE)

    schema = app.openapi()
    schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}

    @app.get("/openapi.json", include_in_schema=False)
    async def described(request: Request) -> Response:
        return reply(schema if request.scope.get(STRANGER) else _with_columns(schema, source.model))

    # The router tries the routes in order, and FastAPI's pages of documentation come first.
    app.router.routes.sort(key=lambda route: not isinstance(route, APIRoute))
    return app
