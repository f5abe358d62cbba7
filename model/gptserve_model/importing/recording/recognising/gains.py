"""Gives a norm the gain and the bias that follow it, and a linear layer its bias. Merges scalings."""

from dataclasses import replace

import numpy as np

from gptserve_model.graph.features import INDEX, LAG, NODE
from gptserve_model.graph.operations import (
    Constant,
    Elementwise,
    ExpertLinear,
    Linear,
    Lookup,
    Node,
    Norm,
    View,
)
from gptserve_model.importing.recording.recognising.rewriting import Pass, addresses, progression


class AttachGains(Pass):
    """Only a plain view of a tensor is attached. A gain of `1 + w` is left for the lowering to fold."""

    def rewrite(self, node: Node, origin: int) -> int:
        if isinstance(node, Elementwise) and node.function in ("add", "mul", "div"):
            for place, source in enumerate(self.original.nodes[origin].inputs):
                if self.has_one_reader(source) and (merged := self._merged(node, place)) is not None:
                    return merged
        return self.add(node)

    def _merged(self, node: Elementwise, place: int) -> int | None:
        """One node for `node` and its input at `place`."""
        operand, other = node.inputs[place], node.inputs[1 - place]
        base, factor = self.scaling(operand)
        outer, outer_factor = self.scaling(self.add(node))
        if base != operand and outer == operand:
            return self.scale(base, factor * outer_factor)
        width = self.widths[operand]
        match node.function, self.nodes[base]:
            case "mul", Norm(gain=None, bias=None) as norm if gain := self._vector(other, width, norm.size):
                return self.scale(self.add(replace(norm, gain=gain)), factor)
            case "add", Norm(bias=None) as norm if base == operand and (
                bias := self._vector(other, width, norm.size)
            ):
                return self.add(replace(norm, bias=bias))
            case "add", Linear(bias=None) as linear if base == operand and (
                bias := self._vector(other, width, width)
            ):
                return self.add(replace(linear, bias=bias))
            case "add", ExpertLinear(biases=()) as experts if base == operand:
                biases = self._looked_up_biases(other, experts)
                return self.add(replace(experts, biases=biases)) if biases else None
        return None

    def _looked_up_biases(self, index: int, experts: ExpertLinear) -> tuple[View, ...]:
        """The rows of a table, if a node is the row of each chosen expert."""
        first, route = self.nodes[self.features(index)[0, NODE]], experts.inputs[1]
        if not isinstance(first, Lookup) or first.table.shape != (
            len(experts.matrices),
            experts.matrices[0].rows,
        ):
            return ()
        table, choices = first.table, range(self.widths[route])
        if index != self.join([self.add(Lookup((self.slice(route, x, 1),), table)) for x in choices]):
            return ()
        starts = (table.offset + row * table.strides[0] for row in range(table.rows))
        return tuple(View(table.name, table.shape[1:], table.strides[1:], start) for start in starts)

    def _vector(self, index: int, width: int, group: int) -> View | None:
        """The view that a node of this width reads, or of one group if the groups all read the same."""
        if self.widths[index] != width:
            return None
        features = self.features(index)
        constant = self.nodes[features[0, NODE]]
        if not isinstance(constant, Constant) or np.ptp(features[:, NODE]) or features[:, LAG].any():
            return None
        groups = addresses(constant.vector)[features[:, INDEX]].reshape(-1, group)
        read = groups[0] if (groups == groups[0]).all() else groups.ravel()
        if found := progression(read):
            start, step = found
            return View(constant.vector.name, (len(read),), (step,), start)
        return constant.vector if constant is self.nodes[index] else None
