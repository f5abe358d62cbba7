"""Bounds the memory that a graph can ask for by the size of its tensors, which a file must really hold."""

import math
from collections.abc import Mapping, Sequence

from gptserve_model.graph.check import require
from gptserve_model.graph.operations import (
    ExpertLinear,
    Node,
    Select,
    TensorSpec,
    matrices_of,
    views_of,
)

# These are set by hand. SmolLM2-135M computes 0.6M features for a token, and reads each matrix once.
FREE_FEATURES = 2**20  # A tiny model's features can outnumber its weights, so any graph may have these.
FREE_ELEMENTS = 2**24
MAX_READS_PER_ELEMENT = 64  # A looped transformer reads its matrices up to a few dozen times.


def check_budget(nodes: Sequence[Node], widths: Sequence[int], tensors: Mapping[str, TensorSpec]) -> None:
    """Refuse a graph whose nodes are each well formed, and together far larger than its tensors."""
    held = sum(math.prod(spec.shape) for spec in tensors.values())
    features = sum(widths) + sum(_copied_features(node, widths) for node in nodes)
    # A backend may keep a matrix for each use, with that use's gains folded in. It keeps a table once.
    matrices = [matrix for node in nodes for matrix in matrices_of(node)]
    others = {view for node in nodes for view in views_of(node)}.difference(matrices)
    read = sum(view.size for view in (*matrices, *others))
    tensors_hold = f"far too many for the {held:,} numbers in its tensors"
    require(features <= FREE_FEATURES + held, f"the graph computes {features:,} features, {tensors_hold}")
    most = FREE_ELEMENTS + MAX_READS_PER_ELEMENT * held
    require(read <= most, f"the graph reads {read:,} weights, {tensors_hold}")


def _copied_features(node: Node, widths: Sequence[int]) -> int:
    """What a node may hold beside its result: an input for each lag, or for each chosen expert."""
    if isinstance(node, Select):
        lagged = {(span.input, span.lag) for span in node.spans if span.lag}
        return sum(widths[node.inputs[place]] for place, _ in lagged)
    if isinstance(node, ExpertLinear):
        return widths[node.inputs[1]] * node.matrices[0].columns
    return 0
