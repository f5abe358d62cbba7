"""Shares the cores, or the GPU, among several engines: one step at a time, and equal time for each."""

import threading
import time
from collections.abc import Callable

from gptserve.engine.clock import AwakeClock

SLICE_SECONDS = 0.01  # how far an engine may get ahead, so that tiny steps run in bursts
# Steps are planned to take a tenth of this. One that took longer was paused, which is not its engine's fault.
LONGEST_CHARGE_SECONDS = 1.0
LONGEST_CHECK_GAP_SECONDS = 15.0  # The slowest watchdog is Ray's health check, which comes every 10 s.


class Turns:
    """A time slicer. Since a hung step holds up every engine, this is also where it is seen."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._changed = threading.Condition()
        self._spent: dict[object, float] = {}  # by each engine that has work
        self._taken = False
        self._clock = AwakeClock(LONGEST_CHECK_GAP_SECONDS, clock)
        self._first_checked: float | None = None  # when `held_seconds` first saw the current turn

    def take(self, engine: object) -> None:
        with self._changed:
            spent = self._spent.setdefault(engine, min(self._spent.values(), default=0.0))
            while self._taken or spent > min(self._spent.values()) + SLICE_SECONDS:
                self._changed.wait()
            self._taken, self._first_checked = True, None

    def give_back(self, engine: object, seconds: float) -> None:
        with self._changed:
            self._spent[engine] += min(seconds, LONGEST_CHARGE_SECONDS)
            self._taken = False
            self._changed.notify_all()

    def leave(self, engine: object) -> None:
        """The engine has no work, so nobody is to wait for it."""
        with self._changed:
            self._spent.pop(engine, None)
            self._changed.notify_all()

    def held_seconds(self) -> float:
        """How long regular calls have seen the current turn last, not counting pauses of the process."""
        with self._changed:
            if not self._taken:
                return 0.0
            now = self._clock.now()
            if self._first_checked is None:
                self._first_checked = now
            return now - self._first_checked
