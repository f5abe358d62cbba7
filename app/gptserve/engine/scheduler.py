"""Decides which tokens each step computes, and which KV blocks hold them.

A sequence has tokens that are known and tokens that are computed, and each step spends one
budget on closing the gaps. Decoding is a gap of 1 and a prompt is a larger one. Preemption
and a sliding window both just set the computed count back to zero.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from gptserve.backends.runner import Capacity


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    context: int
    window_start: int = field(init=False)  # the token at position 0
    first_draw: int = field(init=False)  # the first token whose logits are wanted; earlier when scoring
    tokens_computed: int = 0  # of the window
    blocks: list[int] = field(default_factory=list)
    due_since: int = 0  # the step in which its gap opened

    def __post_init__(self) -> None:
        self.window_start = max(0, len(self.tokens) - self.context)
        self.first_draw = len(self.tokens) - 1

    @property
    def window(self) -> int:
        return len(self.tokens) - self.window_start

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.window_start - self.tokens_computed

    def append(self, token: int) -> None:
        self.first_draw = len(self.tokens)
        self.tokens.append(token)
        if len(self.tokens) > self.context:  # every position shifts, so no KV can be kept
            self.window_start += 1
            self.tokens_computed = 0


S = TypeVar("S", bound=Sequence)


class Scheduler(Generic[S]):
    def __init__(self, capacity: Capacity) -> None:
        self.waiting: deque[S] = deque()
        self.running: list[S] = []  # oldest first
        self.preemptions = 0
        self._capacity = capacity
        self._free_blocks = list(range(capacity.blocks))  # a heap: reusing low blocks keeps memory small
        self._step = 0

    @property
    def blocks_used(self) -> int:
        return self._capacity.blocks - len(self._free_blocks)

    def schedule(self) -> list[tuple[S, int]]:
        """Sequences, each with the number of tokens to compute next."""
        self._step += 1
        self._grow_running()
        while (
            self.waiting and len(self.running) < self._capacity.sequences and self._reserve(self.waiting[0])
        ):
            self.running.append(self.waiting.popleft())
            self.running[-1].due_since = self._step

        # Decoding first, so that streams flow. Prompts and sliding windows then take turns.
        plan, budget = [], self._capacity.step_tokens
        spare_draws = self._capacity.sequences - len(self.running)  # each sequence has one of its own
        for sequence in sorted(self.running, key=lambda s: 0 if s.gap == 1 else s.due_since):
            gap = sequence.gap
            undrawn = sequence.first_draw - sequence.window_start - sequence.tokens_computed
            count = min(gap, budget, undrawn + 1 + spare_draws)
            spare_draws -= max(0, count - undrawn - 1)
            if count == 0:
                break
            if count > undrawn:
                sequence.due_since = self._step + 1
            plan.append((sequence, count))
            budget -= count
        return plan

    def remove(self, sequence: S) -> None:
        """Forget a sequence that has finished or was cancelled."""
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        for block in sequence.blocks:
            heapq.heappush(self._free_blocks, block)
        sequence.blocks, sequence.tokens_computed = [], 0

    def _grow_running(self) -> None:
        """Make room for each new token, preempting the youngest. The oldest always fits alone."""
        for sequence in self.running:  # the list may shrink from its end
            while not self._reserve(sequence):
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
                if youngest is sequence:
                    return

    def _reserve(self, sequence: S) -> bool:
        """Give the sequence blocks for its whole window, if there are enough."""
        missing = -(-sequence.window // self._capacity.block_size) - len(sequence.blocks)
        if missing > len(self._free_blocks):
            return False
        for _ in range(missing):
            sequence.blocks.append(heapq.heappop(self._free_blocks))
        return True
