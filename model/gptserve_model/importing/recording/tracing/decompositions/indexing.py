"""Operations that read or write at indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.decompositions.table import Table
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape

TABLE = Table()
RENORM_EPS = 1e-7  # This is torch's own.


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


@TABLE.of("embedding_renorm")
def renormalised(tape: Tape, table: Tensor, ids: Tensor, most: float, order: float) -> Tensor:
    """torch shortens the rows that it is about to look up, which for the lookup is as if it shortened all."""
    lengths = torch.linalg.vector_norm(table, order, dim=1, keepdim=True)
    return table * torch.where(lengths > most, most / (lengths + RENORM_EPS), 1.0)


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


@TABLE.of("index_put", "_index_put_impl")
def index_put(
    tape: Tape, x: Tensor, indices: Sequence[Tensor | None], new: Tensor, accumulate: bool = False, *_: Any
) -> Tensor:
    mask = indices[0] if len(indices) == 1 and not accumulate else None
    if mask is not None and mask.dtype == torch.bool and new.ndim <= x.ndim - mask.ndim:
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
    rows, new = rows.flatten(), new.reshape(-1, *base.shape[1:])
    if accumulate and len(rows) == len(base) == len(rows.unique()):
        result = base + new[rows.argsort()]
    else:
        result = tape.call(
            primitives.add_rows if accumulate else primitives.put, base.shape, x.dtype, base, rows, new
        )
    return result.view(moved.shape).movedim(leading, axes)


def _put_chosen(tape: Tape, x: Tensor, positions: list[Tensor], new: Tensor, accumulate: bool) -> Tensor:
    """`x[arange(tokens), chosen] = new`, which is a scatter along features."""
    *others, chosen = positions
    if others and len(positions) == x.ndim and not any(tape.source(each).from_tokens for each in others):
        base, rows = _merged(tape, x, others)
        each_row = torch.arange(len(base))[:, None]
        if rows.numel() % len(base) == 0 and bool((rows.reshape(len(base), -1) == each_row).all()):
            chosen, new = chosen.reshape(len(base), -1), new.reshape(len(base), -1)
            return (base.scatter_add if accumulate else base.scatter)(1, chosen, new).view(x.shape)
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
