"""Makes the nodes for a product of matrices, by which of its sides depend on the tokens, and how."""

import math
from dataclasses import replace

import numpy as np

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import Features
from gptserve_model.graph.operations import ExpertLinear, Linear, Reduce, View
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.attention import Attentions
from gptserve_model.importing.recording.tracing.evaluation import evaluate
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.routing import Routing
from gptserve_model.importing.recording.tracing.rows import Grid, Layout, Rows
from gptserve_model.importing.recording.tracing.tensors import Tensors, only_source
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value

MIXES_TOKENS = "it sums over tokens with weights that are not attention's"


class Products:
    """Each product is [batch, rows, inner] times [batch, inner, columns]."""

    def __init__(
        self,
        builder: GraphBuilder,
        tensors: Tensors,
        reader: Reader,
        routing: Routing,
        attentions: Attentions,
    ) -> None:
        self._builder = builder
        self._tensors = tensors
        self._reader = reader
        self._routing = routing
        self._attentions = attentions

    def rows(self, source: Source) -> Rows:
        left, right, bias = source.args
        if _is_matrix(right) and left.source.from_tokens:
            return self._linear(left, right.transposed(), bias)
        if _is_matrix(left):
            return _transposed(self._linear(right.transposed(), left, None))
        axis = self._reader.token_axis([right])
        if axis == 1:
            return self._attentions.rows(left, right)
        if axis == 2:
            raise Unsupported(
                "it multiplies every token by every other, and the result is not used as attention's"
            )
        return self._within_tokens(left, right)

    def _linear(self, x: Value, matrices: Value, bias: Value | None) -> Rows:
        """`matrices` is [batch, outputs, inputs]."""
        layout = self._reader.layout([x], MIXES_TOKENS)
        batch, rows, inputs = x.shape
        shape = (batch, rows, matrices.shape[1])
        vectors = self._reader.read(x, layout).reshape(layout.place_count, -1, inputs, 3)
        if matrices.source.from_tokens:
            return Rows(layout, shape, self._chosen_experts(vectors, matrices, layout))
        if layout.axis == 0 and matrices.strides[0] and not _same_matrices(matrices):
            raise Unsupported("it has a matrix for each position")
        count = vectors.shape[1]
        batches = np.zeros(count, int) if layout.axis == 0 else np.arange(count) // (count // batch)
        views = {index: self._tensors.matrix(matrices.at(index)) for index in set(batches.tolist())}
        added = None if bias is None else self._tensors.vector(bias)
        results = [
            self._applied(vectors[:, column], views[index], added, layout)
            for column, index in enumerate(batches.tolist())
        ]
        return Rows(layout, shape, np.concatenate(results, axis=1).reshape(-1, 3))

    def _applied(self, vectors: Features, matrix: View, bias: View | None, layout: Layout) -> Features:
        """The [places, outputs] features of a layer of [places, inputs] features."""
        builder = self._builder
        if layout.assignment is None:
            node = builder.join([builder.add(Linear((builder.select(x),), matrix, bias)) for x in vectors])
        else:
            node = self._routing.linear(layout.assignment, self._for_slots(vectors), matrix, bias)
        return builder.features(node).reshape(len(vectors), -1, 3)

    def _for_slots(self, vectors: Features) -> int:
        """The input of an `ExpertLinear`, given [slots, inputs] features."""
        return self._builder.select(vectors[0] if (vectors == vectors[0]).all() else vectors.reshape(-1, 3))

    def _chosen_experts(self, vectors: Features, matrices: Value, layout: Layout) -> Features:
        """The product with matrices that were looked up, as in `weights[chosen] @ x`."""
        batch, outputs, inputs = matrices.shape
        if (layout.axis != 0 and batch > 1) or vectors.shape[1] > 1:
            raise Unsupported("it applies one token's choice of matrix to other rows")
        found = only_source(matrices, np.concatenate([np.arange(outputs) * inputs, np.arange(inputs)]))
        assert found is not None
        table, index = found[0].args
        size = math.prod(table.shape[1:])
        entries, within = np.divmod(found[1], size)
        # A token's matrix may be those of several experts, one after another along its outputs or inputs.
        rows, columns = entries[:outputs] - entries[0], entries[outputs:] - entries[0]
        height, width = int((rows == 0).sum()), int((columns == 0).sum())
        slots = np.unique(np.concatenate([rows, columns]))
        starts, steps = within[:height], within[outputs : outputs + width] - within[0]
        views = tuple(
            self._expert_matrix(table, expert * size + starts, steps) for expert in range(table.shape[0])
        )
        choices = []
        for grid in layout.grids((batch, 1, 1)):
            first = only_source(matrices, grid.rows * outputs * inputs)
            assert first is not None
            choices.append(self._reader.features(index, Grid(grid.tokens, first[1] // size, slots)))
        chosen = self._builder.select(np.concatenate(choices))
        shape = (len(vectors), len(slots), width, 3)
        each = np.broadcast_to(vectors.reshape(len(vectors), -1, width, 3), shape).reshape(-1, width, 3)
        node = self._builder.add(ExpertLinear((self._for_slots(each), chosen), views))
        if width < inputs:
            parts = self._builder.features(node).reshape(len(vectors), len(slots), outputs, 3)
            terms = self._builder.select(parts.swapaxes(1, 2).reshape(-1, 3))
            node = self._builder.add(Reduce((terms,), "sum", len(slots)))
        return self._builder.features(node)

    def _expert_matrix(self, table: Value, starts: Indices, steps: Indices) -> View:
        found = only_source(table, np.concatenate([starts, starts[0] + steps]))
        if found is not None:
            source, places = found
            if view := self._tensors.view(source, places[: len(starts)], places[len(starts) :] - places[0]):
                return view
        elements = evaluate(table).flatten()[starts[:, None] + steps]
        return self._tensors.computed("matrix", elements, table.source.from_parameters)

    def _within_tokens(self, left: Value, right: Value) -> Rows:
        """A product of two of a token's own values, as products of features and their sums."""
        (batch, rows, inner), columns = left.shape, right.shape[2]
        shape = (batch, rows, columns, inner)
        pair = (
            replace(left, shape=shape, strides=(*left.strides[:2], 0, left.strides[2])),
            replace(right, shape=shape, strides=(right.strides[0], 0, right.strides[2], right.strides[1])),
        )
        layout = self._reader.layout(pair, MIXES_TOKENS)
        terms = self._builder.apply("mul", *(self._reader.node(x, layout) for x in pair))
        sums = self._builder.add(Reduce((terms,), "sum", inner))
        return Rows(layout, shape[:3], self._builder.features(sums))


def _size(value: Value) -> int:
    return value.shape[1] * value.shape[2]


def _is_matrix(value: Value) -> bool:
    """Whether it holds weights: fixed ones, or ones that the tokens looked up."""
    if not value.source.from_tokens:
        return True
    found = only_source(value, np.array([0, value.size - 1]))
    return found is not None and found[0].function is primitives.lookup and len(found[0].args[0].shape) > 2


def _same_matrices(matrices: Value) -> bool:
    found = only_source(matrices, np.arange(matrices.shape[0]) * _size(matrices))
    return found is not None and bool((found[1] == found[1][0]).all())


def _transposed(rows: Rows) -> Rows:
    """The rows of a [batch, a, b] product as those of its transpose."""
    (batch, first, second), layout = rows.shape, rows.layout
    if layout.axis == 1:
        return Rows(replace(layout, axis=2), (batch, second, first), rows.features)
    features = rows.features.reshape(-1, first, second, 3).swapaxes(1, 2).reshape(-1, 3)
    return Rows(layout, (batch, second, first), features)
