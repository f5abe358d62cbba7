"""The one output path: runs requests for as long as their client stays, streamed or not."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Sequence
from functools import partial

from fastapi import Response
from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Receive, Scope, Send

from gptserve.api.app_state import app_state
from gptserve.api.errors import to_json
from gptserve.api.request_state import GenerationSummary, Outcome, request_state
from gptserve.api.streaming.dialect import Dialect
from gptserve.engine.engine import Engine
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError

PING_SECONDS = 15.0  # The HTML standard suggests this interval, to keep proxies from closing a stream.


class Reply(Response):
    """Submits requests to an engine, and sends their output as one JSON body or as server-sent events.

    The requests start and are released inside this response's call, so no hang-up can leak one. The stream's
    generator could not do that: it never starts if the client leaves while the headers go out.
    With `mark_end`, the last event has an id, by which a browser's reconnection is recognised.
    """

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        dialect: Dialect,
        stream: bool,
        mark_end: bool = False,
    ):
        super().__init__()
        self._engine = engine
        self._requests = requests
        self._dialect = dialect
        self._stream = stream
        self._id_line = "id: end\n" if mark_end else ""
        self._ends: dict[int, Completion] = {}
        self._changed = asyncio.Event()
        self._client_left = False
        self._failed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wake = partial(app_state(scope).loop_waker.wake, self._changed)
        try:
            for request in self._requests:
                request.outbox.listen(wake, self._stream)
            self._engine.submit(*self._requests)  # No header has gone out, so a full queue is still a 429.
            if self._stream:
                await _event_source(self._events())(scope, receive, send)
            else:
                await self._send_whole(scope, receive, send)
        except BaseException:
            self._failed = True
            raise
        finally:
            for request in self._requests:
                self._engine.cancel(request)
            request_state(scope).generation = self._summary()

    async def _send_whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch_for_hang_up(receive))
        try:
            while not (self._finished or self._client_left):
                await self._next_deltas()
        finally:
            watcher.cancel()
        if self._finished:
            body = to_json(self._dialect.whole(self._ends_in_order()))
            await Response(body, media_type="application/json")(scope, receive, send)

    async def _watch_for_hang_up(self, receive: Receive) -> None:
        """The server does not cancel a handler whose client hangs up; it only says so here."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._changed.set()

    async def _events(self) -> AsyncIterator[bytes]:
        """The stream, as one piece of bytes for all events that are ready."""
        dialect = self._dialect
        events = dialect.opening()
        try:
            while True:
                for index, delta in await self._next_deltas():
                    events += dialect.events(index, delta)
                if self._finished:
                    break
                if events:
                    yield dialect.encode(events).encode()
                    events = []
            last = dialect.encode(events + dialect.closing(self._ends_in_order())) + dialect.TERMINATOR
        except GptserveError as error:
            self._failed = True
            last = dialect.encode(events + dialect.failure(error))
        yield f"{self._id_line}{last}".encode()

    async def _next_deltas(self) -> list[tuple[int, Delta]]:
        """Wait for new output, and return it with each request's index. A hang-up ends the wait."""
        while True:
            deltas = []
            for index, request in enumerate(self._requests):
                if delta := request.outbox.take():
                    deltas.append((index, delta))
            if deltas or self._client_left:
                self._ends |= {index: delta for index, delta in deltas if isinstance(delta, Completion)}
                return deltas
            await self._changed.wait()
            self._changed.clear()

    @property
    def _finished(self) -> bool:
        return len(self._ends) == len(self._requests)

    def _ends_in_order(self) -> list[Completion]:
        return [self._ends[index] for index in range(len(self._requests))]

    def _summary(self) -> GenerationSummary:
        outcome: Outcome = "error" if self._failed else "cancelled"
        return GenerationSummary(
            model=self._engine.model.name,
            prompt_tokens=sum(request.answer.prompt_tokens for request in self._requests),
            completion_tokens=sum(request.answer.length for request in self._requests),
            outcome="done" if self._finished else outcome,
        )


def keep_events_out_of_the_log() -> None:
    """sse-starlette logs each event, and so each user's answer, wherever debug logging is on."""
    logging.getLogger("sse_starlette").setLevel(logging.INFO)


def _event_source(events: AsyncIterator[bytes]) -> EventSourceResponse:
    """The response that sends a stream's headers, events and pings, and stops at a hang-up.

    Two of the library's limits are off. When its grace after a signal runs out, it ends a stream cleanly,
    which clients take for a whole answer, and that signal counts for every later server in the process too;
    `Server.shutdown` ends streams with an error instead. Its send timeout would blame the client for a pause
    of our own process; `Connection` drops a client that has stopped reading.
    """
    response = EventSourceResponse(
        events,
        ping=PING_SECONDS,
        ping_message_factory=lambda: ServerSentEvent(comment="ping", sep="\n"),
        shutdown_grace_period=math.inf,
        send_timeout=None,
        cleanup_timeout=None,  # The generator has nothing to clean up, so it needs no timer.
    )
    del response.headers["connection"]  # Only the server knows whether it will keep the connection alive.
    return response
