"""Chooses how far to guess, from running estimates of what steps cost and of how often guesses are right.

The constants were set by hand, for small models on a CPU. They change the speed, and never an answer.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

MAX_MATCH_TOKENS = 8  # A longer match is taken to be no better evidence of a repeat.
MAX_STEP_SECONDS = 0.07  # Drafting and checking may take this long together, and streams still look smooth.
DRAFT_MARGIN = 1.15  # A draft must be expected to win by this much, since repeats speed plain steps up too.
MAX_MIN_CHANCE = 0.7  # If a guess must be likelier than this to pay, too few are to be worth looking for.
BEST_DRAFT_SHARE = 0.3  # A draft reads a quarter of the model's bytes, so it costs at least this share.
GUESS_ROW_SHARE = 0.7  # A guess costs less than a request's row, since it shares the reads of the KV cache.
BOOKKEEPING_CHANCE = 0.08  # Python's work on a guess costs about this share of a token.

PRIOR_TRIES = 4  # A hit rate's prior counts as this many tries.
KEPT_PER_TRY = 0.995  # So a hit rate remembers about the last 200 tries.
KEPT_PER_STEP = 0.998  # So it returns to its prior in about 500 steps, and a bad spell is not for ever.
DRAFT_COST_KEPT_PER_STEP = 0.999  # An unused draft is likewise presumed to become cheap again.


@dataclass
class HitRate:
    """How often one source's guesses are right. It begins at `prior`, and returns to it as it is faded."""

    prior: float
    hits: float = 0.0
    tries: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + PRIOR_TRIES * self.prior) / (self.tries + PRIOR_TRIES)

    def count(self, hit: bool) -> None:
        self.fade(KEPT_PER_TRY)
        self.hits += hit
        self.tries += 1

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.tries *= kept


@dataclass
class StepCost:
    """A roofline for a decoding step: reading the weights bounds a few rows, and arithmetic bounds many."""

    read_seconds: float = 1e-3
    row_seconds: float = 1e-4
    observations: int = 0

    def seconds(self, requests: int, guesses: int = 0) -> float:
        return math.hypot(self.read_seconds, self.row_seconds * (requests + GUESS_ROW_SHARE * guesses))

    def observe(self, requests: int, guesses: int, seconds: float) -> None:
        """Correct the estimate by a measured step. The term that dominated that step is corrected most."""
        expected = self.seconds(requests, guesses)
        ratio = max(seconds, 1e-6) / expected
        self.observations += 1
        if self.observations == 1:
            self.read_seconds *= ratio
            self.row_seconds *= ratio
            return
        # The ratio is clamped and then damped, so that one step which was held up changes little.
        change = min(max(ratio, 0.2), 1.5) ** max(0.1, 1 / self.observations)
        read_share = (self.read_seconds / expected) ** 2
        self.read_seconds *= change**read_share
        self.row_seconds *= change ** (1 - read_share)


class StepChoice(NamedTuple):
    """How to guess in one step."""

    min_chance: float  # A repeat is guessed only if it is at least this likely to be accepted.
    draft_length: int = 0
    tokens_per_second: float = 0.0  # This is what the whole batch is expected to get with that draft.


class SpeculationPolicy:
    """The cost model behind `Speculation`, which feeds it with what it measures."""

    def __init__(self) -> None:
        self.model_cost, self.draft_cost = StepCost(), StepCost()
        self.draft_rate = HitRate(prior=0.95)
        # There is a rate for each length of match, and a longer match starts out as likelier.
        self.repeat_rates = [HitRate(length / (length + 3)) for length in range(MAX_MATCH_TOKENS + 1)]

    def choose(self, requests: int, room: int, has_draft: bool) -> StepChoice | None:
        """How to use up to `room` guesses for each request, or None if none would pay."""
        length, speed = 0, 0.0
        if has_draft and self.model_cost.observations:
            length, speed = self._best_draft(requests, room)
        min_chance = self.min_chance(self.model_cost, requests)
        if length or (room and min_chance < MAX_MIN_CHANCE):
            return StepChoice(min_chance, length, speed)
        return None

    def min_chance(self, cost: StepCost, requests: int) -> float:
        """The chance from which a guess pays, which is its cost as a share of a plain token's."""
        plain, guesses = cost.seconds(requests), requests + 2
        guess_seconds = (cost.seconds(requests, guesses) - plain) / guesses
        return guess_seconds / (plain / requests) + BOOKKEEPING_CHANCE

    def step_budget(self, requests: int) -> float:
        """The seconds that drafting and checking may take. A slow model gets those of two plain steps."""
        return max(MAX_STEP_SECONDS, 2 * self.model_cost.seconds(requests))

    def worth_drafting(self, some: list[int], batch: list[int], choice: StepChoice, seconds: float) -> bool:
        """Whether one more guess for `some` requests of the `batch` fits in `seconds`, and repays the wait.

        Both lists hold the number of guesses that each request has so far.
        """
        drafting = self.draft_cost.seconds(len(some))
        if drafting + self.model_cost.seconds(len(batch), sum(batch) + len(some)) > seconds:
            return False
        if len(some) == len(batch):
            return True
        tokens_gained = sum(self.draft_rate.chance ** (guesses + 1) for guesses in some)
        seconds_lost = drafting + len(some) * self.model_cost.row_seconds
        return tokens_gained >= choice.tokens_per_second * seconds_lost

    def age_repeat_rates(self) -> None:
        for rate in self.repeat_rates:
            rate.fade(KEPT_PER_STEP)

    def _best_draft(self, requests: int, room: int) -> tuple[int, float]:
        """The draft length that is expected to give the most tokens a second, and that rate."""
        model, draft, chance = self.model_cost, self.draft_cost, self.draft_rate.chance
        if not draft.observations:
            self._presume_draft_cheaper(kept=0.0)
            # This counts as the first measurement, because the real one also has to page the weights in.
            draft.observations = 1
        draft_seconds, budget = draft.seconds(requests), self.step_budget(requests)
        best_length, best_rate = 0, DRAFT_MARGIN / model.seconds(requests)
        expected_tokens = 1.0
        for length in range(1, room + 1):
            expected_tokens += chance**length
            seconds = length * draft_seconds + model.seconds(requests, length * requests)
            if seconds > budget:
                break
            if expected_tokens / seconds > best_rate:
                best_length, best_rate = length, expected_tokens / seconds
        if not best_length:  # An unused draft is not measured, so without this it would never be tried again.
            self.draft_rate.fade(KEPT_PER_STEP)
            self._presume_draft_cheaper(DRAFT_COST_KEPT_PER_STEP)
        return best_length, requests * best_rate

    def _presume_draft_cheaper(self, kept: float) -> None:
        model, draft = self.model_cost, self.draft_cost
        draft.read_seconds = max(kept * draft.read_seconds, BEST_DRAFT_SHARE * model.read_seconds)
        draft.row_seconds = max(kept * draft.row_seconds, BEST_DRAFT_SHARE * model.row_seconds)
