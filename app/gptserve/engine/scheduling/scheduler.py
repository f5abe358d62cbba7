"""Decides which tokens each step computes, and which KV blocks hold them.

A sequence has tokens that are known and tokens that are computed, and each step spends one
budget on closing the gaps. Decoding is a gap of 1 and a prompt is a larger one. A prefix that
another sequence has computed raises the computed count. Preemption and a sliding window both
just set it back to zero.
"""

from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

from gptserve.backends.interface import Capacity
from gptserve.engine.scheduling.block_pool import BlockPool, block_key, salt_key

LOOKED_AT = 512  # of the queue; the Python API can put any number in it


@dataclass(eq=False)
class Client:
    """Whoever asked for some sequences together. Turns and places are shared out by client."""

    due_since: int = 0  # the step from which it has been waiting for its turn


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    context: int
    cache_salt: str = ""  # Only sequences with the same salt share blocks.
    window_start: int = field(init=False)  # the token at position 0
    first_draw: int = field(init=False)  # the first token whose logits are wanted; earlier when scoring
    tokens_computed: int = 0  # of the window
    tokens_cached: int | None = None  # that it did not bring itself, when it was first admitted
    blocks: list[int] = field(default_factory=list)
    published: int = 0  # of its first blocks, which others may hold too
    keys: list[bytes] = field(default_factory=list)  # of its first blocks, as far as they were needed
    client: Client = field(default_factory=Client)
    due_since: int = 0  # orders one client's sequences

    def __post_init__(self) -> None:
        self.window_start = max(0, len(self.tokens) - self.context)
        self.first_draw = len(self.tokens) - 1

    @property
    def window(self) -> int:
        return len(self.tokens) - self.window_start

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.window_start - self.tokens_computed

    def extend(self, tokens: list[int]) -> None:
        """Add new tokens. The step has computed all but the last of them."""
        self.tokens += tokens
        self.first_draw = len(self.tokens) - 1
        self.window_start = max(0, len(self.tokens) - self.context)
        # Once it slides, every position shifts, so no KV can be kept.
        self.tokens_computed = 0 if self.window_start else self.first_draw


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(self, capacity: Capacity) -> None:
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.pool = BlockPool(capacity)
        self.preemptions = 0
        self.tokens_beside_streams = capacity.step_tokens  # a lower budget, for steps that streams wait on
        self._capacity, self._block_size = capacity, capacity.block_size
        self._step = 0

    def schedule(self) -> list[tuple[S, int]]:
        """Sequences, each with the number of tokens to compute next. The caller must compute them."""
        self._step += 1
        self._grow_running()
        if self.waiting:
            self._admit_waiting()

        # Decoding first, so that streams flow. Prompts and sliding windows then take turns.
        plan: list[tuple[S, int]] = []
        others = []
        for sequence in self.running:
            if sequence.gap == 1 and len(plan) < self._capacity.step_tokens:
                sequence.due_since = self._step + 1
                plan.append((sequence, 1))
            else:
                others.append(sequence)
        budget = self._capacity.step_tokens - len(plan)
        if plan:  # however long decoding takes, prompts get a fair share beside it
            budget = min(budget, max(self._block_size, 3 * len(plan), self.tokens_beside_streams - len(plan)))
        return plan + self._prefills(others, budget) if others else plan

    def lend(self, sequence: S, tokens: int) -> int:
        """Room for up to this many tokens past the known ones, out of blocks that nobody needs yet."""
        spare = (len(sequence.blocks) + self.pool.available) * self._block_size
        tokens = min(tokens, min(spare, sequence.context) - sequence.window)
        self._reserve(sequence, sequence.window + tokens)
        return tokens

    def remove(self, sequence: S) -> None:
        """Forget a sequence that has finished or was cancelled."""
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._publish_computed(sequence)
        self._release(sequence)

    def _prefills(self, sequences: list[S], budget: int) -> list[tuple[S, int]]:
        plan: list[tuple[S, int]] = []
        size = self._block_size
        writing: set[int] = set()  # published blocks that this step adds to
        spare_draws = self._capacity.draws - len(self.running)  # each sequence has one of its own
        for sequence in sorted(sequences, key=lambda s: (s.client.due_since, s.due_since)):
            if budget == 0:
                break
            wanted, start = self._skip_shared(sequence, writing), sequence.tokens_computed
            undrawn = sequence.first_draw - sequence.window_start - start
            if not (count := min(wanted, budget, undrawn + 1 + spare_draws)):
                continue
            spare_draws -= max(0, count - undrawn - 1)
            for index in range(start // size, min(sequence.published, -(-(start + count) // size))):
                writing.add(sequence.blocks[index])
                self.pool.filled[sequence.blocks[index]] = min(size, start + count - index * size)
            if count > undrawn or not plan:  # one that only got the leftovers keeps its place in line
                sequence.due_since = sequence.client.due_since = self._step + 2
            plan.append((sequence, count))
            budget -= count
        return plan

    def _skip_shared(self, sequence: S, writing: set[int]) -> int:
        """Count as computed what others have put in its blocks. Returns how much it may add now.

        Whoever holds a published block may fill it further, but only one of them in each step.
        """
        size, filled = self._block_size, self.pool.filled
        for index in range(sequence.tokens_computed // size, sequence.published):
            block, reached = sequence.blocks[index], sequence.tokens_computed >= index * size
            if reached and block in writing:
                return 0
            if reached:
                sequence.tokens_computed = index * size + filled[block]
            elif filled[block]:  # it has outlived the block before it
                return index * size - sequence.tokens_computed
        return sequence.gap

    def _admit_waiting(self) -> None:
        """In order of arrival, except that a client who asks for many answers gets no more than its share."""
        places = Counter(sequence.client for sequence in self.running)
        while self.waiting:
            sequence = self.waiting[0]
            if places[sequence.client]:
                sequence = min(islice(self.waiting, LOOKED_AT), key=lambda one: places[one.client])
            if len(self.running) < self._capacity.sequences and self._admit(sequence):
                self.waiting.remove(sequence)
                self.running.append(sequence)
                places[sequence.client] += 1
                continue
            ((greediest, _),) = places.most_common(1)
            surplus = [one for one in self.running if one.client is greediest][places[sequence.client] + 1 :]
            if not surplus or self._lacking(sequence) > sum(
                self.pool.held_once(one.blocks) for one in surplus
            ):
                self.waiting.remove(sequence)
                self.waiting.appendleft(sequence)  # so that the room which comes free is kept for it
                return
            self._preempt(surplus[-1])
            places[greediest] -= 1

    def _preempt(self, sequence: S) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _lacking(self, sequence: S) -> int:
        """How many more blocks would have to be available for it to be admitted."""
        shared = sum(map(self.pool.in_use, self._keys(sequence, sequence.first_draw)))
        return -(-sequence.window // self._block_size) - shared - self.pool.available

    def _admit(self, sequence: S) -> bool:
        """Give it blocks if there are enough, sharing those that hold no token whose logits it wants."""
        if self._lacking(sequence) > 0:
            return False
        pool, keys = self.pool, self._keys(sequence, sequence.first_draw)
        found = [pool.share(key) for key in keys]  # first, or taking one could evict another
        for key, block in zip(keys, found, strict=True):
            sequence.blocks.append(pool.take() if block is None else block)
            pool.publish(sequence.blocks[-1], key)
        if sequence.tokens_cached is None:
            sequence.tokens_cached = (len(found) - found.count(None)) * self._block_size
        sequence.published, sequence.due_since = len(keys), self._step
        sequence.client.due_since = max(sequence.client.due_since, self._step)
        return self._reserve(sequence, sequence.window)

    def _grow_running(self) -> None:
        """Make room for each new token, preempting the youngest. The oldest always fits alone."""
        for sequence in self.running:  # the list may shrink from its end
            if sequence.window_start and sequence.published:
                self._release(sequence)  # it has begun to slide, and must not write over what is shared
            if sequence.window <= len(sequence.blocks) * self._block_size:
                continue
            self._publish_computed(sequence)
            while not self._reserve(sequence, sequence.window):
                self._preempt(youngest := self.running[-1])
                if youngest is sequence:
                    return

    def _reserve(self, sequence: S, tokens: int) -> bool:
        """Give the sequence blocks for this many tokens, if there are enough."""
        missing = -(-tokens // self._block_size) - len(sequence.blocks)
        if missing > self.pool.available:
            return False
        sequence.blocks.extend(self.pool.take() for _ in range(missing))
        return True

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.published, sequence.tokens_computed = [], 0, 0

    def _publish_computed(self, sequence: S) -> None:
        for key in self._keys(sequence, sequence.tokens_computed)[sequence.published :]:
            self.pool.filled[sequence.blocks[sequence.published]] = self._block_size
            self.pool.publish(sequence.blocks[sequence.published], key)
            sequence.published += 1

    def _keys(self, sequence: S, tokens: int) -> list[bytes]:
        """Of the whole blocks among its first `tokens`. A window that has slid is unlikely to come again."""
        size, keys = self._block_size, sequence.keys
        count = 0 if sequence.window_start or not self._capacity.cache_blocks else tokens // size
        for index in range(len(keys), count):
            previous = keys[-1] if keys else salt_key(sequence.cache_salt)
            keys.append(block_key(previous, sequence.tokens[index * size : (index + 1) * size]))
        return keys[:count]
