"""What an engine has done so far. Its thread alone writes these, so they need no lock."""

from bisect import bisect_left
from dataclasses import dataclass, field

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds, self.counts, self.total = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value


@dataclass
class Statistics:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    batch_size: Histogram = field(default_factory=lambda: Histogram(SIZES))
    first_token: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    token_gap: Histogram = field(default_factory=lambda: Histogram(SECONDS))

    def count_start(self, prompt_tokens: int, cached_tokens: int, new_tokens: int, waited: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.generated_tokens += new_tokens
        self.first_token.observe(waited)

    def count_more(self, new_tokens: int, waited: float) -> None:
        """Tokens that come together have no gap between them."""
        self.generated_tokens += new_tokens
        self.token_gap.observe(waited)
        self.token_gap.counts[0] += new_tokens - 1
