"""RMSNorm with a gradient of its own. On a CPU, torch takes a dozen passes over memory for it."""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Normalizes each group of features that is as long as the gain."""
    rows = x.reshape(-1, len(gain)).contiguous()
    normalized: Tensor = _RmsNorm.apply(rows, gain.contiguous(), eps)  # type: ignore[no-untyped-call]
    return normalized.view(x.shape)


class _RmsNorm(torch.autograd.Function):
    """Normalizes each row of [rows, size], and multiplies by a gain."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        inverse = (
            torch.linalg.vector_norm(x, dim=1, keepdim=True).square_().div_(len(gain)).add_(eps).rsqrt_()
        )
        ctx.save_for_backward(x, gain, inverse)
        result: Tensor = (x * inverse).mul_(gain)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, inverse = ctx.saved_tensors
        gradient = gradient.contiguous()
        # LayerNorm has a fused kernel. With a mean of zero, it differs only by also centring its result.
        of_input, of_gain, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, gain.shape, torch.zeros_like(inverse), inverse, gain, None,
            [True, ctx.needs_input_grad[1], False],
        )  # fmt: skip
        return of_input.addcmul_((gradient @ gain)[:, None], inverse, value=1 / len(gain)), of_gain, None
