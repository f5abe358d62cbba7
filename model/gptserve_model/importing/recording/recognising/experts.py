"""Finds mixtures that run every expert on every token, and runs only the experts that the token chose."""

from dataclasses import dataclass, field
from functools import partial, reduce
from typing import cast

import numpy as np

from gptserve_model.graph.features import INDEX, LAG, NODE, Features
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import Elementwise, Gather, Lookup, Node, Reduce, Route, Select
from gptserve_model.importing.recording.recognising.gates import GateProbes
from gptserve_model.importing.recording.recognising.lifting import Lifter, UnlikeExperts
from gptserve_model.importing.recording.recognising.rewriting import Pass
from gptserve_model.weights import Weights


@dataclass
class Term:
    """Some features of a sum, and the one-feature gates that they are multiplied by in it."""

    features: Features
    gates: list[int] = field(default_factory=list)


class FindExperts(Pass):
    """Expands a sum into gated terms. A term is an expert's if its gate is zero unless that one is chosen.

    The chosen experts are summed in the order of their scores, so a token's sum never depends on its batch.
    """

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        self._routes: dict[int, int] = {}  # This is the last route that a node's own arithmetic depends on.
        self._choices: set[int] = set()  # These are routes, and what follows from routes alone.
        self._mixtures: set[int] = set()  # These are sums of terms, some of them with such a gate.

    def rewrite(self, node: Node, origin: int) -> int:
        index = self.add(node)
        self._follow(index)
        graph = self.original
        last = origin in (graph.logits, graph.hidden) or not all(
            _is_linear_step(graph.nodes[reader], graph.widths) for reader in graph.readers[origin]
        )
        if not (last and index in self._mixtures):
            return index
        try:
            return self._sparse(index)
        except UnlikeExperts:
            return index
        finally:
            self._mixtures.discard(index)

    def _follow(self, index: int) -> None:
        node = self.nodes[index]
        routes = [self._routes[x] for x in node.inputs if x in self._routes]
        if routes and all(x in self._choices or self.is_fixed(x) for x in node.inputs):
            # Even a ranking is only a step here, as when an author asks in which place an expert was chosen.
            self._choices.add(index)
            self._routes[index] = max(routes)
        elif isinstance(node, Route):
            self._choices.add(index)
            self._routes[index] = index
        elif routes and isinstance(node, Elementwise | Select | Reduce | Gather | Lookup):
            self._routes[index] = max(routes)
            narrow = [x for x in node.inputs if x in self._routes and self.widths[x] < self.widths[index]]
            gated = isinstance(node, Elementwise) and node.function in ("mul", "where") and bool(narrow)
            if _is_linear_step(node, self.widths) and (gated or not self._mixtures.isdisjoint(node.inputs)):
                self._mixtures.add(index)

    def _sparse(self, index: int) -> int:
        route, terms = self._routes[index], self._terms(index)
        node = self.nodes[route]
        assert isinstance(node, Route)
        one_for_each = sum(len(term.gates) for term in terms) >= node.size
        if not one_for_each or node.count == node.size or self.widths[route] != node.count:
            return index
        gates = [self._sum(term.gates) for term in terms]
        probes = GateProbes(self, route, node, self.join(gates))
        owners = probes.owners()
        if sorted(owner for owner in owners if owner is not None) != list(range(node.size)):
            # The tracer may have found the experts already, and left only a gate for each.
            simple = [probes.simplest(n) if len(term.gates) > 1 else gates[n] for n, term in enumerate(terms)]
            if simple == gates or None in simple:
                return index
            return self._sum(
                [self._gated(term, cast(int, gate)) for term, gate in zip(terms, simple, strict=True)]
            )
        experts = [owners.index(expert) for expert in range(node.size)]
        lifter = Lifter(self, route)
        outputs = lifter.node(lifter.lift(np.stack([terms[term].features for term in experts])))
        if not lifter.has_linear:
            return index
        weights = probes.weights(experts)
        if weights is None:
            weights = self.add(Gather((self.join([gates[term] for term in experts]), route), node.size))
        weighted, width = self._times(outputs, weights), self.widths[index]
        mixed = self._sum([self.slice(weighted, choice * width, width) for choice in range(node.count)])
        others = [self._gated(terms[n], gates[n]) for n, owner in enumerate(owners) if owner is None]
        return self._sum([*others, mixed])

    def _gated(self, term: Term, gate: int) -> int:
        return self._times(self.select(term.features), gate)

    def _terms(self, index: int) -> list[Term]:
        terms: dict[bytes, Term] = {}
        stack = [(self.features(index), self.scalar(1))]
        while stack:
            features, gate = stack.pop()
            if (parts := self._expand(features, gate)) is not None:
                stack += reversed(parts)
            elif np.ptp(features[:, NODE]) or self.number(features[0, NODE]) != 0:
                terms.setdefault(features.tobytes(), Term(features)).gates.append(gate)
        return list(terms.values())

    def _expand(self, features: Features, gate: int) -> list[tuple[Features, int]] | None:
        """Gated features as a sum of earlier ones, or None if they are a term."""
        index, places = int(features[0, NODE]), features[:, INDEX]
        if index not in self._mixtures or np.ptp(features[:, NODE]) or features[:, LAG].any():
            return None
        node = self.nodes[index]
        if isinstance(node, Reduce):
            groups = self.features(node.inputs[0]).reshape(-1, node.size, 3)[places]
            return [(groups[:, member], gate) for member in range(node.size)]
        assert isinstance(node, Elementwise)
        operands = [self.features(x)[places * self.widths[x] // self.widths[index]] for x in node.inputs]
        numbers = [self.select(x[:1]) if (x == x[0]).all() else None for x in operands]
        zero = self.scalar(0)
        match node.function, numbers:
            case "add", _:
                return [(operands[0], gate), (operands[1], gate)]
            case "sub", _:
                return [(operands[0], gate), (operands[1], self.scale(gate, -1))]
            case "mul", [int(factor), None]:
                return [(operands[1], self._times(gate, factor))]
            case "mul" | "div", [None, int(factor)]:
                return [(operands[0], self.apply(node.function, gate, factor))]
            case "where", [int(condition), _, _]:
                gates = self.apply("where", condition, gate, zero), self.apply("where", condition, zero, gate)
                return list(zip(operands[1:], gates, strict=True))
        return None

    def _sum(self, indices: list[int]) -> int:
        return reduce(partial(self.apply, "add"), indices)

    def _times(self, a: int, b: int) -> int:
        return b if self.number(a) == 1 else a if self.number(b) == 1 else self.apply("mul", a, b)


def _is_linear_step(node: Node, widths: list[int]) -> bool:
    match node:
        case Elementwise(_, "add" | "sub" | "where") | Reduce(_, "sum") | Select():
            return True
        case Elementwise((left, right), "mul" | "div"):
            return widths[left] != widths[right]
    return False
