"""The device memory that all buckets share."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gptserve.backends.cuda.packing import PackedWeights
from gptserve.backends.cuda.pool import Pool
from gptserve.backends.interface import Capacity
from gptserve.backends.lowering.program import Attend, Buffer, Slice


@dataclass
class Workspace:
    """A buffer is allocated when a launch first names it, and nothing is allocated after that."""

    capacity: Capacity
    precision: torch.dtype
    weights: PackedWeights
    pool: Pool
    tables: Tensor  # These words are laid out for the current step's bucket.
    results: Tensor
    _allocated: dict[Hashable, Tensor] = field(default_factory=dict)

    def zeros(self, role: Hashable, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Launches that ask for the same role, shape and type get the same memory."""
        key = role, shape, dtype
        if key not in self._allocated:
            self._allocated[key] = self.tables.new_zeros(shape, dtype=dtype)
        return self._allocated[key]

    def most_rows(self, kind: str) -> int:
        return self.capacity.samples if kind == "samples" else self.capacity.step_tokens

    def buffer(self, buffer: Buffer) -> Tensor:
        dtype = self.precision if buffer.feeds_matmuls else torch.float32
        return self.zeros(buffer, self.most_rows(buffer.kind), buffer.width, dtype=dtype)

    def part(self, part: Slice) -> Tensor:
        return self.buffer(part.buffer)[:, part.start : part.start + part.width]

    def queries(self, attend: Attend) -> Tensor:
        """Where a layer's queries wait for attention, once they are normalised and rotated."""
        return self.zeros(
            "queries", self.capacity.step_tokens, attend.queries.source.width, dtype=self.precision
        )
