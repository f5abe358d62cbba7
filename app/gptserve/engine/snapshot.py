"""What the rest of the server may know of an engine: its status, its load and its counters."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Literal

# These are the upper bounds of the histograms' buckets.
LATENCY_BOUNDS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
BATCH_SIZE_BOUNDS = (1, 2, 4, 8, 16, 32, 64, 128, 256)

Status = Literal["ok", "stalled", "stopped", "failed"]


@dataclass
class Histogram:
    """Counts for each bucket, and one more for the values beyond the last bound."""

    bounds: tuple[float, ...]
    counts: list[int]
    total: float = 0.0

    @classmethod
    def empty(cls, bounds: tuple[float, ...]) -> "Histogram":
        return cls(bounds, [0] * (len(bounds) + 1))

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def copy(self) -> "Histogram":
        return replace(self, counts=self.counts.copy())


@dataclass
class Statistics:
    """What an engine has done so far. Only its own thread writes them, so they need no lock."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    batch_size: Histogram = field(default_factory=lambda: Histogram.empty(BATCH_SIZE_BOUNDS))
    time_to_first_token: Histogram = field(default_factory=lambda: Histogram.empty(LATENCY_BOUNDS_SECONDS))
    time_between_tokens: Histogram = field(default_factory=lambda: Histogram.empty(LATENCY_BOUNDS_SECONDS))

    def count_first(self, prompt_tokens: int, cached_tokens: int, new_tokens: int, seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.generated_tokens += new_tokens
        self.time_to_first_token.observe(seconds)

    def count_more(self, new_tokens: int, seconds: float) -> None:
        """Tokens that come together have no time between them."""
        self.generated_tokens += new_tokens
        self.time_between_tokens.observe(seconds)
        self.time_between_tokens.counts[0] += new_tokens - 1

    def copy(self) -> "Statistics":
        return replace(
            self,
            batch_size=self.batch_size.copy(),
            time_to_first_token=self.time_to_first_token.copy(),
            time_between_tokens=self.time_between_tokens.copy(),
        )


@dataclass(frozen=True)
class EngineSnapshot:
    """A copy that does not change. It is taken without a lock, so its counts may be one step apart."""

    model: str
    device: str
    backend: str
    dtype: str
    status: Status
    running: int
    waiting: int
    kv_blocks: int
    kv_blocks_used: int
    kv_blocks_cached: int
    preemptions: int
    tokens_guessed: int
    guesses_accepted: int
    statistics: Statistics
