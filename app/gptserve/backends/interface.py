"""The interface between the engine and a backend, and the plain data that crosses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.settings import USUAL_KV_MEMORY, DtypeName, RunnerSettings
from gptserve_model.arithmetic import ceil_div
from gptserve_model.errors import GptserveError
from gptserve_model.graph.graph import Graph

if TYPE_CHECKING:  # It imports torch.
    from gptserve_model.weights import Readable

NO_TOKEN = -1  # This is sampled when no logit is both finite and allowed.
MIN_SAMPLES = 16  # Even with --max-batch 1, a step has this many rows of logits for guesses and scoring.
# If memory is short, the sliding pool gets this share of the blocks that it would have in a single pool,
# and the rest of its memory lengthens the main pool. It is a compromise between many requests and long ones.
SLIDING_SHARE = 0.75
# In `run_rows`, each pass's reading of the weights counts as this many rows. It was set by hand.
WEIGHT_READ_ROWS = 8

# A change to one token's logit: it is moved toward minus infinity by `penalty` (divided if it
# is positive, multiplied if not), and then `bias` is added. If its `count` in the answer is not 0, the
# spec's presence penalty is taken off the bias, and its frequency penalty that many times.
ADJUSTMENT = np.dtype(
    [("token", np.int32), ("penalty", np.float32), ("bias", np.float32), ("count", np.int32)]
)


class SampleSpec(NamedTuple):
    """How to sample one token from a row of logits. The defaults take the likeliest.

    Adjustments and the mask apply first, and then temperature, top-k, top-p and min-p. Filters keep ties.
    """

    inverse_temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    noise_counter: int = 0  # `noise` says how it decides the draw.
    logprobs: int = -1  # This many alternatives are reported, and -1 reports nothing.
    adjustments: NDArray[np.void] | None = None  # These are ADJUSTMENTs, with each token at most once.
    allowed: NDArray[np.int32] | None = None  # This mask has a bit for each token, lowest first.
    # A run counts its own tokens among the adjustments, and gives each of them the repetition penalty.
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    forced: int = NO_TOKEN  # This token is scored, and none is sampled.

    @property
    def has_penalties(self) -> bool:
        return self.repetition_penalty != 1 or self.presence_penalty != 0 or self.frequency_penalty != 0


class Chunk(NamedTuple):
    """Consecutive tokens of one request. The KV of all its earlier positions is in `blocks`."""

    tokens: Sequence[int]  # For a `QueueingRunner`, one may be a `fed_back` token.
    position: int  # This is the first token's.
    blocks: Sequence[int]  # They have room for these tokens too.
    specs: Sequence[SampleSpec]  # Each of the last len(specs) tokens gets logits, and one of these.
    # A run samples this many more tokens, as the last spec says but with the next noise counters, and each
    # time feeds in the token that it sampled before. All runs of a step stay inside the context, or else all
    # its chunks are whole cropped windows that move equally far.
    run: int = 0
    # These are its blocks in the sliding pool, if there is one. They line up with `blocks`, and reach as far
    # as this step does. One that is wholly behind the window of its first token may be anyone's.
    sliding_blocks: Sequence[int] = ()


def fed_back(result: int) -> int:
    """Stands for the token that has this index among those that the step before samples."""
    return -1 - result


class SampledToken(NamedTuple):
    """The answer to a `SampleSpec`. Log-probabilities are the model's own, before adjustments and filters."""

    token: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()
    problem: str = ""  # With NO_TOKEN, it may tell the client a cause other than the logits.


class BlockBytes(NamedTuple):
    """The size of a block in the main pool, and in the pool for layers that see only a sliding `window`."""

    main: int
    sliding: int = 0
    window: int | None = None


@dataclass(frozen=True)
class SlidingPool:
    """The second KV pool, from which a request holds only the blocks that its newest tokens can see."""

    window: int
    blocks: int
    cache_blocks: int = 0


