"""Keeps requests whose grammars are slow to mask from holding up the others, which all wait for each mask."""

from gptserve.engine.request import Request

SLOW_MASK_SECONDS = 0.01  # An ordinary schema's mask was measured at 0.0001 s, and the hardest at 0.07 s.
STEP_MASK_SECONDS = 0.025  # A step may have this much of slow masks for each thread: half of prefill's pause.


class SlowGrammars:
    """Such requests take turns, a few in a step, and leave at least half of the time to any others."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._resting_until = 0.0

    def sitting_out(self, running: list[Request], now: float) -> set[Request]:
        """The decoding requests that must be left out of the step that begins `now`."""
        slow = {
            request: constraint.seconds
            for request in running
            if (constraint := request.answer.sampler.constraint)
            and constraint.seconds > SLOW_MASK_SECONDS
            and request.tokens_uncomputed == 1
        }
        if slow and (len(slow) == len(running) or now >= self._resting_until):
            taken = []
            for request in sorted(slow, key=lambda one: one.last_output_time):
                taken.append(slow.pop(request))
                if sum(taken) >= STEP_MASK_SECONDS * self._threads:
                    break
            self._resting_until = now + 2 * max(*taken, sum(taken) / self._threads)
        return set(slow)
