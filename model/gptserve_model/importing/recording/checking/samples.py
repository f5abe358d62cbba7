"""The token sequences on which a graph is compared with its module."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gptserve_model.graph.cost import token_cost
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Route

WHOLE_CONTEXT_TOKENS = 2048
PAST_A_WINDOW_TOKENS = 32
# A branch on the length is most often at one token, at an odd count, or at a window that is a power of two.
SHORT_LENGTHS = (1, 2, 7, 33, 131)
MAX_SPECIAL_IDS = 12
MAX_PAIRED_LOGITS = 2**24  # Two long rows go in one batch if their logits take no more than 64 MB.
# A model gets more lengths if the longest takes a few seconds on one core, and if neither its logits nor
# one layer's scores take more than 512 MB.
MAX_EXTRA_MULTIPLY_ADDS, MAX_EXTRA_ELEMENTS = 5 * 10**10, 2**27


def longest_length(graph: Graph) -> int:
    """The whole context up to a limit, and past every window and table of biases that ends inside it."""
    return min(graph.context, max([WHOLE_CONTEXT_TOKENS, *_past_reaches(graph)]))


def middle_lengths(graph: Graph) -> list[int]:
    """The trace is of the full context, and a window or a scale may be another for a text that is shorter.

    That shows only at late positions, so these rows end just past a window, or not long before the context.
    A small model also gets a length between each two powers of two.
    """
    past, nearly_whole = _past_reaches(graph), _most_of(graph.context)
    longest = longest_length(graph)
    lengths = {length for length in past[:1] + past[-1:] if length < longest}
    if _is_cheap(graph, nearly_whole):
        halves = (nearly_whole >> halvings | 1 for halvings in range(1, nearly_whole.bit_length()))
        lengths |= {nearly_whole, *(length for length in halves if length > SHORT_LENGTHS[-1])}
    elif nearly_whole < longest:
        lengths.add(nearly_whole)
    return sorted(length for length in lengths if length < graph.context)


def _most_of(length: int) -> int:
    """An odd length that is somewhat shorter."""
    return length * 7 // 8 | 1


def _past_reaches(graph: Graph) -> list[int]:
    reaches = [layer.window for layer in graph.layers.values() if layer.window]
    reaches += [layer.distance_bias.columns for layer in graph.layers.values() if layer.distance_bias]
    return sorted(reach + PAST_A_WINDOW_TOKENS for reach in reaches if reach < graph.context)


def _is_cheap(graph: Graph, length: int) -> bool:
    cost, heads = token_cost(graph), max((layer.heads for layer in graph.layers.values()), default=0)
    multiply_adds = length * (cost.layers + cost.head + length * cost.attention_per_key)
    elements = length * max(graph.vocab_size, heads * length)
    return multiply_adds <= MAX_EXTRA_MULTIPLY_ADDS and elements <= MAX_EXTRA_ELEMENTS


class Samples:
    """Makes [rows, tokens] ids from all over the vocabulary, the same ones each time."""

    def __init__(self, graph: Graph) -> None:
        self._middle_lengths = middle_lengths(graph)
        self._has_experts = any(isinstance(node, Route) for node in graph.nodes)
        self._vocab_size, self._longest = graph.vocab_size, longest_length(graph)
        self._generator = torch.Generator().manual_seed(0x5A3F1E)

    def ordinary(self) -> list[Tensor]:
        """Short pairs of rows and some longer single ones, in which an id is seldom a special one."""
        samples = [self._random(2, length) for length in SHORT_LENGTHS if length < self._longest]
        samples += [self._random(1, length) for length in self._middle_lengths]
        if self._has_experts:
            # Random tokens spread evenly. One token, repeated, overfills an expert that has a capacity.
            samples.append(self._random(1, 1).repeat(1, _most_of(self._longest)))
        return samples

    def special(self, compared_ids: Iterable[int]) -> list[Tensor]:
        """Short rows that begin with, end with or hold nothing but a special id, and then the longest."""
        ids, length = self._special_ids(compared_ids), min(4, self._longest)
        samples = []
        for id_ in ids.tolist():
            around = self._random(2, length)
            around[0, 0] = around[1, -1] = id_
            samples += [around, torch.full((2, length), id_)]
        rows = 2 if 2 * self._longest * self._vocab_size <= MAX_PAIRED_LOGITS else 1
        long = self._random(rows, self._longest)
        # One token in 16 is special, and one in 16 repeats the one before it.
        kinds = torch.randint(16, long.shape, generator=self._generator)
        kinds[:, 0] = 2  # Some modules have no answer for a text that begins with padding.
        long = torch.where(kinds == 0, ids[long % len(ids)], long)
        return [*samples, torch.where(kinds == 1, long.roll(1, -1), long)]

    def _special_ids(self, compared_ids: Iterable[int]) -> Tensor:
        """Padding, BOS and EOS are usually at an end of the vocabulary."""
        ids = dict.fromkeys([0, self._vocab_size - 1, *sorted(compared_ids), 1, 2])
        return torch.tensor([id_ for id_ in ids if 0 <= id_ < self._vocab_size][:MAX_SPECIAL_IDS])

    def _random(self, rows: int, length: int) -> Tensor:
        """No id comes again before all have come, so a small vocabulary is covered."""
        rounds = range(rows * length // self._vocab_size + 1)
        ids = torch.cat([torch.randperm(self._vocab_size, generator=self._generator) for _ in rounds])
        return ids[: rows * length].view(rows, length)
