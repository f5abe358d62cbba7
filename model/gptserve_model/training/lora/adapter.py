"""The adapter that a LoRA run trains."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from gptserve_model.graph.operations import View
from gptserve_model.weights import Weights


@dataclass(frozen=True)
class LowRank:
    """The names of two float32 tensors, whose product `up @ down` is the change to one matrix."""

    down: str  # This is [rank, inputs], and peft's lora_A.
    up: str  # This is [outputs, rank], and peft's lora_B.


@dataclass(frozen=True)
class Adapter:
    """Wherever the graph multiplies `x` by one of these views, `scale * (x @ down.T) @ up.T` is added."""

    scale: float  # This is alpha over the rank.
    pairs: dict[View, LowRank]  # They are in the graph's order.
    weights: Weights

    @property
    def rank(self) -> int:
        return len(self.weights[next(iter(self.pairs.values())).down])

    @property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.weights.values())


def new_adapter(matrices: Sequence[View], rank: int, alpha: float, seed: int) -> Adapter:
    """An adapter that changes nothing yet. As in peft, `down` starts as a new `nn.Linear` does."""
    generator = torch.Generator().manual_seed(seed)
    pairs, weights = pairs_for(matrices), {}
    for view, pair in pairs.items():
        bound = view.columns**-0.5
        weights[pair.down] = torch.empty(rank, view.columns).uniform_(-bound, bound, generator=generator)
        weights[pair.up] = torch.zeros(view.rows, rank)
    return Adapter(alpha / rank, pairs, weights)


def pairs_for(matrices: Sequence[View]) -> dict[View, LowRank]:
    """Name each matrix's pair. Matrices in one tensor share no element, so their offsets differ."""
    stems = {view: f"{view.name}@{view.offset}" for view in matrices}
    return {view: LowRank(f"{stem}.down", f"{stem}.up") for view, stem in stems.items()}
