"""The work that one token takes, by which steps are sized and speeds are compared."""

from dataclasses import dataclass

from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import matrices_of, varies_by_itself


@dataclass(frozen=True)
class TokenCost:
    """Multiply-adds in a forward pass. Only products count, and only those of the chosen experts."""

    layers: int  # These are of the matrices up to the final hidden state.
    head: int  # These are of the matrices after it, which only a token with logits needs.
    attention_per_key: int  # All layers spend this on each key that the token sees.


def token_cost(graph: Graph) -> TokenCost:
    """What is the same for every token costs nothing, since it is computed once."""
    before_head = set(ancestors(graph.nodes, [graph.hidden]))
    varying: set[int] = set()
    layers = head = 0
    for index in ancestors(graph.nodes, [graph.logits]):
        node = graph.nodes[index]
        if not varies_by_itself(node) and varying.isdisjoint(node.inputs):
            continue
        varying.add(index)
        if matrices := matrices_of(node):
            products = graph.widths[index] * matrices[0].columns
            if index in before_head:
                layers += products
            else:
                head += products
    per_key = sum(graph.widths[node.inputs[0]] + graph.widths[index] for index, node in graph.layers.items())
    return TokenCost(layers, head, per_key)
