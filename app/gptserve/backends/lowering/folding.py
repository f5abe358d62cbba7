"""Folds scales, shifts and selections into the norms and linear layers before them.

No scale is folded into a matrix: 16-bit weights would be rounded a second time, and a tie would break.
"""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve.backends.lowering.linears import AnyLinear, outputs_of
from gptserve.backends.lowering.rewriting import builder_for, rewrite, stacked, use_counts, with_rows
from gptserve.backends.lowering.tensors import TensorStore, row_range
from gptserve_model.graph.features import INDEX, LAG, NODE, features_of
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import (
    Constant,
    Elementwise,
    Linear,
    Lookup,
    Node,
    Norm,
    Select,
    Span,
    Tokens,
    View,
)


def fold(graph: Graph, store: TensorStore) -> Graph:
    folder = _Folder(graph, store)
    return rewrite(graph, folder.builder, folder.add)


class _Folder:
    """Use counts are those of the old graph, and everything else is read from the new one."""

    def __init__(self, graph: Graph, store: TensorStore) -> None:
        self.builder = builder_for(graph, store)
        self._graph, self._store, self._uses = graph, store, use_counts(graph)
        self._splittable: dict[int, bool] = {}

    def add(self, index: int, node: Node) -> int:
        old_inputs = self._graph.nodes[index].inputs
        if isinstance(node, Select):
            return self._split_linears(index, node)
        if isinstance(node, Lookup):
            return self.builder.add(self._without_unused_rows(node))
        if isinstance(node, Elementwise) and node.function in ("add", "sub", "mul", "div"):
            for side in (0, 1) if node.function in ("add", "mul") else (0,):
                if self._uses[old_inputs[side]] == 1:
                    x, other = node.inputs[side], node.inputs[1 - side]
                    folded = self._fold_constant(node, x, other) or self._reorder_sum(node, x, other)
                    if folded:
                        return self.builder.add(folded)
        return self.builder.add(node)

    def _fold_constant(self, node: Elementwise, x: int, other: int) -> Node | None:
        """The norm or the linear layer `x`, with the constant `other` in its gain or its bias."""
        before, constant = self.builder.nodes[x], self.builder.nodes[other]
        width = self.builder.widths[x]
        if not isinstance(constant, Constant) or constant.vector.size > width:
            return None
        values = self._store.vector(constant.vector).repeat_interleave(width // constant.vector.size)
        shifts = node.function in ("add", "sub")
        values = {"sub": values.neg, "div": values.reciprocal}.get(node.function, values.detach)()
        if isinstance(before, Linear) and shifts:
            shifted = self._tiled(before.bias, width, 0.0) + values
            return replace(before, bias=self._store.new_vector(shifted))
        if isinstance(before, Norm) and shifts:
            return replace(before, bias=self._shared(self._tiled(before.bias, width, 0.0) + values, before))
        if isinstance(before, Norm) and values.isfinite().all():
            gain = self._shared(self._tiled(before.gain, width, 1.0) * values, before)
            bias = before.bias and self._shared(self._tiled(before.bias, width, 0.0) * values, before)
            return replace(before, gain=gain, bias=bias)
        return None

    def _tiled(self, view: View | None, width: int, default: float) -> Tensor:
        return self._store.vector(view).repeat(width // view.size) if view else torch.full((width,), default)

    def _shared(self, values: Tensor, norm: Norm) -> View:
        """A gain or a bias, held only once if all the norm's groups have the same."""
        groups = values.view(-1, norm.size)
        return self._store.new_vector(groups[0] if (groups == groups[0]).all() else values)

    def _reorder_sum(self, node: Elementwise, x: int, other: int) -> Node | None:
        """(a + b) + c as (c + a) + b for two linear layers, so that each adds its result as it writes it."""
        builder, inner = self.builder, self.builder.nodes[x]
        if not (isinstance(inner, Elementwise) and node.function == inner.function == "add"):
            return None
        same_width = len({builder.widths[term] for term in (*inner.inputs, other)}) == 1
        if not (same_width and all(isinstance(builder.nodes[term], Linear) for term in inner.inputs)):
            return None
        first, second = sorted(inner.inputs)
        return Elementwise((builder.apply("add", other, first), second), "add")

    def _without_unused_rows(self, node: Lookup) -> Lookup:
        """A head whose padding is cut off loses those rows, and stays tied only if the embedding does too."""
        by_token = isinstance(self.builder.nodes[node.inputs[0]], Tokens)
        if by_token and len(node.table.shape) == 2 and node.table.rows > self._graph.vocab_size:
            return replace(node, table=row_range(node.table, 0, self._graph.vocab_size))
        return node

    def _split_linears(self, index: int, node: Select) -> int:
        """Read, in place of each linear layer, a new one that has just the rows which the select wants."""
        old = self._graph.nodes[index]
        assert isinstance(old, Select)
        old_features, features = features_of(old), features_of(node)
        for old_source, source in zip(old.inputs, node.inputs, strict=True):
            linear = self.builder.nodes[source]
            if isinstance(linear, AnyLinear) and self._can_split(old_source, outputs_of(linear)):
                read = old_features[:, NODE] == old_source
                choices, outputs = np.divmod(features[read, INDEX], outputs_of(linear))
                rows = _in_order_of_appearance(outputs)
                places = np.zeros(outputs_of(linear), np.int64)
                places[rows] = np.arange(len(rows))
                features[read, NODE] = self.builder.add(with_rows(linear, rows, self._store))
                features[read, INDEX] = choices * len(rows) + places[outputs]
        selected = self.builder.select(features)
        all_split = all(self._splittable.get(source) for source in old.inputs)
        return self._join_linears(selected) if all_split else selected

    def _join_linears(self, index: int) -> int:
        """Linear layers of one input, whole and side by side, are one layer. Heads are often written so."""
        node, widths = self.builder.nodes[index], self.builder.widths
        if not isinstance(node, Select):
            return index
        linears = [one for source in node.inputs if isinstance(one := self.builder.nodes[source], Linear)]
        wholes = tuple(Span(place, 0, widths[source]) for place, source in enumerate(node.inputs))
        if node.spans != wholes or len(linears) < len(wholes) or len({one.inputs for one in linears}) > 1:
            return index
        return self.builder.add(stacked(linears, self._store))

    def _can_split(self, source: int, outputs: int) -> bool:
        """Whether only selects with no lag read it, and no row of its matrix would be multiplied twice."""
        if source not in self._splittable:
            readers = [self._graph.nodes[reader] for reader in self._graph.readers[source]]
            read = [features_of(reader) for reader in readers if isinstance(reader, Select)]
            read = [features[features[:, NODE] == source] for features in read]
            rows = sum(len(np.unique(features[:, INDEX] % outputs)) for features in read)
            lagged = any(features[:, LAG].any() for features in read)
            self._splittable[source] = len(read) == len(readers) and not lagged and rows <= outputs
        return self._splittable[source]


def _in_order_of_appearance(values: NDArray[np.int64]) -> NDArray[np.int64]:
    _, firsts = np.unique(values, return_index=True)
    return values[np.sort(firsts)]
