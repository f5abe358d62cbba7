"""Makes the nodes for each call on the tape that the logits depend on."""

from collections.abc import Callable

import numpy as np

from gptserve_model.errors import RecordingError
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.check import GraphError
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Dropout,
    DropoutRates,
    Linear,
    Lookup,
    Norm,
    Reduce,
    Tokens,
)
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.attention import Attentions
from gptserve_model.importing.recording.tracing.constants import Constants
from gptserve_model.importing.recording.tracing.counting import running_count
from gptserve_model.importing.recording.tracing.mixtures import Mixtures
from gptserve_model.importing.recording.tracing.pointwise import Pointwise
from gptserve_model.importing.recording.tracing.products import Products
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.routing import Routing
from gptserve_model.importing.recording.tracing.rows import Grid, Layout, Rows
from gptserve_model.importing.recording.tracing.tensors import Tensors
from gptserve_model.importing.recording.tracing.values import (
    Source,
    Unsupported,
    Value,
    reachable,
)

ROUTERS = (primitives.rank, primitives.choices)
# These are translated only if they are read: a lookup may be of matrices, and sums of rows come in chains.
ON_DEMAND = (*primitives.MOVES, primitives.lookup, primitives.add_rows)


class Translator:
    """Builds one graph. A call that cannot be translated is an error only for those that read its result."""

    def __init__(self, ids: Source, names: set[str]) -> None:
        context = ids.size
        self._builder = builder = GraphBuilder(context)
        self.tensors = Tensors(builder, names)
        self._routing = Routing(builder, self.tensors)
        constants = Constants(builder, self.tensors, lambda *place: self._pointwise.of_parameters(*place))
        self._reader = Reader(builder, constants, self._routing, self._rows_of)
        self._pointwise: Pointwise = Pointwise(builder, self._reader)
        self._attentions = Attentions(builder, self.tensors, self._reader)
        products = Products(builder, self.tensors, self._reader, self._routing, self._attentions)
        mixtures = Mixtures(builder, self._reader, self._routing)
        self._makers: dict[object, Callable[[Source], Rows]] = {
            primitives.product: products.rows,
            primitives.rank: mixtures.rank,
            primitives.choices: mixtures.choices,
            primitives.choose: mixtures.choose,
            primitives.add_rows: mixtures.add_rows,
            primitives.lookup: self._lookup,
            primitives.total: self._reduction,
            primitives.largest: self._reduction,
            primitives.normalise: self._norm,
            primitives.dropout: self._dropout,
        }
        self._rates: dict[str, float] = {}
        layout = Layout(1, np.arange(context), np.zeros(context, np.int64))
        tokens = Rows(layout, ids.shape, builder.features(builder.add(Tokens(()))))
        self._rows: dict[Source, Rows | RecordingError] = {ids: tokens}

    def graph(self, logits: Value, calls: list[Source]) -> Graph:
        """The graph of [tokens, vocabulary] logits."""
        # A router's choices may reach the logits only through Python, as the rows that a loop picked.
        roots = [logits.source, *(source for source in calls if source.function in ROUTERS)]
        # Going in order keeps the recursion shallow, however many layers there are.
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
        rates = DropoutRates(attention=self._attentions.dropout, **self._rates)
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
        if source.size == 0:
            raise Unsupported("its result is empty")
        if source.function in self._makers:
            return self._makers[source.function](source)
        if source.pointwise:
            return self._pointwise.rows(source)
        for operand in source.operands:  # An earlier fault is the one to name.
            self._reader.elements(operand, np.zeros(min(operand.size, 1), np.int64))
        if source.function is primitives.unknown:
            raise Unsupported(source.args[0])
        if source.operation == "cumsum":
            return running_count(self._builder, self._reader, source)
        raise Unsupported("a graph has no such operation")

    def _lookup(self, source: Source) -> Rows:
        table, index = source.args
        builder, layout = self._builder, self._reader.layout([index])
        view = self.tensors.matrix(table)
        rows = [builder.select(feature[None]) for feature in self._reader.read(index, layout)]
        node = builder.join([builder.add(Lookup((row,), view)) for row in rows])
        return Rows(layout, source.shape, builder.features(node))

    def _reduction(self, source: Source) -> Rows:
        (operand,) = source.args
        layout = self._reader.layout([operand], "it reduces over tokens, and not as attention does")
        node, size = self._reader.node(operand, layout), operand.shape[-1]
        if size > 1:
            node = self._builder.add(
                Reduce((node,), "sum" if source.function is primitives.total else "max", size)
            )
        return Rows(layout, source.shape, self._builder.features(node))

    def _norm(self, source: Source) -> Rows:
        operand, *vectors, centred, eps = source.args
        layout = self._reader.layout([operand], "it normalises over tokens")
        gain, bias = (None if vector is None else self.tensors.vector(vector) for vector in vectors)
        norm = Norm((self._reader.node(operand, layout),), operand.shape[-1], centred, eps, gain, bias)
        return Rows(layout, source.shape, self._builder.features(self._builder.add(norm)))

    def _dropout(self, source: Source) -> Rows:
        operand, rate = source.args
        layout = self._reader.layout([operand])
        node = self._reader.node(operand, layout)
        if layout.assignment is None:  # In an expert, a node of its own would keep it apart from the others.
            projected = any(isinstance(earlier, Linear) for earlier in self._builder.nodes)
            dropout = Dropout((node,), "residual" if projected else "embedding")
            self._rates[dropout.place] = max(self._rates.get(dropout.place, 0.0), rate if rate < 1 else 0.0)
            node = self._builder.add(dropout)
        return Rows(layout, source.shape, self._builder.features(node))
