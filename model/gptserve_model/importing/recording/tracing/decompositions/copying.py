"""Operations that make, copy, cast or join tensors."""

from collections.abc import Sequence
from typing import Any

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
        return torch.view_as_complex(torch.view_as_real(x))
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
