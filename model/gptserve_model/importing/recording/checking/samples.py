"""The token sequences on which a graph is compared with its module."""

from collections.abc import Iterable

import torch
from torch import Tensor

from gptserve_model.graph.graph import Graph

WHOLE_CONTEXT_TOKENS = 2048
PAST_A_WINDOW_TOKENS = 32
# A branch on the length is most often at one token, at an odd count, or at a window that is a power of two.
SHORT_LENGTHS = (1, 2, 7, 33, 131)
MAX_SPECIAL_IDS = 12
MAX_PAIRED_LOGITS = 2**24  # Two long rows go in one batch if their logits take no more than 64 MB.


def longest_length(graph: Graph) -> int:
    """The whole context up to a limit, and past every window and table of biases that ends inside it."""
    reaches = [layer.window or 0 for layer in graph.layers.values()]
    reaches += [layer.distance_bias.columns for layer in graph.layers.values() if layer.distance_bias]
    reach = max((reach for reach in reaches if reach < graph.context), default=0)
    return min(graph.context, max(WHOLE_CONTEXT_TOKENS, reach + PAST_A_WINDOW_TOKENS))


class Samples:
    """Makes [rows, tokens] ids from all over the vocabulary, the same ones each time."""

    def __init__(self, graph: Graph) -> None:
        self._vocab_size, self._longest = graph.vocab_size, longest_length(graph)
        self._generator = torch.Generator().manual_seed(0x5A3F1E)

    def ordinary(self) -> list[Tensor]:
        """Short pairs of rows, in which an id is seldom a special one."""
        return [self._random(2, length) for length in SHORT_LENGTHS if length < self._longest]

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
