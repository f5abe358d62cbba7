"""From an adapter's pairs, which belong to views, to a low-rank change of each whole tensor."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import View
from gptserve_model.training.lora.adapter import Adapter


@dataclass(frozen=True)
class Change:
    """`left @ right`, times the adapter's scale, is added to a tensor in the layout that it is stored in."""

    left: Tensor  # [rows, rank], or for a stack of matrices [stack, rows, rank]
    right: Tensor  # [rank, columns], or [stack, rank, columns]

    @property
    def rank(self) -> int:
        return self.left.shape[-1]

    @property
    def is_stack(self) -> bool:
        return self.left.ndim == 3

    def swapped(self) -> "Change":
        """The change of the tensor's transpose."""
        return Change(self.right.mT, self.left.mT)

    def padded(self, rank: int) -> "Change":
        """The same change at a higher rank."""
        more = rank - self.rank
        return Change(F.pad(self.left, (0, more)), F.pad(self.right, (0, 0, 0, more)))


class _Term(NamedTuple):
    """A product that lands on some rows and columns of a tensor. The rows count on through a stack."""

    rows: Tensor
    columns: Tensor
    left: Tensor  # [len(rows), rank]
    right: Tensor  # [rank, len(columns)]


def changes_of(adapter: Adapter, graph: Graph) -> dict[str, Change]:
    """Each adapted tensor's change. The ranks of several views of one matrix add up."""
    terms: dict[str, list[_Term]] = defaultdict(list)
    for view, pair in adapter.pairs.items():
        shape = graph.tensors[view.name].shape
        if len(shape) not in (2, 3):
            raise ModelError(f"peft adapts tensors of 2 or 3 axes, and {view.name!r} has {len(shape)}")
        terms[view.name] += _terms(view, shape[-1], adapter.weights[pair.up], adapter.weights[pair.down])
    return {name: _gathered(found, graph.tensors[name].shape) for name, found in terms.items()}


def _terms(view: View, width: int, up: Tensor, down: Tensor) -> Iterator[_Term]:
    """Where `up @ down` lands in a tensor whose rows have `width` elements."""
    starts = torch.tensor([view.offset])  # Each output's first element is at one of these.
    for size, stride in zip(view.shape[:-1], view.strides[:-1], strict=True):
        starts = (starts[:, None] + torch.arange(size) * stride).flatten()
    steps = torch.arange(view.columns) * view.strides[-1]
    rows, columns = starts // width, starts % width
    if columns.max() + steps.max() < width:  # Each output's inputs lie along one row.
        for column in columns.unique():
            outputs = columns == column
            yield _Term(rows[outputs], column + steps, up[outputs], down)
    elif not (steps % width).any():  # They lie down one column.
        for row in rows.unique():
            outputs = rows == row
            yield _Term(row + steps // width, columns[outputs], down.T, up[outputs].T)
    else:
        raise ModelError(f"the model reshapes {view.name!r}, so its change has no low rank as it is stored")


def _gathered(terms: list[_Term], shape: tuple[int, ...]) -> Change:
    """The terms side by side, for each matrix of the tensor. Zeros fill those that have fewer."""
    *stack, height, width = shape
    by_matrix: dict[int, list[_Term]] = defaultdict(list)
    for term in terms:
        for matrix in (term.rows // height).unique().tolist():
            inside = term.rows // height == matrix
            by_matrix[matrix].append(term._replace(rows=term.rows[inside] % height, left=term.left[inside]))
    rank, count = len(terms[0].right), stack[0] if stack else 1
    total = rank * max(map(len, by_matrix.values()))
    left, right = torch.zeros(count, height, total), torch.zeros(count, total, width)
    for matrix, found in by_matrix.items():
        for place, term in enumerate(found):
            ranks = slice(place * rank, (place + 1) * rank)
            left[matrix, :, ranks][term.rows] = term.left
            right[matrix, ranks][:, term.columns] = term.right
    return Change(left, right) if stack else Change(left[0], right[0])
