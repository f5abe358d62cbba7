"""One generation in progress: its tokens, how far they are computed, and the KV blocks that it holds."""

from collections import OrderedDict
from dataclasses import dataclass

from gptserve.engine.decoding.answer import Answer
from gptserve.engine.embedding import Embedding
from gptserve.engine.outbox import Outbox


@dataclass(eq=False)
class RequestGroup:
    """The requests that were submitted together, such as the choices of `n`.

    The scheduler shares out places in the batch and turns at prefill by group, so that asking for many
    answers at once does not crowd others out.
    """

    prefill_turn: int = 0  # This is a step number, and the group with the lowest prefills first.
    # These have no place in the queue yet. Each takes that of a request of the group which ends.
    # It is an ordered set, since every request is cancelled once it has ended, and a list may be very long.
    backlog: "OrderedDict[Request, None] | None" = None


class Request:
    """One prompt and its answer.

    `Admission` makes it. Once it is submitted, only the engine's thread changes it, and others touch
    nothing but its `outbox`.

    The model sees the last `context` tokens, which are called the window. Positions count from its start.
    """

    def __init__(self, prompt: list[int], context: int, answer: Answer, cache_salt: str = "") -> None:
        self.answer = answer
        self.embedding = answer if isinstance(answer, Embedding) else None
        self.outbox = Outbox()
        self.context = context
        self.cache_salt = cache_salt  # Only requests with the same salt share blocks.
        self.group = RequestGroup()
        self.last_output_time = 0.0  # Before its first output, this is when it was submitted.

        self.tokens = prompt[-context:]  # The answer's tokens are added as they come.
        self.window_start = 0  # This is the index of the token at position 0.
        self.tokens_computed = 0  # This many positions have their keys and values in `blocks`.
        # Logits are wanted from this index of `tokens` on: usually the last, but 0 to score a prompt.
        self.first_logits_index = 0 if answer.scores_prompt else len(self.tokens) - 1
        if self.embedding:  # It wants hidden states in their place, and those are not cached either.
            self.first_logits_index = self.embedding.first_wanted
        self.may_look_ahead = True  # This is cleared if a look-ahead meets logits that are not finite.
        self.setbacks = 0  # Each makes void whatever steps were already under way for it.

        self.blocks: list[int] = []
        self.blocks_published = 0  # This many of its first blocks are in the prefix cache.
        self.sliding_blocks: list[int] = []  # `SlidingWindowManager` explains these two.
        self.first_sliding_block = 0
        self.block_hashes: list[bytes] = []  # They are computed only as far as they were needed.
        self.prefill_turn = 0  # This orders the turns at prefill within its group.

    @property
    def window_length(self) -> int:
        return len(self.tokens) - self.window_start

    @property
    def tokens_uncomputed(self) -> int:
        """1 while it decodes, and more while it has a prompt or a cropped window to prefill."""
        return len(self.tokens) - self.window_start - self.tokens_computed

    @property
    def is_cropped(self) -> bool:
        """Whether it has outgrown the context, so that each new token shifts every position."""
        return self.window_start > 0
