"""Makes the nodes for each call on the tape that the logits depend on."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch

from gptserve_model.errors import RecordingError
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import GraphError
from gptserve_model.graph.features import Features
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Dropout,
    DropoutRates,
    Gather,
    Linear,
    Lookup,
    Norm,
    Reduce,
    Route,
    Scalar,
    Tokens,
)
from gptserve_model.importing.recording.tracing import integers, primitives
from gptserve_model.importing.recording.tracing.constants import Constants
from gptserve_model.importing.recording.tracing.evaluation import evaluate, sample
from gptserve_model.importing.recording.tracing.formulas import FORMULAS, Term
from gptserve_model.importing.recording.tracing.products import Products
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.routing import Router, Routing
from gptserve_model.importing.recording.tracing.rows import Grid, Layout, Rows
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import (
    Indices,
    Source,
    Unsupported,
    Value,
    mapped,
    reachable,
    row_major,
)

AMONG_TOKENS = "tokens choose among tokens"
# These are translated only if they are read: a lookup may be of matrices, and sums of rows come in chains.
ON_DEMAND = (*primitives.MOVES, primitives.lookup, primitives.add_rows)


class Translator:
    """Builds one graph. A call that cannot be translated is an error only for those that read its result."""

    def __init__(self, ids: Source, names: set[str]) -> None:
        context = ids.size
        self._builder = builder = GraphBuilder(context)
        self.tensors = Tensors(builder, names)
        self._routing = Routing(builder, self.tensors)
        constants = Constants(builder, self.tensors, self._function_of_parameters)
        self._reader = Reader(builder, constants, self._routing, self._rows_of)
        self._products = Products(builder, self.tensors, self._reader, self._routing)
        self._integers = integers.Integers(builder)
        self._rates: dict[str, float] = {}
        layout = Layout(1, np.arange(context), np.zeros(context, np.int64))
        tokens = Rows(layout, ids.shape, builder.features(builder.add(Tokens(()))))
        self._rows: dict[Source, Rows | RecordingError] = {ids: tokens}

    def graph(self, logits: Value, calls: list[Source]) -> Graph:
        """The graph of [tokens, vocabulary] logits."""
        # Going in order keeps the recursion shallow, however many layers there are.
        # A router's choices may reach the logits only through Python, as the rows that a loop picked.
        roots = [logits.source, *(source for source in calls if source.function is primitives.rank)]
        for source in reachable(roots, lambda source: source.from_tokens):
            if source.from_tokens and source.function not in ON_DEMAND:
                self._translate(source)
        context, vocabulary = logits.shape
        grid = Grid(np.arange(context), np.arange(context) * vocabulary, np.arange(vocabulary))
        try:
            output = self._builder.select(self._reader.features(logits, grid))
        except Unsupported as reason:
            raise logits.source.site.refusal(reason) from None
        self._routing.fill_in_experts()
        rates = DropoutRates(attention=self._products.attention_dropout, **self._rates)
        return self._builder.finish(output, self._hidden(output), rates)

    def _hidden(self, logits: int) -> int:
        """The input of the last projection, preferring one that is as wide as the vocabulary."""
        nodes, widths = self._builder.nodes, self._builder.widths
        linears = [index for index in ancestors(nodes, [logits]) if isinstance(nodes[index], Linear)]
        heads = [index for index in linears if widths[index] >= widths[logits]] or linears
        return nodes[heads[-1]].inputs[0] if heads else logits

    def _rows_of(self, source: Source) -> Rows:
        rows = self._translate(source)
        if isinstance(rows, RecordingError):
            raise rows.with_traceback(None)
        return rows

    def _translate(self, source: Source) -> Rows | RecordingError:
        if source not in self._rows:
            try:
                self._rows[source] = self._made(source)
            except (Unsupported, GraphError) as reason:
                self._rows[source] = source.site.refusal(reason)
            except RecordingError as error:
                self._rows[source] = error
        return self._rows[source]

    def _made(self, source: Source) -> Rows:
        makers: dict[object, Callable[[Source], Rows]] = {
            primitives.product: self._products.rows,
            primitives.lookup: self._lookup,
            primitives.choose: self._choice,
            primitives.rank: self._ranking,
            primitives.total: self._reduction,
            primitives.largest: self._reduction,
            primitives.normalise: self._norm,
            primitives.dropout: self._dropout,
            primitives.add_rows: self._sum_of_rows,
        }
        if source.size == 0:
            raise Unsupported("its result is empty")
        if source.function in makers:
            return makers[source.function](source)
        if source.pointwise:
            return self._pointwise(source)
        for operand in source.operands:  # An earlier fault is the one to name.
            self._reader.elements(operand, np.zeros(min(operand.size, 1), np.int64))
        if source.function is primitives.unknown:
            raise Unsupported(source.args[0])
        if source.operation == "cumsum":
            raise Unsupported("it is a cumulative sum, which over tokens is a recurrence")
        raise Unsupported("a graph has no such operation")

    def _node_rows(self, source: Source, layout: Layout, node: int) -> Rows:
        return Rows(layout, source.shape, self._builder.features(node))

    def _input(self, value: Value, along_last: str | None) -> tuple[Layout, int]:
        layout = self._reader.layout([value], along_last)
        return layout, self._builder.select(self._reader.read(value, layout))

    def _pointwise(self, source: Source) -> Rows:
        operands = {operand: operand.broadcast(source.shape) for operand in source.operands}
        layout = self._reader.layout(list(operands.values()))
        read = {operand: self._reader.read(spread, layout) for operand, spread in operands.items()}
        whole_numbers = not source.dtype.is_floating_point and source.dtype != torch.bool
        if whole_numbers and source.operation in integers.OPERATIONS:
            return Rows(layout, source.shape, self._integer_function(source, layout, read))
        if source.operation not in FORMULAS:
            raise Unsupported("a graph has no such function")
        return Rows(layout, source.shape, self._formula(source, read))

    def _function_of_parameters(self, source: Source, grid: Grid) -> Features | None:
        if source.operation not in FORMULAS or not source.dtype.is_floating_point:
            return None
        return self._formula(
            source, {x: self._reader.features(x.broadcast(source.shape), grid) for x in source.operands}
        )

    def _formula(self, source: Source, read: dict[Value, Features]) -> Features:
        """A pointwise function of features. An operand that repeats features is read without repeats."""
        width = len(next(iter(read.values())))
        repeats = {operand: _repeats(features) for operand, features in read.items()}
        if any(larger % smaller for smaller, larger in pairwise(sorted(repeats.values()))):
            repeats = dict.fromkeys(repeats, math.gcd(*repeats.values()))

        def term(operand: Value) -> Term:
            return Term(self._builder, self._builder.select(read[operand][:: repeats[operand]]))

        args, kwargs = mapped(Value, term, (source.args, source.kwargs))
        result = FORMULAS[source.operation](*args, **kwargs)
        if source.dtype == torch.bool and source.operation == "add":
            result = FORMULAS["clamp_max"](result, 1)
        features = self._builder.features(result.node)
        return features.repeat(width // len(features), axis=0)

    def _integer_function(self, source: Source, layout: Layout, read: dict[Value, Features]) -> Features:
        width = len(next(iter(read.values())))
        columns = [
            self._whole_numbers(source, layout, x, read[x]) if isinstance(x, Value) else [int(x)] * width
            for x in source.args
        ]
        steps = [
            integers.step(source.operation, list(args), source.kwargs, source.dtype)
            for args in zip(*columns, strict=True)
        ]
        if source.operation in integers.SIGNED:
            features = self._formula(source, read)
        else:
            features = np.concatenate(
                [self._builder.features(self._integers.program(step)) for step in steps]
            )
        for (node, index, _), step in zip(features.tolist(), steps, strict=True):
            self._integers.expressions[node, index] = step
        return features

    def _whole_numbers(
        self, source: Source, layout: Layout, operand: Value, features: Features
    ) -> list[integers.Expression]:
        if not operand.source.from_tokens:
            spread, grids = operand.broadcast(source.shape), layout.grids(source.shape)
            tables = [
                sample(spread, (grid.rows[:, None] + grid.columns).ravel()).view(len(grid.rows), -1)
                for grid in grids
            ]
            if all(bool((table == table[0]).all()) for table in tables):
                return [int(number) for table in tables for number in table[0].tolist()]
        return [self._integers.expression(*feature) for feature in features.tolist()]

    def _lookup(self, source: Source) -> Rows:
        table, index = source.args
        layout = self._reader.layout([index])
        view = self.tensors.matrix(_as_matrix(table))
        rows = (self._builder.select(feature[None]) for feature in self._reader.read(index, layout))
        return self._node_rows(
            source, layout, self._builder.join([self._builder.add(Lookup((row,), view)) for row in rows])
        )

    def _choice(self, source: Source) -> Rows:
        candidates, index = source.args
        size = candidates.shape[-1]
        beside = Value(index.source, candidates.shape, (*index.strides, 0), index.offset)
        if self._reader.token_axis([candidates]) == len(index.shape):
            raise Unsupported(AMONG_TOKENS)
        layout = self._reader.layout([candidates, beside], AMONG_TOKENS)
        groups = self._reader.read(candidates, layout).reshape(-1, size * 3)
        shared = self._builder.select(groups[:: _repeats(groups)].reshape(-1, 3))
        chosen = self._builder.select(self._reader.read(index, layout))
        return self._node_rows(source, layout, self._builder.add(Gather((shared, chosen), size)))

    def _ranking(self, source: Source) -> Rows:
        scores, count = source.args
        layout, x = self._input(scores, AMONG_TOKENS)
        node = self._builder.add(Route((x,), scores.shape[-1], count))
        if source.size == self._builder.context * count and self._builder.widths[node] == count:
            self._routing.routers.append(
                Router(node, scores.shape[-1], source, layout.grids(source.shape)[0])
            )
        return self._node_rows(source, layout, node)

    def _reduction(self, source: Source) -> Rows:
        (operand,) = source.args
        layout, x = self._input(operand, "it reduces over tokens, and not as attention does")
        reduce = Reduce((x,), "sum" if source.function is primitives.total else "max", operand.shape[-1])
        return self._node_rows(source, layout, x if reduce.size == 1 else self._builder.add(reduce))

    def _norm(self, source: Source) -> Rows:
        operand, gain, bias, centred, eps = source.args
        layout, x = self._input(operand, "it normalises over tokens")
        views = [None if vector is None else self.tensors.vector(vector) for vector in (gain, bias)]
        return self._node_rows(
            source, layout, self._builder.add(Norm((x,), operand.shape[-1], centred, eps, *views))
        )

    def _dropout(self, source: Source) -> Rows:
        operand, rate = source.args
        layout, x = self._input(operand, None)
        if layout.assignment is not None:  # A node of its own would keep this expert apart from the others.
            return self._node_rows(source, layout, x)
        projected = any(isinstance(node, Linear) for node in self._builder.nodes)
        node = Dropout((x,), "residual" if projected else "embedding")
        self._rates[node.place] = max(self._rates.get(node.place, 0.0), rate if rate < 1 else 0.0)
        return self._node_rows(source, layout, self._builder.add(node))

    def _sum_of_rows(self, source: Source) -> Rows:
        """The sum that a loop over experts makes, adding each expert's rows to those of their tokens."""
        base, additions = Value.whole(source), []
        while base.source.function is primitives.add_rows and base.is_whole and base.shape == source.shape:
            base, *addition = base.source.args
            additions.append(addition)
        everyone = np.arange(self._builder.context)
        terms: list[tuple[int, Indices]] = []  # Each is a node, and how often each token adds it.
        for rows, new in reversed(additions):
            layout = self._reader.layout([new]) if new.source.from_tokens else None
            if (
                layout is None
                or source.shape[0] != len(everyone)
                or not np.array_equal(evaluate(rows), layout.tokens)
            ):
                raise Unsupported("it adds rows to those of other tokens")
            places = self._reader.read(new, layout).reshape(layout.place_count, -1, 3)
            for features, grid in zip(places, layout.grids(new.shape), strict=True):
                node = self._builder.select(features)
                counts = next((x for other, x in terms if other == node and not x[grid.tokens].any()), None)
                if counts is None:
                    terms.append((node, counts := np.zeros_like(everyone)))
                counts[grid.tokens] = 1
        layout = Layout(0, everyone, np.zeros_like(everyone))
        start = self._reader.read(base, layout)
        zero = (start == start[0]).all() and self._builder.nodes[start[0, 0]] == Scalar((), 0.0)
        nodes = [] if zero else [self._builder.select(start)]
        nodes += [
            self._only_for(node, np.flatnonzero(counts), everyone)
            for node, counts in sorted(terms, key=lambda term: term[0])
        ]
        result = nodes[0]
        for node in nodes[1:]:
            result = self._builder.apply("add", result, node)
        return self._node_rows(source, layout, result)

    def _only_for(self, node: int, tokens: Indices, everyone: Indices) -> int:
        if len(tokens) == len(everyone):
            return node
        condition = self._routing.by_choice(tokens, everyone) or self._routing.by_position(tokens, everyone)
        if condition is None:
            raise Unsupported("the rows that it adds are not all of those that chose an expert")
        return self._builder.apply("where", condition, node, self._builder.scalar(0))


def _repeats(features: Features) -> int:
    """The largest number of times that each entry is repeated in a row."""
    changes = np.flatnonzero((features[1:] != features[:-1]).any(1)) + 1
    return int(np.gcd.reduce(changes, initial=len(features)))


def _as_matrix(table: Value) -> Value:
    shape = (table.shape[0], math.prod(table.shape[1:]))
    if len(table.shape) == 2:
        return table
    source = table.source
    copied = Source(source.number, table.shape, source.dtype, source.site, primitives.copy, (table,))
    copied.from_parameters, copied.computable = source.from_parameters, source.computable
    return Value(copied, shape, row_major(shape))
