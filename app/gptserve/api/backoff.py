"""How long a client that gets a 429 is told to wait."""

import math
import time
from collections.abc import Callable

# Both were set by hand: refusing this many costs next to nothing, and a client will still wait this long.
RETRIES_PER_SECOND = 20
MAX_BACKOFF_SECONDS = 10


class Backoff:
    """Spreads out the retries of refused clients, so that they take little from those who got in."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._last_retry_time = 0.0

    def seconds(self) -> int:
        """The `Retry-After` for one more client, whose retry is to follow those of all before it."""
        now = self._clock()
        backlog = max(0.0, self._last_retry_time - now)
        wait = min(backlog + 1 / RETRIES_PER_SECOND, MAX_BACKOFF_SECONDS)
        self._last_retry_time = now + wait
        return math.ceil(wait)
