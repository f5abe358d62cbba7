"""The KV pools on the device: one allocation, cut into keys, values and lagged features."""

from typing import NamedTuple

import torch
from torch import Tensor

from gptserve.backends.cuda.tiles import BLOCK_SIZE
from gptserve.backends.interface import BlockBytes, Capacity
from gptserve.backends.lowering.cache_shape import CacheShape


class LayerCache(NamedTuple):
    """One layer's part of the main pool, or of the sliding pool."""

    keys: Tensor  # [slots, KV heads * key size]
    values: Tensor  # [slots, KV heads * value size]
    sliding: bool


def block_bytes(cache: CacheShape, precision: torch.dtype) -> BlockBytes:
    sliding = sum(layer.values for layer in cache.layers if layer.sliding) * precision.itemsize
    main = cache.kv_values * precision.itemsize - sliding + cache.lag_width * torch.float32.itemsize
    return BlockBytes(BLOCK_SIZE * main, BLOCK_SIZE * sliding, cache.window)


class Pool:
    """All that is kept of earlier tokens. A slot may hold anything until it is written."""

    def __init__(
        self, cache: CacheShape, capacity: Capacity, device: torch.device, precision: torch.dtype
    ) -> None:
        size = capacity.pool_bytes(block_bytes(cache, precision))
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        self._taken = 0
        self.layers = []
        for layer in cache.layers:
            blocks = capacity.sliding.blocks if layer.sliding and capacity.sliding else capacity.blocks
            keys = self._take(blocks, layer.kv_heads * layer.key_size, precision)
            values = self._take(blocks, layer.kv_heads * layer.value_size, precision)
            self.layers.append(LayerCache(keys, values, layer.sliding))
        # The keys are the offsets that `StoreLag` and `LoadLag` name.
        self.lagged = {
            kept.offset: self._take(capacity.blocks, kept.width, torch.float32)
            for kept in cache.lagged.values()
        }

    def _take(self, blocks: int, width: int, dtype: torch.dtype) -> Tensor:
        start = self._taken
        self._taken += blocks * BLOCK_SIZE * width * dtype.itemsize
        return self.memory[start : self._taken].view(dtype).view(-1, width)
