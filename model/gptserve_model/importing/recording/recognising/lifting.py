"""Turns one computation for each expert into one computation for the experts that a token chose."""

from dataclasses import replace

import numpy as np

from gptserve_model.graph.features import INDEX, LAG, NODE, Features
from gptserve_model.graph.operations import (
    Constant,
    Dropout,
    Elementwise,
    ExpertLinear,
    Gather,
    Linear,
    Norm,
    Reduce,
    View,
    views_of,
)
from gptserve_model.importing.recording.recognising.rewriting import Pass, addresses, progression

# An expert's own part of a node is all of it, or one of equal runs if the node stacks all the experts.
Part = tuple[int, int, int]  # This is the node, the first feature and the count.


class UnlikeExperts(Exception):
    """The experts do not take the same steps, so each must run by itself."""


class Lifter:
    """Features come in as [experts, width, 3], and go out as [choices, width, 3]."""

    def __init__(self, graph: Pass, route: int) -> None:
        self._graph, self._route, self._choices = graph, route, graph.widths[route]
        self._lifted: dict[tuple[Part, ...], int] = {}
        self.has_linear = False

    def lift(self, features: Features) -> Features:
        graph = self._graph
        if _shared(features):
            return np.repeat(features[:1], self._choices, axis=0)
        if features.shape[1] == 1 or all(
            isinstance(graph.nodes[x], Constant) for x in np.unique(features[..., NODE])
        ):
            return self._gather(features)
        lifted = np.empty((self._choices, *features.shape[1:]), dtype=np.int64)
        for source in np.unique(features[0, :, NODE]):
            columns = features[0, :, NODE] == source
            lifted[:, columns] = self._lift_one_source(features[:, columns])
        return lifted

    def node(self, lifted: Features) -> int:
        return self._graph.select(lifted.reshape(-1, 3))

    def _gather(self, features: Features) -> Features:
        """Compute it for every expert, and take the chosen. That is cheap for a gate or a constant."""
        graph, (experts, width, _) = self._graph, features.shape
        inputs = self.node(features.swapaxes(0, 1)), graph.join([self._route] * width)
        return graph.features(graph.add(Gather(inputs, experts))).reshape(width, -1, 3).swapaxes(0, 1)

    def _lift_one_source(self, features: Features) -> Features:
        graph, nodes = self._graph, features[:, 0, NODE].tolist()
        if _shared(features):
            return self.lift(features)
        count = graph.widths[nodes[0]] // nodes.count(nodes[0])
        starts = features[:, 0, INDEX] // max(count, 1) * count
        indices = features[..., INDEX] - starts[:, None]
        regular = not np.ptp(features[..., NODE], axis=1).any() and not features[..., LAG].any()
        if not (regular and _shared(indices) and 0 <= indices.min() <= indices.max() < count):
            raise UnlikeExperts
        parts = tuple((node, start, count) for node, start in zip(nodes, starts.tolist(), strict=True))
        if parts not in self._lifted:
            self._lifted[parts] = self._lift_parts(parts)
        return graph.features(self._lifted[parts]).reshape(self._choices, count, 3)[:, indices[0]]

    def _lift_parts(self, parts: tuple[Part, ...]) -> int:
        graph = self._graph
        nodes = [graph.nodes[index] for index, _, _ in parts]
        first, count = nodes[0], parts[0][2]
        if len({(type(graph.nodes[index]), graph.widths[index]) for index, _, _ in parts}) > 1:
            raise UnlikeExperts
        if isinstance(first, Linear):
            return self._lift_linear(parts)
        in_groups = isinstance(first, Norm) and count % first.size == 0
        in_groups = in_groups and all(view.size == getattr(first, "size", 0) for view in views_of(first))
        alike = len({replace(node, inputs=()) for node in nodes}) == 1
        if not (alike and (in_groups or isinstance(first, Elementwise | Reduce | Dropout))):
            raise UnlikeExperts
        inputs = []
        for place in range(len(first.inputs)):
            features = _stack([self._read_by(part, place) for part in parts])
            one_number = isinstance(first, Elementwise) and features.shape[1] == 1 and _shared(features)
            inputs.append(self.node(features[:1] if one_number else self.lift(features)))
        return graph.widen(graph.add(replace(first, inputs=tuple(inputs))), self._choices * count)

    def _read_by(self, part: Part, place: int) -> Features:
        """The features of one input that go into a part. The input may be wider or narrower than the node."""
        index, start, count = part
        features, width = (
            self._graph.features(self._graph.nodes[index].inputs[place]),
            self._graph.widths[index],
        )
        if len(features) == 1:
            return features
        if count * len(features) % width:
            raise UnlikeExperts
        return features[start * len(features) // width : (start + count) * len(features) // width]

    def _lift_linear(self, parts: tuple[Part, ...]) -> int:
        graph, matrices, biases, inputs = self._graph, [], [], []
        for index, start, count in parts:
            node = graph.nodes[index]
            assert isinstance(node, Linear)
            matrices.append(_rows(node.matrix, start, count))
            biases += [_elements(node.bias, start, count)] if node.bias else []
            inputs.append(graph.features(node.inputs[0]))
        if len(biases) not in (0, len(parts)):
            raise UnlikeExperts
        features = _stack(inputs)
        x = self.node(features[:1] if _shared(features) else self.lift(features))
        self.has_linear = True
        return graph.add(ExpertLinear((x, self._route), tuple(matrices), tuple(biases)))


def _shared(rows: Features) -> bool:
    return bool((rows == rows[0]).all())


def _stack(rows: list[Features]) -> Features:
    if len({len(row) for row in rows}) > 1:
        raise UnlikeExperts
    return np.stack(rows)


def _rows(matrix: View, start: int, count: int) -> View:
    if count == matrix.rows:
        return matrix
    starts = addresses(replace(matrix, shape=matrix.shape[:-1], strides=matrix.strides[:-1]))
    if not (found := progression(starts[start : start + count])):
        raise UnlikeExperts
    return View(matrix.name, (count, matrix.columns), (found[1], matrix.strides[-1]), found[0])


def _elements(vector: View, start: int, count: int) -> View:
    if not (found := progression(addresses(vector)[start : start + count])):
        raise UnlikeExperts
    return View(vector.name, (count,), (found[1],), found[0])
