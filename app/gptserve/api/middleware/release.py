"""Releases what a request holds, such as its engine, when its response has ended."""

from starlette.types import ASGIApp, Receive, Scope, Send

from gptserve.api.request_state import request_state


class ReleaseResources:
    """Closes `RequestState.resources`, however the response ends. A FastAPI dependency would cost more."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with request_state(scope).resources:
            await self._app(scope, receive, send)
