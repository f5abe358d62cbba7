"""Stops the work for a client that has left. The server does not cancel a handler; it only tells it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.types import Receive


@asynccontextmanager
async def until_hang_up(receive: Receive) -> AsyncIterator[None]:
    """Leave the block quietly, wherever it waits, as soon as the client hangs up."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
