"""Runs, also called multi-step decoding: the runner feeds each sampled token back in by itself.

They are for a model so small, or a device so fast, that Python would otherwise take most of a step.
"""

from collections.abc import Callable, Sequence

from gptserve.backends.interface import WEIGHT_READ_ROWS, Capacity, SampledToken
from gptserve.engine.plan import PlanEntry
from gptserve.engine.request import Request

MIN_RUN_TOKENS = 2  # Below this, speculation is left to make more of the step. It was set by hand.
# A request whose mask has changed stands still until the others' runs end, so those are kept this short.
# It was set by hand.
RUN_TOKENS_BESIDE_A_GRAMMAR = 3


def lengths_under_masks(entries: Sequence[PlanEntry], length: int) -> list[int] | None:
    """Runs of up to `length` for a step in which masks may change, or None if they would gain little.

    Only the host can compute a grammar's next mask, so a run presumes that it stays the same, as it does
    inside a string. What was sampled after a change is dropped.
    """
    steady = [e.request.answer.sampler.steady_tokens(length) if e.samples_next else None for e in entries]
    longest = max(RUN_TOKENS_BESIDE_A_GRAMMAR, min([one for one in steady if one is not None], default=0))
    lengths = [min(one or 0, longest) for one in steady]
    return lengths if sum(lengths) >= len(entries) else None


class Runs:
    """A `Lookahead` that gives every entry a run, as long as the runner's `run_rows` allow in all."""

    def __init__(self, capacity: Capacity) -> None:
        self._run_rows, self._step_tokens = capacity.run_rows, capacity.step_tokens
        self._longest = capacity.longest_run or capacity.run_rows

    def needs_tokens(self, running: Sequence[Request]) -> bool:
        return False

    def wanted_room(self, entries: Sequence[PlanEntry], running: int) -> list[int] | None:
        length = min(self._longest, self._run_rows // (WEIGHT_READ_ROWS + len(entries)) - 1)
        if length < MIN_RUN_TOKENS:
            return None
        masked = any(entry.request.answer.sampler.masks_change for entry in entries)
        if any(entry.request.is_cropped for entry in entries):
            return None if masked else self._for_cropped_windows(entries, running)
        if sum([entry.count for entry in entries]) >= self._step_tokens:
            return None  # More prompts are waiting, and a run would keep them out of the batch.
        if masked:
            return lengths_under_masks(entries, length)
        return [length if entry.samples_next else 0 for entry in entries]

    def propose(self, entries: Sequence[PlanEntry], should_stop: Callable[[], bool]) -> bool:
        for entry in entries:
            entry.run = entry.room
        return any(entry.run for entry in entries)

    def observe(self, sampled: Sequence[list[SampledToken]], seconds: float) -> None:
        """A run's length is fixed, so there is nothing to learn."""

    def _for_cropped_windows(self, entries: Sequence[PlanEntry], running: int) -> list[int] | None:
        """The runner can move windows on only if the step has all of them whole, and all move equally far."""
        context = entries[0].request.context
        if len(entries) < running or not all(e.request.is_cropped and e.count == context for e in entries):
            return None
        length = self._run_rows // (context * len(entries)) - 1
        length = min(length, self._longest, *(entry.lookahead_limit for entry in entries))
        return [length] * len(entries) if length > 0 else None
