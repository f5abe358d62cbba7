"""The interface between the engine and a backend, and the plain data that crosses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.arithmetic import ceil_div
from gptserve_model.config import ModelConfig
from gptserve_model.errors import GptserveError
from gptserve_model.weights import Readable

NO_TOKEN = -1  # This is sampled when no logit is both finite and allowed.
MIN_SAMPLES = 16  # Even with --max-batch 1, a step has this many rows of logits for guesses and scoring.

# A change to one token's logit: it is moved toward minus infinity by `penalty` (divided if it
# is positive, multiplied if not), and then `shift` is added.
ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("shift", np.float32)])


class SampleSpec(NamedTuple):
    """How to sample one token from a row of logits. The defaults take the likeliest.

    Adjustments and the mask apply first, and then temperature, top-k, top-p and min-p. Filters keep ties.
    """

    inverse_temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: int = 0
    logprobs: int = -1  # This many alternatives are reported, and -1 reports nothing.
    adjustments: NDArray[np.void] | None = None  # These are ADJUSTMENTs, with each token at most once.
    allowed: NDArray[np.int32] | None = None  # This mask has a bit for each token, lowest first.
    forced: int = NO_TOKEN  # This token is scored, and none is sampled.


class Chunk(NamedTuple):
    """Consecutive tokens of one request. The KV of all its earlier positions is in `blocks`."""

    tokens: Sequence[int]
    position: int  # This is the first token's.
    blocks: Sequence[int]  # They have room for these tokens too.
    specs: Sequence[SampleSpec]  # Each of the last len(specs) tokens gets logits, and one of these.
    # A run samples one more token for each of these noise keys, as the last spec says, and each time feeds in
    # the token that it sampled before. All runs of a step stay inside the context, or else all its chunks are
    # whole cropped windows that move equally far.
    run_keys: Sequence[int] = ()


class SampledToken(NamedTuple):
    """The answer to a `SampleSpec`. Log-probabilities are the model's own, before adjustments and filters."""

    token: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True)
class Capacity:
    """The limits that the scheduler must keep each step within."""

    block_size: int
    blocks: int
    sequences: int
    step_tokens: int
    cache_blocks: int = 0  # The pool's use may grow this far only to keep prefixes. 0 turns the cache off.
    run_rows: int = 0  # The runs of one step may compute this many rows. It is 0 if the backend has no runs.

    @property
    def samples(self) -> int:
        """The rows of logits in one step, which is the most specs that its chunks may have."""
        return max(self.sequences, MIN_SAMPLES)

    @property
    def tokens(self) -> int:
        """The tokens that the KV pool can hold."""
        return self.blocks * self.block_size

    def blocks_for(self, tokens: int) -> int:
        return ceil_div(tokens, self.block_size)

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

        A `lazy_pool` takes memory only as it is used, so old prefixes may fill only a part of it.
        """
        if settings.kv_memory < block_bytes:
            raise GptserveError(
                f"--kv-memory is too small: one block of this model takes {block_bytes} bytes"
            )
        blocks = min(
            settings.max_batch * ceil_div(config.context, block_size), settings.kv_memory // block_bytes
        )
        cached = max(1, settings.prefix_cache_memory // block_bytes) if lazy_pool else blocks
        step_tokens = max(step_tokens, 2 * settings.max_batch, MIN_SAMPLES)
        return cls(block_size, blocks, settings.max_batch, step_tokens, cached * settings.prefix_cache)


def kv_values_per_token(config: ModelConfig) -> int:
    """The numbers that the KV cache holds for a token: a key and a value for each layer and KV head."""
    return 2 * config.layers * config.kv_heads * config.head_size


class Ceilings(NamedTuple):
    """The two limits of a device: how fast it reads its memory, and how fast it multiplies."""

    bytes_per_second: float
    operations_per_second: float  # These are in the runner's precision.


Step = Callable[[Sequence[Chunk]], list[SampledToken]]


class Runner(Protocol):
    """Holds a model's weights and KV pool. One thread calls it."""

    backend: str
    device: str
    dtype: DtypeName
    capacity: Capacity
    batch_invariant: bool  # A row's result is the same to the bit, whatever else is in its step.
    draft_pays: bool  # A draft from `make_draft` is expected to speed this model up.
    read_back: Readable  # These are the weights as they are served. Any thread may read them.

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        """Compute and store the chunks' KV, and return a token for each spec and each run key, in order."""

    def make_draft(self) -> Step | None:
        """Make a cheaper, inexact `step` over the same KV pool, if the backend has one for this model."""

    def logits(self) -> NDArray[np.float32]:
        """A copy of the last step's [specs, vocabulary] logits, for comparing backends."""

    def measure_ceilings(self) -> Ceilings:
        """Time the device with the fastest code that this backend has. It takes seconds."""

    def close(self) -> None:
        """Stop any threads."""
