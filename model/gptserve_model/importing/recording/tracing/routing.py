"""Explains a set of tokens: as those at some positions, or as those that chose some experts.

While tracing, each router's choices are made up, at random. The author's loop then picks rows by them, and
the rows that it picked tell which expert they were picked for.
"""

from collections import deque
from dataclasses import dataclass

import numpy as np
import torch

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import features_at
from gptserve_model.graph.operations import ExpertLinear, Lookup, Positions, View
from gptserve_model.importing.recording.tracing.formulas import Term, less
from gptserve_model.importing.recording.tracing.rows import Assignment
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import Indices, Unsupported

RECENT_ROUTERS = 4  # A layer ranks at most three times: within groups, among groups and among experts.


@dataclass(frozen=True)
class Router:
    """A node that chooses experts."""

    node: int
    experts: int
    choices: Indices  # These are the made-up [tokens, slots] choices that the author's code saw.


class Routing:
    """Knows the routers so far, and gathers the matrices that a loop applies one expert at a time."""

    def __init__(self, builder: GraphBuilder, tensors: Tensors) -> None:
        self._routers: deque[Router] = deque(maxlen=RECENT_ROUTERS)
        self._builder = builder
        self._tensors = tensors
        self._layers: dict[tuple[object, ...], list[tuple[int, dict[int, tuple[View, View | None]]]]] = {}

    def add(self, router: Router) -> None:
        self._routers.appendleft(router)

    def assignment(self, tokens: Indices) -> tuple[Assignment, Indices] | None:
        """The expert that just these rows' tokens chose, and each row's place among the slots."""
        for router in self._routers:
            distinct, counts = np.unique(tokens, return_counts=True)
            choices = router.choices
            for expert in choices[distinct[0]].tolist():
                hits = choices[distinct] == expert
                slots = np.flatnonzero(hits.any(0))
                if (hits.sum(1) != counts).any() or (choices[:, slots] == expert).sum() != len(tokens):
                    continue
                if len(choices) < router.experts:
                    raise Unsupported("it loops over more experts than the context has tokens to try them")
                places = np.empty_like(tokens)
                places[np.argsort(tokens, kind="stable")] = np.nonzero(hits[:, slots])[1]
                return Assignment(router.node, router.experts, expert, tuple(slots.tolist())), places
        return None

    def by_choice(self, tokens: Indices, among: Indices) -> int | None:
        """A node that is 1 for these tokens and 0 for the others, if one slot's choice tells them apart."""
        for router in self._routers:
            for slot, chosen in enumerate(router.choices.T):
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
