"""Decides which nodes become one matmul. It depends on the graph alone, and never on a batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import UnionType

from gptserve.backends.lowering.linears import AnyLinear
from gptserve.backends.lowering.rewriting import use_counts
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import (
    ACTIVATIONS,
    Activation,
    Elementwise,
    Gather,
    Linear,
    Lookup,
    Norm,
    Reduce,
    Route,
    Select,
    matrices_of,
)


@dataclass(frozen=True)
class FusedMatmul:
    """Linear layers of one input, whose rows are stacked, and what is done around them, as node indices."""

    linears: tuple[int, ...]
    result: int | None = None  # This is the last fused node. If there is none, each layer is a result.
    norm: int | None = None
    activation: Activation | None = None
    gated: bool = False
    residual: int | None = None
    exact: bool = False

    @property
    def position(self) -> int:
        """Everything that it reads is before this node, and nothing that reads it is."""
        return min(self.linears) if self.result is None else self.result


def fuse_matmuls(graph: Graph, per_token: set[int]) -> list[FusedMatmul]:
    """Each linear layer is in exactly one. `per_token` has the nodes that every token needs."""
    return _Fuser(graph, per_token).fuse()


class _Fuser:
    def __init__(self, graph: Graph, per_token: set[int]) -> None:
        self._graph, self._nodes, self._per_token = graph, graph.nodes, per_token
        self._uses = use_counts(graph)
        self._exact = _routers_and_gates(graph)
        self._tables = {node.table for node in graph.nodes if isinstance(node, Lookup)}

    def fuse(self) -> list[FusedMatmul]:
        fused: list[FusedMatmul] = []
        taken: set[int] = set()
        # Going backwards finds a gated unit before the activation within it.
        for index in reversed(range(len(self._nodes))):
            if (matmul := self._ending_at(index)) and taken.isdisjoint(matmul.linears):
                fused.append(matmul)
                taken.update(matmul.linears)

        siblings: dict[object, list[int]] = {}
        for index in _depth_first(self._graph):
            if isinstance(self._nodes[index], AnyLinear) and index not in taken:
                siblings.setdefault(self._stacking_key(index), []).append(index)
        fused += [FusedMatmul(tuple(linears)) for linears in siblings.values()]
        return [
            replace(matmul, norm=self._norm_before(matmul.linears[0]), exact=matmul.linears[0] in self._exact)
            for matmul in fused
        ]

    def _ending_at(self, index: int) -> FusedMatmul | None:
        node = self._nodes[index]
        if not isinstance(node, Elementwise):
            return None
        if activation := self._activation(index):
            return FusedMatmul(node.inputs, index, activation=activation)
        if len({self._graph.widths[source] for source in node.inputs}) > 1:
            return None
        if node.function == "mul":
            for gate, up in (node.inputs, node.inputs[::-1]):
                activation = self._activation(gate) if self._uses[gate] == 1 else None
                if activation and self._is_only_used_once(up, AnyLinear):
                    linears = (self._nodes[gate].inputs[0], up)
                    if self._stacking_key(linears[0]) == self._stacking_key(up):
                        return FusedMatmul(linears, index, activation=activation, gated=True)
        if node.function == "add":
            for linear, residual in (sorted(node.inputs, reverse=True), sorted(node.inputs)):
                if self._is_only_used_once(linear, Linear):
                    return FusedMatmul((linear,), index, residual=residual)
        return None

    def _activation(self, index: int) -> Activation | None:
        """The node's function, if it is an activation of a linear layer that nothing else reads."""
        node = self._nodes[index]
        if isinstance(node, Elementwise) and self._is_only_used_once(node.inputs[0], AnyLinear):
            return next((name for name in ACTIVATIONS if name == node.function), None)
        return None

    def _is_only_used_once(self, index: int, kind: type | UnionType) -> bool:
        return self._uses[index] == 1 and isinstance(self._nodes[index], kind)

    def _stacking_key(self, index: int) -> object:
        """Layers with equal keys can be stacked. A tied one stays alone, so that its table is held once."""
        node = self._nodes[index]
        if isinstance(node, Linear) and node.matrix in self._tables:
            return index
        return node.inputs, len(matrices_of(node)), index in self._per_token, index in self._exact

    def _norm_before(self, linear: int) -> int | None:
        """The layer's input, if it is a norm of all features that only such layers read."""
        index = self._nodes[linear].inputs[0]
        node, readers = self._nodes[index], self._graph.readers[index]
        whole = isinstance(node, Norm) and node.size == self._graph.widths[index]
        return index if whole and all(isinstance(self._nodes[reader], Linear) for reader in readers) else None


def _routers_and_gates(graph: Graph) -> set[int]:
    """The linear layers whose few outputs choose experts or scale many features, which spreads errors."""
    routed = [node.inputs[0] for node in graph.nodes if isinstance(node, Route)]
    broadcast = [
        source
        for index, node in enumerate(graph.nodes)
        if isinstance(node, Elementwise)
        for source in node.inputs
        if graph.widths[source] < graph.widths[index]
    ]
    routers = _linears_behind(graph, routed, Elementwise | Select | Reduce | Gather)
    return routers | _linears_behind(graph, broadcast, Elementwise)


def _linears_behind(graph: Graph, starts: Iterable[int], through: type | UnionType) -> set[int]:
    reached = set(starts)
    for index in reversed(range(len(graph.nodes))):
        if index in reached and isinstance(graph.nodes[index], through):
            reached.update(graph.nodes[index].inputs)
    return {index for index in reached if isinstance(graph.nodes[index], Linear)}


def _depth_first(graph: Graph) -> Iterator[int]:
    """The nodes with each one's inputs in order, so that queries come before keys, and keys before values."""
    seen, stack = set(), [graph.hidden, graph.logits]
    while stack:
        index = stack.pop()
        if index not in seen:
            seen.add(index)
            yield index
            stack += reversed(graph.nodes[index].inputs)
