"""Follows each feature as a sum of two earlier features, each times a function of the position."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve_model.graph.features import INDEX, LAG, NODE, features_at
from gptserve_model.graph.operations import Elementwise, Reduce, Select
from gptserve_model.importing.recording.recognising.rewriting import Pass

# This is [features, 2 terms, 4]. A term is a row of `Features`, and then the number of its coefficient.
Terms = NDArray[np.int64]
COEFFICIENT = 3
ABSENT, ONE, MINUS_ONE = -1, 0, 1


class Coefficients:
    """Functions of the position, as their values over the context. Equal ones have the same number."""

    def __init__(self, context: int) -> None:
        self._values: list[bytes] = []
        self._numbers: dict[bytes, int] = {}
        self._products: dict[tuple[int, int], int] = {}
        self.number(torch.ones(context))
        self.number(-torch.ones(context))

    def number(self, values: Tensor) -> int:
        key = (values.float() + 0.0).numpy().tobytes()  # Adding zero takes the sign off a zero.
        if key not in self._numbers:
            self._numbers[key] = len(self._values)
            self._values.append(key)
        return self._numbers[key]

    def values(self, number: int) -> Tensor:
        return torch.tensor(np.frombuffer(self._values[number], dtype=np.float32))

    def products(self, left: NDArray[np.int64], right: NDArray[np.int64] | int) -> NDArray[np.int64]:
        count = len(self._values)
        pairs, places = np.unique(left * count + right, return_inverse=True)
        numbers = [ABSENT if pair < 0 else self._product(*divmod(pair, count)) for pair in pairs.tolist()]
        return np.array(numbers)[places].reshape(left.shape)

    def _product(self, left: int, right: int) -> int:
        if (left, right) not in self._products:
            self._products[left, right] = self.number(self.values(left) * self.values(right))
        return self._products[left, right]


class LinearMaps:
    """The terms of the nodes of a graph that is being built."""

    def __init__(self, graph: Pass) -> None:
        self._graph = graph
        self.coefficients = Coefficients(graph.context)
        self.followed: dict[int, Terms] = {}  # These nodes have a coefficient that came from a table.
        self._columns: dict[int, NDArray[np.int64]] = {}

    def follow(self, index: int) -> bool:
        """Take note of a new node. The result is whether it is a step in a linear map."""
        graph, node = self._graph, self._graph.nodes[index]
        if not graph.is_fixed(index) and any(x in self.followed or self._is_table(x) for x in node.inputs):
            terms = self._step(index)
            if terms is not None:
                self.followed[index] = terms
        return index in self.followed

    def _is_table(self, index: int) -> bool:
        """A plain number is none, so that it stays outside and queries and keys can share their table."""
        return self._graph.is_fixed(index) and self._graph.number(index) is None

    def _terms(self, index: int) -> Terms:
        terms = self.followed.get(index)
        if terms is None and (
            isinstance(self._graph.nodes[index], Select) or self._negated(index) is not None
        ):
            terms = self._step(index)
        return _plain(features_at(index, np.arange(self._graph.widths[index]))) if terms is None else terms

    def _negated(self, index: int) -> int | None:
        match self._graph.nodes[index]:
            case Elementwise((left, right), "sub") if self._graph.number(left) == 0:
                return right
        base, factor = self._graph.scaling(index)
        return base if factor == -1 else None

    def _step(self, index: int) -> Terms | None:
        graph, width = self._graph, self._graph.widths[index]
        if (base := self._negated(index)) is not None:
            return self._times(self._terms(base), MINUS_ONE)
        match graph.nodes[index]:
            case Select(inputs):
                features = graph.features(index)
                terms = _plain(features)
                for source in inputs:
                    rows = (features[:, NODE] == source) & (features[:, LAG] == 0)
                    terms[rows] = self._terms(source)[features[rows, INDEX]]
                return terms
            case Elementwise(inputs, "mul"):
                for x, table in (inputs, inputs[::-1]):
                    if self._is_table(table) and graph.widths[x] == width:
                        columns = np.repeat(self._columns_of(table), width // graph.widths[table])
                        return self._times(self._terms(x), columns[:, None])
            case Elementwise((left, right), "add" | "sub" as function) if (
                graph.widths[left] == graph.widths[right]
            ):
                second = self._terms(right)
                return _sum(
                    self._terms(left), self._times(second, MINUS_ONE) if function == "sub" else second
                )
            case Reduce((source,), "sum", 2):
                return _sum(self._terms(source)[::2], self._terms(source)[1::2])
        return None

    def _times(self, terms: Terms, factors: NDArray[np.int64] | int) -> Terms:
        terms = terms.copy()
        terms[..., COEFFICIENT] = self.coefficients.products(terms[..., COEFFICIENT], factors)
        return terms

    def _columns_of(self, table: int) -> NDArray[np.int64]:
        """The coefficient of each feature of a table. One that each head repeats is read once."""
        graph, node = self._graph, self._graph.nodes[table]
        if table not in self._columns:
            features = graph.features(table)
            if isinstance(node, Select) and not features[:, LAG].any():
                columns = np.empty(len(features), dtype=np.int64)
                for source in node.inputs:
                    rows = features[:, NODE] == source
                    columns[rows] = self._columns_of(source)[features[rows, INDEX]]
            else:
                values = graph.evaluate(table, {}, graph.context)
                columns = np.array([self.coefficients.number(column) for column in values.T])
            self._columns[table] = columns
        return self._columns[table]


def _plain(features: NDArray[np.int64]) -> Terms:
    terms = np.full((len(features), 2, 4), ABSENT)
    terms[:, 0, :COEFFICIENT], terms[:, 0, COEFFICIENT] = features, ONE
    return terms


def _sum(left: Terms, right: Terms) -> Terms | None:
    if (left[:, 1, COEFFICIENT] != ABSENT).any() or (right[:, 1, COEFFICIENT] != ABSENT).any():
        return None
    return np.stack([left[:, 0], right[:, 0]], axis=1)
