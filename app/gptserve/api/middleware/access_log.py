"""Gives each request an id, and logs and counts it when it ends. No text of a client's is logged."""

import logging
import re
import secrets
import time
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gptserve.api.observability.metrics import Metrics

log = logging.getLogger(__name__)
CLIENT_ID = re.compile(rb"[\w-]{8,64}")  # a proxy's own id is kept, if it is plainly one
PROBES = ("/health", "/metrics")  # logged only when they fail
CLIENT_LEFT = 499  # as nginx has it


class AccessLog:
    """A route may add fields to the line, in `scope["state"]["logged"]`."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        id_ = given.decode() if CLIENT_ID.fullmatch(given) else secrets.token_hex(8)
        status, started = CLIENT_LEFT, time.perf_counter()
        logged: dict[str, object] = {}
        scope.setdefault("state", {})["logged"] = logged

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, headers = message["status"], message.get("headers", ())
                message["headers"] = [*headers, (b"x-request-id", id_.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            status = 500
            raise
        finally:
            route = self._route(scope)
            self._metrics.requests.labels(route, status).inc()
            if status != 200 or route not in PROBES:
                method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
                ms = round(1000 * (time.perf_counter() - started), 1)
                fields = {"id": id_, "method": method, "route": route, "status": status, "ms": ms}
                log.info("request", extra={"fields": fields | logged})

    def _route(self, scope: Scope) -> str:
        """As it was declared, because a path is a client's text."""
        if "route" in scope:
            return str(scope["route"].path)
        app, path = scope["app"], scope["path"]
        return path if path in (app.docs_url, app.openapi_url) or path in app.openapi()["paths"] else "other"
