"""The limits that uvicorn leaves off connections: on their number, their headers' size and doing nothing."""

import asyncio
import logging
import sys
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gptserve.api.errors import error_response
from gptserve.engine.errors import QueueFullError

log = logging.getLogger(__name__)
MAX_HEAD_BYTES = 128 << 10
IDLE_SECONDS = 75  # longer than clients keep idle connections, so that they close first
WANTED_DESCRIPTORS = 10_240  # the most that every macOS grants
RESERVED_DESCRIPTORS = 128  # for all but connections; a server has about 20 open, and a few more as it loads
BUSY_SHARE = 0.9  # of the connections. The rest stay free for /health, and for telling others to come back.


def allowed_connections() -> int:
    """As many as there are file descriptors to spare, once their soft limit is raised where it may be."""
    if sys.platform == "win32":  # Sockets are not counted among its descriptors.
        return WANTED_DESCRIPTORS
    import resource

    def as_number(limit: int) -> int:
        return WANTED_DESCRIPTORS if limit == resource.RLIM_INFINITY else limit

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = as_number(soft)
    if descriptors < (wanted := min(as_number(hard), WANTED_DESCRIPTORS)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            descriptors = wanted
    return max(descriptors - RESERVED_DESCRIPTORS, descriptors // 2)


class ConnectionLimit:
    """Makes room for a new connection by closing the one that has been idle for longest.

    Refusing the new one instead would let idle connections lock everyone out, health checks included.
    A connection is busy from the last byte of its request to the last of its answer, and otherwise idle.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._busy: set[Connection] = set()
        self._idle: dict[Connection, None] = {}  # longest first
        self._warned = False

    @property
    def crowded(self) -> bool:
        return len(self._busy) >= BUSY_SHARE * self._most

    def add(self, connection: "Connection") -> None:
        self._idle[connection] = None
        if len(self._busy) + len(self._idle) > self._most:
            oldest = next(iter(self._idle))
            self.discard(oldest)
            oldest.transport.abort()
            if not self._warned:
                self._warned = True
                log.warning("%d connections are open, so idle ones are closed; raise ulimit -n.", self._most)

    def update(self, connection: "Connection") -> None:
        if connection.busy and connection in self._idle:
            del self._idle[connection]
            self._busy.add(connection)
        elif not connection.busy and connection in self._busy:
            self._busy.remove(connection)
            self._idle[connection] = None

    def discard(self, connection: "Connection") -> None:
        self._busy.discard(connection)
        self._idle.pop(connection, None)


class Connection(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with the limits."""

    def __init__(self, limit: ConnectionLimit, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._limit = limit
        self._head_bytes = 0  # since the last part that was not headers; trailers are headers too
        self._last_seen: tuple[object, float] = (None, 0.0)

    @property
    def busy(self) -> bool:
        """Whether a whole request has come and its answer is still being made."""
        return self._in_request and (bool(self.pipeline) or not self.cycle.more_body)

    @property
    def _in_request(self) -> bool:
        return bool(self.cycle) and not self.cycle.response_complete and not self.transport.is_closing()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._limit.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._limit.discard(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES} bytes.")
        self._limit.update(self)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self.scope["state"]["crowded"] = self._limit.crowded
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._limit.update(self)

    def timeout_keep_alive_handler(self) -> None:
        """`drop_if_idle` does this. After a pause, uvicorn's timer would close on a request that has come."""

    def drop_if_idle(self, now: float) -> None:
        """Outside a request, a client gets IDLE_SECONDS to send the next one or to take more of an answer."""
        state, (before, since) = (self.cycle, self.transport.get_write_buffer_size()), self._last_seen
        if self._in_request or state != before:
            self._last_seen = (state, now)
        elif now - since > IDLE_SECONDS:
            self.transport.abort()


class RefuseWhenCrowded:
    """Middleware that answers 429 to a request which came while too many connections were busy."""

    def __init__(self, app: ASGIApp, exempt: tuple[str, ...]) -> None:
        self._app, self._exempt = app, exempt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope.get("state", {}).get("crowded") and scope["path"] not in self._exempt:
            refusal = QueueFullError("this server's connections are all in use; try again")
            app = await error_response(Request(scope), refusal)
        await app(scope, receive, send)
