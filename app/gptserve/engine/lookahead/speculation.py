"""Speculative decoding: a step is given guesses at the next tokens, and keeps those that it samples itself.

Guesses come from repeats in a request's own text (prompt lookup), which cost only a row each, and from a
draft model: a cheaper copy of the weights, which itself checks repeats to get ahead faster.
"""

import time
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from gptserve.backends.interface import Capacity, SampledToken, Step
from gptserve.engine.lookahead.guess_chain import MAX_SEARCHED_TOKENS, GuessChain, as_characters
from gptserve.engine.lookahead.runs import lengths_under_masks
from gptserve.engine.lookahead.speculation_policy import MAX_MATCH_TOKENS, SpeculationPolicy, StepChoice
from gptserve.engine.plan import PlanEntry
from gptserve.engine.request import Request

MAX_GUESSES = 23  # With the known token, these are 24 rows: a whole number of the CPU kernels' tiles.
# These two are estimates of where guessing overtakes runs that keep a GPU busy.
SELECTIVE_MAX_REQUESTS = 4
SELECTIVE_MIN_CHANCE = 0.7


class Speculation:
    """A `Lookahead` for steps in which every request decodes. Its policy says how far guessing pays."""

    def __init__(
        self,
        capacity: Capacity,
        draft: Step | None,
        policy: SpeculationPolicy | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._max_samples, self._draft, self._clock = capacity.samples, draft, clock
        self._policy = policy or SpeculationPolicy()
        # For each request, this has how many of its tokens were seen, and the last of them as characters.
        self._histories: WeakKeyDictionary[Request, tuple[int, str]] = WeakKeyDictionary()
        # These belong to the step that is under way, so no other can be taken until it is observed.
        self._has_step = False
        self._choice: StepChoice | None = None
        self._chains: list[GuessChain] = []

    def needs_tokens(self, running: Sequence[Request]) -> bool:
        return True

    def wanted_room(self, entries: Sequence[PlanEntry], running: int) -> list[int] | None:
        if self._has_step or not all(entry.decodes for entry in entries):
            return None
        room = min(MAX_GUESSES, self._max_samples // len(entries) - 1)
        self._choice = self._policy.choose(len(entries), room, has_draft=self._draft is not None)
        if self._choice is None:  # It still takes the step, because the policy learns from its time.
            return [0] * len(entries)
        return [0 if entry.request.is_cropped else room for entry in entries]

    def propose(self, entries: Sequence[PlanEntry], should_stop: Callable[[], bool]) -> bool:
        self._has_step = True
        if self._choice is None:
            return True
        self._chains = [GuessChain(entry, self._history(entry.request)) for entry in entries]
        if self._draft and self._choice.draft_length:
            self._run_draft(self._draft, self._choice, should_stop)
        for entry, chain in zip(entries, self._chains, strict=True):
            self._add_repeats(chain, self._choice.min_chance, self._policy.draft_rate.chance ** len(chain))
            entry.guesses, entry.specs = chain.guesses, chain.specs
        return True

    def observe(self, sampled: Sequence[list[SampledToken]], seconds: float) -> None:
        chains, self._chains, self._has_step = self._chains, [], False
        self._policy.model_cost.observe(len(sampled), sum(map(len, chains)), seconds)
        if chains:
            for chain, result in zip(chains, sampled, strict=True):
                chain.check(result)
            self._policy.age_repeat_rates()

    def _history(self, request: Request) -> str:
        seen, history = self._histories.get(request, (0, ""))
        history = (history + as_characters(request.tokens[seen:]))[-MAX_SEARCHED_TOKENS:]
        self._histories[request] = len(request.tokens), history
        return history

    def _add_repeats(self, chain: GuessChain, min_chance: float, chance: float = 1.0) -> None:
        """Add repeats for as long as the chance that the whole chain is right stays over `min_chance`."""
        while len(chain) < chain.room:
            token, match_length = chain.find_repeat()
            rate = self._policy.repeat_rates[match_length]
            chance *= rate.chance
            if chance < min_chance or not chain.push(token, rate):
                return

    def _run_draft(self, draft: Step, choice: StepChoice, should_stop: Callable[[], bool]) -> None:
        """The draft writes KV past the computed tokens, and the model's own step then writes over it."""
        policy, chains = self._policy, self._chains
        deadline = self._clock() + policy.step_budget(len(chains))
        while not should_stop():
            chains = [chain for chain in chains if len(chain) < min(choice.draft_length, chain.room)]
            if not chains:
                return
            lengths, all_lengths = list(map(len, chains)), list(map(len, self._chains))
            if not policy.worth_drafting(lengths, all_lengths, choice, deadline - self._clock()):
                return
            min_chance = policy.min_chance(policy.draft_cost, len(chains))
            for chain in chains:
                self._add_repeats(chain, min_chance)
            chunks = [chain.chunk_from(first) for chain, first in zip(chains, lengths, strict=True)]

            started = self._clock()
            sampled = draft(chunks)
            policy.draft_cost.observe(len(chunks), len(sampled) - len(chunks), self._clock() - started)

            going_on, end = [], 0
            for chain, first, chunk in zip(chains, lengths, chunks, strict=True):
                start, end = end, end + len(chunk.specs)
                if chain.revise(sampled[start:end], first, policy.draft_rate):
                    going_on.append(chain)
            chains = going_on


class SelectiveSpeculation(Speculation):
    """For a device that must stand idle while the host guesses. It leaves most steps to runs.

    It takes those in which every request is in the middle of a repeat, and those that can have no runs.
    """

    def needs_tokens(self, running: Sequence[Request]) -> bool:
        return len(running) <= SELECTIVE_MAX_REQUESTS and all(map(self._is_repeating, running))

    def wanted_room(self, entries: Sequence[PlanEntry], running: int) -> list[int] | None:
        if any(entry.pending for entry in entries):
            return None
        requests = [entry.request for entry in entries]
        masked = any(request.answer.sampler.masks_change for request in requests)
        if self.needs_tokens(requests) or (masked and not lengths_under_masks(entries, MAX_GUESSES)):
            return super().wanted_room(entries, running)
        return None

    def _is_repeating(self, request: Request) -> bool:
        history = self._history(request)
        if request.is_cropped or history.rfind(history[-MAX_MATCH_TOKENS:], 0, -1) < 0:
            return False
        self._policy.age_repeat_rates()  # Otherwise a bad spell would end guessing for good.
        return self._policy.repeat_rates[MAX_MATCH_TOKENS].chance >= SELECTIVE_MIN_CHANCE
