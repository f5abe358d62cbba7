"""One JSON shape for every error, and the status that each kind gets."""

import json
import math
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from gptserve.engine.errors import (
    ContextLengthError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
    UnknownModelError,
)

RETRIES_PER_SECOND, LONGEST_BACKOFF = 20, 10

# ASCII only: clients split lines on U+2028 and U+0085 too. A dataclass is written as its fields.
to_json = json.JSONEncoder(separators=(",", ":"), default=vars, check_circular=False).encode


@dataclass(frozen=True)
class Problem:
    message: str
    type: str
    param: str | None
    code: str


@dataclass(frozen=True)
class ErrorBody:
    error: Problem


STATUSES: list[tuple[type[Exception], int, str]] = [
    (UnknownModelError, 404, "model_not_found"),
    (ContextLengthError, 400, "context_length_exceeded"),
    (InvalidRequestError, 400, "invalid_request"),
    (QueueFullError, 429, "queue_full"),
    (UnavailableError, 503, "unavailable"),
]
ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorBody} for status in (400, 401, 403, 404, 413, 429, 503)
}


def explain(error: Exception) -> tuple[int, ErrorBody]:
    if isinstance(error, HTTPException):
        status, message, code = error.status_code, error.detail, HTTPStatus(error.status_code).name.lower()
    else:
        status, code = next((status, code) for kind, status, code in STATUSES if isinstance(error, kind))
        message = str(error)
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return status, ErrorBody(Problem(message, kind, getattr(error, "param", None), code))


class Backoff:
    """Spreads out the retries of refused clients, so that they take little from those who got in."""

    def __init__(self) -> None:
        self._booked_until = 0.0

    def seconds(self) -> int:
        now = time.monotonic()
        wait = min(max(0.0, self._booked_until - now) + 1 / RETRIES_PER_SECOND, LONGEST_BACKOFF)
        self._booked_until = now + wait
        return math.ceil(wait)


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        route = f"{http.method} {http.scope['path']!a:.200}"
        problem = f"{error.detail}: this server has no route {route}; /docs lists those that it has"
        error = HTTPException(error.status_code, problem, error.headers)
    status, body = explain(error)
    headers = (
        {"Retry-After": str(http.app.state.backoff.seconds())}
        if status == 429
        else getattr(error, "headers", None)
    )
    return Response(to_json(body), status, headers, "application/json")
