"""The blocks of the KV pool: who holds each, and which are kept for the prefix that they stand for."""

import hashlib
from array import array
from collections import OrderedDict

from gptserve.backends.interface import Capacity


def salt_key(salt: str) -> bytes:
    """What comes before a sequence's first block. Its hash is another, so no salt can pose as a prefix."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def block_key(previous: bytes, tokens: list[int]) -> bytes:
    """Stands for a block's tokens and for all that come before them."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    def __init__(self, capacity: Capacity) -> None:
        self.filled = [0] * capacity.blocks  # of a block that has a key, the tokens that are computed
        self._capacity = capacity
        self._holders = [0] * capacity.blocks
        self._touched = 0  # no block from here on was ever used, so on a CPU it has taken no memory
        self._free: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # with a key and no holder, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        return self._touched - len(self._free) - len(self._idle)

    @property
    def cached(self) -> int:
        """Blocks that are kept only in case their prefix comes again."""
        return len(self._idle)

    @property
    def available(self) -> int:
        return self._capacity.blocks - self.used

    def in_use(self, key: bytes) -> bool:
        """Whether sharing this key's block would leave as many blocks available."""
        return key in self._block_of and self._holders[self._block_of[key]] > 0

    def held_once(self, blocks: list[int]) -> int:
        """How many of them one release would make available."""
        return sum(self._holders[block] == 1 for block in blocks)

    def share(self, key: bytes) -> int | None:
        """Hold the block that has this key, if one has."""
        if (block := self._block_of.get(key)) is not None:
            self._idle.pop(block, None)
            self._holders[block] += 1
        return block

    def take(self) -> int:
        """Hold an empty block. One must be available."""
        if self._free:
            block = self._free.pop()
        elif self._idle and self._touched >= min(self._capacity.cache_blocks, self._capacity.blocks):
            block, _ = self._idle.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        else:
            block, self._touched = self._touched, self._touched + 1
        self._holders[block], self.filled[block] = 1, 0
        return block

    def publish(self, block: int, key: bytes) -> None:
        """Let others share the block, unless another already has its key."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def release(self, blocks: list[int]) -> None:
        for block in reversed(blocks):  # so that a prefix is given up from its end
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            if block in self._key_of and self.filled[block]:
                self._idle[block] = None
            else:
                self._block_of.pop(self._key_of.pop(block, b""), None)
                self._free.append(block)
