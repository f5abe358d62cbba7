"""The threads that help whoever calls the kernels."""

import threading

from gptserve.backends.cpu.runtime.compilation import compiled_replay
from gptserve_model.errors import GptserveError


class WorkerPool:
    """A pool of worker threads. If one fails, so does the next step."""

    def __init__(self, state_address: int, threads: int) -> None:
        self._address, self._closed = state_address, False
        self._failure: BaseException | None = None
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._helpers: list[threading.Thread] = []
        for thread in range(1, threads):
            helper = threading.Thread(
                target=self._help, args=(thread,), name=f"gptserve-cpu-{thread}", daemon=True
            )
            try:
                helper.start()
            except RuntimeError:
                self.close()
                raise GptserveError(
                    f"the system refused to start {threads} threads; lower --threads"
                ) from None
            self._helpers.append(helper)

    def __len__(self) -> int:
        return len(self._helpers)

    def wake(self, helpers: int) -> None:
        if self._failure:
            raise RuntimeError("a CPU worker thread failed") from self._failure
        for alarm in self._alarms[:helpers]:
            if not alarm.is_set():
                alarm.set()

    def close(self) -> None:
        self._closed = True
        for alarm, helper in zip(self._alarms, self._helpers, strict=False):
            alarm.set()
            helper.join()

    def _help(self, thread: int) -> None:
        alarm = self._alarms[thread - 1]
        while alarm.wait():
            alarm.clear()
            if self._closed:
                return
            try:
                compiled_replay()(self._address, thread)
            except BaseException as error:
                self._failure = error
                return
