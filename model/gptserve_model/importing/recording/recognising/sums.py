"""Turns a sum over a transposition, as of experts or of a convolution's taps, into a few additions."""

from functools import partial, reduce

from gptserve_model.graph.features import select_of
from gptserve_model.graph.operations import Elementwise, Node, Reduce, Select
from gptserve_model.importing.recording.recognising.rewriting import Pass


class SplitSums(Pass):
    """`Reduce` sums neighbours. Making neighbours of runs of features takes a span for every feature."""

    def rewrite(self, node: Node, origin: int) -> int:
        if isinstance(node, Reduce) and (members := self._members(node)):
            return reduce(partial(self.apply, "add" if node.function == "sum" else "maximum"), members)
        return self.add(node)

    def _members(self, node: Reduce) -> list[int]:
        """The first feature of every group, then the second and so on, if those take fewer spans."""
        summed, width = self.nodes[node.inputs[0]], self.widths[node.inputs[0]]
        operands = summed.inputs if isinstance(summed, Elementwise) else node.inputs
        selects = [x for x in map(self.nodes.__getitem__, operands) if isinstance(x, Select)]
        spans = sum(len(select.spans) for select in selects)
        if not node.size <= width // node.size <= spans:
            return []
        groups = [self.features(self.widen(x, width)).reshape(-1, node.size, 3) for x in operands]
        members = [[features[:, member] for features in groups] for member in range(node.size)]
        if sum(len(select_of(features).spans) for member in members for features in member) >= spans:
            return []
        if isinstance(summed, Elementwise):
            return [self.apply(summed.function, *map(self.select, member)) for member in members]
        return [self.select(features) for (features,) in members]
