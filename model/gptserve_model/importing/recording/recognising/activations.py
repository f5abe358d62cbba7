"""Finds chains of functions of one value that are a known activation, by sampling them."""

import torch
from torch import Tensor

from gptserve_model.graph.functions import FUNCTIONS
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import ACTIVATIONS, Elementwise, Node
from gptserve_model.importing.recording.recognising.rewriting import Pass, same_values
from gptserve_model.weights import Weights

MAX_CHAIN = 16  # The tanh GELU, which is the longest, takes 9 steps.


class FindActivations(Pass):
    """An activation times a number is found too, so the order of a product's factors does not matter."""

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        # The points are dense where activations bend, and reach a clamp however small or large it is.
        powers = torch.logspace(-40, 9, 50, dtype=torch.float64)
        self._points = torch.cat([-powers.flip(0), torch.linspace(-8, 8, 257, dtype=torch.float64), powers])
        self._known = {name: FUNCTIONS[name](self._points) for name in ACTIVATIONS}
        self._samples: dict[int, dict[int, Tensor]] = {}

    def rewrite(self, node: Node, origin: int) -> int:
        index = self.add(node)
        if not isinstance(node, Elementwise):
            return index
        samples = self._samples[index] = self._sample(node)
        for source, values in samples.items():
            if source in node.inputs and len(node.inputs) == 1:
                continue
            if (found := self._activation(source, values)) is not None:
                self._samples[found] = {key: value for key, value in samples.items() if key <= source}
                return found
        return index

    def _sample(self, node: Elementwise) -> dict[int, Tensor]:
        """The node's values at the points, for each earlier node that it is a function of. Earliest first."""
        operands = {
            source: self._samples.get(source, {}) | {source: self._points}
            for source in node.inputs
            if self.number(source) is None
        }
        shared = set.intersection(*map(set, operands.values())) if operands else set()
        return {
            source: FUNCTIONS[node.function](
                *(
                    operands[x][source] if x in operands else self._points.new_tensor(self.number(x))
                    for x in node.inputs
                )
            )
            for source in sorted(shared)[-MAX_CHAIN:]
        }

    def _activation(self, source: int, values: Tensor) -> int | None:
        if not abs(values[0].item()) < 1e-6 * abs(values[-1].item()):
            return None  # Every activation is flat on its far left, and this spares most comparisons.
        for name, known in self._known.items():
            factor = (values[-1] / known[-1]).item()
            if same_values(values / factor, known, self._points.abs()):
                return self.scale(self.apply(name, source), factor)
        return None
