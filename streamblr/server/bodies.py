"""Request bodies: what they hold, and reading them within limits.

The classes describe the bodies for OpenAPI and check everything but the rows, which the model checks.
"""

from __future__ import annotations

import json
import re
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationError

MOST_DEPTH = 16
MOST_DRAWS = 10_000
MOST_DRAWN_NUMBERS = 1_000_000
LONGEST_KEY = 255

Rows = list[dict[str, Any]]
Number = float | list[float | None] | None
compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass(frozen=True)
class Limits:
    """For one request."""

    body_bytes: int
    rows: int
    new_levels: int
    model_bytes: int
    stalled_seconds: float


class Refusal(Exception):
    """A `reason` is for the metrics, where the status alone would not tell it."""

    def __init__(self, status: int, message: str, reason: str | None = None) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def reply(value: Any, status: int = 200) -> Response:
    return Response(compact(value), status, _ADVICE.get(status), "application/json")


def refusal(status: int, detail: str) -> Response:
    return reply({"detail": detail}, status)


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Update(_Body):
    rows: Annotated[Rows, SkipValidation] = Field(description="Each holds the features and the target, by column name.")


class Predict(_Body):
    rows: Annotated[Rows, SkipValidation] = Field(description="Each holds the features, by column name.")
    level: float = Field(0.95, gt=0, lt=1, description="The probability in each interval.")


class Sample(_Body):
    rows: Annotated[Rows | None, SkipValidation] = Field(None, description="Leave out to draw the coefficients.")
    n: int = Field(1, ge=1, le=MOST_DRAWS, description="The number of draws.")
    seed: int | None = Field(None, ge=0, description="The same seed and model give the same draws.")
    group: str | int | None = Field(None, description="Whose coefficients to draw, in a model with groups.")


class Updated(BaseModel):
    accepted: int = Field(description="The rows of this request, which are now durable.")
    repeated: bool = Field(description="Whether an earlier request with this Idempotency-Key had brought them.")


class Swapped(BaseModel):
    rows: int = Field(description="The rows in the model that is now durable and being served.")


class Interval(BaseModel):
    """For a new observation. Lists for several targets, and null for a number that is not finite."""

    prediction: Number
    se: Number
    lower: Number
    upper: Number


class Predictions(BaseModel):
    predictions: list[Interval]
    level: float
    scale: str | list[str] = Field(description="What is predicted, such as 'price' or 'log(price)'.")


class Draws(BaseModel):
    draws: list[list[Number]] = Field(description="For each draw, the mean at each row or else each coefficient.")
    names: list[str] | None = Field(description="The coefficients, if they were drawn.")
    scale: str | list[str]


class Problem(BaseModel):
    detail: str = Field(description="The cause and the way out.")


Body = TypeVar("Body", Update, Predict, Sample)


async def pieces(request: Request, most: int, option: str) -> AsyncIterator[bytes]:
    """The body as it arrives. One that declares more than `most` bytes is refused before any are read."""
    declared = next((int(value) for name, value in request.scope["headers"] if name == b"content-length"), 0)
    received, more = 0, True
    while more and max(declared, received) <= most:
        message = await request.receive()
        if message["type"] != "http.request":
            raise Refusal(400, "The connection closed before the body ended.", "disconnected")
        received, more = received + len(message["body"]), message.get("more_body", False)
        yield message["body"]
    if max(declared, received) > most:
        raise Refusal(413, f"The body is larger than the limit of {most:,} bytes. Send less, or raise `{option}=`.")


def _require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH):
        inside = (item for one in level for item in (one.values() if type(one) is dict else one))
        if not (level := [item for item in inside if type(item) in (dict, list)]):
            return
    raise RecursionError


def _object(data: bytes) -> dict[str, Any]:
    try:
        text = data.decode().removeprefix("\ufeff")
        if not isinstance(value := json.loads(text), dict):
            raise Refusal(422, 'The body must be a JSON object, as in {"rows": [{"column": 1.5}]}.')
        if text.count("[") + text.count("{") > MOST_DEPTH:
            _require_shallow(value)
        if _SURROGATE.search(text):  # half of a pair could become a name that no checkpoint can store
            json.dumps(value, ensure_ascii=False).encode()
    except RecursionError:
        raise Refusal(400, f"The body nests deeper than the limit of {MOST_DEPTH} levels.") from None
    except ValueError as error:
        raise Refusal(400, f"The body is not valid JSON in UTF-8: {error!s:.200}.") from None
    return value


async def read(request: Request, kind: type[Body], limits: Limits) -> Body:
    value = _object(b"".join([piece async for piece in pieces(request, limits.body_bytes, "max_body_bytes")]))
    try:
        body = kind.model_validate(value)
    except ValidationError as error:
        fault, fields = error.errors()[0], ", ".join(kind.model_fields)
        raise Refusal(422, f"{fault['loc'][0]!r:.60}: {fault['msg']}. The body's fields are: {fields}.") from None
    if "rows" in value:
        if not isinstance(rows := value["rows"], list) or not rows:
            raise Refusal(422, "'rows' must be a list of at least one object of column names and values.")
        if len(rows) > limits.rows:
            raise Refusal(
                413, f"{len(rows):,} rows exceed the limit of {limits.rows:,}. Send fewer, or raise `max_rows=`."
            )
    return body
