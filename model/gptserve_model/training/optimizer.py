"""Muon for the matrices inside the layers, AdamW for everything else."""

import torch
from torch import Tensor

from gptserve_model.weights import Weights

MUON_RATE, MUON_MOMENTUM, MUON_DECAY = 0.02, 0.95, 0.1
ADAM_RATE = 0.006


class Optimizer:
    """torch's own Muon always works in bfloat16, which is very slow on a CPU that lacks it."""

    def __init__(self, weights: Weights) -> None:
        inner = {name for name, tensor in weights.items() if name.startswith("layers.") and tensor.ndim == 2}
        self._all = list(weights.values())
        self._matrices = [(w, torch.zeros_like(w)) for name, w in weights.items() if name in inner]
        others = [w for name, w in weights.items() if name not in inner]
        self._adam = torch.optim.AdamW(others, ADAM_RATE, betas=(0.9, 0.99), weight_decay=0.0)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Apply and clear the gradients. `rate` is the share of the peak learning rates to use."""
        torch.nn.utils.clip_grad_norm_(self._all, 1.0)
        self._adam.param_groups[0]["lr"] = ADAM_RATE * rate
        self._adam.step()
        for matrix, momentum in self._matrices:
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - MUON_MOMENTUM)
            update = _orthogonalise(matrix.grad.lerp(momentum, MUON_MOMENTUM))
            tallness = max(1.0, matrix.shape[0] / matrix.shape[1])
            matrix.mul_(1 - MUON_RATE * rate * MUON_DECAY).sub_(
                update, alpha=MUON_RATE * rate * tallness**0.5
            )
        for tensor in self._all:
            tensor.grad = None


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1, by Muon's five Newton-Schulz steps."""
    tall = matrix.shape[0] > matrix.shape[1]
    x: Tensor = (matrix.T if tall else matrix) / (matrix.norm() + 1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T if tall else x
