"""Shares the cores, or the GPU, among several engines: one step at a time, and equal time for each."""

import threading

SLICE_SECONDS = 0.01  # how far an engine may get ahead, so that tiny steps run in bursts


class Turns:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._spent: dict[object, float] = {}  # by each engine that has work
        self._taken = False

    def take(self, engine: object) -> None:
        with self._changed:
            spent = self._spent.setdefault(engine, min(self._spent.values(), default=0.0))
            while self._taken or spent > min(self._spent.values()) + SLICE_SECONDS:
                self._changed.wait()
            self._taken = True

    def give_back(self, engine: object, seconds: float) -> None:
        with self._changed:
            self._spent[engine] += seconds
            self._taken = False
            self._changed.notify_all()

    def leave(self, engine: object) -> None:
        """The engine has no work, so nobody is to wait for it."""
        with self._changed:
            self._spent.pop(engine, None)
            self._changed.notify_all()
