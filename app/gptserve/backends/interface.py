"""The interface between the engine and a backend, and the plain data that crosses it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.config import ModelConfig
from gptserve_model.errors import GptserveError
from gptserve_model.weights import Readable

NO_TOKEN = -1  # what is picked when no logit is finite and allowed
MIN_DRAWS = 16

# A change to one token's logit: it is moved toward minus infinity by `penalty` (divided if it
# is positive, multiplied if not), and then `shift` is added.
ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("shift", np.float32)])


class Draw(NamedTuple):
    """How to pick one token. Filters apply in the order top-k, top-p, min-p, and keep ties."""

    sharpness: float  # 1 / temperature; 0 picks the likeliest token
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    noise_key: int
    logprobs: int  # how many alternatives to report; -1 reports nothing
    adjustments: NDArray[np.void] | None  # of ADJUSTMENT, each token at most once
    allowed: NDArray[np.int32] | None = None  # a bit for each token, lowest first
    forced: int = NO_TOKEN  # a token to score, in place of picking one


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The KV of all its earlier positions is in `blocks`."""

    tokens: Sequence[int]
    position: int  # of the first token
    blocks: Sequence[int]  # with room for these tokens too
    draws: Sequence[Draw]  # one for each of the last len(draws) tokens
    # Noise keys for a run: further tokens, each fed the pick before it and drawn as the last draw is.
    # All runs of a step stay inside the context, or else all its chunks are windows that slide equally far.
    run: Sequence[int] = ()


class Pick(NamedTuple):
    """A drawn token. Log-probabilities are the model's own, before adjustments and filters."""

    token: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()


def split(picks: list[Pick], chunks: Sequence[Chunk]) -> Iterator[list[Pick]]:
    """Each chunk's own picks."""
    end = 0
    for chunk in chunks:
        start, end = end, end + len(chunk.draws) + len(chunk.run)
        yield picks[start:end]


@dataclass(frozen=True)
class Capacity:
    """The limits that the scheduler must keep each step within."""

    block_size: int
    blocks: int
    sequences: int
    step_tokens: int
    cache_blocks: int = 0  # how far the pool's use may grow only to keep prefixes; 0 turns the cache off
    run_rows: int = 0  # that the runs of one step may compute; 0 if the backend has no runs

    @property
    def draws(self) -> int:
        """In one step. Even the smallest batch has room for checking drafts."""
        return max(self.sequences, MIN_DRAWS)

    @property
    def tokens(self) -> int:
        """That the KV pool can hold."""
        return self.blocks * self.block_size

    @classmethod
    def plan(
        cls,
        config: ModelConfig,
        settings: RunnerSettings,
        block_size: int,
        block_bytes: int,
        step_tokens: int,
        lazy_pool: bool = False,
    ) -> "Capacity":
        """Blocks for a full batch of full contexts, or as many as --kv-memory allows.

        A `lazy_pool` takes memory only as it is used, so old prefixes are not let to fill it.
        """
        if settings.kv_memory < block_bytes:
            raise GptserveError(
                f"--kv-memory is too small: one block of this model takes {block_bytes} bytes"
            )
        blocks = min(settings.max_batch * -(-config.context // block_size), settings.kv_memory // block_bytes)
        cached = max(1, settings.prefix_cache_memory // block_bytes) if lazy_pool else blocks
        step_tokens = max(step_tokens, 2 * settings.max_batch, MIN_DRAWS)
        return cls(block_size, blocks, settings.max_batch, step_tokens, cached * settings.prefix_cache)


Step = Callable[[Sequence[Chunk]], list[Pick]]


class Runner(Protocol):
    """Holds a model's weights and KV pool. One thread calls it."""

    backend: str
    device: str
    dtype: DtypeName
    capacity: Capacity
    read_back: Readable  # the serving weights as they are held, for any thread

    def step(self, chunks: Sequence[Chunk]) -> list[Pick]:
        """Compute and store the chunks' KV, and answer their draws and runs in order."""

    def drafter(self) -> Step | None:
        """Make a cheaper, inexact `step` over the same KV pool, if the backend has one for this model."""

    def logits(self) -> NDArray[np.float32]:
        """A copy of the last step's [draws, vocabulary] logits, for comparing backends."""

    def close(self) -> None:
        """Stop any threads."""
