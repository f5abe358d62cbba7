"""Muon for the matrices inside the layers, and AdamW for everything else."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adam import adam

from gptserve_model.config import ModelConfig
from gptserve_model.training.recipe import Recipe
from gptserve_model.weights import Weights

WEIGHT_DECAY = 0.1  # This is the usual value for GPTs.
# Set by hand, as a share of Muon's rate. benchmarks/training.py measures the defaults as a whole.
ADAM_RATE_SHARE = 0.13


class Optimizer:
    """Updates the weights from their gradients, with Muon and AdamW or with AdamW alone.

    torch's own Muon takes one matrix at a time, and always in bfloat16, which many CPUs lack.
    """

    def __init__(self, config: ModelConfig, weights: Weights, recipe: Recipe, moments: Weights) -> None:
        """`moments` is the optimiser's whole state. It is filled in if it is empty, and updated in place."""
        self._weights, self._recipe, self._moments = weights, recipe, moments
        inner = [name for name, w in weights.items() if name.startswith("layers.") and w.ndim == 2]
        self._muon = inner if recipe.optimizer == "muon" else []
        self._adam = [name for name in weights if name not in self._muon]
        for name, weight in weights.items():
            for kind in ("mean",) if name in self._muon else ("mean", "square"):
                moments.setdefault(f"{kind}.{name}", torch.zeros_like(weight))
        # A fused matrix is orthogonalised as its parts.
        queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
        self._parts = {"qkv": [queries, keys, keys], "mlp_in": [config.mlp_width] * (1 + config.gated)}

    @torch.no_grad()
    def step(self, step: int, share: float) -> None:
        """Apply and clear the gradients. `step` counts from 0, and `share` scales the peak rates."""
        rate = self._recipe.learning_rate * share
        if self._muon:
            # Early gradients go stale fast, so the momentum starts low.
            self._step_muon(rate, momentum=min(0.95, 0.8 + step / 10_000))
            self._step_adam(self._adam, step, rate * ADAM_RATE_SHARE, 0.0)
        else:
            self._step_adam([n for n in self._adam if self._weights[n].ndim == 2], step, rate, WEIGHT_DECAY)
            self._step_adam([n for n in self._adam if self._weights[n].ndim != 2], step, rate, 0.0)
        for weight in self._weights.values():
            weight.grad = None

    def _step_adam(self, names: list[str], step: int, rate: float, decay: float) -> None:
        weights = [self._weights[name] for name in names]
        means, squares = ([self._moments[f"{kind}.{name}"] for name in names] for kind in ("mean", "square"))
        steps = list(torch.full((len(names),), float(step), device=weights[0].device))
        adam(
            weights, [_gradient(weight) for weight in weights], means, squares, [], steps, fused=True,
            amsgrad=False, beta1=0.9, beta2=0.99, lr=rate, weight_decay=decay, eps=1e-8, maximize=False,
            decoupled_weight_decay=True,
        )  # fmt: skip

    def _step_muon(self, rate: float, momentum: float) -> None:
        # Matrices of one shape are stacked, so that one batched call orthogonalises them all.
        by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for name in self._muon:
            weight, mean = self._weights[name], self._moments[f"mean.{name}"]
            mean.lerp_(_gradient(weight), 1 - momentum)
            direction = _gradient(weight).lerp_(mean, momentum)
            rows = self._parts.get(name.split(".")[2], [len(weight)])
            for part, part_direction in zip(weight.split(rows), direction.split(rows), strict=True):
                by_shape[part.shape].append((part, part_direction))
        for (outputs, inputs), pairs in by_shape.items():
            directions = torch.stack([direction for _, direction in pairs])
            updates = orthogonalise(directions.bfloat16() if self._recipe.bfloat16 else directions).float()
            parts = [part for part, _ in pairs]
            torch._foreach_mul_(parts, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(parts, list(updates), alpha=-rate * max(1.0, outputs / inputs) ** 0.5)


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value near 1, by Muon's five Newton-Schulz steps with its usual coefficients."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x.mT @ x if tall else x @ x.mT
        factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        factor.diagonal(dim1=1, dim2=2).add_(3.4445)
        x = x @ factor if tall else factor @ x
    return x
