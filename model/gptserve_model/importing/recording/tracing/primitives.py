"""The few calls that torch's operations are reduced to, other than pointwise ones.

Each is written for real tensors, which defines it. Those in `MOVES` only move elements, so for them there is
also a way back, from an element of the result to the element that it was.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.importing.recording.tracing.values import Indices, Shape, Source, Value


def copy(x: Tensor) -> Tensor:
    return x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    return torch.cat(list(parts), axis)


def paste(base: Tensor, new: Tensor, strides: Shape, offset: int) -> Tensor:
    """`base`, with `new` written over a strided view of it."""
    result = base.clone(memory_format=torch.contiguous_format)
    result.as_strided(new.shape, strides, offset).copy_(new)
    return result


def take(base: Tensor, rows: Tensor) -> Tensor:
    """Entries of the first axis, at indices that do not depend on the tokens."""
    return base[rows.long()]


def put(base: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    return base.index_put((rows.long(),), new.to(base.dtype))


def add_rows(base: Tensor, rows: Tensor, new: Tensor) -> Tensor:
    return base.index_put((rows.long(),), new.to(base.dtype), accumulate=True)


def lookup(table: Tensor, rows: Tensor) -> Tensor:
    """Entries of a table that does not depend on the tokens, at indices that do."""
    return table[rows.long()]


def choose(candidates: Tensor, index: Tensor) -> Tensor:
    """One entry of the last axis for each index. Both depend on the tokens."""
    return candidates.gather(-1, index.long()[..., None])[..., 0]


def rank(x: Tensor, count: int) -> Tensor:
    """Where the largest entries of the last axis are."""
    return x.argsort(dim=-1, descending=True, stable=True)[..., :count]


def choices(x: Tensor) -> Tensor:
    """Marks whole numbers that the author's code sorts or compares, since they may name experts."""
    return x


def total(x: Tensor) -> Tensor:
    return x.sum(-1)


def largest(x: Tensor) -> Tensor:
    return x.amax(-1)


def normalise(x: Tensor, gain: Tensor | None, bias: Tensor | None, centred: bool, eps: float) -> Tensor:
    if centred:
        return F.layer_norm(x, x.shape[-1:], gain, bias, eps)
    return F.rms_norm(x, x.shape[-1:], gain, eps)


def product(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    """[batch, rows, inner] times [batch, inner, columns], plus a bias for each column."""
    result = left @ right.to(left.dtype)
    return result if bias is None else result + bias


def dropout(x: Tensor, rate: float) -> Tensor:
    """A place where training drops values."""
    return x


def unknown(reason: str, *operands: Tensor) -> Tensor:
    """A result that nothing can be said of. That is harmless unless the logits depend on it."""
    raise NotImplementedError(reason)


# Of the elements asked for, those that one operand gave: which they are, the operand, and where in it.
Origin = tuple[Indices | slice, Value, Indices]
Sample = Callable[[Value, Indices], Tensor]


def _copied(source: Source, indices: Indices, sample: Sample) -> Iterator[Origin]:
    yield slice(None), source.args[0], indices


def _concatenated(source: Source, indices: Indices, sample: Sample) -> Iterator[Origin]:
    parts, axis = source.args
    inner = math.prod(source.shape[axis + 1 :])
    outer, within = np.divmod(indices, source.shape[axis] * inner)
    starts = np.cumsum([0, *(part.shape[axis] * inner for part in parts)])
    owners = np.searchsorted(starts, within, side="right") - 1
    for owner in np.flatnonzero(np.bincount(owners)).tolist():
        which = np.flatnonzero(owners == owner)
        length = starts[owner + 1] - starts[owner]
        yield which, parts[owner], outer[which] * length + within[which] - starts[owner]


def _pasted(source: Source, indices: Indices, sample: Sample) -> Iterator[Origin]:
    base, new, strides, offset = source.args
    left, inside, found = indices - offset, indices >= offset, np.zeros_like(indices)
    for axis in sorted(range(len(strides)), key=lambda axis: -strides[axis]):
        if new.shape[axis] > 1:
            steps, left = np.divmod(left, strides[axis])
            inside &= steps < new.shape[axis]
            found += steps * math.prod(new.shape[axis + 1 :])
    inside &= left == 0
    yield np.flatnonzero(inside), new, found[inside]
    yield np.flatnonzero(~inside), base, indices[~inside]


def _taken(source: Source, indices: Indices, sample: Sample) -> Iterator[Origin]:
    base, rows = source.args
    inner = math.prod(base.shape[1:])
    entries, within = np.divmod(indices, inner)
    yield slice(None), base, sample(rows, entries).long().numpy() % base.shape[0] * inner + within


def _put(source: Source, indices: Indices, sample: Sample) -> Iterator[Origin]:
    base, rows, new = source.args
    inner = math.prod(base.shape[1:])
    writers = np.full(base.shape[0], -1)
    writers[sample(rows, np.arange(rows.size)).numpy()] = np.arange(rows.size)
    entries, within = np.divmod(indices, inner)
    written = writers[entries] >= 0
    yield np.flatnonzero(written), new, (writers[entries] * inner + within)[written]
    yield np.flatnonzero(~written), base, indices[~written]


MOVES: dict[object, Callable[[Source, Indices, Sample], Iterator[Origin]]] = {
    copy: _copied,
    concatenate: _concatenated,
    paste: _pasted,
    take: _taken,
    put: _put,
}