@dataclass(frozen=True)
class Capacity:
    """The limits that the scheduler must keep each step within."""

    block_size: int
    blocks: int
    sequences: int
    step_tokens: int
    cache_blocks: int = 0  # The pool's use may grow this far only to keep prefixes. 0 turns the cache off.
    run_rows: int = 0  # The runs of one step may compute this many rows. It is 0 if the backend has no runs.
    sliding: SlidingPool | None = None
    longest_run: int | None = None  # It bounds a run on a device for which rows cost next to nothing.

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

    def blocks_in_window(self, window: int) -> int:
        """The most blocks that one token's window can touch."""
        return self.blocks_for(window - 1) + 1

    def pool_bytes(self, block_bytes: BlockBytes) -> int:
        return (
            self.blocks * block_bytes.main
            + (self.sliding.blocks if self.sliding else 0) * block_bytes.sliding
        )

    @classmethod
    def plan(
        cls,
        context: int,
        settings: RunnerSettings,
        block_size: int,
        block_bytes: BlockBytes,
        step_tokens: int,
        lazy_pool: bool = False,
        default_memory: int = USUAL_KV_MEMORY,
    ) -> "Capacity":
        """Blocks for a full batch of full contexts, or as many as --kv-memory allows.

        A `lazy_pool` takes memory only as it is used, so old prefixes may fill only a part of it.
        """
        main, sliding, window = block_bytes
        kv_memory = default_memory if settings.kv_memory is None else settings.kv_memory
        if kv_memory < main + sliding:
            raise GptserveError(
                f"--kv-memory is too small: one block of this model takes {main + sliding} bytes"
            )
        full_batch = settings.max_batch * ceil_div(context, block_size)

        def blocks_in(memory: int, size: int) -> int:
            return min(full_batch, memory // size) if size else full_batch

        def cache_blocks(size: int) -> int:
            share = settings.prefix_cache_memory // (2 if main and sliding else 1)
            return (max(1, blocks_in(share, size)) if lazy_pool else full_batch) * settings.prefix_cache

        blocks = blocks_in(kv_memory, main + sliding)
        step_tokens = max(step_tokens, 2 * settings.max_batch, MIN_SAMPLES)
        capacity = cls(block_size, blocks, settings.max_batch, step_tokens, cache_blocks(main))
        if window is None:
            return capacity
        sliding_blocks, one_window = blocks, capacity.blocks_in_window(window)
        if blocks > one_window:
            wanted = settings.max_batch * one_window + capacity.blocks_for(step_tokens)
            sliding_blocks = min(wanted, max(one_window, int(blocks * SLIDING_SHARE)) if main else blocks)
            blocks = blocks_in(kv_memory - sliding_blocks * sliding, main)
        return replace(
            capacity, blocks=blocks, sliding=SlidingPool(window, sliding_blocks, cache_blocks(sliding))
        )


class Ceilings(NamedTuple):
    """The two limits of a device: how fast it reads its memory, and how fast it multiplies."""

    bytes_per_second: float
    operations_per_second: float  # These are in the runner's precision.


Step = Callable[[Sequence[Chunk]], list[SampledToken]]
Wait = Callable[[], list[SampledToken]]


class Runner(Protocol):
    """Holds a model's weights and KV pool. One thread calls it."""

    backend: str
    device: str
    dtype: DtypeName
    capacity: Capacity
    batch_invariant: bool  # A row's result is the same to the bit, whatever else is in its step.
    draft_pays: bool  # A draft from `make_draft` is expected to speed this model up.
    graph: Graph | None  # It computes the same logits from `read_back`. A module has none.

    @property
    def read_back(self) -> "Readable":
        """The tensors as they are served. Any thread may read them."""

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        """Compute and store the chunks' KV, and return a token for each spec and each step of a run."""

    def hidden_states(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        """Compute and store the KV of chunks with no specs, and return the final hidden states of `rows`.

        The rows count through all the chunks' tokens. It needs a `graph`, and runs after any queued step.
        """

    def make_draft(self) -> Step | None:
        """Make a cheaper, inexact `step` over the same KV pool, if the backend has one for this model."""

    def logits(self) -> NDArray[np.float32]:
        """A copy of the last step's [specs, vocabulary] logits, for comparing backends."""

    def measure_ceilings(self) -> Ceilings:
        """Time the device with the fastest code that this backend has. It takes seconds."""

    def close(self) -> None:
        """Stop any threads."""


@runtime_checkable
class QueueingRunner(Protocol):
    """A runner whose device works through a queue by itself, so that the host can prepare the next step."""

    def launch(self, chunks: Sequence[Chunk]) -> Wait:
        """Queue a step, and return a function that waits for what `step` would have returned.

        Steps run in order, and are waited for in order. At most two may be under way.
        """
