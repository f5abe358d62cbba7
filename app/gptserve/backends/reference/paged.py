"""The interpreter with a KV cache, so that it can go on from where an earlier step stopped."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gptserve.backends.lowering.cache_shape import CacheShape
from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.graph.interpreter import Interpreter


class PagedSequence(NamedTuple):
    """One chunk's part in a step."""

    rows: slice  # These are its rows in the batch.
    slots: Tensor  # Each position, from 0 to its last row's, has a slot in the pool.

    @property
    def position(self) -> int:
        return len(self.slots) - int(self.rows.stop - self.rows.start)


@dataclass(kw_only=True)
class PagedInterpreter(Interpreter):
    """Runs the rows of several sequences as one, and takes them apart only to read the pool."""

    cache: CacheShape
    layer_pools: dict[int, Tensor]  # Each attention node has [slots, KV heads, key size + value size].
    lag_pool: Tensor  # [slots, lagged features]
    sequences: list[PagedSequence]

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        pool = self.layer_pools[index]
        self._store(pool, torch.cat([k, v], dim=-1).transpose(0, 1))
        attended = []
        for rows, slots in self.sequences:
            keys, values = pool[slots].transpose(0, 1).to(q.dtype).split([k.shape[-1], v.shape[-1]], dim=-1)
            attended.append(layer.attend(q[:, rows], keys, values))
        return torch.cat(attended, dim=1)

    def lagged(self, index: int, x: Tensor, lag: int) -> Tensor:
        kept = self.cache.lagged[index]
        pool = self.lag_pool[:, kept.offset : kept.offset + kept.width]
        features = slice(kept.start, kept.start + kept.width)
        self._store(pool, x[:, features])
        earlier = torch.zeros_like(x)
        for sequence in self.sequences:
            slots = sequence.slots[max(0, sequence.position - lag) : -lag]
            earlier[sequence.rows.stop - len(slots) : sequence.rows.stop, features] = pool[slots].to(x.dtype)
        return earlier

    def _store(self, pool: Tensor, rows: Tensor) -> None:
        slots = torch.cat([sequence.slots[sequence.position :] for sequence in self.sequences])
        pool[slots] = rows.to(pool.dtype)
