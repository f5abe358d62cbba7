"""The JSON shape of an error, OpenAI's or Anthropic's, and the status that each kind gets."""

import json
from dataclasses import dataclass, replace
from http import HTTPStatus
from typing import Literal

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Scope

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
    """The body of an error response, and the last event of a stream that fails."""

    error: Problem


@dataclass(frozen=True)
class AnthropicErrorBody:
    """The same for Anthropic's clients, with their names for the problem's type."""

    type: Literal["error"]
    error: Problem


ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "api_error",
}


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


def in_anthropics_shape(status: int, body: ErrorBody) -> AnthropicErrorBody:
    problem = replace(body.error, type=ANTHROPIC_TYPES.get(status, "invalid_request_error"))
    if problem.code == "context_length_exceeded":  # Anthropic has no codes, so clients look for its words.
        problem = replace(problem, message=f"prompt is too long: {problem.message}")
    return AnthropicErrorBody("error", problem)


def speaks_anthropic(scope: Scope) -> bool:
    """Whether a request is for Anthropic's routes, or from a client of Anthropic's for any other."""
    path: str = scope["path"].removeprefix(scope.get("root_path", ""))
    return path.startswith("/v1/messages") or any(
        name == b"anthropic-version" for name, _ in scope["headers"]
    )


async def error_response(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        route = f"{http.method} {http.scope['path']!a:.200}"
        problem = f"{error.detail}: this server has no route {route}; /docs lists those that it has"
        error = HTTPException(error.status_code, problem, error.headers)
    status, body = explain(error)
    headers = getattr(error, "headers", None)
    if status == 429:
        headers = {"Retry-After": str(app_state(http.scope).backoff.seconds())}
    shaped = in_anthropics_shape(status, body) if speaks_anthropic(http.scope) else body
    return Response(to_json(shaped), status, headers, "application/json")
