"""Refuses requests while nearly all connections are busy, so that some stay free for health checks."""

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from gptserve.api.errors import error_response
from gptserve.api.request_state import request_state
from gptserve.engine.errors import QueueFullError


class LoadShedding:
    """Answers 429 to a request that its connection has marked as `crowded`."""

    def __init__(self, app: ASGIApp, exempt_paths: frozenset[str]) -> None:
        self._app = app
        self._exempt_paths = exempt_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if request_state(scope).crowded and scope["path"] not in self._exempt_paths:
            refusal = QueueFullError("this server's connections are all in use; try again")
            app = await error_response(Request(scope), refusal)
        await app(scope, receive, send)
