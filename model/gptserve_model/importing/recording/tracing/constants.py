"""Turns what depends on no token into features: numbers, vectors, and tables with a row for each position."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import Features, features_at
from gptserve_model.graph.operations import Constant, Lookup, Positions, View
from gptserve_model.importing.recording.tracing.evaluation import SMALL, sample
from gptserve_model.importing.recording.tracing.rows import Grid
from gptserve_model.importing.recording.tracing.tensors import Tensors, only_source
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value

SPOT_CHECKS = 256  # Elements are placed by one row and one column, and this many others must agree.


class Constants:
    """`pointwise` gives the features of a pointwise source, so that functions of parameters stay nodes."""

    def __init__(
        self, builder: GraphBuilder, tensors: Tensors, pointwise: Callable[[Source, Grid], Features | None]
    ) -> None:
        self._builder = builder
        self._tensors = tensors
        self._pointwise = pointwise
        self._known: dict[tuple[object, ...], Features] = {}

    def features(self, value: Value, grid: Grid) -> Features:
        """The features of elements that all come from one source."""
        random = np.random.default_rng(0)
        rows, columns = (random.integers(len(axis), size=SPOT_CHECKS) for axis in (grid.rows, grid.columns))
        asked = [
            grid.rows + grid.columns[0],
            grid.rows[0] + grid.columns,
            grid.rows[rows] + grid.columns[columns],
        ]
        found = only_source(value, np.concatenate(asked))
        if found is not None:
            source, indices = found
            starts, first_row, spots = np.split(indices, np.cumsum([len(grid.rows), len(grid.columns)]))
            if np.array_equal(spots, starts[rows] - starts[0] + first_row[columns]):
                distinct, repeats = np.unique(first_row, return_inverse=True)
                return self._of_source(source, Grid(grid.tokens, starts - starts[0], distinct))[repeats]
        return self._evaluated(value, grid)

    def _of_source(self, source: Source, grid: Grid) -> Features:
        by_position = bool(grid.rows.any())
        if not by_position:
            grid = grid.part(np.zeros(1, np.int64))
        key = (
            source,
            grid.columns.tobytes(),
            by_position and hash((grid.tokens.tobytes(), grid.rows.tobytes())),
        )
        if key not in self._known:
            features = self._learned(source, grid) if source.from_parameters else None
            self._known[key] = self._evaluated(Value.whole(source), grid) if features is None else features
        return self._known[key]

    def _learned(self, source: Source, grid: Grid) -> Features | None:
        if source.pointwise:
            return self._pointwise(source, grid)
        if len(grid.rows) == 1:
            if (view := self._tensors.view(source, grid.columns)) is not None:
                return self._builder.features(self._builder.add(Constant((), view)))
            if (view := self._tensors.view(source, np.arange(source.size))) is not None:
                return features_at(self._builder.add(Constant((), view)), grid.columns)
            return None
        stride = int(grid.rows[1] // (grid.tokens[1] - grid.tokens[0]))
        starts = grid.columns[0] + (np.arange(grid.tokens[-1] + 1) - grid.tokens[0]) * stride
        if starts[0] < 0 or not np.array_equal(starts[grid.tokens], grid.columns[0] + grid.rows):
            return None
        view = self._tensors.view(source, starts, grid.columns - grid.columns[0])
        return None if view is None else self._builder.features(self._by_position(view))

    def _evaluated(self, value: Value, grid: Grid) -> Features:
        if not value.source.computable:
            raise Unsupported("it reads a value that cannot be computed beforehand, such as a random one")
        pieces = np.array_split(grid.rows, -(-len(grid.rows) * len(grid.columns) // SMALL))
        sampled = [sample(value, (rows[:, None] + grid.columns).ravel()).float() for rows in pieces]
        table = torch.cat(sampled).view(len(grid.rows), -1)
        learned = value.source.from_parameters
        if bool((table == table[0, 0]).all()) and not learned:
            return features_at(self._builder.scalar(float(table[0, 0])), np.zeros(table.shape[1]))
        if bool((table == table[0]).all()):
            vector = self._tensors.computed("vector", table[0], learned)
            return self._builder.features(self._builder.add(Constant((), vector)))
        kept, repeats = _distinct_columns(table)
        full = torch.zeros(self._builder.context, len(kept))
        full[grid.tokens] = table[:, kept]
        return features_at(self._by_position(self._tensors.computed("table", full, learned)), repeats)

    def _by_position(self, table: View) -> int:
        return self._builder.add(Lookup((self._builder.add(Positions(())),), table))


def _distinct_columns(table: Tensor) -> tuple[list[int], Indices]:
    """The first of each set of equal columns, and for each column the number of its set."""
    numbers: dict[bytes, int] = {}
    repeats = np.array([numbers.setdefault(column.tobytes(), len(numbers)) for column in table.numpy().T])
    return np.unique(repeats, return_index=True)[1].tolist(), repeats
