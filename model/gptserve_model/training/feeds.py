"""Cuts a corpus into the batches of each step, and of validation. Resuming needs no state of it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve_model.arithmetic import ceil_div
from gptserve_model.graph.graph import Graph
from gptserve_model.training.data.conversations.corpus import ConversationCorpus
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.examples import Example
from gptserve_model.training.data.packing import Packed, pack
from gptserve_model.training.evaluation import batches_of, windows_of
from gptserve_model.training.limits import pass_tokens
from gptserve_model.training.passes.loss import Batch
from gptserve_model.training.recipe import AnyCorpus, Recipe
from gptserve_model.training.saving.state import State

# A CPU pays for each score that is masked, and a GPU for each call. The first was measured at 135M.
BLOCK_QUERIES, GPU_BLOCK_QUERIES = 128, 2048

Conversation = Sequence[Example]


class TextFeed:
    """Its sequences are windows of a text."""

    def __init__(self, corpus: Corpus, recipe: Recipe, device: torch.device) -> None:
        self._corpus, self._context, self._seed, self._device = corpus, recipe.context, recipe.seed, device
        self.epoch_tokens, self.sequence_tokens = corpus.training_tokens, float(recipe.context)

    def tokens_in(self, count: int) -> int:
        """The tokens in the run's first `count` sequences."""
        return count * self._context

    def losses_in(self, sequences: range) -> int:
        """The tokens in these sequences that have a loss."""
        return len(sequences) * self._context

    def passes(self, sequences: range, accumulate: int) -> Sequence[Batch]:
        """These sequences, in `accumulate` parts."""
        windows = self._corpus.windows(sequences.start, len(sequences), self._context, self._seed)
        return windows.chunk(accumulate)

    def validation(self, count: int) -> tuple[Iterable[Batch], Iterable[Batch]]:
        """At most `count` sequences from all through the held-out text, and the rest of it."""
        whole, *last = windows_of(self._corpus.validation, self._context)
        chosen = torch.arange(len(whole)) % ceil_div(len(whole), count) == 0
        return batches_of([whole[chosen]], self._device), batches_of([whole[~chosen], *last], self._device)


class ConversationFeed:
    """Its sequences are conversations, which are packed."""

    def __init__(
        self, corpus: ConversationCorpus, recipe: Recipe, graph: Graph, device: torch.device, exact: bool
    ) -> None:
        """Unless the number of passes is to be `exact`, a step of long conversations takes more of them."""
        self._corpus, self._seed, self._exact = corpus, recipe.seed, exact
        self._pass_tokens = pass_tokens(graph, device)
        self._block_queries = BLOCK_QUERIES if device.type == "cpu" else GPU_BLOCK_QUERIES
        self.epoch_tokens = corpus.training_tokens
        self.sequence_tokens = corpus.training_tokens / len(corpus.training)

    def tokens_in(self, count: int) -> int:
        """The tokens in the run's first `count` sequences."""
        sizes = self._corpus.training.sizes
        epochs, rest = divmod(count, len(sizes))
        return epochs * self.epoch_tokens + int(sizes[_shuffled(len(sizes), self._seed, epochs)[:rest]].sum())

    def losses_in(self, sequences: range) -> int:
        """The tokens in these sequences that have a loss."""
        examples = chain.from_iterable(self._conversations(sequences))
        return sum(int(example.has_loss.sum()) for example in examples)

    def passes(self, sequences: range, accumulate: int) -> Sequence[Batch]:
        """These sequences, in `accumulate` parts or more, or one part for each if they are fewer."""
        conversations = self._conversations(sequences)
        needed = 1 if self._exact else self._passes_for(conversations)
        return list(self._packs(conversations, max(accumulate, needed)))

    def validation(self, count: int) -> tuple[Iterable[Batch], Iterable[Batch]]:
        """At most `count` of the held-out conversations, from all through them, and the others."""
        held_out = list(self._corpus.validation)
        stride = ceil_div(len(held_out), count)
        chosen, others = held_out[::stride], [talk for index, talk in enumerate(held_out) if index % stride]
        return self._packs(chosen, self._passes_for(chosen)), self._packs(others, self._passes_for(others))

    def _conversations(self, sequences: range) -> list[Conversation]:
        training = self._corpus.training
        places = (divmod(index, len(training)) for index in sequences)
        return [training[int(_shuffled(len(training), self._seed, epoch)[index])] for epoch, index in places]

    def _passes_for(self, conversations: list[Conversation]) -> int:
        return ceil_div(sum(map(_length, conversations)), self._pass_tokens)

    def _packs(self, conversations: list[Conversation], parts: int) -> Iterator[Packed]:
        """Parts of nearly equal length. The longest conversations are placed first, each in the emptiest."""
        groups: list[list[Example]] = [[] for _ in range(min(parts, len(conversations)))]
        lengths = np.zeros(len(groups), np.int64)
        for conversation in sorted(conversations, key=_length, reverse=True):
            emptiest = lengths.argmin()
            groups[emptiest] += conversation
            lengths[emptiest] += _length(conversation)
        return (pack(examples, self._block_queries) for examples in groups)


Feed = TextFeed | ConversationFeed


def feed_for(corpus: AnyCorpus, state: State, device: torch.device) -> Feed:
    """The feed of a run's corpus."""
    recipe = state.status.recipe
    if isinstance(corpus, Corpus):
        return TextFeed(corpus, recipe, device)
    return ConversationFeed(corpus, recipe, state.model.graph, device, bool(state.status.settings.accumulate))


def _length(conversation: Conversation) -> int:
    return sum(len(example.ids) for example in conversation)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
