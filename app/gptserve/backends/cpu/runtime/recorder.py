"""The forward pass's operations, which here write a table instead of computing."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.kernels.quantizing import GROUP
from gptserve.backends.cpu.kernels.records import OP, Format, Kind
from gptserve.backends.cpu.language.target import BFLOAT16_DOT, PANEL
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.weights.packing import Floats, Packed, depth_of
from gptserve.backends.interface import Capacity
from gptserve_model.arithmetic import round_up
from gptserve_model.config import ModelConfig
from gptserve_model.transformer import forward


class Buffer(NamedTuple):
    """Rows of activations. Elements past `size` are zero, or in logits minus infinity."""

    rows: Floats  # [rows, stride in words]
    size: int
    picked: bool  # It has only the rows that are sampled from.
    narrow: bool = False  # It holds bfloat16.


class Program(NamedTuple):
    """A table of operations, and all the memory that it refers to."""

    ops: NDArray[np.void]
    logits: Buffer
    inputs: dict[str, Buffer]  # Each linear layer's input is kept here, if calibration asked for it.
    weights: Packed
    arena: Arena


def op_table(ops: Sequence[Mapping[str, int]]) -> NDArray[np.void]:
    return np.array([tuple(op.get(name, 0) for name in OP.names or ()) for op in ops], OP)


def record(config: ModelConfig, weights: Packed, capacity: Capacity, keep_inputs: bool = False) -> Program:
    recorder = Recorder(config, weights, capacity, keep_inputs)
    return recorder.finish(forward(config, recorder))


class Recorder:
    """Gives each operation of the forward pass its buffers, and appends it to the table."""

    def __init__(self, config: ModelConfig, weights: Packed, capacity: Capacity, keep_inputs: bool) -> None:
        self._config, self._weights, self._capacity = config, weights, capacity
        self._arena = Arena()
        self._buffers: dict[tuple[str, bool], Floats] = {}
        self._ops: list[dict[str, int]] = []
        self._inputs: dict[str, Buffer] = {}
        self._zeros = self._arena.zeros(config.width + PANEL)
        form = weights.linears["head"].format
        self._narrow = form == Format.PAIRS and BFLOAT16_DOT
        self._keep_inputs = keep_inputs
        # Whether attention and the activation write straight in the format that the next matmul reads.
        self._direct = form != Format.BYTES and not keep_inputs

    def embed(self) -> Buffer:
        width, table = self._config.width, self._weights.floats.get("positions.weight")
        positions = np.broadcast_to(self._zeros[:width], (2, width)) if table is None else table
        x = self._buffer("residual", width, False)
        return self._record(
            Kind.EMBED, Buffer(positions, width, False), x, **self._weights.embedding.fields()
        )

    def normalize(self, x: Buffer, norm: str) -> Buffer:
        return self._convert(x, x, norm)

    def project(self, x: Buffer, linear: str, norm: str | None, activate: bool = False) -> Buffer:
        layer = self._weights.linears[linear]
        size = self._config.mlp_width if activate else layer.shape[0]
        target = self._buffer(linear.rpartition(".")[2], size, x.picked, activate and self._direct)
        kind = Kind.LINEAR_ACTIVATE if activate else Kind.LINEAR
        return self._record(kind, self._operand(x, linear, norm), target, **layer.fields())

    def attend(self, qkv: Buffer, layer: int) -> Buffer:
        config, fields = self._config, {"layer": layer}
        if config.qk_norm:
            for field, norm in (("weight", "query_norm"), ("bias", "key_norm")):
                fields[field] = address(self._weights.floats[f"layers.{layer}.{norm}.weight"])
        target = self._buffer("attended", config.heads * config.head_size, False, self._direct)
        self._record(Kind.STORE_KV, qkv, target, **fields)
        return self._record(Kind.ATTEND, qkv, target, **fields, picked=layer == config.layers - 1)

    def add_projection(self, x: Buffer, y: Buffer, linear: str) -> Buffer:
        operand = y if self._direct else self._operand(y, linear, None)
        return self._record(Kind.LINEAR_ADD, operand, x, **self._weights.linears[linear].fields())

    def pick(self, x: Buffer) -> Buffer:
        return self._record(Kind.PICK, x, self._buffer(f"from {address(x.rows)}", x.size, True, x.narrow))

    def finish(self, logits: Buffer) -> Program:
        self._record(Kind.SAMPLE, logits, logits)
        return Program(op_table(self._ops), logits, self._inputs, self._weights, self._arena)

    def _operand(self, x: Buffer, linear: str, norm: str | None) -> Buffer:
        """`x` in the format that the layer reads."""
        if self._keep_inputs:
            self._inputs[linear] = self._convert(x, self._buffer(f"into {linear}", x.size, x.picked), norm)
        target = self._buffer(f"operand of {x.size}", x.size, x.picked, operand=True)
        return self._convert(x, target, norm, smoothing=address(self._weights.linears[linear].smoothing))

    def _convert(self, x: Buffer, target: Buffer, norm: str | None, smoothing: int = 0) -> Buffer:
        if norm is None:
            return self._record(Kind.COPY, x, target, smoothing=smoothing)
        floats = self._weights.floats
        weight, bias = address(floats[f"{norm}.weight"]), address(floats.get(f"{norm}.bias", self._zeros))
        return self._record(Kind.NORM, x, target, weight=weight, bias=bias, smoothing=smoothing)

    def _buffer(self, role: str, size: int, picked: bool, operand: bool = False) -> Buffer:
        """Every layer uses the same buffer for the same role."""
        narrow = operand and self._narrow
        if (role, picked) not in self._buffers:
            # A row is an odd number of cache lines, so that a tile's rows fall in different cache sets.
            stride = round_up(depth_of(size, narrow), GROUP) + 16
            rows = self._capacity.samples if picked else self._capacity.step_tokens
            self._buffers[role, picked] = self._arena.zeros(rows * stride).reshape(rows, stride)
        return Buffer(self._buffers[role, picked], size, picked, narrow)

    def _record(self, kind: Kind, source: Buffer, target: Buffer, **fields: int) -> Buffer:
        self._ops.append(
            {
                "kind": kind,
                "source": address(source.rows),
                "source_stride": source.rows.strides[0] // 4,
                "target": address(target.rows),
                "target_stride": target.rows.strides[0] // 4,
                "size": target.size,
                "picked": target.picked,
                "narrow": target.narrow,
            }
            | fields
        )
        return target
