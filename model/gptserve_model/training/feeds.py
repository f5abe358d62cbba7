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
        self.validation_tokens = len(corpus.validation)
        self.held_out_tokens = len(corpus.validation)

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


class Packer:
    """Packs conversations into passes of a size that suits a model and a device."""

    def __init__(self, graph: Graph, device: torch.device, bfloat16: bool = False) -> None:
        self._pass_tokens = pass_tokens(graph, device, bfloat16)
        self._block_queries = BLOCK_QUERIES if device.type == "cpu" else GPU_BLOCK_QUERIES

    def passes(self, conversations: list[Conversation], at_least: int = 1) -> Iterator[Packed]:
        """As many passes as keep each of them near the usual size."""
        needed = ceil_div(sum(map(_length, conversations)), self._pass_tokens)
        return self.parts(conversations, max(at_least, needed))

    def parts(self, conversations: list[Conversation], count: int) -> Iterator[Packed]:
        """Parts of nearly equal length. The longest conversations are placed first, each in the emptiest."""
        groups: list[list[Example]] = [[] for _ in range(min(count, len(conversations)))]
        lengths = np.zeros(len(groups), np.int64)
        for conversation in sorted(conversations, key=_length, reverse=True):
            emptiest = lengths.argmin()
            groups[emptiest] += conversation
            lengths[emptiest] += _length(conversation)
        return (pack(examples, self._block_queries) for examples in groups)


class ConversationFeed:
    """Its sequences are conversations, which are packed."""

    def __init__(
        self, corpus: ConversationCorpus, recipe: Recipe, graph: Graph, device: torch.device, exact: bool
    ) -> None:
        """Unless the number of passes is to be `exact`, a step of long conversations takes more of them."""
        self._corpus, self._seed, self._exact = corpus, recipe.seed, exact
        self._packer = Packer(graph, device, recipe.bfloat16)
        self._counted_epoch, self._counts = -1, np.zeros(0, np.int64)
        self.epoch_tokens = corpus.training_tokens
        self.validation_tokens = int(corpus.validation.sizes.sum())
        self.sequence_tokens = corpus.training_tokens / len(corpus.training)
        self.held_out_tokens = int(corpus.validation.sizes.sum())

    def tokens_in(self, count: int) -> int:
        """The tokens in the run's first `count` sequences."""
        epochs, rest = divmod(count, len(self._corpus.training))
        return epochs * self.epoch_tokens + int(self._tokens_before(epochs)[rest])

    def losses_in(self, sequences: range) -> int:
        """The tokens in these sequences that have a loss."""
        examples = chain.from_iterable(self._conversations(sequences))
        return sum(int(example.has_loss.sum()) for example in examples)

    def passes(self, sequences: range, accumulate: int) -> Sequence[Batch]:
        """These sequences, in `accumulate` parts or more, or one part for each if they are fewer."""
        split = self._packer.parts if self._exact else self._packer.passes
        return list(split(self._conversations(sequences), accumulate))

    def validation(self, count: int) -> tuple[Iterable[Batch], Iterable[Batch]]:
        """At most `count` of the held-out conversations, from all through them, and the others."""
        places = range(len(self._corpus.validation))
        stride = ceil_div(len(places), count)
        return self._packed(places[::stride]), self._packed([place for place in places if place % stride])

    def _conversations(self, sequences: range) -> list[Conversation]:
        training = self._corpus.training
        places = (divmod(index, len(training)) for index in sequences)
        return [training[int(_shuffled(len(training), self._seed, epoch)[index])] for epoch, index in places]

    def _packed(self, places: Sequence[int]) -> Iterator[Packed]:
        """Nothing is read until it is asked for, since most evaluations use a small part."""
        yield from self._packer.passes([self._corpus.validation[place] for place in places])

    def _tokens_before(self, epoch: int) -> NDArray[np.int64]:
        """For each place in this epoch's order, the tokens that come before it."""
        if self._counted_epoch != epoch:
            sizes = self._corpus.training.sizes
            sizes = sizes[_shuffled(len(sizes), self._seed, epoch)]
            self._counted_epoch, self._counts = epoch, sizes.cumsum() - sizes
        return self._counts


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
