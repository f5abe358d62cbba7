"""The threads that help whoever calls the kernels."""

import threading

from gptserve.backends.cpu.runtime.compilation import compiled_replay
from gptserve_model.errors import GptserveError


class WorkerPool:
    """A pool of worker threads. If one fails, so does the next step."""

    def __init__(self, state_address: int, threads: int) -> None:
        self._address, self._closed = state_address, False
        self._failure: BaseException | None = None
        self._wakeups = [threading.Event() for _ in range(threads - 1)]
        self._workers: list[threading.Thread] = []
        for thread in range(1, threads):
            worker = threading.Thread(
                target=self._work, args=(thread,), name=f"gptserve-cpu-{thread}", daemon=True
            )
            try:
                worker.start()
            except RuntimeError:
                self.close()
                raise GptserveError(
                    f"the system refused to start {threads} threads; lower --threads"
                ) from None
            self._workers.append(worker)

    def __len__(self) -> int:
        return len(self._workers)

    def wake(self, workers: int) -> None:
        if self._failure:
            raise RuntimeError("a CPU worker thread failed") from self._failure
        for wakeup in self._wakeups[:workers]:
            if not wakeup.is_set():
                wakeup.set()

    def close(self) -> None:
        self._closed = True
        for wakeup, worker in zip(self._wakeups, self._workers, strict=False):
            wakeup.set()
            worker.join()

    def _work(self, thread: int) -> None:
        wakeup = self._wakeups[thread - 1]
        while wakeup.wait():
            wakeup.clear()
            if self._closed:
                return
            try:
                compiled_replay()(self._address, thread)
            except BaseException as error:
                self._failure = error
                return
