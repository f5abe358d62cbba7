"""What the passes share: copying a graph a node at a time, and evaluating a part of it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.graph import Graph, unused_name
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import (
    Constant,
    Elementwise,
    Lookup,
    Node,
    Positions,
    Reduce,
    Scalar,
    Select,
    View,
    views_of,
)
from gptserve_model.weights import Weights

# An author's constant, such as sqrt(2 / pi), may have been rounded to float32. Nothing coarser is the same.
ROUNDING = 2e-7


class Pass(GraphBuilder):
    """Copies a graph through `rewrite`. Nodes that nothing reads afterwards are dropped."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph.context, graph.tensors)
        self.original = graph
        self.weights = dict(weights)
        self.generator = torch.Generator().manual_seed(0)
        self._fixed: list[bool] = []

    def run(self) -> tuple[Graph, Weights]:
        moved: list[int] = []
        for index, node in enumerate(self.original.nodes):
            inputs = tuple(moved[source] for source in node.inputs)
            moved.append(self.rewrite(node if inputs == node.inputs else replace(node, inputs=inputs), index))
        graph = self.finish(moved[self.original.logits], moved[self.original.hidden], self.original.dropout)
        return graph, {name: self.weights[name] for name in graph.tensors}

    def rewrite(self, node: Node, origin: int) -> int:
        """Add node `origin` of the original, or something equal. `node` is it, with its inputs here."""
        raise NotImplementedError

    def add(self, node: Node) -> int:
        # A select that is copied as it was needs no new spans, and finding them is most of a pass's time.
        if isinstance(node, Select) and len(set(node.inputs)) == len(node.inputs):
            sources = [self.nodes[source] for source in node.inputs]
            whole = len(node.spans) == 1 and node.spans[0].count == self.widths[node.inputs[0]]
            if not whole and not any(isinstance(source, Select) for source in sources):
                return self._append(node)
        return super().add(node)

    def has_one_reader(self, origin: int) -> bool:
        graph = self.original
        return len(graph.readers[origin]) == 1 and origin not in (graph.logits, graph.hidden)

    def is_fixed(self, index: int) -> bool:
        """Whether a node depends on nothing but the position: not on a token, and not on a parameter."""
        for node in self.nodes[len(self._fixed) : index + 1]:
            learned = any(self.tensors[view.name].trainable for view in views_of(node))
            plain = isinstance(node, Positions | Scalar | Constant | Lookup | Select | Elementwise | Reduce)
            self._fixed.append(plain and not learned and all(self._fixed[x] for x in node.inputs))
        return self._fixed[index]

    def number(self, index: int) -> float | None:
        """The value of a node that is a scalar."""
        node = self.nodes[index]
        return node.value if isinstance(node, Scalar) else None

    def scaling(self, index: int) -> tuple[int, float]:
        """A node as another node times a number. That is itself and 1, unless it is such a product."""
        match self.nodes[index]:
            case Elementwise((left, right), "mul") if factor := self.number(left):
                return right, factor
            case Elementwise((left, right), "mul") if factor := self.number(right):
                return left, factor
            case Elementwise((left, right), "div") if divisor := self.number(right):
                return left, 1 / divisor
        return index, 1.0

    def scale(self, index: int, factor: float) -> int:
        return index if abs(factor - 1) <= ROUNDING else self.apply("mul", index, self.scalar(factor))

    def widen(self, index: int, width: int) -> int:
        """Repeat each feature, as an elementwise operation does for a narrow input."""
        if self.widths[index] == width:
            return index
        return self.select(np.repeat(self.features(index), width // self.widths[index], axis=0))

    def region(self, output: int, is_input: Callable[[int], bool]) -> list[int]:
        """The nodes between some inputs and an output, in order and with both."""
        found, stack = set(), [output]
        while stack:
            if (index := stack.pop()) not in found:
                found.add(index)
                stack += () if is_input(index) else self.nodes[index].inputs
        return sorted(found)

    def evaluate(self, output: int, given: Mapping[int, Tensor], rows: int) -> Tensor:
        """A node's [rows, features] value, from those of the given nodes. Each row has its own position."""
        part, moved = GraphBuilder(rows), dict[int, int]()
        tensors, region = {}, self.region(output, given.__contains__)
        for index in region:
            for view in () if index in given else views_of(self.nodes[index]):
                part.tensors[view.name] = self.tensors[view.name]
                tensors[view.name] = self.weights[view.name].detach().cpu()
        for index in region:
            if index in given:
                name = unused_name(f"node {index}", tensors)
                tensors[name] = given[index]
                table = part.declare(name, given[index].shape)
                moved[index] = part.add(Lookup((part.add(Positions(())),), table))
            else:
                moved[index] = part.copy(self.nodes[index], moved)
        return Interpreter(part.finish(moved[output], moved[output]), tensors, torch.zeros(rows)).logits()

    def noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float64)


def addresses(view: View) -> NDArray[np.int64]:
    """Where each element of a view is in its tensor, flattened."""
    steps = np.ix_(*(np.arange(size) * stride for size, stride in zip(view.shape, view.strides, strict=True)))
    return np.ravel(sum(steps, start=np.int64(view.offset)))


def progression(numbers: NDArray[np.int64]) -> tuple[int, int] | None:
    """The first number and the step, if they rise evenly."""
    step = int(numbers[1] - numbers[0]) if len(numbers) > 1 else 1
    return (int(numbers[0]), step) if step > 0 and (np.diff(numbers) == step).all() else None


def same_values(a: Tensor, b: Tensor, scale: Tensor) -> bool:
    """Whether they agree to within the rounding of `b`, or of `scale` where that is larger."""
    return bool(((a - b).abs() <= ROUNDING * b.abs().maximum(scale)).all())
