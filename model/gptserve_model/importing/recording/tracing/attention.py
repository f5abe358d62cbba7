"""Makes the node for a product of weights over tokens with values."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.operations import Attention, Constant, View
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.evaluation import evaluate
from gptserve_model.importing.recording.tracing.key_sets import Memory, with_memory, without_hidden_keys
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.rows import NO_TOKEN, Grid, Layout, Rows
from gptserve_model.importing.recording.tracing.scores import AttentionWeights, Hiding, Pattern, describe
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value

NOT_TOKENS = "its keys or its queries are not the tokens, one for each"


class Attentions:
    """Heads may lie along the product's batch axis, or among its rows. Each gets a KV head of its own."""

    def __init__(self, builder: GraphBuilder, tensors: Tensors, reader: Reader) -> None:
        self.dropout = 0.0
        self._builder = builder
        self._tensors = tensors
        self._reader = reader
        self._patterns: dict[Hashable, Pattern] = {}

    def rows(self, weighting: Value, values: Value) -> Rows:
        """The product of [batch, queries, tokens] weights and [batch, tokens, size] values."""
        (batch, count, length), context = weighting.shape, self._builder.context
        weights = AttentionWeights(weighting, context)
        queries, keys, _ = weights.products.args
        if keys.shape[2] != length:
            raise Unsupported(NOT_TOKENS)
        start = self._first_token(values)
        others = np.setdiff1d(np.arange(length), start + np.arange(context))
        layout, by_place, offsets = self._query_layout(weights)
        # Heads are numbered by batch and then by place, so that those which share keys are neighbours.
        rows = (np.arange(batch)[:, None, None] * count + by_place).reshape(-1, context) * length + start
        first_queries = weights.places(rows[:, 0], weights.products) // length
        signature = weights.signature(), start
        if signature not in self._patterns:
            product_rows = (first_queries[:, None] + offsets) * length + start
            self._patterns[signature] = describe(weights, rows, product_rows, others - start)
        first_keys = first_queries // queries.shape[1] * length
        first_values = np.arange(batch).repeat(len(by_place)) * length
        inputs = [
            self._heads(queries, first_queries, offsets),
            self._heads(keys.transposed(), first_keys + start, np.arange(context)),
            self._heads(values, first_values + start, np.arange(context)),
        ]
        memory = None
        if len(others):
            memory = Memory.read(
                keys.transposed(), first_keys[:, None] + others, values, first_values[:, None] + others
            )
        node = self._node(inputs, self._patterns[signature], weights, memory)
        features = self._builder.features(node).reshape(batch, len(by_place), -1, 3).swapaxes(0, 1)
        return Rows(layout, (batch, count, values.shape[2]), features.reshape(-1, 3))

    def _first_token(self, values: Value) -> int:
        """The row of the first token's value. Rows that are no token's may come before or after theirs."""
        (_, length, size), context = values.shape, self._builder.context
        if length == context:
            return 0
        rows = np.flatnonzero(self._reader.elements(values, np.arange(length) * size).tokens != NO_TOKEN)
        if len(rows) != context or rows[-1] - rows[0] != context - 1:
            raise Unsupported(NOT_TOKENS)
        return int(rows[0])

    def _query_layout(self, weights: AttentionWeights) -> tuple[Layout, Indices, Indices]:
        """The weights' layout, their [place, token] rows, and how far each query is from the first."""
        queries, (_, count, length) = weights.products.args[0], weights.value.shape
        query_rows = weights.places(np.arange(count) * length, weights.products) // length
        size = queries.shape[2]
        ends = self._reader.elements(queries, query_rows[:, None] * size + np.array([0, size - 1]))
        layout = self._reader.arranged(1, ends.tokens.max(1))
        grids = layout.grids((1, count))
        if any(len(grid.rows) != self._builder.context for grid in grids):
            raise Unsupported(NOT_TOKENS)
        by_place = np.stack([grid.rows for grid in grids])
        return layout, by_place, query_rows[by_place[0]] - query_rows[by_place[0, 0]]

    def _heads(self, vectors: Value, firsts: Indices, offsets: Indices) -> int:
        """The node of every head's vectors, given each head's first row and each token's distance from it."""
        size = vectors.shape[2]
        columns = (firsts[:, None] * size + np.arange(size)).ravel()
        grid = Grid(np.arange(len(offsets)), offsets * size, columns)
        return self._builder.select(self._reader.features(vectors, grid))

    def _node(
        self, inputs: list[int], pattern: Pattern, weights: AttentionWeights, memory: Memory | None
    ) -> int:
        learned = [source for source in weights.sources if source.from_parameters and not source.from_tokens]
        rates = [source.args[1] for source in weights.sources if source.function is primitives.dropout]
        self.dropout = max([self.dropout, *rates])
        scale, bias = float(pattern.scales[0]), pattern.distance_bias
        if scale < 0 or bool((pattern.scales != scale).any()):
            scales = self._tensors.computed("vector", pattern.scales, bool(learned))
            inputs[0] = self._builder.apply("mul", inputs[0], self._builder.add(Constant((), scales)))
            scale = 1.0
        node = Attention(
            tuple(inputs),
            heads=len(pattern.scales),
            kv_heads=len(pattern.scales),
            scale=scale,
            soft_cap=pattern.soft_cap,
            window=pattern.window,
            distance_bias=None if bias is None else self._tensors.computed("table", bias, bool(learned)),
            sinks=None if pattern.sinks is None else self._sinks(pattern.sinks, learned),
        )
        if weights.flags and pattern.hiding:
            hidden = self._hidden(weights.flags, pattern.hiding)
            node = without_hidden_keys(self._builder, node, hidden, pattern.hiding)
        if memory is None:
            return self._builder.add(node)
        return with_memory(self._builder, self._tensors, node, memory, pattern.memory_bias, bool(learned))

    def _hidden(self, flags: Source, hiding: Hiding) -> int:
        """A node that is 1 for the tokens that no query sees."""
        everyone = np.arange(flags.size)
        features = self._reader.features(Value.whole(flags), Grid(everyone, everyone, np.zeros(1, np.int64)))
        flag = self._builder.select(features)
        return flag if hiding.flag else self._builder.apply("equal", flag, self._builder.scalar(0))

    def _sinks(self, sinks: Tensor, learned: list[Source]) -> View:
        """The author's own parameter, if one holds these numbers."""
        for source in learned:
            while source.function is primitives.copy:
                source = source.args[0].source
            whole = Value.whole(source)
            if source.size == len(sinks) and torch.allclose(
                evaluate(whole).flatten().double(), sinks, atol=1e-5
            ):
                return self._tensors.vector(whole)
        return self._tensors.computed("vector", sinks, bool(learned))
