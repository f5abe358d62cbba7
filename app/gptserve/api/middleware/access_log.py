"""Gives each request an id, and logs and counts it when it ends. No text of a client's is logged."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gptserve.api.app_state import app_state
from gptserve.api.errors import speaks_anthropic
from gptserve.api.request_state import request_state

log = logging.getLogger(__name__)
REQUEST_ID_PATTERN = re.compile(rb"[\w-]{8,64}")
CLIENT_LEFT_STATUS = 499  # This is nginx's status for a client that left before the answer began.


class AccessLog:
    """Writes one line for each request, but for those to `quiet_paths` only when they fail."""

    def __init__(self, app: ASGIApp, quiet_paths: frozenset[str]) -> None:
        self._app = app
        self._quiet_paths = quiet_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request_id = _request_id(scope)
        state = request_state(scope)
        status = CLIENT_LEFT_STATUS
        started = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
                if speaks_anthropic(scope):
                    message["headers"].append((b"request-id", request_id.encode()))
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            route = _declared_route(scope)
            app_state(scope).metrics.requests.labels(route, status).inc()
            if status != 200 or route not in self._quiet_paths:
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
                ms = round(1000 * (time.perf_counter() - started), 1)
                fields = {"id": request_id, "method": method, "route": route, "status": status, "ms": ms}
                if state.generation:
                    fields |= vars(state.generation)
                log.info("request", extra={"fields": fields})


def _request_id(scope: Scope) -> str:
    """The id that a proxy or a client gave, if it is plainly an id and no other text; or else a new one."""
    given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
    return given.decode() if REQUEST_ID_PATTERN.fullmatch(given) else secrets.token_hex(8)


def _declared_route(scope: Scope) -> str:
    """The route as it was declared, because the path itself is a client's text."""
    if "route" in scope:
        return str(scope["route"].path)
    return next((str(route.path) for route in scope["app"].routes if route.path == scope["path"]), "other")
