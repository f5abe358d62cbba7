"""Removes arithmetic that does nothing, and broadcasts that an elementwise operation does by itself."""

import math

import numpy as np
import torch

from gptserve_model.graph.functions import FUNCTIONS, read_view
from gptserve_model.graph.operations import Constant, Elementwise, Function, Node, Select
from gptserve_model.importing.recording.recognising.rewriting import Pass

# With this on its right, a function gives what is on its left.
NEUTRAL: dict[Function, float] = {
    "add": 0, "sub": 0, "mul": 1, "div": 1, "maximum": -math.inf, "minimum": math.inf,
}  # fmt: skip
COMMUTATIVE = ("add", "mul", "maximum", "minimum")


class Simplify(Pass):
    """A parameter is never taken for a number, since training may change it."""

    def rewrite(self, node: Node, origin: int) -> int:
        if isinstance(node, Constant) and not self.tensors[node.vector.name].trainable:
            values = read_view(node.vector, self.weights[node.vector.name]).flatten()
            if (values == values[0]).all():
                return self.widen(self.scalar(values[0].item()), len(values))
        if isinstance(node, Elementwise):
            simpler = self._elementwise(node.function, self._narrowed_inputs(node))
            return self.widen(simpler, self.original.widths[origin])
        return self.add(node)

    def _narrowed_inputs(self, node: Elementwise) -> list[int]:
        inputs = [self._narrowed(source) for source in node.inputs]
        widths = [self.widths[source] for source in inputs]
        return inputs if all(max(widths) % width == 0 for width in widths) else list(node.inputs)

    def _narrowed(self, index: int) -> int:
        """A node without the repeats, if it has each feature the same number of times in a row."""
        node = self.nodes[index]
        if not isinstance(node, Select) or any(span.stride for span in node.spans):
            return index
        repeats = np.gcd.reduce([span.count for span in node.spans])
        return self.select(self.features(index)[::repeats])

    def _elementwise(self, function: Function, inputs: list[int]) -> int:
        numbers = [self.number(source) for source in inputs]
        if None not in numbers:
            value = FUNCTIONS[function](*torch.tensor(numbers, dtype=torch.float64)).item()
            if not math.isnan(value):
                return self.scalar(value)
        if function == "where" and (numbers[0] is not None or inputs[1] == inputs[2]):
            return inputs[2] if numbers[0] == 0 else inputs[1]
        if function in NEUTRAL and numbers[1] == NEUTRAL[function]:
            return inputs[0]
        if function in COMMUTATIVE and numbers[0] == NEUTRAL[function]:
            return inputs[1]
        return self.apply(function, *inputs)
