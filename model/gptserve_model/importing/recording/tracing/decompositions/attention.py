"""Attention, and the ways of writing it in which the weights that meet the values are not yet one softmax."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.evaluation import local_inputs
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape
from gptserve_model.importing.recording.tracing.values import Value

TABLE = Table()


@TABLE.of("scaled_dot_product_attention")
def attention(
    tape: Tape,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    rate: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        keys, values = (x.repeat_interleave(queries.shape[-3] // x.shape[-3], -3) for x in (keys, values))
    scores = queries @ keys.mT * (1 / math.sqrt(queries.shape[-1]) if scale is None else scale)
    if is_causal:
        scores = torch.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), scores, -math.inf)
    if mask is not None:
        scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
    return F.dropout(scores.softmax(-1), rate) @ values


@TABLE.of("mul")
def times_its_scores(tape: Tape, left: Any, right: Any) -> Any:
    moved = _into_the_weights(tape, torch.mul, left, right)
    return _into_the_weights(tape, torch.mul, right, left) if moved is NotImplemented else moved


@TABLE.of("div")
def over_its_scores(tape: Tape, left: Any, right: Any, rounding_mode: str | None = None) -> Any:
    return NotImplemented if rounding_mode else _into_the_weights(tape, torch.div, left, right)


def _into_the_weights(tape: Tape, function: Any, mixed: Any, factor: Any) -> Any:
    """`(weights @ values) / total` is `(weights / total) @ values`, if the total follows from the scores."""
    if not (
        isinstance(mixed, Tensor) and isinstance(factor, Tensor) and factor.shape == (*mixed.shape[:-1], 1)
    ):
        return NotImplemented
    source = tape.source(mixed)
    if source.function is not primitives.product or not tape.value(mixed).is_whole:
        return NotImplemented
    weights, values, _ = source.args
    scores = local_inputs(tape.source(factor)) if values.source.from_tokens else []
    if len(scores) != 1 or scores != local_inputs(weights.source) or mixed.shape[-1] != source.shape[-1]:
        return NotImplemented
    scaled = function(LazyTensor.viewing(weights), factor.reshape(*source.shape[:2], 1))
    return tape.call(primitives.product, source.shape, source.dtype, scaled, values, None).view(mixed.shape)


@TABLE.of("bmm")
def difference_of_softmaxes(tape: Tape, weights: Tensor, values: Tensor) -> Any:
    """`(a - c * b) @ values` is `a @ values - c * (b @ values)`, which is two attentions."""
    value = tape.value(weights)
    while value.source.function is primitives.dropout and value.source.args[0].is_whole:
        value = replace(value, source=value.source.args[0].source)
    source = value.source
    if not tape.source(values).from_tokens or source.operation not in ("add", "sub", "mul") or source.kwargs:
        return NotImplemented
    if len(source.args) != 2 or not value.is_whole or source.shape[-1:] != value.shape[-1:]:
        return NotImplemented

    def spread(operand: Value, last: int) -> Tensor:
        return LazyTensor.viewing(operand).expand(*source.shape[:-1], last).reshape(*value.shape[:2], last)

    first, second = sorted(source.args, key=_is_weighting, reverse=True)
    if not _is_weighting(Value.whole(source)):
        return NotImplemented
    if source.operation != "mul":
        parts = [torch.bmm(spread(operand, value.shape[2]), values) for operand in source.args]
        return parts[0] + parts[1] if source.operation == "add" else parts[0] - parts[1]
    factor = spread(second, 1) if isinstance(second, Value) else second
    return torch.bmm(spread(first, value.shape[2]), values) * factor


def _is_weighting(operand: object) -> bool:
    """Whether it is a softmax, a multiple of one that is the same for all keys, or a sum of such."""
    if not isinstance(operand, Value) or not operand.source.from_tokens:
        return False
    source = operand.source
    if source.function in (primitives.copy, primitives.dropout):
        return _is_weighting(source.args[0])
    if source.operation in ("add", "sub"):
        return all(map(_is_weighting, source.args))
    if source.operation == "mul":
        factors = [x for x in source.args if not _is_weighting(x)]
        return len(factors) == 1 and not (isinstance(factors[0], Value) and factors[0].shape[-1:] > (1,))
    return source.operation == "div" and source.operands[0].source.operation == "exp"
