"""The threads that help whoever calls the kernels."""

import threading

from gptserve.backends.cpu.compilation import compiled_replay


class Crew:
    def __init__(self, state_address: int, threads: int) -> None:
        self._address, self._closed = state_address, False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=self._help, args=(thread,), name=f"gptserve-cpu-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def __len__(self) -> int:
        return len(self._helpers)

    def wake(self, helpers: int) -> None:
        for alarm in self._alarms[:helpers]:
            if not alarm.is_set():
                alarm.set()

    def close(self) -> None:
        self._closed = True
        for alarm, helper in zip(self._alarms, self._helpers, strict=True):
            alarm.set()
            helper.join()

    def _help(self, thread: int) -> None:
        alarm = self._alarms[thread - 1]
        while alarm.wait():
            alarm.clear()
            if self._closed:
                return
            compiled_replay()(self._address, thread)
