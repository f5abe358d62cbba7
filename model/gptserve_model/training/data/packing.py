"""Packs examples into one row of tokens, with no padding, and with what they begin with held once.

The row is a prefix tree: each token has a parent, and sees only its ancestors. So examples never attend to
each other, and a system prompt that they share is computed once for all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.arithmetic import ceil_div
from gptserve_model.training.data.examples import Example

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Packed:
    """Examples as one sequence. Attention takes it in blocks of queries, each with the keys that it needs."""

    tokens: Tensor  # [rows], as are the next three
    positions: Tensor
    parents: Tensor  # This is the row of the token before, or -1 at position 0.
    ends: Tensor  # The rows from a token's own up to this one are its descendants.
    predicting: Tensor  # [losses]: the row whose logits each loss is on
    targets: Tensor  # [losses]
    keys: Tensor  # These are the rows of every block's keys, end to end.
    query_counts: list[int]
    key_counts: list[int]

    def moved(self, move: Callable[[Tensor], Tensor]) -> "Packed":
        """The same, with each tensor taken through `move`."""
        held = (getattr(self, field.name) for field in fields(self))
        moved: list[Any] = [move(x) if isinstance(x, Tensor) else x for x in held]
        return Packed(*moved)

    def distances(self) -> Iterator[Tensor]:
        """For each block, how far each key lies before each query, or -1 if it is no ancestor."""
        rows = torch.arange(len(self.tokens), device=self.tokens.device)
        for queries, keys in zip(
            rows.split(self.query_counts), self.keys.split(self.key_counts), strict=True
        ):
            is_ancestor = (keys <= queries[:, None]) & (queries[:, None] < self.ends[keys])
            yield torch.where(is_ancestor, self.positions[queries, None] - self.positions[keys], -1)


def pack(examples: Sequence[Example], block_queries: int) -> Packed:
    """Each example needs a token with a loss. `block_queries` bounds a block, and changes no result."""
    # In sorted order, an example shares most with the one before it, and each subtree's rows are neighbours.
    ordered = sorted(examples, key=lambda example: example.ids.tolist())
    tokens: list[Rows] = []
    paths: list[Rows] = []
    predicting: list[Rows] = []
    targets: list[Rows] = []
    branch_starts = [0]
    last_ids = last_path = np.empty(0, np.int64)
    for example in ordered:
        ids, losses = example.ids.astype(np.int64), np.flatnonzero(example.has_loss)
        read = ids[: losses[-1]]  # No loss depends on any later token.
        shared = _shared_length(read, last_ids)
        path = np.concatenate([last_path[:shared], branch_starts[-1] + np.arange(len(read) - shared)])
        predicting.append(path[losses - 1])
        targets.append(ids[losses])
        if shared < len(read):
            tokens.append(read[shared:])
            paths.append(path)
            branch_starts.append(branch_starts[-1] + len(read) - shared)
            last_ids, last_path = read, path

    positions, parents, ends = np.empty((3, branch_starts[-1]), np.int64)
    for path in paths:
        positions[path], parents[path], ends[path] = np.arange(len(path)), [-1, *path[:-1]], path[-1] + 1
    cuts = list(pairwise(_block_edges(branch_starts, block_queries)))
    keys = [np.flatnonzero(ends[:stop] > start) for start, stop in cuts]
    return Packed(
        tokens=_joined(tokens),
        positions=torch.from_numpy(positions),
        parents=torch.from_numpy(parents),
        ends=torch.from_numpy(ends),
        predicting=_joined(predicting),
        targets=_joined(targets),
        keys=_joined(keys),
        query_counts=[stop - start for start, stop in cuts],
        key_counts=[len(rows) for rows in keys],
    )


def _joined(parts: list[Rows]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts))


def _shared_length(a: Rows, b: Rows) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size


def _block_edges(branch_starts: list[int], most: int) -> list[int]:
    """Short branches share a block, and a long one is cut evenly, so that few scores are masked."""
    edges = [0]
    for start, stop in pairwise(branch_starts):
        if stop - edges[-1] > most:
            parts = ceil_div(stop - start, most)
            cuts = (start + (stop - start) * part // parts for part in range(parts))
            edges += [cut for cut in cuts if cut > edges[-1]]
    return [*edges, branch_starts[-1]]
