"""Sends a stream's headers, events and pings, and stops at a hang-up."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from sse_starlette import EventSourceResponse, ServerSentEvent
from starlette.types import Message, Receive, Scope, Send

from gptserve.api.streaming.hang_up import until_hang_up

PING_SECONDS = 15.0  # The HTML standard suggests this interval, to keep proxies from closing a stream.
BRIEF_SECONDS = 1.0  # It was set by hand, so that the library's tasks take under 0.1% of a stream's time.
HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds events back.
)


class Piece(NamedTuple):
    """The events that are ready, of which there may be none."""

    data: bytes
    is_last: bool


class EventStream:
    """Writes a brief stream directly, and hands one that lasts to sse-starlette, which keeps it alive.

    Starting and ending the library's tasks takes half a millisecond, and a tiny model's whole answer not
    much more. `interrupt` makes a waiting `next_piece` return.
    """

    def __init__(self, next_piece: Callable[[], Awaitable[Piece]], interrupt: Callable[[], None]) -> None:
        self._next_piece = next_piece
        self._interrupt = interrupt
        self._is_brief = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        lasts = False
        async with until_hang_up(receive):
            await send({"type": "http.response.start", "status": 200, "headers": HEADERS})
            lasts = await self._send_while_brief(send)
        if lasts:
            await self._send_the_rest(scope, receive, send)

    async def _send_while_brief(self, send: Send) -> bool:
        """Returns whether there is more to send."""
        timer = asyncio.get_running_loop().call_later(BRIEF_SECONDS, self._end_brief_period)
        try:
            while self._is_brief:
                data, is_last = await self._next_piece()
                if data or is_last:
                    await send({"type": "http.response.body", "body": data, "more_body": not is_last})
                if is_last:
                    return False
            return True
        finally:
            timer.cancel()

    def _end_brief_period(self) -> None:
        self._is_brief = False
        self._interrupt()

    async def _send_the_rest(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Two of the library's limits are off.

        When its grace after a signal runs out, it ends a stream cleanly, which clients take for a whole
        answer, and that signal counts for every later server in the process too; `Server.shutdown` ends
        streams with an error instead. Its send timeout would blame the client for a pause of our own
        process; `Connection` drops a client that has stopped reading.
        """

        async def send_after_headers(message: Message) -> None:
            if message["type"] != "http.response.start":
                await send(message)

        response = EventSourceResponse(
            self._remaining_pieces(),
            ping=PING_SECONDS,
            ping_message_factory=lambda: ServerSentEvent(comment="ping", sep="\n"),
            shutdown_grace_period=math.inf,
            send_timeout=None,
            cleanup_timeout=None,  # The generator has nothing to clean up, so it needs no timer.
        )
        await response(scope, receive, send_after_headers)

    async def _remaining_pieces(self) -> AsyncIterator[bytes]:
        is_last = False
        while not is_last:
            data, is_last = await self._next_piece()
            if data:
                yield data


def keep_events_out_of_the_log() -> None:
    """sse-starlette logs each event, and so each user's answer, wherever debug logging is on."""
    logging.getLogger("sse_starlette").setLevel(logging.INFO)
