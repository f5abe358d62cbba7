"""Hands a step's picks to their requests, on several threads while their grammars are slow."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from gptserve.backends.interface import Chunk, Pick
from gptserve.engine.request import Request
from gptserve.engine.results import Delta
from gptserve_model.errors import GptserveError

HELPER_SECONDS = 0.001  # of work on masks, which needs no GIL, for each helper that is woken
SLOW_SECONDS = 0.01  # for one mask; an ordinary schema's takes 0.0001, and the hardest that is allowed 0.07
RATION_SECONDS = 0.025  # of slow masks in one step, for each thread: half of the pause that prompts may cause

Outputs = dict[Request, Delta | GptserveError | None]


class Acceptor:
    """Keeps the work on masks, for which every stream waits, short."""

    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads, "gptserve-grammar")
        self._resting_until = 0.0

    def ration(self, plan: list[tuple[Request, int]], now: float) -> list[tuple[Request, int]]:
        """The plan, less the decoding requests with slow grammars that must sit this step out.

        They take turns, a few in a step, and leave at least half of the time to any other requests.
        """
        slow = {
            request: constraint.seconds
            for request, _ in plan
            if (constraint := request.sampler.constraint)
            and constraint.seconds > SLOW_SECONDS
            and request.gap == 1
        }
        if not slow:
            return plan
        if len(slow) == len(plan) or now >= self._resting_until:
            taken = []
            for request in sorted(slow, key=lambda one: one.last_output):
                taken.append(slow.pop(request))
                if sum(taken) >= RATION_SECONDS * self._threads:
                    break
            self._resting_until = now + 2 * max(*taken, sum(taken) / self._threads)
        return [(request, count) for request, count in plan if request not in slow]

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
