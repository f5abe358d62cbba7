"""Hands a step's sampled tokens to their answers, on several threads while their grammars are slow."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap

from gptserve.backends.interface import SampledToken
from gptserve.engine.decoding.answer import Answer
from gptserve.engine.results import Output

# A grammar's next mask is computed without the GIL. One more thread is woken for this much of that work,
# which was set by hand to be well above what waking it costs.
MASK_SECONDS_PER_THREAD = 0.001

Job = tuple[Answer, list[SampledToken], list[SampledToken], bool]  # These are `Answer.extend`'s arguments.


class OutputProcessor:
    """Calls `Answer.extend` for each job. With one thread, that is the caller's and no other is started."""

    def __init__(self, threads: int) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads, "gptserve-grammar")

    def process(self, jobs: Sequence[Job]) -> list[Output | None]:
        constraints = [job[0].sampler.constraint for job in jobs]
        mask_seconds = sum([constraint.seconds for constraint in constraints if constraint])
        extra_threads = min(self._threads - 1, len(jobs) - 1, int(mask_seconds / MASK_SECONDS_PER_THREAD))
        if extra_threads <= 0:
            return list(starmap(Answer.extend, jobs))
        outputs: list[Output | None] = [None] * len(jobs)
        unclaimed = iter(list(enumerate(jobs)))  # Taking from a list's iterator is atomic.

        def work() -> None:
            for index, job in unclaimed:
                outputs[index] = Answer.extend(*job)

        futures = [self._pool.submit(work) for _ in range(extra_threads)]
        work()
        for future in futures:
            future.result()
        return outputs

    def close(self) -> None:
        self._pool.shutdown()
