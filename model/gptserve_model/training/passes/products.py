"""Products with matrices that stay in the dtype they are stored in, and the gradients of those products."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Set by hand. In float32 a band takes 4 MB, so it is still in the processor's cache when it is multiplied.
BAND_ELEMENTS = 1 << 20


class Formula(NamedTuple):
    """A cheap way to compute a value again, from operands that the backward pass keeps anyway."""

    function: Callable[..., Tensor]
    operands: tuple[Tensor, ...]


def project(x: Tensor, matrix: Tensor) -> Tensor:
    """`x @ matrix.T`, in the dtype of `x`."""
    if _is_one_band(matrix, x.dtype):
        return x @ matrix.to(x.dtype).T
    result = x.new_empty(len(x), len(matrix))
    for rows, band in _bands(matrix, x.dtype):
        result[:, rows].addmm_(x, band.T, beta=0)
    return result


def project_back(gradient: Tensor, matrix: Tensor) -> Tensor:
    """`gradient @ matrix`, in the dtype of `gradient`."""
    if _is_one_band(matrix, gradient.dtype):
        return gradient @ matrix.to(gradient.dtype)
    result = gradient.new_zeros(len(gradient), matrix.shape[1])
    for rows, band in _bands(matrix, gradient.dtype):
        result.addmm_(gradient[:, rows], band)
    return result


def _is_one_band(matrix: Tensor, dtype: torch.dtype) -> bool:
    # A sum over bands would be rounded after each, which only float32 can afford.
    return (
        matrix.dtype == dtype
        or dtype != torch.float32
        or not matrix.is_cpu
        or matrix.numel() <= BAND_ELEMENTS
    )


def _bands(matrix: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, BAND_ELEMENTS // matrix.shape[1])
    for start in range(0, len(matrix), step):
        yield slice(start, start + step), matrix[start : start + step].to(dtype)


class FrozenLinear(torch.autograd.Function):
    """`x @ matrix.T + (x @ down.T) @ up.T`, for a matrix that is not trained. LoRA's pair may be None.

    Autograd's own version would keep a converted copy of the whole model until the backward pass. LoRA's
    gradient needs `x`, which is computed again if there is a formula for it, to save memory.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrix: Tensor, down: Tensor | None, up: Tensor | None, formula: Formula | None
    ) -> Tensor:
        result = project(x, matrix)
        if down is None or up is None:
            ctx.save_for_backward(matrix)
            return result
        narrow = x @ down.T
        ctx.function = formula.function if formula else None
        ctx.save_for_backward(matrix, narrow, down, up, *(formula.operands if formula else (x,)))
        return result.addmm_(narrow, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, *low_rank = ctx.saved_tensors
        of_input = project_back(gradient, matrix) if ctx.needs_input_grad[0] else None
        if not low_rank:
            return of_input, None, None, None, None
        narrow, down, up, *operands = low_rank
        x = ctx.function(*operands).reshape(len(gradient), -1).to(down.dtype) if ctx.function else operands[0]
        of_narrow = gradient @ up
        if of_input is not None:
            of_input.addmm_(of_narrow, down)
        return of_input, None, of_narrow.T @ x, gradient.T @ narrow, None
