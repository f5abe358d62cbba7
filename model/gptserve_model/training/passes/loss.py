"""The loss of a batch. Logits are computed only where there is a loss, and only a few rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gptserve_model.arithmetic import ceil_div
from gptserve_model.graph.graph import Graph, ancestors
from gptserve_model.graph.interpreter import AnyDropout
from gptserve_model.graph.operations import Linear, reads_other_tokens
from gptserve_model.training.data.packing import Packed
from gptserve_model.training.lora.adapter import Adapter
from gptserve_model.training.passes.cross_entropy import LinearCrossEntropy
from gptserve_model.training.passes.gate import find_gates
from gptserve_model.training.passes.interpreter import TrainingInterpreter
from gptserve_model.weights import Weights

# On a CPU this is just under the 32 MB from which glibc maps memory afresh. A GPU needs larger products.
LOGITS_AT_ONCE, GPU_LOGITS_AT_ONCE = 8_000_000, 1 << 27

Batch = Tensor | Packed  # A tensor is [windows, tokens] of text, where each token but the first has a loss.
Values = dict[int, Tensor]


def loss_count(batch: Batch) -> int:
    """The number of tokens that have a loss."""
    return len(batch.targets) if isinstance(batch, Packed) else batch[:, 1:].numel()


def token_count(batch: Batch) -> int:
    """The number of tokens that go through the layers."""
    return len(batch.tokens) if isinstance(batch, Packed) else loss_count(batch)


@dataclass(frozen=True)
class Stages:
    """A graph in stages, each given as the nodes whose values it hands on."""

    layers: list[list[int]]  # Each ends with a node that reads other tokens, and so runs on every row.
    head_inputs: list[int]  # From here on the values may be as wide as the vocabulary.

    @classmethod
    def of(cls, graph: Graph) -> "Stages":
        needed = ancestors(graph.nodes, [graph.logits])
        mixing = [index for index in needed if reads_other_tokens(graph.nodes[index])]
        on_every_row = ancestors(graph.nodes, mixing)

        def handed_on(done: set[int]) -> list[int]:
            read = {source for index in needed if index not in done for source in graph.nodes[index].inputs}
            return sorted((read | {graph.logits}) & done)

        ends = sorted({*(index for index in mixing if index in graph.layers), *mixing[-1:]})
        layers = [handed_on({index for index in on_every_row if index <= end}) for end in ends]
        return cls(layers, handed_on(set(ancestors(graph.nodes, [*mixing, graph.hidden]))))


class Loss:
    """A model's summed loss on a batch, in nats. It reads the tensors afresh at each call."""

    def __init__(self, graph: Graph, tensors: Weights, adapter: Adapter | None = None) -> None:
        self._graph, self._tensors, self._adapter = graph, tensors, adapter
        self._stages = Stages.of(graph)
        # A product is fused only if no stage ends between its nodes.
        handed_on = {index for stage in (*self._stages.layers, self._stages.head_inputs) for index in stage}
        self._gates = {
            product: sources
            for product, sources in find_gates(graph).items()
            if not handed_on & _between(graph, product, sources)
        }
        _ = graph.readers  # torch.compile cannot follow the first use of a cached property.

    def __call__(self, batch: Batch, dropout: AnyDropout, recompute: bool = False) -> Tensor:
        """With `recompute`, which is gradient checkpointing, each layer runs again in the backward pass."""
        if isinstance(batch, Packed):
            packed, tokens, positions, targets = batch, batch.tokens, batch.positions, batch.targets
        else:
            packed, tokens, targets = None, batch[:, :-1], batch[:, 1:].flatten()
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        run = TrainingInterpreter(
            self._graph, self._tensors, tokens, positions, dropout, self._adapter, packed, self._gates
        )
        values: Values = {}
        for outputs in self._stages.layers if recompute else self._stages.layers[-1:]:
            values = _recomputed(run, outputs, values) if recompute else _values(run, outputs, values)

        # The last layer's MLP and the head read no other token, so they run only where there is a loss.
        def with_loss(x: Tensor) -> Tensor:
            if packed:
                return x.index_select(0, packed.predicting)
            return x.expand(*tokens.shape, x.shape[-1]).flatten(0, 1)

        values = {index: with_loss(x) if x.ndim > 1 else x for index, x in values.items()}
        run = replace(
            run,
            tokens=with_loss(tokens[..., None])[:, 0],
            positions=with_loss(positions[:, None])[:, 0],
            packed=None,
        )
        return self._head_loss(run, _values(run, self._stages.head_inputs, values), targets)

    def _head_loss(self, run: TrainingInterpreter, values: Values, targets: Tensor) -> Tensor:
        graph, head = self._graph, self._graph.nodes[self._graph.logits]
        most = max(1, (GPU_LOGITS_AT_ONCE if targets.is_cuda else LOGITS_AT_ONCE) // graph.vocab_size)
        rows = ceil_div(len(targets), ceil_div(len(targets), most))
        is_adapted = isinstance(head, Linear) and self._adapter and head.matrix in self._adapter.pairs
        if isinstance(head, Linear) and head.inputs[0] in values and not is_adapted:
            (x,) = run.run(head.inputs, values)
            operands = run.linear_operands(x, head.matrix, head.bias)
            wanted = torch.is_grad_enabled()
            loss: Tensor = LinearCrossEntropy.apply(*operands, targets, rows, wanted)  # type: ignore[no-untyped-call]
            return loss

        def loss_from(start: int) -> Tensor:
            part = slice(start, start + rows)
            assert run.positions is not None
            few = replace(run, tokens=run.tokens[part], positions=run.positions[part])
            (logits,) = few.run([graph.logits], {i: x[part] if x.ndim > 1 else x for i, x in values.items()})
            return F.cross_entropy(logits.float(), targets[part], reduction="sum")

        # Any other head, such as one with a soft cap, computes its logits again in the backward pass.
        starts = range(0, len(targets), rows)
        if len(starts) == 1 or not torch.is_grad_enabled():
            return torch.stack([loss_from(start) for start in starts]).sum()
        return torch.stack([checkpoint(loss_from, start, use_reentrant=False) for start in starts]).sum()


def _between(graph: Graph, node: int, sources: tuple[int, ...]) -> set[int]:
    inputs = set(graph.nodes[node].inputs) - set(sources)
    return inputs.union(*(_between(graph, index, sources) for index in inputs))


def _values(run: TrainingInterpreter, outputs: Sequence[int], given: Mapping[int, Tensor]) -> Values:
    return dict(zip(outputs, run.values(outputs, given), strict=True))


def _recomputed(run: TrainingInterpreter, outputs: Sequence[int], given: Values) -> Values:
    def stage(*inputs: Tensor) -> Values:
        # A new interpreter has cached nothing, so the second run does just what the first did.
        return _values(replace(run), outputs, dict(zip(given, inputs, strict=True)))

    values: Values = checkpoint(stage, *given.values(), use_reentrant=False)
    return values
