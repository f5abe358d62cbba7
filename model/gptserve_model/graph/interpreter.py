"""Runs a graph in plain torch. It is differentiable, and is the reference for every backend."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, assert_never

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.graph import functions
from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.operations import (
    Attention,
    Constant,
    Dropout,
    DropoutRates,
    Elementwise,
    ExpertLinear,
    Gather,
    IntegerProgram,
    Linear,
    Lookup,
    Norm,
    Positions,
    Reduce,
    Rotary,
    Route,
    Scalar,
    Select,
    Span,
    Tokens,
    View,
    reads_other_tokens,
)


class ChangingDropout(NamedTuple):
    """Rates of dropout, of which those in tensors may change without torch.compile starting again."""

    embedding: float | Tensor
    attention: float
    residual: float | Tensor


AnyDropout = DropoutRates | ChangingDropout


@dataclass
class Interpreter:
    """One forward pass over whole sequences. A subclass adds a cache by replacing `attend` and `lagged`.

    Values have the weights' precision, except that whole numbers have at least float32's. One that is the
    same for every token lacks the leading axes.
    """

    graph: Graph
    weights: Mapping[str, Tensor]
    tokens: Tensor  # [..., tokens]
    positions: Tensor | None = None  # [tokens], and by default from 0
    dropout: AnyDropout = field(default_factory=DropoutRates)

    def __post_init__(self) -> None:
        default = torch.arange(self.tokens.shape[-1], device=self.tokens.device)
        self._positions = default if self.positions is None else self.positions
        self._tokens = self.tokens
        self._values: dict[int, Tensor] = {}
        self._pieces: dict[int, dict[Span, Tensor]] = {}
        self._rotations: dict[tuple[Rotary, torch.dtype, int], functions.Rotation] = {}

    def logits(self) -> Tensor:
        """[..., tokens, vocabulary]."""
        return self.run([self.graph.logits])[0]

    def run(self, outputs: Sequence[int], given: Mapping[int, Tensor] | None = None) -> list[Tensor]:
        """The [..., tokens, features] values of some nodes. Nodes that are `given` are not computed."""
        self._values = dict(given or {})
        self._evaluate(self._needed(outputs), kept=set(outputs))
        return [self._for_each_token(self._values[index]) for index in outputs]

    def logits_at(self, selections: Sequence[Tensor | slice]) -> Iterator[Tensor]:
        """The logits of each selection of tokens in turn. What no token shares is computed only there."""
        nodes, logits = self.graph.nodes, self.graph.logits
        order = self._needed([logits])
        shared = ancestors(nodes, [index for index in order if reads_other_tokens(nodes[index])])
        rest = sorted(set(order) - set(shared))
        crossing = {logits, *(source for index in rest for source in nodes[index].inputs)} & set(shared)
        self._evaluate(shared, kept=crossing)
        values, tokens, positions = self._values, self._tokens, self._positions
        for rows in selections:
            self._tokens, self._positions = tokens[..., rows], positions[rows]
            self._values = {index: x[..., rows, :] if x.ndim > 1 else x for index, x in values.items()}
            self._pieces, self._rotations = {}, {}
            self._evaluate(rest, kept={logits})
            yield self._for_each_token(self._values[logits])

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """The result of attention node `index`, over [..., heads, tokens, size]."""
        return layer.attend(q, k, v)

    def lagged(self, index: int, x: Tensor, lag: int) -> Tensor:
        """`x`, which is the value of node `index`, as it was `lag` tokens earlier."""
        return F.pad(x, (0, 0, min(lag, x.shape[-2]), 0))[..., : x.shape[-2], :]

    def _needed(self, outputs: Sequence[int]) -> list[int]:
        needed, stack = set(), [*outputs]
        while stack:
            index = stack.pop()
            if index not in needed and index not in self._values:
                needed.add(index)
                stack += self._inputs(index)
        return sorted(needed)

    def _evaluate(self, order: Sequence[int], kept: set[int]) -> None:
        """Compute nodes in order, and drop each value after its last use."""
        last_reader = {source: index for index in order for source in self._inputs(index)}
        for index in order:
            self._values[index] = self._compute(index)
            for source in set(self._inputs(index)) - kept:
                if last_reader[source] == index:
                    del self._values[source]
                    self._pieces.pop(source, None)

    def _inputs(self, index: int) -> tuple[int, ...]:
        """The nodes that `_compute` reads. A subclass that fuses several nodes skips those between."""
        return self.graph.nodes[index].inputs

    def _compute(self, index: int) -> Tensor:
        node = self.graph.nodes[index]
        inputs = [self._values[source] for source in node.inputs]
        match node:
            case Tokens():
                return self._tokens[..., None].float()
            case Positions():
                return self._positions[..., None].float()
            case Scalar():
                return torch.tensor([node.value], dtype=self._scalar_dtype(), device=self._tokens.device)
            case Constant():
                return self._vector(node.vector)
            case Lookup():
                return F.embedding(
                    functions.as_index(inputs[0][..., 0], node.table.rows), self._matrix(node.table)
                )
            case IntegerProgram():
                return functions.integer_program(node, inputs).float()
            case Linear():
                return self._linear(inputs[0], node.matrix, node.bias)
            case Select():
                return self._select(node, inputs)
            case Elementwise():
                return functions.elementwise(node.function, inputs)
            case Reduce():
                groups: Tensor = inputs[0].unflatten(-1, (-1, node.size))
                return groups.sum(-1) if node.function == "sum" else groups.amax(-1)
            case Norm():
                gain, bias = (self._vector(view) if view else None for view in (node.gain, node.bias))
                return functions.norm(node, inputs[0], gain, bias)
            case Rotary():
                return self._rotate(node, inputs[0])
            case Attention():
                return self._attention(index, node, inputs)
            case Route():
                return functions.route(inputs[0], node.size, node.count).float()
            case Gather():
                return functions.gather(
                    self._for_each_token(inputs[0]), self._for_each_token(inputs[1]), node.size
                )
            case ExpertLinear():
                return self._experts(node, inputs)
            case Dropout():
                return functions.dropout(inputs[0], getattr(self.dropout, node.place))
        assert_never(node)

    def _scalar_dtype(self) -> torch.dtype:
        # Apple's GPUs have no float64, and autocast would leave it as it is.
        return torch.float32 if self._tokens.device.type == "mps" or self._autocasts() else torch.float64

    def _autocasts(self) -> bool:
        # torch raises if it is asked this about the meta device.
        return not self._tokens.is_meta and torch.is_autocast_enabled(self._tokens.device.type)

    def _linear(self, x: Tensor, matrix: View, bias: View | None) -> Tensor:
        weight = self._matrix(matrix)
        if not self._autocasts():
            x = x.to(weight.dtype)
        return F.linear(x, weight, self._vector(bias).to(weight.dtype) if bias else None)

    def _experts(self, node: ExpertLinear, inputs: list[Tensor]) -> Tensor:
        def linear(expert: int, rows: Tensor) -> Tensor:
            return self._linear(rows, node.matrices[expert], node.biases[expert] if node.biases else None)

        x, chosen = map(self._for_each_token, inputs)
        return functions.expert_linear(x, chosen, node.matrices[0].columns, len(node.matrices), linear)

    def _select(self, node: Select, inputs: list[Tensor]) -> Tensor:
        if len(node.spans) == 1 and (piece := self._split(node.inputs[0]).get(node.spans[0])) is not None:
            return piece
        sources = {}
        for place, lag in dict.fromkeys((span.input, span.lag) for span in node.spans):
            x = self._for_each_token(inputs[place])
            sources[place, lag] = self.lagged(node.inputs[place], x, lag) if lag else x
        parts = []
        for span in node.spans:
            x, last = sources[span.input, span.lag], span.start + (span.count - 1) * span.stride
            parts.append(x[..., span.start : last + 1 : span.stride or 1].expand(*x.shape[:-1], span.count))
        # A scalar is held in float64, and must not widen what it is joined to.
        dtype = _narrowest_first([x for x in inputs if x.shape != (1,)] or inputs)[-1]
        return torch.cat([part.to(dtype) for part in parts], dim=-1)

    def _split(self, source: int) -> dict[Span, Tensor]:
        """A value cut wherever a select begins or ends. One split has a far cheaper gradient than slices."""
        if source not in self._pieces:
            readers = (self.graph.nodes[reader] for reader in self.graph.readers[source])
            spans = [node.spans[0] for node in readers if isinstance(node, Select) and len(node.spans) == 1]
            edges = {
                edge for span in spans if span.stride == 1 for edge in (span.start, span.start + span.count)
            }
            cuts = [Span(0, a, b - a) for a, b in pairwise(sorted({0, *edges, self.graph.widths[source]}))]
            pieces = self._values[source].split([cut.count for cut in cuts], dim=-1)
            self._pieces[source] = dict(zip(cuts, pieces, strict=True))
        return self._pieces[source]

    def _rotate(self, node: Rotary, x: Tensor) -> Tensor:
        key = Rotary((), node.head_size, node.table, node.interleaved), x.dtype, x.shape[-1]
        if key not in self._rotations:
            angles = self._matrix(node.table)[self._positions].to(x.dtype)
            self._rotations[key] = functions.Rotation(node, angles, x.shape[-1])
        return self._rotations[key].apply(x)

    def _attention(self, index: int, node: Attention, inputs: list[Tensor]) -> Tensor:
        dtype = _narrowest_first(inputs)[0]
        q, k, v = (
            self._for_each_token(x).to(dtype).unflatten(-1, (heads, -1)).transpose(-3, -2)
            for x, heads in zip(inputs, (node.heads, node.kv_heads, node.kv_heads), strict=True)
        )
        bias = self._matrix(node.distance_bias) if node.distance_bias else None
        sinks = self._vector(node.sinks) if node.sinks else None
        layer = AttentionLayer(node, bias, sinks, self.dropout.attention)
        return self.attend(index, layer, q, k, v).transpose(-3, -2).flatten(-2)

    def _for_each_token(self, x: Tensor) -> Tensor:
        return x if x.ndim > self._tokens.ndim else x.expand(*self._tokens.shape, x.shape[-1])

    def _vector(self, view: View) -> Tensor:
        return functions.read_view(view, self.weights[view.name]).flatten()

    def _matrix(self, view: View) -> Tensor:
        viewed = functions.read_view(view, self.weights[view.name])
        return viewed if viewed.ndim == 2 else viewed.reshape(view.rows, view.columns)


def _narrowest_first(values: Sequence[Tensor]) -> list[torch.dtype]:
    """The values' precisions. torch.compile can follow `sorted` with a key, but not `min` or `max`."""
    return sorted([x.dtype for x in values], key=lambda dtype: dtype.itemsize)
