"""The loss of a linear head, a few rows at a time, so that a batch's logits are never held."""

from typing import Any

import torch
from torch import Tensor

from gptserve_model.training.passes.products import project, project_back

# Set by hand. So many stay in a CPU's cache through all the passes of a softmax in float32.
CACHED_LOGITS = 400_000


class LinearCrossEntropy(torch.autograd.Function):
    """The summed loss of the logits `x @ matrix.T + bias`. The forward pass computes the gradients too.

    It is given which of them are `wanted`, since torch hides from it whether gradients are switched off.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, targets: Tensor, rows: int, wanted: bool
    ) -> Tensor:
        of_input, of_matrix, of_bias = (
            torch.zeros_like(tensor, dtype=torch.float32)
            if wanted and needed and tensor is not None
            else None
            for tensor, needed in zip((x, matrix, bias), ctx.needs_input_grad, strict=False)
        )
        # In 16 bits one copy serves all rows. A copy in float32 would be large, and is made in bands.
        matrix = matrix if x.dtype == torch.float32 else matrix.to(x.dtype)
        loss = x.new_zeros((), dtype=torch.float32)
        for start in range(0, len(x), rows):
            part, chosen = x[start : start + rows], targets[start : start + rows, None]
            logits = project(part, matrix)
            at_once = max(1, CACHED_LOGITS // len(matrix)) if x.is_cpu else rows
            for few, their_targets in zip(logits.split(at_once), chosen.split(at_once), strict=True):
                # torch's softmax keeps a running sum, which loses the small terms of a large vocabulary.
                shifted = few.float() if bias is None else few.float().add_(bias)
                shifted -= shifted.amax(1, keepdim=True)
                of_targets = shifted.gather(1, their_targets)
                exponentials = shifted.exp_()
                totals = exponentials.sum(1, keepdim=True)
                loss += (totals.log() - of_targets).sum()
                if wanted:  # The logits give way to their gradient.
                    few.copy_(exponentials.div_(totals).scatter_(1, their_targets, -1.0, reduce="add"))
            if of_input is not None:
                of_input[start : start + rows] = project_back(logits, matrix)
            if of_matrix is not None:
                _accumulate(of_matrix, logits.T, part)
            if of_bias is not None:
                of_bias += logits.sum(0, dtype=torch.float32)
        ctx.save_for_backward(of_input, of_matrix, of_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if found is None else found * factor for found in ctx.saved_tensors), None, None, None


def _accumulate(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    else:
        total += a @ b
