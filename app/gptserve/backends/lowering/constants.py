"""Computes, once, whatever is the same for every token, and drops what only training needs."""

from dataclasses import replace

import torch

from gptserve.backends.lowering.rewriting import builder_for, rewrite
from gptserve.backends.lowering.tensors import TensorStore
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Attention, Constant, Dropout, Node, varies_by_itself
from gptserve_model.weights import Converted


def fold_constants(graph: Graph, store: TensorStore) -> Graph:
    """Afterwards there is no `Scalar` and no `Dropout`, and each `Constant` is a whole float32 vector."""
    constants: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if not varies_by_itself(node) and constants.issuperset(node.inputs):
            constants.add(index)
    interpreter = Interpreter(graph, Converted(store.readers, torch.float32, "cpu"), torch.tensor([0]))
    with torch.no_grad():
        values = dict(zip(sorted(constants), interpreter.run(sorted(constants)), strict=True))
    builder = builder_for(graph, store)

    def add(index: int, node: Node) -> int:
        if index in values:
            return builder.add(Constant((), store.new_vector(values[index])))
        if isinstance(node, Dropout):
            return node.inputs[0]
        if isinstance(node, Attention) and node.window and node.window >= graph.context:
            return builder.add(replace(node, window=None))
        return builder.add(node)

    return rewrite(graph, builder, add)
