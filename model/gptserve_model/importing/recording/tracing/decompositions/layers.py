"""Operations that are whole layers: products, norms and convolutions."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.tape import Tape
from gptserve_model.importing.recording.tracing.values import Unsupported

TABLE = Table()


@TABLE.of("bmm")
def bmm(tape: Tape, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    if left.shape[::2] != right.shape[:2]:
        raise Unsupported("its matrices do not fit each other")
    return tape.call(primitives.product, (*left.shape[:2], right.shape[2]), left.dtype, left, right, bias)


@TABLE.of("mm")
def mm(tape: Tape, left: Tensor, right: Tensor) -> Tensor:
    return torch.bmm(left[None], right[None])[0]


@TABLE.of("mv", "dot")
def mv(tape: Tape, left: Tensor, right: Tensor) -> Tensor:
    return mm(tape, left.reshape(-1, len(right)), right[:, None]).view(left.shape[:-1])


@TABLE.of("baddbmm")
def baddbmm(
    tape: Tape, added: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    result = bmm(tape, left, right)
    result = result if alpha == 1 else result * alpha
    return result if beta == 0 else result + (added if beta == 1 else added * beta)


@TABLE.of("addmm")
def addmm(
    tape: Tape, added: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Tensor:
    is_bias = added.shape == right.shape[1:] and not any(tape.source(x).from_tokens for x in (added, right))
    if is_bias and alpha == beta == 1:
        return bmm(tape, left[None], right[None], added)[0]
    return baddbmm(tape, added, left[None], right[None], beta, alpha)[0]


@TABLE.of("add")
def add_bias(tape: Tape, x: Any, bias: Any, alpha: float = 1) -> Any:
    """`x @ w + b` is one layer. Experts that are written so then differ only in their layers."""
    if not (isinstance(x, Tensor) and isinstance(bias, Tensor) and tape.source(bias).name and alpha == 1):
        return NotImplemented
    source = tape.source(x)
    if source.function is not primitives.product or not tape.value(x).is_whole or not source.from_tokens:
        return NotImplemented
    left, right, earlier = source.args
    if right.source.from_tokens or earlier is not None or not bias.shape == x.shape[-1:] == source.shape[-1:]:
        return NotImplemented
    return tape.call(primitives.product, source.shape, source.dtype, left, right, bias).view(x.shape)


@TABLE.of("linear")
def linear(tape: Tape, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if bias is None or weight.ndim != 2:
        return NotImplemented
    return addmm(tape, bias, x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))


@TABLE.of("_grouped_mm", "grouped_mm_fallback")
def grouped_mm(
    tape: Tape, rows: Tensor, matrices: Tensor, offs: Tensor | None = None, *_: Any, **__: Any
) -> Any:
    if offs is None or rows.ndim != 2 or matrices.ndim != 3:
        return NotImplemented
    edges = [0, *offs.tolist()]
    parts = [rows[start:end] @ matrices[expert] for expert, (start, end) in enumerate(pairwise(edges))]
    return F.pad(torch.cat(parts), (0, 0, 0, len(rows) - edges[-1]))


def _normalised(
    tape: Tape,
    x: Tensor,
    shape: Sequence[int],
    gain: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    eps: float,
) -> Tensor:
    vectors = [None if vector is None else vector.flatten() for vector in (gain, bias)]
    # A gain that is computed, such as 1 + w, stays apart from the norm, and so stays trainable.
    plain = all(vector is None or tape.source(vector).name is not None for vector in vectors)
    flat = x.flatten(-len(shape))
    held = vectors if plain else [None, None]
    result: Tensor = tape.call(primitives.normalise, flat.shape, x.dtype, flat, *held, centred, eps).view(
        x.shape
    )
    if not plain:
        result = result if gain is None else result * gain
        result = result if bias is None else result + bias
    return result


@TABLE.of("layer_norm")
def layer_norm(
    tape: Tape,
    x: Tensor,
    shape: Sequence[int],
    gain: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *_: Any,
) -> Tensor:
    return _normalised(tape, x, shape, gain, bias, True, eps)


@TABLE.of("rms_norm")
def rms_norm(
    tape: Tape, x: Tensor, shape: Sequence[int], gain: Any = None, eps: float | None = None
) -> Tensor:
    return _normalised(
        tape, x, shape, gain, None, False, torch.finfo(torch.float32).eps if eps is None else eps
    )


@TABLE.of("group_norm")
def group_norm(
    tape: Tape, x: Tensor, groups: int, gain: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Tensor:
    grouped = x.reshape(len(x), groups, -1)
    return _per_channel(layer_norm(tape, grouped, grouped.shape[-1:], eps=eps).view(x.shape), gain, bias)


@TABLE.of("batch_norm")
def batch_norm(
    tape: Tape,
    x: Tensor,
    gain: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
    *__: Any,
) -> Tensor:
    if training:
        return tape.call(primitives.unknown, x.shape, x.dtype, "it averages over tokens and rows", x)
    return _per_channel(
        _per_channel(_per_channel(x, None, -mean), (variance + eps).rsqrt(), None), gain, bias
    )


def _per_channel(x: Tensor, gain: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = (-1, *[1] * (x.ndim - 2))
    x = x if gain is None else x * gain.view(shape)
    return x if bias is None else x + bias.view(shape)


@TABLE.of("dropout", "feature_dropout", "alpha_dropout")
def dropout(tape: Tape, x: Tensor, rate: float, training: bool) -> Tensor:
    if training and rate > 0:
        return tape.call(primitives.unknown, x.shape, x.dtype, "it drops values even in eval mode", x)
    return tape.call(primitives.dropout, x.shape, x.dtype, x, rate) if tape.source(x).from_tokens else x


@TABLE.of("glu")
def glu(tape: Tape, x: Tensor, axis: int = -1) -> Tensor:
    value, gate = x.chunk(2, axis)
    return value * gate.sigmoid()


@TABLE.of("log_sigmoid")
def log_sigmoid(tape: Tape, x: Tensor) -> Tensor:
    return -F.softplus(-x)


@TABLE.of("convolution")
def convolution(
    tape: Tape,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Any:
    if transposed or x.ndim != 3:
        return NotImplemented
    reach = (weight.shape[-1] - 1) * dilation[0] + 1
    taps = F.pad(x, (padding[0], padding[0])).unfold(-1, reach, stride[0])[..., :: dilation[0]]
    taps = taps.transpose(1, 2)  # [batch, tokens, channels, taps]
    if groups == len(weight) == x.shape[1]:
        result = (taps * weight[:, 0]).sum(-1)
    else:
        parts = zip(taps.chunk(groups, 2), weight.chunk(groups), strict=True)
        result = torch.cat([F.linear(part.flatten(2), matrix.flatten(1)) for part, matrix in parts], -1)
    return (result if bias is None else result + bias).transpose(1, 2)


@TABLE.of("cross_entropy_loss", "nll_loss_nd")
def loss(
    tape: Tape, scores: Tensor, targets: Tensor, weight: Any = None, reduction: int = 1, *_: Any
) -> Tensor:
    """torch would import its compiler just to find the shape."""
    shape = () if reduction else (*scores.shape[:1], *scores.shape[2:])
    return tape.call(primitives.unknown, shape, scores.dtype, "it is a loss", scores, targets)
