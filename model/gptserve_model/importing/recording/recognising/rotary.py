"""Finds rotary embeddings: pairs of features whose linear map is a rotation at every position."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve_model.graph.graph import Graph, unused_name
from gptserve_model.graph.operations import Node, Rotary, View
from gptserve_model.importing.recording.recognising.coefficients import (
    ABSENT,
    COEFFICIENT,
    MINUS_ONE,
    ONE,
    LinearMaps,
    Terms,
)
from gptserve_model.importing.recording.recognising.rewriting import Pass
from gptserve_model.weights import Weights

# A feature that is the first of a pair has the distance to the second, and the pair's two coefficients.
DISTANCE, COSINE, SINE = range(3)


class FindRotary(Pass):
    """A rotation is looked for in the whole value that a norm or an attention reads.

    By then its halves, and any part that is not turned, have been joined, however the author split them.
    """

    def __init__(self, graph: Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        self._maps = LinearMaps(self)
        self._tables: dict[tuple[int, ...], View] = {}

    def rewrite(self, node: Node, origin: int) -> int:
        index = self.add(node)
        if self._maps.follow(index) or not any(x in self._maps.followed for x in node.inputs):
            return index
        return self.add(replace(node, inputs=tuple(map(self._as_rotary, node.inputs))))

    def _as_rotary(self, index: int) -> int:
        if index not in self._maps.followed:
            return index
        features, layout = self._rotations(index, self._maps.followed[index])
        if not layout.any():
            return index
        size = _head_size(layout)
        first = np.flatnonzero(layout[:size, DISTANCE])
        second = first + layout[first, DISTANCE]
        interleaved = len(first) > 1 and bool((second == first + 1).all())
        turned = np.stack([first, second], axis=int(interleaved)).ravel()
        # The node turns the leading part of a head, so any other part is moved there and back.
        order = np.concatenate([turned, np.setdiff1d(np.arange(size), turned)])
        x = self.select(features.reshape(-1, size, 3)[:, order].reshape(-1, 3))
        table = self._table((*layout[first, COSINE].tolist(), *layout[first, SINE].tolist()))
        rotated = self.features(self.add(Rotary((x,), size, table, interleaved)))
        return self.select(rotated.reshape(-1, size, 3)[:, np.argsort(order)].reshape(-1, 3))

    def _rotations(self, index: int, terms: Terms) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The node's features as they are before the rotations, and the layout of those."""
        first, second = _pairs(terms)
        features, layout = self.features(index), np.zeros((len(terms), 3), dtype=np.int64)
        if not len(first):
            return features, layout
        upper, lower = terms[first], terms[second]
        crossed = (upper[:, 0, :COEFFICIENT] != lower[:, 0, :COEFFICIENT]).any(-1)
        lower[crossed] = lower[crossed, ::-1]
        # The pair is (a cos - b sin, a sin + b cos), where either of its terms may be the one with a.
        for a, b in ((0, 1), (1, 0)):
            cosine, sine = upper[:, a, COEFFICIENT], lower[:, a, COEFFICIENT]
            minus_sine = self._maps.coefficients.products(sine, MINUS_ONE)
            fits = (lower[:, b, COEFFICIENT] == cosine) & (upper[:, b, COEFFICIENT] == minus_sine)
            features[first[fits]], features[second[fits]] = (upper[fits, x, :COEFFICIENT] for x in (a, b))
            # Neighbours that a table pads with no turn at all need no columns.
            fits &= (cosine != ONE) | (sine != minus_sine) | (second > first + 1)
            layout[first[fits]] = np.stack([second - first, cosine, sine], axis=-1)[fits]
        return features, layout

    def _table(self, columns: tuple[int, ...]) -> View:
        if columns not in self._tables:
            name = unused_name("rotary", self.tensors)
            self.weights[name] = torch.stack([self._maps.coefficients.values(x) for x in columns], dim=-1)
            self._tables[columns] = self.declare(name, self.weights[name].shape, trainable=False)
        return self._tables[columns]


def _pairs(terms: Terms) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The features that are sums over the same two sources, each with the next such feature."""
    waiting: dict[frozenset[tuple[int, ...]], int] = {}
    pairs = []
    sums = np.flatnonzero(terms[:, 1, COEFFICIENT] != ABSENT)
    for feature, (left, right) in zip(sums.tolist(), terms[sums, :, :COEFFICIENT].tolist(), strict=True):
        sources = frozenset([tuple(left), tuple(right)])
        if sources in waiting:
            pairs.append((waiting.pop(sources), feature))
        else:
            waiting[sources] = feature
    first, second = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
    return first, second


def _head_size(layout: NDArray[np.int64]) -> int:
    """The shortest run of features that holds whole pairs and that the layout repeats."""
    width, ends = len(layout), np.arange(len(layout)) + layout[:, DISTANCE]
    return next(
        size
        for size in range(2, width + 1)
        if width % size == 0 and ends[:size].max() < size and (layout[size:] == layout[:-size]).all()
    )
