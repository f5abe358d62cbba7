"""The one output path: runs requests for as long as their client stays, streamed or not."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gptserve.api.errors import explain, to_json
from gptserve.api.intake.body import CLIENT_SECONDS
from gptserve.api.intake.timeouts import client_timeout
from gptserve.engine.engine import Engine
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError

PING_SECONDS = 15.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # asks nginx to pass each event on at once
]


class Dialect(Protocol):
    """How one API words its output, as objects for `to_json`."""

    def whole(self, answers: Sequence[Completion]) -> object: ...

    def opening(self) -> list[object]:
        """Events to go before the first deltas."""

    def event(self, index: int, delta: Delta) -> object: ...

    def closing(self, ends: Sequence[Completion]) -> object | None:
        """An event to follow the last deltas."""


class Reply(Response):
    """Requests start and are released inside this response's call, so no hang-up can leak one."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        dialect: Dialect,
        stream: bool,
        last_id: bool = False,
    ):
        super().__init__()
        self._engine, self._requests, self._dialect = engine, requests, dialect
        self._stream, self._last_id = stream, last_id
        self._opening = dialect.opening() if stream else []
        self._ends: dict[int, Completion] = {}
        self._changed = asyncio.Event()
        self._client_left = self._ping_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wake = partial(scope["app"].state.loop_waker.ring, self._changed)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            for request in self._requests:
                request.mailbox.listen(wake, self._stream)
            self._engine.submit(*self._requests)
            if self._stream:
                await self._send_events(send)
                return
            while not (self._finished or self._client_left):
                await self._next()
            if self._finished:
                body = to_json(self._dialect.whole(self._ends_in_order()))
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            for request in self._requests:
                self._engine.cancel(request)
            watcher.cancel()
            scope["state"]["logged"].update(self._summary())

    @property
    def _finished(self) -> bool:
        return len(self._ends) == len(self._requests)

    def _summary(self) -> dict[str, object]:
        return {
            "model": self._engine.model.name,
            "prompt_tokens": sum(request.answer.prompt_tokens for request in self._requests),
            "completion_tokens": sum(request.answer.length for request in self._requests),
            "outcome": "done" if self._finished else "cancelled" if self._client_left else "error",
        }

    def _ends_in_order(self) -> list[Completion]:
        return [self._ends[index] for index in range(len(self._requests))]

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        pinger = asyncio.create_task(self._ask_for_pings())
        try:
            more = True
            while more and not self._client_left:
                text, more = await self._next_events()
                async with client_timeout(CLIENT_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            self._client_left = True  # it has stopped reading; the server closes an unfinished response
        finally:
            pinger.cancel()

    async def _next_events(self) -> tuple[str, bool]:
        """What to write next, and whether more follows. A failed stream gets no [DONE]."""
        id_line = "id: end\n" if self._last_id else ""
        try:
            deltas = await self._next()
        except GptserveError as error:
            return f"{id_line}data: {to_json(explain(error)[1])}\n\n", False
        events = [self._dialect.event(index, delta) for index, delta in deltas]
        if events and self._opening:
            events, self._opening = self._opening + events, []
        if self._finished and (closing := self._dialect.closing(self._ends_in_order())):
            events.append(closing)
        text = "".join([f"data: {to_json(event)}\n\n" for event in events]) or ": ping\n\n"
        return (f"{id_line}{text}data: [DONE]\n\n", False) if self._finished else (text, True)

    async def _next(self) -> list[tuple[int, Delta]]:
        """Each request's new output; or nothing, when the client has left or a ping is due."""
        while True:
            deltas = [
                (n, delta) for n, request in enumerate(self._requests) if (delta := request.mailbox.take())
            ]
            if deltas or self._client_left or self._ping_due:
                self._ping_due = False
                self._ends |= {index: delta for index, delta in deltas if isinstance(delta, Completion)}
                return deltas
            await self._changed.wait()
            self._changed.clear()

    async def _watch(self, receive: Receive) -> None:
        """The server does not cancel a handler whose client hangs up; it only says so here."""
        while (await receive())["type"] != "http.disconnect":
            pass
        self._client_left = True
        self._changed.set()

    async def _ask_for_pings(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            self._ping_due = True
            self._changed.set()
