"""A clock for timeouts that stands still while the process does, as in a paused container."""

import threading
import time
from collections.abc import Callable


class AwakeClock:
    """Seconds for which the process has been seen to run.

    No system clock leaves out a pause, so this one must be read regularly. A silence of more than
    `longest_gap` seconds between two readings is taken for a pause, and counts only as that much.
    """

    def __init__(self, longest_gap: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._longest_gap, self._clock = longest_gap, clock
        self._lock = threading.Lock()
        self._last_reading, self._awake_seconds = clock(), 0.0

    def now(self) -> float:
        with self._lock:
            reading = self._clock()
            self._awake_seconds += min(reading - self._last_reading, self._longest_gap)
            self._last_reading = reading
            return self._awake_seconds
