"""Explains a set of tokens: as those at some positions, or as those that chose some experts.

While tracing, each router's choices are made up, at random. The author's loop then picks rows by them, and
the rows that it picked tell which expert they were picked for.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import features_at
from gptserve_model.graph.operations import ExpertLinear, Lookup, Positions, View
from gptserve_model.importing.recording.tracing.evaluation import evaluate
from gptserve_model.importing.recording.tracing.formulas import Term, less
from gptserve_model.importing.recording.tracing.rows import Assignment, Grid
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value

RECENT_ROUTES = 4  # A layer ranks at most three times: within groups, among groups and among experts.


@dataclass(frozen=True)
class Router:
    """A `Route` node, and the source whose made-up choices the author's code saw."""

    node: int
    experts: int
    source: Source
    grid: Grid

    def choices(self) -> Indices:
        """[tokens, slots]."""
        elements: Indices = evaluate(Value.whole(self.source)).flatten().numpy()
        return elements[self.grid.rows[:, None] + self.grid.columns]


class Routing:
    """Knows the routers so far, and gathers the matrices that a loop applies one expert at a time."""

    def __init__(self, builder: GraphBuilder, tensors: Tensors) -> None:
        self.routers: list[Router] = []
        self._builder = builder
        self._tensors = tensors
        self._layers: dict[tuple[object, ...], list[tuple[int, dict[int, tuple[View, View | None]]]]] = {}

    def assignment(self, tokens: Indices) -> tuple[Assignment, Indices] | None:
        """The expert that just these tokens chose, and each token's place among the slots."""
        for router, choices in self._recent():
            for expert in choices[tokens[0]].tolist():
                hits = choices[tokens] == expert
                slots = np.flatnonzero(hits.any(0))
                if hits.any(1).all() and (choices[:, slots] == expert).sum() == len(tokens):
                    if len(choices) < router.experts:
                        raise Unsupported(
                            "its loop has more experts than the context has tokens to try them with"
                        )
                    found = Assignment(router.node, router.experts, expert, tuple(slots.tolist()))
                    return found, hits[:, slots].argmax(1)
        return None

    def by_choice(self, tokens: Indices, among: Indices) -> int | None:
        """A node that is 1 for these tokens and 0 for the others, if one slot's choice tells them apart."""
        for router, choices in self._recent():
            for slot, chosen in enumerate(choices.T):
                members = np.isin(np.arange(router.experts), chosen[tokens])
                if members[chosen[among]].sum() == len(tokens):
                    table = self._tensors.computed("table", torch.from_numpy(members[:, None]), False)
                    return self._builder.add(Lookup((self._builder.slice(router.node, slot, 1),), table))
        return None

    def by_position(self, tokens: Indices, among: Indices) -> int | None:
        """A node that is 1 for these tokens and 0 for the others, if they are a range of positions."""
        first, last = int(tokens[0]), int(tokens[-1])
        if ((first <= among) & (among <= last)).sum() != len(tokens):
            return None
        position = Term(self._builder, self._builder.add(Positions(())))
        if first == among[0] or last == among[-1]:
            return (less(position, last + 1) if first == among[0] else less(first - 1, position)).node
        return (less(position, last + 1) * less(first - 1, position)).node

    def chosen(self, assignment: Assignment) -> int:
        return self._builder.select(features_at(assignment.route, assignment.slots))

    def linear(self, assignment: Assignment, x: int, matrix: View, bias: View | None) -> int:
        """One expert's linear layer, as a node that every expert's like layer shares."""
        chosen = self.chosen(assignment)
        layers = self._layers.setdefault((chosen, x, matrix.rows, matrix.columns, bias is None), [])
        # An expert's second layer of one input and shape, as `up` is after `gate`, joins others' second.
        layer = next((layer for layer in layers if assignment.expert not in layer[1]), None)
        if layer is None:
            biases = () if bias is None else (bias,) * assignment.experts
            layer = self._builder.add(ExpertLinear((x, chosen), (matrix,) * assignment.experts, biases)), {}
            layers.append(layer)
        layer[1][assignment.expert] = matrix, bias
        return layer[0]

    def fill_in_experts(self) -> None:
        """Give each shared node its matrices. An expert that lacks the layer has its result ignored."""
        for index, found in (layer for layers in self._layers.values() for layer in layers):
            node = self._builder.nodes[index]
            assert isinstance(node, ExpertLinear)
            pairs = [found.get(expert, next(iter(found.values()))) for expert in range(len(node.matrices))]
            biases = tuple(bias for _, bias in pairs if bias is not None)
            self._builder.nodes[index] = ExpertLinear(
                node.inputs, tuple(matrix for matrix, _ in pairs), biases
            )

    def _recent(self) -> Iterator[tuple[Router, Indices]]:
        for router in reversed(self.routers[-RECENT_ROUTES:]):
            yield router, router.choices()
