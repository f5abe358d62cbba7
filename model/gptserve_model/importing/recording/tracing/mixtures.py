"""Makes the nodes that choose experts, gather their weights and sum their results."""

import numpy as np

from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.features import NODE
from gptserve_model.graph.operations import Gather, Route, Scalar
from gptserve_model.importing.recording.tracing import primitives
from gptserve_model.importing.recording.tracing.evaluation import evaluate
from gptserve_model.importing.recording.tracing.reader import Reader
from gptserve_model.importing.recording.tracing.routing import Router, Routing
from gptserve_model.importing.recording.tracing.rows import Grid, Layout, Rows, repeats_in
from gptserve_model.importing.recording.tracing.values import Indices, Source, Unsupported, Value

AMONG_TOKENS = "tokens choose among tokens"


class Mixtures:
    """Each method takes the source of one primitive."""

    def __init__(self, builder: GraphBuilder, reader: Reader, routing: Routing) -> None:
        self._builder = builder
        self._reader = reader
        self._routing = routing
        self._everyone = np.arange(builder.context)
        self._in_order = Layout(0, self._everyone, np.zeros_like(self._everyone))

    def rank(self, source: Source) -> Rows:
        scores, count = source.args
        layout = self._reader.layout([scores], AMONG_TOKENS)
        node = self._builder.add(Route((self._reader.node(scores, layout),), scores.shape[-1], count))
        if source.size == self._builder.context * count and self._builder.widths[node] == count:
            (grid,) = layout.grids(source.shape)
            self._routing.add(Router(node, scores.shape[-1], _seen(Value.whole(source), grid)))
        return Rows(layout, source.shape, self._builder.features(node))

    def choices(self, source: Source) -> Rows:
        """Choices that are computed, say from several rankings or from a hash, are a router of their own."""
        (chosen,) = source.args
        slots, left = divmod(chosen.size, self._builder.context)
        if left:
            raise Unsupported("it does not give each token the same number of choices")
        grid = Grid(self._everyone, self._everyone * slots, np.arange(slots))
        features, seen = self._reader.features(chosen, grid), _seen(chosen, grid)
        sources = {self._builder.nodes[node] for node in features[:, NODE].tolist()}
        ranked = len(sources) == 1 and isinstance(sources.pop(), Route)
        experts = np.unique(seen)
        if not ranked and np.array_equal(experts, np.arange(len(experts))):
            self._routing.add(Router(self._builder.select(features), len(experts), seen))
        return Rows(self._in_order, (len(self._everyone), slots), features)

    def choose(self, source: Source) -> Rows:
        candidates, index = source.args
        size = candidates.shape[-1]
        if self._reader.token_axis([candidates]) == len(index.shape):
            raise Unsupported(AMONG_TOKENS)
        beside = Value(index.source, candidates.shape, (*index.strides, 0), index.offset)
        layout = self._reader.layout([candidates, beside], AMONG_TOKENS)
        groups = self._reader.read(candidates, layout).reshape(-1, size * 3)
        shared = self._builder.select(groups[:: repeats_in(groups)].reshape(-1, 3))
        node = self._builder.add(Gather((shared, self._reader.node(index, layout)), size))
        return Rows(layout, source.shape, self._builder.features(node))

    def add_rows(self, source: Source) -> Rows:
        """The whole sum that a loop over experts makes. Experts that share nodes make one term together."""
        base, additions = Value.whole(source), []
        while base.source.function is primitives.add_rows and base.is_whole and base.shape == source.shape:
            base, *addition = base.source.args
            additions.append(addition)
        terms: list[tuple[int, Indices]] = []  # Each is a node, and a 1 for each token that adds it.
        for rows, new in reversed(additions):
            for node, tokens in self._added(rows, new, source.shape[0]):
                adding = next((x for other, x in terms if other == node and not x[tokens].any()), None)
                if adding is None:
                    adding = np.zeros_like(self._everyone)
                    terms.append((node, adding))
                adding[tokens] = 1
        start = self._reader.read(base, self._in_order)
        zero = (start == start[0]).all() and self._builder.nodes[start[0, NODE]] == Scalar((), 0.0)
        nodes = [] if zero else [self._builder.select(start)]
        terms.sort(key=lambda term: term[0])
        result, *others = nodes + [self._only_for(node, np.flatnonzero(adding)) for node, adding in terms]
        for node in others:
            result = self._builder.apply("add", result, node)
        return Rows(self._in_order, source.shape, self._builder.features(result))

    def _added(self, rows: Value, new: Value, count: int) -> list[tuple[int, Indices]]:
        """For each place of some rows, its node and the tokens that have it."""
        layout = self._reader.layout([new]) if new.source.from_tokens else None
        if (
            layout is None
            or count != len(self._everyone)
            or not np.array_equal(evaluate(rows), layout.tokens)
        ):
            raise Unsupported("it adds rows to those of other tokens")
        places = self._reader.read(new, layout).reshape(layout.place_count, -1, 3)
        grids = layout.grids(new.shape)
        return [(self._builder.select(place), grid.tokens) for place, grid in zip(places, grids, strict=True)]

    def _only_for(self, node: int, tokens: Indices) -> int:
        if len(tokens) == len(self._everyone):
            return node
        routing, everyone = self._routing, self._everyone
        condition = routing.by_choice(tokens, everyone) or routing.by_position(tokens, everyone)
        if condition is None:
            raise Unsupported("the rows that it adds are not all of those that chose an expert")
        return self._builder.apply("where", condition, node, self._builder.scalar(0))


def _seen(chosen: Value, grid: Grid) -> Indices:
    """The [tokens, slots] choices that the author's code saw."""
    elements: Indices = evaluate(chosen).flatten().long().numpy()
    return elements.take(grid.rows[:, None] + grid.columns)
