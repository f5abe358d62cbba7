"""The one output path: runs a request for as long as its client stays, streamed or not."""

import asyncio
from collections import deque
from typing import Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gptserve.api.errors import explain, to_json
from gptserve.api.intake import CLIENT_SECONDS
from gptserve.engine.engine import Engine
from gptserve.engine.errors import UnavailableError
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta

PING_SECONDS = 15.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # asks nginx to pass each event on at once
]


class Dialect(Protocol):
    """How one API words its output, as objects for `to_json`."""

    def whole(self, answer: Completion) -> object: ...

    def events(self, delta: Delta) -> list[object]: ...


class Doorbell:
    """Sets asyncio events from the engine's thread, waking the loop once for a whole step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung: deque[asyncio.Event] = deque()
        self._pending = False

    def ring(self, event: asyncio.Event) -> None:
        self._rung.append(event)
        if not self._pending and not self._loop.is_closed():
            self._pending = True
            self._loop.call_soon_threadsafe(self._answer)

    def _answer(self) -> None:
        self._pending = False
        while self._rung:
            self._rung.popleft().set()


class Reply(Response):
    """The request starts and is released inside this response's call, so no hang-up can leak it."""

    def __init__(
        self, engine: Engine, request: Request, dialect: Dialect, stream: bool, last_id: bool = False
    ):
        super().__init__()
        self._engine, self._request, self._dialect = engine, request, dialect
        self._stream, self._last_id = stream, last_id
        self._changed = asyncio.Event()
        self._client_left = self._ping_due = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        doorbell: Doorbell = scope["app"].state.doorbell
        self._request.mailbox.listen(lambda: doorbell.ring(self._changed), self._stream)
        self._engine.submit(self._request)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._stream:
                await self._send_events(send)
            elif isinstance(answer := await self._next(), Completion):
                body = to_json(self._dialect.whole(answer))
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            self._engine.cancel(self._request)
            watcher.cancel()

    async def _send_events(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        pinger = asyncio.create_task(self._ask_for_pings())
        try:
            more = True
            while more and not self._client_left:
                text, more = await self._next_events()
                async with asyncio.timeout(CLIENT_SECONDS):
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except TimeoutError:
            pass  # the client has stopped reading; the server closes an unfinished response
        finally:
            pinger.cancel()

    async def _next_events(self) -> tuple[str, bool]:
        """What to write next, and whether more follows. A failed stream gets no [DONE]."""
        id_line = "id: end\n" if self._last_id else ""
        try:
            delta = await self._next()
        except UnavailableError as error:
            return f"{id_line}data: {to_json(explain(error)[1])}\n\n", False
        if delta is None:
            return ": ping\n\n", True
        text = "".join([f"data: {to_json(event)}\n\n" for event in self._dialect.events(delta)])
        return (f"{id_line}{text}data: [DONE]\n\n", False) if isinstance(delta, Completion) else (text, True)

    async def _next(self) -> Delta | None:
        """The next output, or None when the client has left or a ping is due."""
        while not (delta := self._request.mailbox.take()) and not (self._client_left or self._ping_due):
            await self._changed.wait()
            self._changed.clear()
        self._ping_due = False
        return delta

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
