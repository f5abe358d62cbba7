"""The blocks of the paged KV cache: who holds each, and which are kept as the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict


def salt_hash(salt: str) -> bytes:
    """What comes before a request's first block. It uses another hash, so no salt can pose as a prefix."""
    return hashlib.blake2s(salt.encode(errors="surrogatepass")).digest()


def block_hash(previous: bytes, tokens: list[int]) -> bytes:
    """Stands for a block's tokens and for all that come before them."""
    return hashlib.sha256(previous + array("i", tokens).tobytes()).digest()


class BlockPool:
    """Hands out block numbers, and counts the references to each. The memory itself is the runner's.

    A block is free, held by one or more requests, or cached: held by nobody, but kept because it was
    published under a hash that may come again. Cached blocks are evicted least recently used first.
    """

    def __init__(self, blocks: int, cache_blocks: int) -> None:
        """Once `cache_blocks` have been used, a cached block is evicted before an unused one is taken."""
        # A block is published before it is computed, so that prompts which arrive together share the work.
        # This says how many of a published block's tokens are computed so far.
        self.filled = [0] * blocks
        self._blocks, self._cache_blocks = blocks, min(cache_blocks, blocks)
        self._references = [0] * blocks
        self._touched = 0  # No block from here on was ever used, so on a CPU it has taken no memory.
        self._free: list[int] = []
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def used(self) -> int:
        """The number of blocks that requests hold."""
        return self._touched - len(self._free) - len(self._cached)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return self._blocks - self.used

    def __contains__(self, hash_: bytes) -> bool:
        return hash_ in self._block_of

    def is_held(self, hash_: bytes) -> bool:
        """Whether a request holds this hash's block, so that sharing it would use up no other."""
        return hash_ in self._block_of and self._references[self._block_of[hash_]] > 0

    def count_unshared(self, blocks: list[int]) -> int:
        """How many of these blocks one release would make available."""
        return sum(self._references[block] == 1 for block in blocks)

    def hold(self, hash_: bytes) -> int:
        """Hold the block that was published under this hash."""
        block = self._block_of[hash_]
        self._cached.pop(block, None)
        self._references[block] += 1
        return block

    def allocate(self) -> int:
        """Hold an empty block. One must be available."""
        if self._free:
            block = self._free.pop()
        elif self._cached and self._touched >= self._cache_blocks:
            block, _ = self._cached.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        else:
            block = self._touched
            self._touched += 1
        self._references[block], self.filled[block] = 1, 0
        return block

    def publish(self, block: int, hash_: bytes) -> None:
        """Let others share the block, unless another block already has its hash."""
        if self._block_of.setdefault(hash_, block) == block:
            self._hash_of[block] = hash_

    def release(self, blocks: list[int]) -> None:
        # The last block goes first, so that a prefix is evicted from its end and its start stays useful.
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of and self.filled[block]:
                self._cached[block] = None
            else:
                self._block_of.pop(self._hash_of.pop(block, b""), None)
                self._free.append(block)
