"""Operations that make, copy, join or index tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Storage, Tape
from gptserve_model.importing.recording.tracing.values import Unsupported, row_major

TABLE = Table()
FILLS = {"zeros": 0, "ones": 1, "empty": 0}


def _filled(tape: Tape, shape: Sequence[int], fill: Any, dtype: torch.dtype | None) -> Tensor:
    one = fill.to(dtype) if isinstance(fill, Tensor) else tape.run(torch.tensor, fill, dtype=dtype)
    return clone(tape, one.expand(shape))


def _enter_factories(name: str, fill: int) -> None:
    def fresh(tape: Tape, shape: Sequence[int], *_: Any, dtype: Any = None, **__: Any) -> Tensor:
        return _filled(tape, shape, fill, dtype or torch.get_default_dtype())

    TABLE[name] = TABLE[f"{name}_strided"] = fresh
    TABLE[f"{name}_like"] = lambda tape, x, **options: full_like(tape, x, fill, **options)
    TABLE[f"new_{name}"] = lambda tape, x, shape, **options: new_full(tape, x, shape, fill, **options)


for _name, _fill in FILLS.items():
    _enter_factories(_name, _fill)


@TABLE.of("full")
def full(tape: Tape, shape: Sequence[int], fill: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _filled(tape, shape, fill, dtype)


@TABLE.of("new_full")
def new_full(tape: Tape, x: Tensor, shape: Sequence[int], fill: Any, dtype: Any = None, **_: Any) -> Tensor:
    return _filled(tape, shape, fill, dtype or x.dtype)


@TABLE.of("full_like", "fill", "zero")
def full_like(tape: Tape, x: Tensor, fill: Any = 0, dtype: Any = None, **_: Any) -> Tensor:
    return _filled(tape, x.shape, fill, dtype or x.dtype)


@TABLE.of("clone", "lift_fresh", "lift_fresh_copy")
def clone(tape: Tape, x: Tensor, **_: Any) -> Tensor:
    if x.is_complex() and not tape.source(x).constant:
        return view_as_complex(tape, view_as_real(tape, x))
    if tape.value(x).is_whole:
        return LazyTensor.over(Storage(tape.source(x)), x.shape, row_major(x.shape), 0, x.dtype)
    return tape.call(primitives.copy, x.shape, x.dtype, x)


@TABLE.of("_to_copy")
def to_copy(tape: Tape, x: Tensor, dtype: Any = None, **_: Any) -> Tensor:
    constant = tape.source(x).constant
    if dtype in (None, x.dtype) or (x.is_complex() and not constant):
        return clone(tape, x)
    exact = dtype.is_floating_point or (not x.is_floating_point() and dtype != torch.bool)
    if exact and not constant:
        return tape.call(primitives.copy, x.shape, dtype, x)
    return tape.call(primitives.cast, x.shape, dtype, x, dtype, pointwise=True)


@TABLE.of("copy")
def copy(tape: Tape, target: Tensor, new: Any, non_blocking: bool = False) -> Tensor:
    return new if isinstance(new, Tensor) else full_like(tape, target, new)


@TABLE.of("_unsafe_view", "_reshape_alias")
def unsafe_view(tape: Tape, x: Tensor, shape: Sequence[int], *_: Any) -> Tensor:
    return x.view(shape)


@TABLE.of("tril")
def tril(tape: Tape, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) > torch.arange(x.shape[-2])[:, None] + diagonal, 0)


@TABLE.of("triu")
def triu(tape: Tape, x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(torch.arange(x.shape[-1]) < torch.arange(x.shape[-2])[:, None] + diagonal, 0)


@TABLE.of("repeat")
def repeat(tape: Tape, x: Tensor, counts: Sequence[int]) -> Tensor:
    sizes = (1,) * (len(counts) - x.ndim) + tuple(x.shape)
    pairs = list(zip(counts, sizes, strict=True))
    spread = x.reshape([n for size in sizes for n in (1, size)]).expand([n for pair in pairs for n in pair])
    return spread.clone().view([count * size for count, size in pairs])


@TABLE.of("index", "_unsafe_index")
def index(tape: Tape, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    axes, positions = _integer_indices(indices)
    result = _indexed(tape, x.movedim(axes, list(range(len(axes)))), positions)
    # Indexed axes that are neighbours keep their place.
    added = range(positions[0].ndim)
    together = axes[-1] - axes[0] == len(axes) - 1
    return result.movedim(list(added), [axes[0] + axis for axis in added]) if together else result


@TABLE.of("embedding")
def embedding(tape: Tape, table: Tensor, ids: Tensor, *_: Any) -> Tensor:
    return index(tape, table, [ids])


LAZY_FOR_CONSTANTS = frozenset(TABLE)


def _integer_indices(indices: Sequence[Tensor | None]) -> tuple[list[int], list[Tensor]]:
    """The axes that are indexed and their indices, all of one shape, with masks turned into positions."""
    spread: list[Tensor | None] = []
    for each in indices:
        spread += each.nonzero().unbind(1) if each is not None and each.dtype == torch.bool else [each]
    given = {axis: each for axis, each in enumerate(spread) if each is not None}
    shape = np.broadcast_shapes(*(tuple(each.shape) for each in given.values()))
    return list(given), [each.expand(shape) for each in given.values()]


def _merged(tape: Tape, x: Tensor, positions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """`x` with its indexed leading axes as one, and the index into that."""
    rows = positions[0]
    for size, position in zip(x.shape[1:], positions[1:], strict=False):
        rows = rows * size + (position if tape.source(position).from_tokens else position % size)
    return x.flatten(0, len(positions) - 1), rows


def _indexed(tape: Tape, x: Tensor, positions: list[Tensor]) -> Tensor:
    shape = (*positions[0].shape, *x.shape[len(positions) :])
    chosen = [axis for axis, position in enumerate(positions) if tape.source(position).from_tokens]
    if not chosen or not tape.source(x).from_tokens:
        return tape.call(
            primitives.lookup if chosen else primitives.take, shape, x.dtype, *_merged(tape, x, positions)
        )
    choice = positions.pop(chosen[0])
    candidates = x.movedim(chosen[0], -1)
    if positions:
        candidates = _indexed(tape, candidates, positions)
    choice = choice.reshape(*choice.shape, *[1] * (len(shape) - choice.ndim))
    return tape.call(primitives.choose, shape, x.dtype, candidates.expand(*shape, -1), choice.expand(shape))


@TABLE.of("index_select")
def index_select(tape: Tape, x: Tensor, axis: int, rows: Tensor) -> Tensor:
    return index(tape, x, [*[None] * (axis % x.ndim), rows.reshape(-1)])


@TABLE.of("gather")
def gather(tape: Tape, x: Tensor, axis: int, chosen: Tensor, **_: Any) -> Tensor:
    return index(tape, x, _coordinates(axis, chosen))


def _coordinates(axis: int, chosen: Tensor) -> list[Tensor]:
    """The index on every axis of a gather or a scatter."""
    ranges = [
        torch.arange(size).view(-1, *[1] * (chosen.ndim - 1 - n)) for n, size in enumerate(chosen.shape)
    ]
    ranges[axis] = chosen
    return ranges


@TABLE.of("flip")
def flip(tape: Tape, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = x.index_select(axis, torch.arange(x.shape[axis] - 1, -1, -1))
    return x


@TABLE.of("roll")
def roll(tape: Tape, x: Tensor, shifts: Sequence[int], axes: Sequence[int] = ()) -> Tensor:
    if not axes:
        return x.flatten().roll(shifts, 0).view(x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        x = x.index_select(axis, (torch.arange(x.shape[axis]) - shift) % x.shape[axis])
    return x


@TABLE.of("cat")
def cat(tape: Tape, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    dtype = parts[0].dtype
    for part in parts:
        dtype = torch.promote_types(dtype, part.dtype)
    parts = [part.to(dtype) for part in parts if part.numel()] or [max(parts, key=Tensor.dim)]
    axis %= parts[0].ndim
    if dtype.is_complex:
        return torch.view_as_complex(torch.cat([torch.view_as_real(part) for part in parts], axis))
    shapes = {(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}
    if len(shapes) > 1:
        raise Unsupported("its tensors do not fit each other")
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return tape.call(primitives.concatenate, shape, dtype, parts, axis)


@TABLE.of("stack")
def stack(tape: Tape, parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    return cat(tape, [part.unsqueeze(axis) for part in parts], axis)


@TABLE.of("constant_pad_nd")
def pad(tape: Tape, x: Tensor, widths: Sequence[int], fill: float = 0) -> Tensor:
    for back, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = x.ndim - 1 - back
        kept = x.narrow(axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        ends = [x.new_full((*x.shape[:axis], max(n, 0), *x.shape[axis + 1 :]), fill) for n in (before, after)]
        x = torch.cat([ends[0], kept, ends[1]], axis)
    return x


@TABLE.of("replication_pad1d")
def replication_pad(tape: Tape, x: Tensor, widths: Sequence[int]) -> Tensor:
    return x[..., torch.arange(-widths[0], x.shape[-1] + widths[1]).clamp(0, x.shape[-1] - 1)]


@TABLE.of("index_put", "_index_put_impl")
def index_put(
    tape: Tape, x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    mask = indices[0]
    if len(indices) == 1 and mask is not None and mask.dtype == torch.bool and not accumulate:
        if new.ndim <= x.ndim - mask.ndim:
            return torch.where(mask.reshape(*mask.shape, *[1] * (x.ndim - mask.ndim)), new.to(x.dtype), x)
    old = index(tape, x, indices)
    written = tape.source(new)
    # `x[rows] += more` arrives as a read, a sum and a write.
    if not accumulate and written.operation == "add" and not written.kwargs and tape.value(new).is_whole:
        first, *more = written.operands
        if more and first == tape.value(old):
            new, accumulate = LazyTensor.viewing(more[0]), True
    axes, positions = _integer_indices(indices)
    leading, added = list(range(len(axes))), list(range(positions[0].ndim))
    new = new.reshape(new.shape[max(new.ndim - old.ndim, 0) :]).to(x.dtype).expand(old.shape)
    if axes[-1] - axes[0] == len(axes) - 1:
        new = new.movedim([axes[0] + axis for axis in added], added)
    moved = x.movedim(axes, leading)
    if any(tape.source(position).from_tokens for position in positions):
        return _put_chosen(tape, moved, positions, new, accumulate).movedim(leading, axes)
    base, rows = _merged(tape, moved, positions)
    if rows.numel() == 0:
        return x.clone()
    function = primitives.add_rows if accumulate else primitives.put
    result = tape.call(function, base.shape, x.dtype, base, rows.flatten(), new.reshape(-1, *base.shape[1:]))
    return result.view(moved.shape).movedim(leading, axes)


def _put_chosen(tape: Tape, x: Tensor, positions: list[Tensor], new: Tensor, accumulate: bool) -> Tensor:
    """`x[arange(tokens), chosen] = new`, which is a scatter along features."""
    *others, chosen = positions
    if others and len(positions) == x.ndim and not any(tape.source(each).from_tokens for each in others):
        base, rows = _merged(tape, x, others)
        each_row = torch.arange(len(base))[:, None]
        if rows.numel() % len(base) == 0 and bool((rows.reshape(len(base), -1) == each_row).all()):
            flat = [tensor.reshape(len(base), -1) for tensor in (chosen, new)]
            return scatter(tape, base, 1, *flat, reduce="add" if accumulate else None).view(x.shape)
    return tape.call(
        primitives.unknown, x.shape, x.dtype, "the tokens choose where it writes", x, *positions, new
    )


@TABLE.of("index_add")
def index_add(tape: Tape, x: Tensor, axis: int, rows: Tensor, new: Tensor, alpha: float = 1) -> Tensor:
    return index_put(tape, x, [*[None] * (axis % x.ndim), rows], new if alpha == 1 else new * alpha, True)


@TABLE.of("index_copy")
def index_copy(tape: Tape, x: Tensor, axis: int, rows: Tensor, new: Tensor) -> Tensor:
    return index_put(tape, x, [*[None] * (axis % x.ndim), rows], new)


@TABLE.of("masked_scatter")
def masked_scatter(tape: Tape, x: Tensor, mask: Tensor, new: Tensor) -> Tensor:
    positions = mask.expand(x.shape).nonzero().unbind(1)
    return index_put(tape, x, positions, new.flatten()[: len(positions[0])])


@TABLE.of("scatter", "scatter_reduce")
def scatter(
    tape: Tape, x: Tensor, axis: int, chosen: Tensor, new: Any, reduce: str | None = None, **options: Any
) -> Any:
    if reduce not in (None, "add", "sum") or not options.get("include_self", True):
        return NotImplemented
    axis %= x.ndim
    new = new[tuple(map(slice, chosen.shape))] if isinstance(new, Tensor) else x.new_full(chosen.shape, new)
    if tape.source(chosen).from_tokens:
        hits = chosen.movedim(axis, -1)[..., None, :] == torch.arange(x.shape[axis])[:, None]
        spread = new.movedim(axis, -1)[..., None, :].masked_fill(~hits, 0)
        sums = spread.sum(-1).to(x.dtype).movedim(-1, axis)
        return x + sums if reduce else torch.where(hits.any(-1).movedim(-1, axis), sums, x)
    lines = chosen.movedim(axis, 0).reshape(chosen.shape[axis], math.prod(x.shape) // x.shape[axis])
    if bool((lines == lines[:, :1]).all()):
        return index_put(tape, x, [*[None] * axis, lines[:, 0]], new, bool(reduce))
    return index_put(tape, x, _coordinates(axis, chosen), new, bool(reduce))


@TABLE.of("scatter_add")
def scatter_add(tape: Tape, x: Tensor, axis: int, chosen: Tensor, new: Tensor) -> Any:
    return scatter(tape, x, axis, chosen, new, "add")


@TABLE.of("one_hot")
def one_hot(tape: Tape, x: Tensor, classes: int = -1) -> Tensor:
    return (x[..., None] == torch.arange(classes if classes > 0 else int(x.max()) + 1)).long()


@TABLE.of("view_as_complex")
def view_as_complex(tape: Tape, x: Tensor) -> Any:
    """A complex tensor that is no constant keeps a real source, in which each number takes two elements."""
    if tape.source(x).constant:
        return NotImplemented
    shape = x.shape[:-1]
    return LazyTensor.over(tape.lazy(x.clone()).cell, shape, row_major(shape), 0, torch.complex64)


@TABLE.of("view_as_real")
def view_as_real(tape: Tape, z: Tensor) -> Any:
    value = tape.value(z)
    if value.source.dtype.is_complex:
        return NotImplemented
    strides = (*(2 * stride for stride in value.strides), 1)
    return LazyTensor.over(tape.lazy(z).cell, (*z.shape, 2), strides, 2 * value.offset, value.source.dtype)


@TABLE.of("complex")
def complex_(tape: Tape, real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack([real, imaginary], -1))


@TABLE.of("mul")
def multiply(tape: Tape, left: Any, right: Any) -> Any:
    pair = left, right
    if not all(isinstance(z, Tensor) and z.is_complex() for z in pair):
        return NotImplemented
    (a, b), (c, d) = (torch.view_as_real(z).unbind(-1) for z in pair)
    return complex_(tape, a * c - b * d, b * c + a * d)
