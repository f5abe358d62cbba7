"""Reads a tensor as features of tokens, by following a few of its rows and columns back through the moves."""

from collections.abc import Callable, Sequence

import numpy as np

from gptserve_model.errors import RecordingError
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import MAX_LAG
from gptserve_model.graph.features import LAG, NODE, Features, features_at
from gptserve_model.graph.operations import Gather, Scalar
from gptserve_model.importing.recording.tracing.constants import Constants
from gptserve_model.importing.recording.tracing.evaluation import locate
from gptserve_model.importing.recording.tracing.routing import Routing
from gptserve_model.importing.recording.tracing.rows import NO_TOKEN, Elements, Grid, Layout, Rows, steps
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value, row_major

MOST_PROBES = 8  # This many columns, each from a different node or lag, are followed for every row.
MOST_RANGES = 8  # A few first tokens may be special, as before a convolution fills. More is a recurrence.
MOST_KINDS = 64  # No published router has more slots.
LATER_TOKEN = "this step is not causal: it computes a token's result from a later token"


class Reader:
    """`rows_of` gives what a source that depends on the tokens holds."""

    def __init__(
        self, builder: GraphBuilder, constants: Constants, routing: Routing, rows_of: Callable[[Source], Rows]
    ) -> None:
        self._builder = builder
        self._constants = constants
        self._routing = routing
        self._rows_of = rows_of
        # Nearly every layout is a row for each token, in order. At a long context, copies would fill memory.
        self._positions, self._zeros = np.arange(builder.context), np.zeros(builder.context, np.int64)

    def elements(self, value: Value, indices: Indices) -> Elements:
        flat = indices.ravel()
        origins, places, tokens = np.empty_like(flat), np.empty_like(flat), np.full_like(flat, NO_TOKEN)
        for which, source, found in locate(value, flat):
            if not source.from_tokens:
                origins[which], places[which] = -1 - source.number, found
                continue
            part = self._rows_of(source).elements(found)
            origins[which], places[which], tokens[which] = part.origins, part.indices, part.tokens
        return Elements(*(each.reshape(indices.shape) for each in (origins, places, tokens)))

    def token_axis(self, values: Sequence[Value]) -> int | None:
        """The axis along which the tokens differ most, in values of one shape."""
        shape = values[0].shape
        axes = [axis for axis, size in enumerate(shape) if size > 1]
        strides, spreads = row_major(shape), dict.fromkeys(axes, 0)
        # The middle may be padding, or a constant that was joined on, so two corners are tried after it.
        for point in ([size // 2 for size in shape], [0] * len(shape), [size - 1 for size in shape]):
            start = int(np.dot(point, strides))
            lines = [start + (_thinned(shape[axis]) - point[axis]) * strides[axis] for axis in axes]
            for value in values if axes else ():
                tokens = self.elements(value, np.concatenate(lines)).tokens
                for axis, line in zip(
                    axes, np.split(tokens, np.cumsum([len(x) for x in lines])), strict=False
                ):
                    spreads[axis] = max(spreads[axis], len(np.unique(line[line != NO_TOKEN])))
            widest = sorted(spreads.values(), reverse=True)
            if len(widest) > 1 and widest[1] >= len(_thinned(self._builder.context)):
                raise Unsupported("it combines every token with every other, and not as attention does")
            if widest and widest[0] > 1:
                return max(spreads, key=lambda axis: spreads[axis])
        return None

    def layout(self, values: Sequence[Value], along_last: str | None = None) -> Layout:
        """The layout that values of one shape share. `along_last` is a reason to refuse the last axis."""
        values = [value for value in values if value.source.from_tokens]
        shape, axis = values[0].shape, self.token_axis(values)
        if along_last is not None and axis == len(shape) - 1:
            raise Unsupported(along_last)
        step, columns = steps(shape, axis)
        rows = np.arange(1 if axis is None else shape[axis]) * step
        seen = [self._probed(value, rows, columns, rows[len(rows) // 2])[1] for value in values]
        tokens = np.max([each.tokens.max(1) for each in seen], axis=0)
        return self.arranged(
            axis, tokens, [key for each in seen for key in (*each.indices.T, *each.origins.T)]
        )

    def arranged(self, axis: int | None, tokens: Indices, order: Sequence[Indices] = ()) -> Layout:
        """The layout of rows, given the latest token that each reads, and keys to sort a token's rows by."""
        context, known = self._builder.context, tokens != NO_TOKEN
        if len(tokens) == context and (tokens <= self._positions).all():
            return Layout(axis, self._positions, self._zeros)
        places, positions = np.zeros_like(tokens), np.arange(len(tokens))
        past_the_end = np.isin(tokens[context:], (context - 1, NO_TOKEN))
        if len(tokens) > context and (tokens[:context] == positions[:context]).all() and past_the_end.all():
            # A convolution that is padded on both sides has rows past the end, which its author cuts off.
            return Layout(axis, np.where(positions < context, positions, NO_TOKEN), places)
        counts = np.bincount(tokens[known], minlength=1)
        some_tokens = known.all() and np.count_nonzero(counts) < context
        if some_tokens and (found := self._routing.assignment(tokens)):
            return Layout(axis, tokens, found[1], found[0])
        if len(tokens) == context and counts.max() > 1:
            raise Unsupported(LATER_TOKEN)
        if not known.any() or not np.isin(counts, (0, counts.max())).all():
            places[known] = _places_by_kind(tokens[known], [key[known] for key in order])
        elif counts.max() > 1:
            ranked = np.lexsort([*order, tokens])[len(tokens) - known.sum() :]
            places[ranked] = np.arange(len(ranked)) % counts.max()
        return Layout(axis, tokens, places)

    def node(self, value: Value, layout: Layout) -> int:
        return self._builder.select(self.read(value, layout))

    def read(self, value: Value, layout: Layout) -> Features:
        """The features of each token, place by place."""
        features = np.concatenate([self.features(value, grid) for grid in layout.grids(value.shape)])
        chosen = layout.assignment
        if chosen is not None and (features == features[0]).all():
            # An expert that reads its own entry of a vector, such as its weight, is gathering.
            node, index, lag = features[0].tolist()
            if (self._builder.widths[node], index, lag) == (chosen.experts, chosen.expert, 0):
                gathered = self._builder.add(Gather((node, self._routing.chosen(chosen)), chosen.experts))
                return self._builder.features(gathered).repeat(len(features) // len(chosen.slots), axis=0)
        return features

    def features(self, value: Value, grid: Grid) -> Features:
        """The features that these elements are for each token."""
        last, probed = self._probed(value, grid.rows, grid.columns, grid.rows[-1])
        varying = probed.origins >= 0
        kinds = np.hstack(
            [probed.origins, varying * probed.indices, varying * (grid.tokens[:, None] - probed.tokens)]
        )
        if (kinds == kinds[-1]).all():
            return self._alike(value, grid, last)
        if (probed.tokens > grid.tokens[:, None]).any():
            raise Unsupported(LATER_TOKEN)
        lags = np.unique((grid.tokens[:, None] - probed.tokens)[varying])
        if len(lags) > MOST_PROBES + MOST_RANGES and (probed.origins == probed.origins[-1]).all():
            raise Unsupported("it reads a token that is not a fixed number of positions back")
        _, firsts, labels = np.unique(kinds[::-1], axis=0, return_index=True, return_inverse=True)
        groups = [
            np.flatnonzero(labels.ravel()[::-1] == label) for label in np.argsort(firsts)[: MAX_LAG + 1]
        ]
        return self._merged(value, grid, groups)

    def _probed(
        self, value: Value, rows: Indices, columns: Indices, typical: int
    ) -> tuple[Elements, Elements]:
        """All the elements of one row, and a few of those of every row."""
        row = self.elements(value, typical + columns)
        changes = np.flatnonzero((np.diff(row.origins) != 0) | (np.diff(row.tokens) != 0)) + 1
        starts = np.append(0, changes)
        _, firsts = np.unique(
            row.origins[starts] * (self._builder.context + 1) + row.tokens[starts], return_index=True
        )
        probes = starts[firsts]
        probes = probes[np.argsort(-row.tokens[probes], kind="stable")[:MOST_PROBES]]
        return row, self.elements(value, rows[:, None] + columns[probes])

    def _alike(self, value: Value, grid: Grid, last: Elements) -> Features:
        """The features of rows that all read the same ones, given the elements of the last row."""
        varying = last.origins >= 0
        features = features_at(last.origins, last.indices, varying * (grid.tokens[-1] - last.tokens))
        if (last.tokens[varying] == NO_TOKEN).any():
            raise Unsupported("it reads a position that belongs to no token, such as a learned prefix")
        if features[:, LAG].min() < 0:
            raise Unsupported(LATER_TOKEN)
        if features[:, LAG].max() > MAX_LAG:
            raise Unsupported(f"it reads a token that is more than {MAX_LAG} positions back")
        for origin in np.unique(last.origins[~varying]).tolist():
            columns = last.origins == origin
            features[columns] = self._constants.features(
                value, Grid(grid.tokens, grid.rows, grid.columns[columns])
            )
        return features

    def _merged(self, value: Value, grid: Grid, groups: list[Indices]) -> Features:
        """The features of rows of several kinds. The first group has the last token."""
        kinds = (
            self._alike(value, grid.part(rows), self.elements(value, grid.rows[rows[-1]] + grid.columns))
            for rows in groups
        )
        usual, ranges = next(kinds), 0
        result = usual
        for rows, features in zip(groups[1:], kinds, strict=True):
            tokens = grid.tokens[rows]
            # A lag already gives zeros before the first token, which is how most authors pad.
            differing = (features != usual).any(1)
            padding = all(
                self._builder.nodes[node] == Scalar((), 0.0) for node in np.unique(features[differing, NODE])
            )
            if padding and (usual[differing, LAG] > tokens[-1]).all():
                continue
            at_an_end = tokens[0] == grid.tokens[0] and len(tokens) == tokens[-1] + 1 - tokens[0]
            condition = None if at_an_end else self._routing.by_choice(tokens, grid.tokens)
            if condition is None:
                condition, ranges = self._routing.by_position(tokens, grid.tokens), ranges + 1
            if condition is None or ranges > MOST_RANGES:
                raise _unlike_positions(value, grid)
            merged = self._builder.apply(
                "where", condition, self._builder.select(features), self._builder.select(result)
            )
            result = self._builder.features(merged)
        if sum(map(len, groups)) < len(grid.tokens):
            raise _unlike_positions(value, grid)
        return result


def _unlike_positions(value: Value, grid: Grid) -> RecordingError:
    """It names the call that made the last token's row, which is in the author's loop."""
    source = max(
        (source for _, source, _ in locate(value, grid.rows[-1] + grid.columns)), key=lambda x: x.number
    )
    return source.site.refusal("each position is computed in a way of its own, as in a recurrence")


def _places_by_kind(tokens: Indices, keys: Sequence[Indices]) -> Indices:
    """A place for each kind of row, where some tokens lack some kinds, as when an expert does nothing."""
    if len(tokens) and keys:
        kinds, places = np.unique(np.stack(keys, axis=1), axis=0, return_inverse=True)
        if len(kinds) <= MOST_KINDS and len(np.unique(tokens * len(kinds) + places.ravel())) == len(tokens):
            return places.ravel()
    raise Unsupported("it gives some tokens more rows than others")


def _thinned(size: int) -> Indices:
    """Enough indices of an axis to tell whether the tokens lie along it."""
    most = 2 * MAX_LAG
    return np.arange(size) if size <= most else np.linspace(0, size - 1, most).astype(np.int64)
