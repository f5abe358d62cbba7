"""Running estimates of what a step costs and of how often a kind of guess is right."""

import math
from dataclasses import dataclass

GUESS_SHARE = 0.7  # of a sequence's row, because a guess shares its sequence's reads of the KV cache


@dataclass
class HitRate:
    """Begins at `prior`, and drifts back to it while it is not tried."""

    prior: float
    hits: float = 0.0
    tries: float = 0.0

    @property
    def chance(self) -> float:
        return (self.hits + 4 * self.prior) / (self.tries + 4)

    def count(self, hit: bool) -> None:
        self.fade(0.995)
        self.hits += hit
        self.tries += 1

    def fade(self, kept: float) -> None:
        self.hits *= kept
        self.tries *= kept


@dataclass
class StepCost:
    """Seconds for a decoding step: `floor` to read the weights, bending into `per_row` of arithmetic."""

    floor: float = 1e-3
    per_row: float = 1e-4
    seen: int = 0

    def __call__(self, sequences: int, guesses: int = 0) -> float:
        return math.hypot(self.floor, self.per_row * (sequences + GUESS_SHARE * guesses))

    def price_of_a_guess(self, sequences: int) -> float:
        """The chance from which a guess pays: its cost over a token's, and a little for the bookkeeping."""
        plain, guesses = self(sequences), sequences + 2
        return (self(sequences, guesses) - plain) / guesses / (plain / sequences) + 0.08

    def observe(self, sequences: int, guesses: int, seconds: float) -> None:
        """Move each part by its share of the blame. One step that was held up moves them little."""
        expected = self(sequences, guesses)
        ratio, share = max(seconds, 1e-6) / expected, (self.floor / expected) ** 2
        self.seen += 1
        if self.seen == 1:
            self.floor, self.per_row = self.floor * ratio, self.per_row * ratio
        else:
            change = min(max(ratio, 0.2), 1.5) ** max(0.1, 1 / self.seen)
            self.floor, self.per_row = self.floor * change**share, self.per_row * change ** (1 - share)
