"""Treats a `Linear` as an `ExpertLinear` with one expert, so that the lowering handles both at once."""

from collections.abc import Sequence

from gptserve_model.graph.operations import ExpertLinear, Linear, View, matrices_of

AnyLinear = Linear | ExpertLinear


def biases_of(node: AnyLinear) -> tuple[View, ...]:
    """A bias for each matrix, or none at all."""
    if isinstance(node, ExpertLinear):
        return node.biases
    return (node.bias,) if node.bias else ()


def outputs_of(node: AnyLinear) -> int:
    return matrices_of(node)[0].rows


def with_weights(node: AnyLinear, matrices: Sequence[View], biases: Sequence[View]) -> AnyLinear:
    if isinstance(node, Linear):
        return Linear(node.inputs, matrices[0], biases[0] if biases else None)
    return ExpertLinear(node.inputs, tuple(matrices), tuple(biases))
