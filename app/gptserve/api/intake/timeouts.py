"""A time limit on a client, which does not blame it for a pause of our own process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

GRACE_SHARE = 0.1


@asynccontextmanager
async def client_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but its last part is timed afresh.

    After a pause, the event loop fires overdue timers before it reads what has come meanwhile.
    """
    loop, grace = asyncio.get_running_loop(), GRACE_SHARE * seconds
    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds - grace, lambda: timeout.reschedule(loop.time() + grace))
        try:
            yield
        finally:
            timer.cancel()
