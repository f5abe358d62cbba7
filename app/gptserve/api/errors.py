"""One JSON shape for every error, and the status that each kind gets."""

import json
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from gptserve.api.app_state import app_state
from gptserve.engine.errors import (
    ContextLengthError,
    InvalidRequestError,
    QueueFullError,
    UnavailableError,
    UnknownModelError,
)

# It writes only ASCII, since clients split lines at U+2028 and U+0085 too. A dataclass becomes its fields.
to_json = json.JSONEncoder(separators=(",", ":"), default=vars, check_circular=False).encode


@dataclass(frozen=True)
class Problem:
    """An error as OpenAI words one. `param` is the field at fault, if there is one."""

    message: str
    type: str
    param: str | None
    code: str


@dataclass(frozen=True)
class ErrorBody:
    """The body of every error response, and the last event of a stream that fails."""

    error: Problem


# The first kind that matches counts, so a subclass comes before its base.
STATUSES: list[tuple[type[Exception], int, str]] = [
    (UnknownModelError, 404, "model_not_found"),
    (ContextLengthError, 400, "context_length_exceeded"),
    (InvalidRequestError, 400, "invalid_request"),
    (QueueFullError, 429, "queue_full"),
    (UnavailableError, 503, "unavailable"),
]


def explain(error: Exception) -> tuple[int, ErrorBody]:
    """The status and the body for an HTTPException or one of the kinds in STATUSES."""
    if isinstance(error, HTTPException):
        status = error.status_code
        code = HTTPStatus(status).name.lower()
        message = error.detail
    else:
        status, code = next((status, code) for kind, status, code in STATUSES if isinstance(error, kind))
        message = str(error)
    return status, ErrorBody(Problem(message, _openai_type(status), getattr(error, "param", None), code))


def _openai_type(status: int) -> str:
    if status >= 500:
        return "server_error"
    return "rate_limit_error" if status == 429 else "invalid_request_error"


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        route = f"{http.method} {http.scope['path']!a:.200}"
        problem = f"{error.detail}: this server has no route {route}; /docs lists those that it has"
        error = HTTPException(error.status_code, problem, error.headers)
    status, body = explain(error)
    headers = getattr(error, "headers", None)
    if status == 429:
        headers = {"Retry-After": str(app_state(http.scope).backoff.seconds())}
    return Response(to_json(body), status, headers, "application/json")
