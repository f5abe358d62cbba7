"""Hands a step's picks to their requests, on several threads while their grammars are slow."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gptserve.backends.runner import Chunk, Pick
from gptserve.engine.request import Request
from gptserve.engine.results import Delta
from gptserve_model.errors import GptserveError

HELPER_SECONDS = 0.001  # of work on masks, which needs no GIL, for each helper that is woken

Outputs = dict[Request, Delta | GptserveError | None]


class Acceptor:
    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads, "gptserve-grammar")

    def accept(
        self, requests: Sequence[Request], chunks: list[Chunk], picks: Iterable[list[Pick]]
    ) -> Outputs:
        outputs: Outputs = dict.fromkeys(requests)
        jobs = iter(list(zip(requests, chunks, picks, strict=True)))

        def work() -> None:
            for request, chunk, own in jobs:
                outputs[request] = request.accept(chunk, own)

        seconds = sum([constraint.seconds for one in requests if (constraint := one.sampler.constraint)])
        count = min(self._threads - 1, len(requests) - 1, int(seconds / HELPER_SECONDS))
        helpers = [self._pool.submit(work) for _ in range(count)]
        work()
        for helper in helpers:
            helper.result()
        return outputs

    def close(self) -> None:
        self._pool.shutdown()
