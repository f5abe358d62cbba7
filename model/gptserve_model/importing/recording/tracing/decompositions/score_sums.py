"""Scores that are a sum of products of queries and keys, as in latent attention with a rotary part apart."""

import math
from typing import Any

import torch
from torch import Tensor

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.evaluation import local_sources
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape
from gptserve_model.importing.recording.tracing.values import Value

TABLE = Table()


@TABLE.of("add")
def sum_of_products(tape: Tape, left: Any, right: Any, alpha: float = 1) -> Any:
    """`q1 @ k1.T + q2 @ k2.T` is one product, of the queries side by side with the keys side by side."""
    if not (isinstance(left, Tensor) and isinstance(right, Tensor)) or left.shape != right.shape:
        return NotImplemented
    if left.shape[-1:] != (tape.context,) or alpha != 1:
        return NotImplemented
    first, second = _factors(tape.value(left)), _factors(tape.value(right))
    if first is None or second is None:
        return NotImplemented
    queries = torch.cat([first[0], second[0]], -1)
    heads = [max(sizes) for sizes in zip(first[1].shape[:-1], second[1].shape[:-1], strict=True)]
    keys = torch.cat([part.expand(*heads, -1) for part in (first[1], second[1])], -1)
    # The axes along which the keys differ are the product's batch, and the others are its rows.
    order = sorted(range(left.ndim - 1), key=lambda axis: heads[axis] == 1)
    batch, size = math.prod(heads[:-1]), queries.shape[-1]
    rows = queries.permute(*order, -1)
    products = torch.bmm(rows.reshape(batch, -1, size), keys.reshape(batch, -1, size).mT)
    return products.view(*rows.shape[:-1], -1).movedim(list(range(len(order))), order)


def _factors(scores: Value) -> tuple[Tensor, Tensor] | None:
    """The [..., size] queries and [..., keys, size] keys of [..., keys] scores, if they are such products."""
    source = scores.source
    if source.operation in ("mul", "div") and scores == Value.whole(source) and not source.kwargs:
        operand, number = source.args
        found = _factors(operand) if isinstance(operand, Value) and isinstance(number, int | float) else None
        return found and (found[0] * number if source.operation == "mul" else found[0] / number, found[1])
    if source.function is not primitives.product or scores.offset or scores.strides[-1] != 1:
        return None
    (queries, keys, _), (_, rows, length) = source.args, source.shape
    if not (queries.source.from_tokens and keys.source.from_tokens) or length != scores.shape[-1]:
        return None
    if any(each.operation == "exp" for each in local_sources(queries.source)):
        return None  # It is a softmax's product with values that happen to be as wide as the context is long.
    query_strides, key_strides = [], []
    for size, stride in zip(scores.shape[:-1], scores.strides, strict=False):
        batches, within = divmod(stride if size > 1 else 0, rows * length)
        if within % length or (batches and within) or within * size > rows * length:
            return None
        query_strides.append(batches * queries.strides[0] + within // length * queries.strides[1])
        key_strides.append(batches * keys.strides[0])
    heads = [size if stride else 1 for size, stride in zip(scores.shape, key_strides, strict=False)]
    keys, size = keys.transposed(), queries.shape[2]
    return (
        _viewed(queries, (*scores.shape[:-1], size), (*query_strides, queries.strides[2])),
        _viewed(keys, (*heads, length, size), (*key_strides, *keys.strides[1:])),
    )


def _viewed(value: Value, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    return LazyTensor.viewing(Value(value.source, shape, strides, value.offset))
