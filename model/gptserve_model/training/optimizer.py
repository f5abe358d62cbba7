"""Muon for the matrices inside the layers, and AdamW for everything else."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.optim.adam import adam

from gptserve_model.graph.functions import read_view
from gptserve_model.training.parameters import Parameters
from gptserve_model.training.recipe import Recipe
from gptserve_model.weights import Weights

WEIGHT_DECAY = 0.1  # This is the usual value for GPTs.
NEWTON_SCHULZ_STEPS = 5
ROW_SQUARE_DECAY = 0.95  # This is NorMuon's published value.


class Optimizer:
    """Updates the weights from their gradients, with Muon and AdamW or with AdamW alone.

    torch's own Muon takes one matrix at a time, and always in bfloat16, which many CPUs lack.
    """

    def __init__(self, parameters: Parameters, weights: Weights, recipe: Recipe, moments: Weights) -> None:
        """`moments` is the optimiser's whole state. It is filled in if it is empty, and updated in place."""
        self._weights = {name: weights[name] for name in parameters.names}
        self._recipe, self._moments, self._decayed = recipe, moments, parameters.decayed
        self._muon = parameters.layer_matrices if recipe.optimizer == "muon" else {}
        self._adam = [name for name in self._weights if name not in self._muon]
        for name, weight in self._weights.items():
            for kind in ("mean",) if name in self._muon else ("mean", "square"):
                moments.setdefault(f"{kind}.{name}", torch.zeros_like(weight))

    @torch.no_grad()
    def step(self, step: int, share: float) -> None:
        """Apply and clear the gradients. `step` counts from 0, and `share` scales the peak rates."""
        rate = self._recipe.learning_rate * share
        if self._muon:
            # Early gradients go stale fast, so the momentum starts low.
            self._step_muon(rate, momentum=min(0.95, self._recipe.muon.first_momentum + step / 10_000))
            self._step_adam(self._adam, step, rate * self._recipe.muon.adam_rate_share, 0.0)
        else:
            self._step_adam([n for n in self._adam if n in self._decayed], step, rate, WEIGHT_DECAY)
            self._step_adam([n for n in self._adam if n not in self._decayed], step, rate, 0.0)
        for weight in self._weights.values():
            weight.grad = None

    def _step_adam(self, names: list[str], step: int, rate: float, decay: float) -> None:
        if not names:
            return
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
        by_shape: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        weights = [self._weights[name] for name in self._muon]
        means = [self._moments[f"mean.{name}"] for name in self._muon]
        gradients = [_gradient(weight) for weight in weights]
        torch._foreach_lerp_(means, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, means, momentum)  # Each is now Nesterov's direction.
        for matrices, weight, direction in zip(self._muon.values(), weights, gradients, strict=True):
            for view in matrices:
                shape = view.rows, view.columns
                by_shape[shape].append((read_view(view, weight), read_view(view, direction).reshape(shape)))
        for (outputs, inputs), pairs in by_shape.items():
            directions = torch.stack([direction for _, direction in pairs])
            updates = orthogonalise(directions.bfloat16() if self._recipe.bfloat16 else directions).float()
            if self._recipe.muon.normalizes_rows:
                self._normalize_rows(updates)
            parts = [part for part, _ in pairs]
            steps = [update.reshape(part.shape) for part, update in zip(parts, updates, strict=True)]
            if self._decayed:
                torch._foreach_mul_(parts, 1 - rate * WEIGHT_DECAY)
            torch._foreach_add_(parts, steps, alpha=-rate * max(1.0, outputs / inputs) ** 0.5)

    def _normalize_rows(self, updates: Tensor) -> None:
        """Divide each row of [matrices, outputs, inputs] by its recent size, and keep each matrix's norm."""
        name = "rows.{}x{}".format(*updates.shape[1:])
        squares = torch.linalg.vector_norm(updates, dim=2, keepdim=True).square_()
        recent = self._moments.setdefault(name, torch.zeros_like(squares)).lerp_(
            squares, 1 - ROW_SQUARE_DECAY
        )
        weights = (recent + 1e-20).reciprocal_()
        kept_norm = squares.sum(1, keepdim=True) / ((squares * weights).sum(1, keepdim=True) + 1e-20)
        updates *= (weights * kept_norm).sqrt_()


def _gradient(weight: Tensor) -> Tensor:
    """An expert that no token chose has none, which is the same as zeros."""
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring every singular value near 1, by Muon's five Newton-Schulz steps with its usual coefficients."""
    tall = matrices.shape[1] > matrices.shape[2]
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    # Steps may be taken on the small Gram matrix, and applied to `x` together. That pays for an oblong
    # matrix, and needs float32, since it squares the condition number.
    together = x.dtype == torch.float32 and max(x.shape[1:]) >= 2 * min(x.shape[1:])
    for steps in (NEWTON_SCHULZ_STEPS,) if together else (1,) * NEWTON_SCHULZ_STEPS:
        factor = _newton_schulz_factor(x.mT @ x if tall else x @ x.mT, steps)
        x = x @ factor if tall else factor @ x
    return x


def _newton_schulz_factor(gram: Tensor, steps: int) -> Tensor:
    """What so many steps multiply a matrix by. All are polynomials of its Gram matrix, so they commute."""
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor if steps == 1 else _newton_schulz_factor(factor @ gram @ factor, steps - 1) @ factor
