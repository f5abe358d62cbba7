"""Operations along axes: sums, maxima, moments, softmax and ranking."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.tape import Tape

TABLE = Table()
Axes = int | Sequence[int] | None


def _listed(x: Tensor, axes: Axes) -> list[int]:
    given = [axes] if isinstance(axes, int) else axes
    return sorted(axis % x.ndim for axis in given) if given and x.ndim else list(range(x.ndim))


def _count(x: Tensor, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in _listed(x, axes))


def _reduced(tape: Tape, function: Callable[..., Tensor], x: Tensor, axes: Axes, keepdim: bool) -> Tensor:
    listed = _listed(x, axes)
    kept = [axis for axis in range(x.ndim) if axis not in listed]
    shape = [x.shape[axis] for axis in kept]
    result = tape.call(function, shape, x.dtype, x.permute(*kept, *listed).reshape(*shape, _count(x, axes)))
    return (
        result.view([1 if axis in listed else size for axis, size in enumerate(x.shape)])
        if keepdim
        else result
    )


@TABLE.of("sum")
def total(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return _reduced(
        tape,
        primitives.total,
        x.to(dtype or (x.dtype if x.is_floating_point() else torch.long)),
        axes,
        keepdim,
    )


@TABLE.of("mean")
def mean(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    return total(tape, x, axes, keepdim, dtype) / _count(x, axes)


@TABLE.of("amax")
def largest(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return _reduced(tape, primitives.largest, x, axes, keepdim)


@TABLE.of("any")
def any_(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return largest(tape, x.bool(), axes, keepdim) if x.numel() else torch.tensor(False)


@TABLE.of("all")
def all_(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return ~any_(tape, ~x.bool(), axes, keepdim)


@TABLE.of("amin")
def smallest(tape: Tape, x: Tensor, axes: Axes = None, keepdim: bool = False) -> Tensor:
    return -largest(tape, -x, axes, keepdim)


@TABLE.of("var")
def variance(
    tape: Tape, x: Tensor, *args: Any, correction: float | None = None, keepdim: bool = False
) -> Any:
    if any(isinstance(argument, bool) for argument in args):
        return NotImplemented  # torch rewrites its older spelling, with `unbiased`, as this one.
    axes = args[0] if args else None
    centred = x - mean(tape, x, axes, True)
    return total(tape, centred * centred, axes, keepdim) / (
        _count(x, axes) - (1 if correction is None else correction)
    )


@TABLE.of("std")
def deviation(tape: Tape, x: Tensor, *args: Any, **options: Any) -> Any:
    squared = variance(tape, x, *args, **options)
    return squared if squared is NotImplemented else squared.sqrt()


@TABLE.of("var_mean")
def variance_and_mean(tape: Tape, x: Tensor, *args: Any, **options: Any) -> Any:
    squared = variance(tape, x, *args, **options)
    return squared if squared is NotImplemented else (squared, mean(tape, x, *args).view(squared.shape))


@TABLE.of("linalg_vector_norm", "norm")
def vector_norm(
    tape: Tape,
    x: Tensor,
    order: float | None = 2,
    axes: Axes = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    if order in (2, None):
        return total(tape, x * x, axes, keepdim).sqrt()
    if order == math.inf:
        return largest(tape, x.abs(), axes, keepdim)
    return total(tape, x.abs().pow(order), axes, keepdim).pow(1 / order)


@TABLE.of("_softmax", "_safe_softmax")
def softmax(tape: Tape, x: Tensor, axis: int, *_: Any) -> Tensor:
    powers = (x - largest(tape, x, axis, True)).exp()
    return powers / total(tape, powers, axis, True)


@TABLE.of("logsumexp")
def logsumexp(tape: Tape, x: Tensor, axes: Axes, keepdim: bool = False) -> Tensor:
    top = largest(tape, x, axes, True)
    result = total(tape, (x - top).exp(), axes, True).log() + top
    return result if keepdim else result.squeeze(_listed(x, axes))


@TABLE.of("_log_softmax")
def log_softmax(tape: Tape, x: Tensor, axis: int, *_: Any) -> Tensor:
    shifted = x - largest(tape, x, axis, True)
    return shifted - total(tape, shifted.exp(), axis, True).log()


@TABLE.of("topk")
def topk(
    tape: Tape, x: Tensor, count: int, axis: int = -1, descending: bool = True, *_: Any
) -> tuple[Tensor, Tensor]:
    source = tape.source(x)
    if source.from_parameters and source.computable and not x.is_floating_point():
        # It looks among the choices of experts, say for the slot that names one.
        order = _order_as_given(tape, x, axis, descending).narrow(axis, 0, count)
    else:
        scores = (x if descending else -x).movedim(axis, -1)
        order = tape.call(primitives.rank, (*scores.shape[:-1], count), torch.long, scores, count)
        order = order.movedim(-1, axis)
    return x.gather(axis, order), order


@TABLE.of("sort")
def sort(tape: Tape, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    if x.is_floating_point():
        return topk(tape, x, x.shape[dim], dim, descending)
    mark_choices(tape, x)
    order = _order_as_given(tape, x, dim, descending)
    return x.gather(dim, order), order


def _order_as_given(tape: Tape, x: Tensor, axis: int, descending: bool) -> Tensor:
    """Sorting the choices of experts only brings rows together, so the order is taken for a constant."""
    order: Tensor = tape.run(torch.argsort, x, dim=axis, descending=descending, stable=True)
    return order


@TABLE.of("eq")
def mark_choices(tape: Tape, x: Any, *_: Any) -> Any:
    source = tape.source(x)
    if source.from_tokens and source.computable and x.dtype in (torch.int32, torch.int64):
        tape.call(primitives.choices, x.shape, x.dtype, x)
    return NotImplemented


@TABLE.of("argmax")
def argmax(tape: Tape, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    chosen = topk(tape, x.flatten() if axis is None else x, 1, axis or 0)[1]
    return chosen if keepdim else chosen.squeeze(axis or 0)


@TABLE.of("argmin")
def argmin(tape: Tape, x: Tensor, axis: int | None = None, keepdim: bool = False) -> Tensor:
    return argmax(tape, -x, axis, keepdim)


@TABLE.of("max")
def maximum(tape: Tape, x: Tensor, axis: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axis, Tensor):
        return NotImplemented
    values = largest(tape, x, axis, keepdim)
    return values if axis is None else (values, argmax(tape, x, axis, keepdim))


@TABLE.of("min")
def minimum(tape: Tape, x: Tensor, axis: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axis, Tensor):
        return NotImplemented
    values = smallest(tape, x, axis, keepdim)
    return values if axis is None else (values, argmin(tape, x, axis, keepdim))
