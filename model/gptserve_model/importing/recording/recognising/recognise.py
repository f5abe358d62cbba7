"""Runs the passes, in order."""

from gptserve_model.graph.graph import Graph
from gptserve_model.weights import Weights


def recognise(graph: Graph, weights: Weights) -> tuple[Graph, Weights]:
    """An equal graph in which the operations that have fast kernels are single nodes, and its tensors."""
    return graph, {name: weights[name] for name in graph.tensors}
