"""Turns a simplified graph into instructions. Each value gets a buffer of its own, and `buffers` shares them.

Matmuls and attention keep the graph's order. Every other node waits until one of them needs it, which puts
as many as possible into one row program.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import count

import numpy as np

from gptserve.backends.lowering.cache_shape import cache_shape
from gptserve.backends.lowering.fusion import FusedMatmul, fuse_matmuls
from gptserve.backends.lowering.linears import AnyLinear, biases_of, outputs_of, with_weights
from gptserve.backends.lowering.program import (
    Attend,
    Buffer,
    Heads,
    HiddenState,
    Instruction,
    LoadLag,
    Matmul,
    Program,
    RowOperation,
    RowProgram,
    Rows,
    RowStep,
    Slice,
    StoreLag,
)
from gptserve.backends.lowering.rewriting import stacked, use_counts
from gptserve.backends.lowering.tensors import TensorStore, row_range
from gptserve_model.graph.features import INDEX, LAG, NODE, features_at, features_of, select_of
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Attention,
    Constant,
    Norm,
    Rotary,
    Select,
    Span,
    matrices_of,
    views_of,
)


def order_instructions(graph: Graph, store: TensorStore, interleaved: bool) -> Program:
    return _Orderer(graph, store, interleaved).program()


class _Orderer:
    def __init__(self, graph: Graph, store: TensorStore, interleaved: bool) -> None:
        self._graph, self._store, self._interleaved = graph, store, interleaved
        self._nodes = list(graph.nodes)  # Linear layers are replaced here by their parts of stacked matrices.
        self._uses, self._cache = use_counts(graph), cache_shape(graph)
        # What no other token reads is computed only for the tokens that are sampled.
        shared = [*self._cache.lagged, *(source for node in graph.layers.values() for source in node.inputs)]
        self._per_token = set(ancestors(graph.nodes, shared))
        self._layers = {index: layer for layer, index in enumerate(graph.layers)}

        self._numbers = count()
        self._places: dict[int, Slice] = {}
        self._instructions: list[Instruction] = []
        self._steps: list[RowStep] = []  # These are of the row program that is still open.
        self._step_rows: Rows = "tokens"

    def program(self) -> Program:
        graph = self._graph
        matmuls = {matmul.position: matmul for matmul in fuse_matmuls(graph, self._per_token)}
        for index, node in enumerate(graph.nodes):
            if index in matmuls:
                self._matmul(matmuls[index])
            elif isinstance(node, Attention):
                self._attend(index, node)
        (logits,) = self._in_buffers("samples", [graph.logits])
        if logits != logits.buffer.whole:
            logits = self._copy("samples", logits)
        hidden = self._hidden_state()
        self._close_row_program()

        used = {view.name for node in self._nodes for view in views_of(node)}
        specs = {name: spec for name, spec in self._store.specs.items() if name in used}
        lowered = replace(graph, nodes=tuple(self._nodes), tensors=specs)
        return Program(tuple(self._instructions), logits.buffer, hidden, self._cache, lowered)

    def _hidden_state(self) -> HiddenState:
        index, norm = self._graph.hidden, None
        if isinstance(node := self._nodes[index], Norm) and index not in self._places:
            index, norm = node.inputs[0], replace(node, inputs=())
        (source,) = self._in_buffers(self._rows(index), [index])
        return HiddenState(source, norm)

    def _matmul(self, fused: FusedMatmul) -> None:
        first, rows = self._nodes[fused.linears[0]], self._rows(fused.linears[0])
        norm = None if fused.norm is None else self._nodes[fused.norm]
        assert norm is None or isinstance(norm, Norm)
        inputs = [*(norm or first).inputs, *(() if fused.residual is None else (fused.residual,))]
        source, *others = self._in_buffers(rows, inputs)
        results = fused.linears if fused.result is None else (fused.result,)
        target = self._buffer(rows, sum(self._graph.widths[index] for index in results))
        matrices, biases = self._stack(fused.linears)
        second = others[0] if others else None
        choices, residual = (second, None) if fused.residual is None else (None, second)
        self._close_row_program()
        self._instructions.append(
            Matmul(
                source, target, matrices, biases, norm and replace(norm, inputs=()), fused.activation,
                fused.gated, residual, choices, fused.exact,
            )
        )  # fmt: skip

        # With experts, the results of the stacked layers alternate, once for each choice.
        features = np.arange(target.width).reshape(choices.width if choices else 1, -1)
        ends = np.cumsum([self._graph.widths[index] // len(features) for index in results])
        for index, part in zip(results, np.split(features, ends[:-1], axis=1), strict=True):
            self._place(index, self._select(rows, [target], select_of(features_at(0, part))))

    def _stack(self, indices: tuple[int, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Name a matrix and a bias for each expert, or the one of each that a plain layer has."""
        linears = [node for index in indices if isinstance(node := self._nodes[index], AnyLinear)]
        stack = stacked(linears, self._store)
        matrices, biases = matrices_of(stack), biases_of(stack)
        start = 0
        for index, node in zip(indices, linears, strict=True):
            own = (
                [row_range(view, start, outputs_of(node)) for view in views] for views in (matrices, biases)
            )
            self._nodes[index] = with_weights(node, *own)
            start += outputs_of(node)
        return tuple(view.name for view in matrices), tuple(view.name for view in biases)

    def _attend(self, index: int, node: Attention) -> None:
        head_size = self._graph.widths[node.inputs[0]] // node.heads
        (query_source, query_steps), (key_source, key_steps) = (
            self._steps_on_heads(source, head_size) for source in node.inputs[:2]
        )
        sources = [query_source, key_source, node.inputs[2]]
        queries, keys, values = slices = self._in_buffers("tokens", sources)
        self._close_row_program()

        before = self._instructions[-1]
        projected = (
            isinstance(before, Matmul)
            and all(
                isinstance(self._nodes[source], AnyLinear) and self._uses[source] == 1 for source in sources
            )
            and before.choices is None
            and all(part.buffer == before.target for part in slices)
            and [part.start for part in slices] == [0, queries.width, queries.width + keys.width]
            and sum(part.width for part in slices) == before.target.width
        )
        target = self._buffer("tokens", self._graph.widths[index])
        self._instructions.append(
            Attend(
                replace(node, inputs=()), self._layers[index], _heads(queries, query_steps),
                _heads(keys, key_steps), values, target, index not in self._per_token, projected,
            )
        )  # fmt: skip
        self._place(index, target.whole)

    def _steps_on_heads(self, index: int, head_size: int) -> tuple[int, list[Norm | Rotary]]:
        """The node to start from, and then the norm and the rotation that attention can do itself."""
        steps: list[Norm | Rotary] = []
        while self._uses[index] == 1:
            node = self._nodes[index]
            if isinstance(node, Rotary):
                fits = node.head_size == head_size and node.interleaved == self._interleaved
            elif isinstance(node, Norm):
                shared_gain = node.gain is None or node.gain.size == head_size
                fits = node.size == head_size and shared_gain and not node.centred and node.bias is None
            else:
                break
            if not fits or any(type(step) is type(node) for step in steps):
                break
            steps.insert(0, replace(node, inputs=()))
            index = node.inputs[0]
        return index, steps

    def _in_buffers(self, rows: Rows, indices: list[int]) -> list[Slice]:
        """Compute some nodes, and see that each is in a buffer with these rows."""
        for index in sorted(self._waiting(indices), key=lambda index: (index not in self._per_token, index)):
            self._place(index, self._row_node(index))
        places = [self._places[index] for index in indices]
        return [place if place.buffer.kind == rows else self._copy(rows, place) for place in places]

    def _waiting(self, indices: Iterable[int]) -> set[int]:
        """These nodes and their ancestors, as far as they have not been computed."""
        waiting, stack = set(), [*indices]
        while stack:
            index = stack.pop()
            if index not in waiting and index not in self._places:
                waiting.add(index)
                stack += self._nodes[index].inputs
        return waiting

    def _row_node(self, index: int) -> Slice:
        node, rows, width = self._nodes[index], self._rows(index), self._graph.widths[index]
        if isinstance(node, Constant):
            return Buffer("constant", next(self._numbers), width, node.vector.name).whole
        if isinstance(node, Select):
            return self._select_node(rows, node)
        inputs = [self._places[source] for source in node.inputs]
        operation = replace(node, inputs=())
        assert isinstance(operation, RowOperation)
        return self._step(rows, operation, inputs, width)

    def _select_node(self, rows: Rows, node: Select) -> Slice:
        """Restate a select over buffers, in which the features of several nodes may be neighbours."""
        wanted = features_of(node)
        features, buffers = features_at(0, wanted[:, INDEX]), dict[Buffer, int]()
        for source, lag in dict.fromkeys((node.inputs[span.input], span.lag) for span in node.spans):
            place = self._load_lag(rows, source, lag) if lag else self._places[source]
            start = place.start - (self._cache.lagged[source].start if lag else 0)
            read = (wanted[:, NODE] == source) & (wanted[:, LAG] == lag)
            features[read, NODE] = buffers.setdefault(place.buffer, len(buffers))
            features[read, INDEX] += start
        return self._select(rows, list(buffers), select_of(features))

    def _select(self, rows: Rows, buffers: list[Buffer], select: Select) -> Slice:
        """Neighbouring features are read where they are, and any others are copied together."""
        inputs, span = [buffers[number] for number in select.inputs], select.spans[0]
        if len(select.spans) == 1 and (span.stride == 1 or span.count == 1):
            return Slice(inputs[0], span.start, span.count)
        width = sum(span.count for span in select.spans)
        return self._step(rows, Select((), select.spans), [buffer.whole for buffer in inputs], width)

    def _load_lag(self, rows: Rows, source: int, lag: int) -> Slice:
        kept = self._cache.lagged[source]
        # Another thread may have the earlier token's row, so the instruction that stores it must have ended.
        if any(step.operation == StoreLag(kept.offset) for step in self._steps):
            self._close_row_program()
        return self._step(rows, LoadLag(kept.offset, lag), [], kept.width)

    def _place(self, index: int, place: Slice) -> None:
        self._places[index] = place
        if kept := self._cache.lagged.get(index):
            part = Slice(place.buffer, place.start + kept.start, kept.width)
            self._add_step("tokens", RowStep(StoreLag(kept.offset), (part,), None))

    def _copy(self, rows: Rows, source: Slice) -> Slice:
        return self._step(rows, Select((), (Span(0, 0, source.width),)), [source], source.width)

    def _step(self, rows: Rows, operation: RowOperation, inputs: list[Slice], width: int) -> Slice:
        target = self._buffer(rows, width)
        self._add_step(rows, RowStep(operation, tuple(inputs), target))
        return target.whole

    def _add_step(self, rows: Rows, step: RowStep) -> None:
        if rows != self._step_rows:
            self._close_row_program()
        self._step_rows = rows
        self._steps.append(step)

    def _close_row_program(self) -> None:
        if self._steps:
            self._instructions.append(RowProgram(self._step_rows, tuple(self._steps)))
            self._steps = []

    def _buffer(self, rows: Rows, width: int) -> Buffer:
        return Buffer(rows, next(self._numbers), width)

    def _rows(self, index: int) -> Rows:
        return "tokens" if index in self._per_token else "samples"


def _heads(source: Slice, steps: list[Norm | Rotary]) -> Heads:
    norm = next((step for step in steps if isinstance(step, Norm)), None)
    rotary = next((step for step in steps if isinstance(step, Rotary)), None)
    return Heads(source, norm, rotary, norm_first=steps != [rotary, norm])
