"""Says which token and which feature each element of a tensor is, without listing the elements."""

import math
from dataclasses import dataclass

import numpy as np

from gptserve_model.graph.features import INDEX, NODE, Features
from gptserve_model.importing.recording.tracing.values import Indices, Shape

NO_TOKEN = -1


@dataclass(frozen=True)
class Grid:
    """Some elements of a tensor. That of token `tokens[i]` and feature j is at `rows[i] + columns[j]`."""

    tokens: Indices  # These ascend.
    rows: Indices
    columns: Indices

    def part(self, which: Indices) -> "Grid":
        return Grid(self.tokens[which], self.rows[which], self.columns)


@dataclass(frozen=True)
class Assignment:
    """Says that some rows are those of the tokens that chose one expert."""

    route: int  # This is the node that made the choice.
    experts: int
    expert: int
    slots: tuple[int, ...]  # These are the features of the route in which the expert was looked for.


@dataclass(frozen=True)
class Layout:
    """How the tokens lie along one axis of a tensor. Each index of that axis is a row.

    A token may have several rows, as when heads are folded into the axis, and each has a place among them.
    In an expert's rows, the place is the slot in which the token chose that expert.
    """

    axis: int | None  # It is None if the whole tensor is one row.
    tokens: Indices
    places: Indices
    assignment: Assignment | None = None

    @property
    def place_count(self) -> int:
        return int(self.places.max()) + 1

    def grids(self, shape: Shape) -> list[Grid]:
        """The elements of a tensor of this layout, for each place."""
        step, columns = steps(shape, self.axis)
        order = np.argsort(self.tokens, kind="stable")
        order = order[self.tokens[order] != NO_TOKEN]
        chosen = (order[self.places[order] == place] for place in range(self.place_count))
        return [Grid(self.tokens[rows], rows * step, columns) for rows in chosen]


def steps(shape: Shape, axis: int | None) -> tuple[int, Indices]:
    """The distance between rows along an axis, and the elements of the first row."""
    if axis is None:
        return math.prod(shape), np.arange(math.prod(shape))
    inner = math.prod(shape[axis + 1 :])
    return inner, (
        np.arange(math.prod(shape[:axis]))[:, None] * shape[axis] * inner + np.arange(inner)
    ).ravel()


@dataclass(frozen=True)
class Elements:
    """Where elements are from. For one that depends on no token, `origins` has the negated number of its
    source, less one, and `indices` has its place there. For the others they have a node and its feature."""

    origins: Indices
    indices: Indices
    tokens: Indices


@dataclass(frozen=True)
class Rows:
    """What a source that depends on the tokens holds: the same features for each token, place by place."""

    layout: Layout
    shape: Shape
    features: Features

    def elements(self, indices: Indices) -> Elements:
        axis = self.layout.axis
        inner = math.prod(self.shape if axis is None else self.shape[axis + 1 :])
        count = len(self.layout.tokens)
        lines = indices // inner
        outer = lines // count
        rows = lines - outer * count
        width = math.prod(self.shape) // count
        features = self.layout.places[rows] * width + outer * inner + (indices - lines * inner)
        return Elements(
            self.features[:, NODE][features], self.features[:, INDEX][features], self.layout.tokens[rows]
        )


def repeats_in(features: Features) -> int:
    """The largest number of times that every entry is repeated in a row."""
    changes = np.flatnonzero((features[1:] != features[:-1]).any(1)) + 1
    return int(np.gcd.reduce(changes, initial=len(features)))
