"""The one output path: runs requests for as long as their client stays, streamed or not."""

import asyncio
from collections.abc import Sequence
from functools import partial

from fastapi import Response
from starlette.types import Receive, Scope, Send

from gptserve.api.app_state import app_state
from gptserve.api.errors import to_json
from gptserve.api.request_state import GenerationSummary, Outcome, request_state
from gptserve.api.streaming.dialect import Dialect
from gptserve.api.streaming.event_stream import EventStream, Piece
from gptserve.api.streaming.hang_up import until_hang_up
from gptserve.engine.engine import Engine
from gptserve.engine.request import Request
from gptserve.engine.results import Completion, Delta
from gptserve_model.errors import GptserveError


class Reply(Response):
    """Submits requests to an engine, and sends their output as one JSON body or as server-sent events.

    The requests start and are released inside this response's call, so no hang-up can leak one.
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
        self._unsent: list[object] = []  # The opening events wait here for the first deltas.
        self._failed = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        wake = partial(app_state(scope).loop_waker.wake, self._changed)
        try:
            for request in self._requests:
                request.outbox.listen(wake, self._stream)
            self._engine.submit(*self._requests)  # No header has gone out, so a full queue is still a 429.
            if self._stream:
                await self._send_stream(scope, receive, send)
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
        async with until_hang_up(receive):
            while not self._finished:
                await self._next_deltas()
        if self._finished:
            whole = self._dialect.whole(self._ends_in_order())
            if not isinstance(whole, Response):
                whole = Response(to_json(whole), media_type="application/json")
            await whole(scope, receive, send)

    async def _send_stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._unsent = self._dialect.opening()
        await EventStream(self._next_piece, self._changed.set)(scope, receive, send)

    async def _next_piece(self) -> Piece:
        """Wait for a change, and return all events that are ready."""
        dialect, events = self._dialect, self._unsent
        try:
            deltas = await self._next_deltas()
            if not deltas:
                return Piece(b"", is_last=False)
            self._unsent = []
            for index, delta in deltas:
                events += dialect.events(index, delta)
            if not self._finished:
                return Piece(dialect.encode(events).encode(), is_last=False)
            last = dialect.encode(events + dialect.closing(self._ends_in_order())) + dialect.TERMINATOR
        except GptserveError as error:
            self._failed = True
            last = dialect.encode(events + dialect.failure(error))
        return Piece(f"{self._id_line}{last}".encode(), is_last=True)

    async def _next_deltas(self) -> list[tuple[int, Delta]]:
        """Wait for a change, and return any new output with each request's index."""
        await self._changed.wait()
        self._changed.clear()
        deltas = []
        for index, request in enumerate(self._requests):
            if delta := request.outbox.take():
                deltas.append((index, delta))
                if isinstance(delta, Completion):
                    self._ends[index] = delta
        return deltas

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
