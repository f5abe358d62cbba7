"""The limits that uvicorn leaves off connections: on their number, their headers and their idle time."""

import asyncio
import logging
import sys
from contextlib import suppress
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gptserve.api.request_state import request_state

log = logging.getLogger(__name__)

# These limits were set by hand. The head has room for a long prompt in the query of `GET /generate`.
# Clients keep idle connections for less time than we do, so that they are the ones to close them.
# A client that takes nothing of a stream gets the minute that nginx allows by default.
MAX_HEAD_BYTES = 128 << 10
IDLE_SECONDS = 75
SEND_TIMEOUT_SECONDS = 60

WANTED_DESCRIPTORS = 10_240  # This is the most that every macOS grants.
RESERVED_DESCRIPTORS = 128  # Besides connections, a server has about 20 open, and a few more as it loads.
BUSY_SHARE = 0.9  # The other connections stay free for /health, and for telling clients to come back.


def allowed_connections() -> int:
    """As many as there are file descriptors to spare, once their soft limit is raised where it may be."""
    if sys.platform == "win32":  # Sockets are not counted among its descriptors.
        return WANTED_DESCRIPTORS
    import resource

    def as_number(limit: int) -> int:
        return WANTED_DESCRIPTORS if limit == resource.RLIM_INFINITY else limit

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    descriptors = as_number(soft)
    wanted = min(as_number(hard), WANTED_DESCRIPTORS)
    if descriptors < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            descriptors = wanted
    return max(descriptors - RESERVED_DESCRIPTORS, descriptors // 2)


class ConnectionLimit:
    """Makes room for a new connection by closing the one that has been idle for longest.

    Refusing the new one instead would let idle connections lock everyone out, health checks included.
    A connection is busy from the last byte of its request to the last of its answer, and otherwise idle.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._busy: set[Connection] = set()
        self._idle: dict[Connection, None] = {}  # The one that has been idle for longest comes first.
        self._warned = False

    @property
    def crowded(self) -> bool:
        return len(self._busy) >= BUSY_SHARE * self._capacity

    def add(self, connection: "Connection") -> None:
        self._idle[connection] = None
        if len(self._busy) + len(self._idle) > self._capacity:
            oldest = next(iter(self._idle))
            self.discard(oldest)
            oldest.transport.abort()
            if not self._warned:
                self._warned = True
                log.warning(
                    "%d connections are open, so idle ones are closed; raise ulimit -n.", self._capacity
                )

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
        self._head_bytes = 0  # It counts from the last byte of a body, so that it bounds trailers too.
        self._progress: object = None
        self._idle_since = 0.0
        self._blocked_since: float | None = None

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
        request_state(cast(Scope, self.scope)).crowded = self._limit.crowded
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._limit.update(self)

    def resume_writing(self) -> None:
        self._blocked_since = None
        super().resume_writing()

    def timeout_keep_alive_handler(self) -> None:
        """`enforce_timeouts` does this. After a pause, uvicorn would close on a request that has come."""

    def enforce_timeouts(self, now: float) -> None:
        """Drop a client that does nothing. `now` is from a clock that leaves out pauses of the process."""
        self._drop_if_idle(now)
        self._drop_if_not_reading(now)

    def _drop_if_idle(self, now: float) -> None:
        """Outside a request, a client gets IDLE_SECONDS to send the next one or to take more of an answer."""
        progress = (self.cycle, self.transport.get_write_buffer_size())
        if self._in_request or progress != self._progress:
            self._progress = progress
            self._idle_since = now
        elif now - self._idle_since > IDLE_SECONDS:
            self.transport.abort()

    def _drop_if_not_reading(self, now: float) -> None:
        """A stream whose writes stay blocked is aborted, which its response sees as a hang-up."""
        if not (self._in_request and self.flow.write_paused):
            return
        if self._blocked_since is None:
            self._blocked_since = now
        elif now - self._blocked_since > SEND_TIMEOUT_SECONDS:
            self.transport.abort()
