"""The interpreter as training runs it: with LoRA, frozen weights in any dtype, and packed examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gptserve_model.graph.attention import PLAIN_ATTENTION_TOKENS, AttentionLayer, fuses_well
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.graph.operations import Linear, Lookup, Norm, View
from gptserve_model.training.data.packing import Packed
from gptserve_model.training.lora.adapter import Adapter
from gptserve_model.training.passes.gate import SwiGlu
from gptserve_model.training.passes.norm import rms_norm
from gptserve_model.training.passes.products import Formula, FrozenLinear


@dataclass
class TrainingInterpreter(Interpreter):
    """Values are float32, or under autocast what that makes them, whatever the weights are stored in."""

    adapter: Adapter | None = None
    packed: Packed | None = None  # The tokens and positions are then its own.
    gates: Mapping[int, tuple[int, ...]] = field(default_factory=dict)  # These are from `find_gates`.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}
        self._formulas: dict[int, Formula] = {}
        self._gates = {} if torch.compiler.is_compiling() else self.gates

    def values(self, outputs: Sequence[int], given: Mapping[int, Tensor]) -> list[Tensor]:
        """As `run`, but a value that is the same for every token stays one vector."""
        self._values = dict(given)
        self._evaluate(self._needed(outputs), kept=set(outputs))
        return [self._values[index] for index in outputs]

    def linear_operands(
        self, x: Tensor, matrix: View, bias: View | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """A linear layer's input as [rows, inputs] in the dtype of the product, its matrix and its bias."""
        rows = x.reshape(-1, x.shape[-1]).to(self._product_dtype())
        return rows, self._matrix(matrix), self._vector(bias) if bias else None

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        packed = self.packed
        if packed is None:
            return super().attend(index, layer, q, k, v)
        if layer.is_plain and not q.is_cpu:  # No fused kernel of a GPU takes a mask with shared KV heads.
            k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
        # With tokens as the first axis, the gathers and the join move whole rows.
        queries = q.transpose(0, 1).split(packed.query_counts)
        keys, values = (
            x.transpose(0, 1).index_select(0, packed.keys).split(packed.key_counts) for x in (k, v)
        )
        blocks = [[x.transpose(0, 1) for x in block] for block in zip(queries, keys, values, strict=True)]
        attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] = layer.attend_at
        places = packed.distances()
        if layer.is_plain:
            attend = layer.attend_fused if fuses_well(q) else partial(_attend_unfused, layer)
            places = iter(self._masks_of(layer, packed, q.dtype))
        parts = [attend(q, k, v, place) for (q, k, v), place in zip(blocks, places, strict=True)]
        return torch.cat([part.transpose(0, 1) for part in parts]).transpose(0, 1)

    def lagged(self, index: int, x: Tensor, lag: int) -> Tensor:
        if self.packed is None:
            return super().lagged(index, x, lag)
        rows = self.packed.parents
        for _ in range(lag - 1):
            rows = self.packed.parents[rows]
        return torch.where((self.packed.positions >= lag)[:, None], x.index_select(0, rows.clamp(min=0)), 0)

    def _product_dtype(self) -> torch.dtype:
        return torch.get_autocast_dtype(self.tokens.device.type) if self._autocasts() else torch.float32

    def _masks_of(self, layer: AttentionLayer, packed: Packed, dtype: torch.dtype) -> list[Tensor]:
        key = layer.node.window, dtype
        if key not in self._masks:
            self._masks[key] = [
                torch.where(layer.hides(distances), -torch.inf, 0.0).to(dtype)
                for distances in packed.distances()
            ]
        return self._masks[key]

    def _inputs(self, index: int) -> tuple[int, ...]:
        return self._gates.get(index) or super()._inputs(index)

    def _compute(self, index: int) -> Tensor:
        node = self.graph.nodes[index]
        if isinstance(node, Linear):
            (source,) = node.inputs
            return self._linear(self._values[source], node.matrix, node.bias, self._formulas.get(source))
        if formula := self._formula(index):
            value = formula.function(*formula.operands)
            if not self._autocasts():  # In 16 bits a value is small enough to keep.
                if self.adapter and torch.is_grad_enabled():
                    self._formulas[index] = formula
                return value
            # Several layers that read a value would each round it, and keep a copy of their own.
            readers = (self.graph.nodes[reader] for reader in self.graph.readers[index])
            return value.to(self._product_dtype()) if all(isinstance(x, Linear) for x in readers) else value
        value = super()._compute(index)
        return value.float() if isinstance(node, Lookup) else value

    def _formula(self, index: int) -> Formula | None:
        """The function of our own that computes a node, if there is one."""
        if index in self._gates:
            return Formula(SwiGlu.apply, tuple(self._values[source] for source in self._gates[index]))
        node = self.graph.nodes[index]
        if not isinstance(node, Norm) or node.centred or node.bias or torch.compiler.is_compiling():
            return None
        x = self._values[node.inputs[0]]
        if not (x.is_cpu and x.dtype == torch.float32) or (node.gain and node.gain.size != node.size):
            return None
        gain = self._vector(node.gain) if node.gain else x.new_ones(node.size)
        return Formula(partial(rms_norm, eps=node.eps), (x, gain))

    def _linear(self, x: Tensor, matrix: View, bias: View | None, formula: Formula | None = None) -> Tensor:
        """`formula` gives `x`, which then need not be kept for the backward pass."""
        adapter = self.adapter
        if adapter is None and self.weights[matrix.name].dtype == torch.float32:
            return super()._linear(x, matrix, bias)
        rows, weight, shift = self.linear_operands(x, matrix, bias)
        down = up = None
        if adapter and (pair := adapter.pairs.get(matrix)):
            down = (adapter.weights[pair.down] * adapter.scale).to(rows.dtype)
            up = adapter.weights[pair.up].to(rows.dtype)
        result: Tensor = FrozenLinear.apply(rows, weight, down, up, formula)  # type: ignore[no-untyped-call]
        result = result if shift is None else result + shift.to(result.dtype)
        return result.view(*x.shape[:-1], result.shape[-1])

    def _vector(self, view: View) -> Tensor:
        return super()._vector(view).float()


def _attend_unfused(layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Scores over many keys are computed again in the backward pass, since they would take much memory."""
    if k.shape[-2] <= PLAIN_ATTENTION_TOKENS or not torch.is_grad_enabled():
        return layer.attend_unfused(q, k, v, mask)
    attended: Tensor = checkpoint(layer.attend_unfused, q, k, v, mask, use_reentrant=False)
    return attended
