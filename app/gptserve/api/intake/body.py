"""Reads a request's JSON body, within limits on its size, its depth and the time that it takes to come."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from gptserve.api.app_state import app_state
from gptserve.api.intake.executors import BULK_BYTES
from gptserve.api.request_state import request_state
from gptserve.engine.errors import InvalidRequestError, validate
from gptserve_model.nesting import MAX_DEPTH, TOO_DEEP, is_too_deep

# These were set by hand, well above what real clients need: about a million tokens of text, several times
# the fields that any route reads, and the minute that nginx allows by default.
MAX_BODY_BYTES = 4 << 20
MAX_FIELDS = 200
BODY_TIMEOUT_SECONDS = 60.0
GRACE_SHARE = 0.1  # This share of the timeout was set by hand; reading what has already come takes far less.

Body = TypeVar("Body", bound=BaseModel)


async def read_body(http: Request, kind: type[Body]) -> Body:
    """The body is read as JSON whatever its content type says, so that plain `curl -d` works."""
    body = await _receive(http)
    request_state(http.scope).body_bytes = len(body)
    if len(body) <= BULK_BYTES:  # Parsing this much takes less time than handing it to a thread.
        return _parse(body, kind)
    return await app_state(http.scope).executors.run_by_size(http, lambda: _parse(body, kind))


async def _receive(http: Request) -> bytearray:
    too_large = f"the body is over the limit of {MAX_BODY_BYTES} bytes"
    if int(http.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise HTTPException(413, too_large)
    body = bytearray()
    try:
        async with _timeout_despite_pauses(BODY_TIMEOUT_SECONDS):
            async for part in http.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    raise HTTPException(413, too_large)
    except (ClientDisconnect, TimeoutError):
        raise InvalidRequestError(None, "the body was cut short") from None
    return body


@asynccontextmanager
async def _timeout_despite_pauses(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but its last part is timed afresh, so that a client is not blamed for a pause.

    After a pause of our process, the event loop fires overdue timers before it reads what has come meanwhile.
    """
    loop = asyncio.get_running_loop()
    grace = GRACE_SHARE * seconds
    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds - grace, lambda: timeout.reschedule(loop.time() + grace))
        try:
            yield
        finally:
            timer.cancel()


def _parse(body: bytearray, kind: type[Body]) -> Body:
    try:
        values = json.loads(body)
    except ValueError as error:
        raise InvalidRequestError(None, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        raise InvalidRequestError(None, f"the body is {TOO_DEEP}") from None
    if not isinstance(values, dict) or len(values) > MAX_FIELDS:
        raise InvalidRequestError(None, f"the body must be a JSON object of at most {MAX_FIELDS} fields")
    # Counting brackets is quick, and spares most bodies the walk.
    if body.count(b"{") + body.count(b"[") > MAX_DEPTH and is_too_deep(values):
        raise InvalidRequestError(None, f"the body is {TOO_DEEP}")
    return validate(kind, values)
