"""Builds a graph a node at a time, checking each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gptserve_model.graph.check import checked_width, require
from gptserve_model.graph.features import INDEX, LAG, NODE, Features, features_at, features_of, select_of
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Dropout,
    DropoutRates,
    Elementwise,
    Function,
    Node,
    Scalar,
    Select,
    Span,
    TensorSpec,
    View,
    views_of,
)


class GraphBuilder:
    """Each method returns the index of a node. Equal nodes are one node, and a select never reads another."""

    def __init__(self, context: int, tensors: Mapping[str, TensorSpec] | None = None) -> None:
        self.context = context
        self.tensors = dict(tensors or {})
        self.nodes: list[Node] = []
        self.widths: list[int] = []
        self._indices: dict[Node, int] = {}

    def declare(self, name: str, shape: Sequence[int], trainable: bool = True) -> View:
        """List a tensor, and return the view of all of it."""
        self.tensors[name] = TensorSpec(tuple(shape), trainable)
        return View.whole(name, tuple(shape) or (1,))

    def add(self, node: Node) -> int:
        return self.select(features_of(node)) if isinstance(node, Select) else self._append(node)

    def copy(self, node: Node, moved: Mapping[int, int]) -> int:
        """Add a node of another graph, whose inputs are here under the indices in `moved`."""
        return self.add(_with_inputs(node, moved))

    def scalar(self, value: float) -> int:
        return self.add(Scalar((), float(value)))

    def apply(self, function: Function, *inputs: int) -> int:
        return self.add(Elementwise(inputs, function))

    def features(self, index: int) -> Features:
        """Where each feature of a node comes from, looking through a select."""
        node = self.nodes[index]
        return (
            features_of(node)
            if isinstance(node, Select)
            else features_at(index, np.arange(self.widths[index]))
        )

    def select(self, features: Features) -> int:
        features = features.copy()
        for source in np.unique(features[:, NODE]).tolist():
            if isinstance(self.nodes[source], Select):
                rows = features[:, NODE] == source
                indices, width = features[rows, INDEX], self.widths[source]
                inside = indices.min() >= 0 and indices.max() < width
                require(inside, f"it reads outside an input of {width} features")
                origins = self.features(source)[indices]
                origins[:, LAG] += features[rows, LAG]
                features[rows] = origins
        node = select_of(features)
        if node.spans == (Span(0, 0, self.widths[node.inputs[0]]),):
            return node.inputs[0]
        return self._append(node)

    def slice(self, index: int, start: int, count: int) -> int:
        # Every layer has such slices, and listing their features would take a third of the time to build.
        if 1 < count < self.widths[index] and not isinstance(self.nodes[index], Select):
            return self._append(Select((index,), (Span(0, start, count),)))
        return self.select(features_at(index, start + np.arange(count)))

    def join(self, indices: Sequence[int]) -> int:
        return self.select(np.concatenate([self.features(index) for index in indices]))

    def finish(self, logits: int, hidden: int, dropout: DropoutRates | None = None) -> Graph:
        """The graph, without the nodes and tensors that its outputs do not need."""
        moved = {old: new for new, old in enumerate(ancestors(self.nodes, (logits, hidden)))}
        nodes = tuple(_with_inputs(self.nodes[old], moved) for old in moved)
        used = {view.name for node in nodes for view in views_of(node)}
        tensors = {name: spec for name, spec in self.tensors.items() if name in used}
        outputs = moved[logits], moved[hidden]
        return Graph(self.widths[logits], self.context, tensors, nodes, *outputs, dropout or DropoutRates())

    def _append(self, node: Node) -> int:
        # Two dropouts of one value drop different features, so they stay apart.
        if node not in self._indices or isinstance(node, Dropout):
            self.widths.append(checked_width(node, self.widths, self.tensors, self.context))
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
        return self._indices[node]


def _with_inputs(node: Node, moved: Mapping[int, int]) -> Node:
    inputs = tuple(moved[source] for source in node.inputs)
    return node if inputs == node.inputs else replace(node, inputs=inputs)
