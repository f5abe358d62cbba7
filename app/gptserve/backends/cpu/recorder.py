"""The forward pass's operations, which here pack weights and write a table instead of computing."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve.backends.cpu.memory import Arena, address, depth_of, from_panels, interleave_gate, round_up
from gptserve.backends.cpu.records import OP, Kind
from gptserve.backends.cpu.target import BFLOAT16_DOT, PANEL
from gptserve.backends.runner import Capacity
from gptserve_model.config import ModelConfig
from gptserve_model.weights import Weights


class Buffer(NamedTuple):
    """Rows of activations. Elements past `size` are zero, or in logits minus infinity."""

    address: int
    stride: int  # words
    size: int
    picked: bool  # a row for each draw, not for each token
    operand: bool  # in the format that a matmul reads


class Recorder:
    def __init__(self, config: ModelConfig, weights: Weights, capacity: Capacity, arena: Arena, paired: bool):
        self._config, self._weights, self._capacity = config, weights, capacity
        self._arena, self._paired = arena, paired
        self._buffers: dict[tuple[str, bool], int] = {}
        self._ops: list[dict[str, int]] = []
        self._embedding = arena.panels(weights["embedding.weight"], paired)
        # Small tensors are copied, since they may be mapped from a file that will change.
        large = {name for name, tensor in weights.items() if tensor.ndim == 2} - {
            "positions.weight",
            "rotary",
        }
        self.read_back: dict[str, Tensor | Callable[[], Tensor]]
        self.read_back = {name: tensor.clone() for name, tensor in weights.items() if name not in large}
        shape = weights["embedding.weight"].shape
        self.read_back["embedding.weight"] = partial(from_panels, self._embedding, shape, paired)
        self.zeros = address(arena.zeros(max(config.width, config.head_size) + PANEL))

    def embed(self) -> Buffer:
        width, table = self._config.width, self._weights.get("positions.weight")
        where = (self.zeros, 0) if table is None else (self._arena.floats(table), width)
        positions, x = Buffer(*where, width, False, False), self._buffer("residual", width, False)
        return self._record(
            Kind.EMBED, positions, x, weight=address(self._embedding), depth=depth_of(width, self._paired)
        )

    def normalize(self, x: Buffer, norm: str) -> Buffer:
        return self._norm(x, x, norm)

    def project(self, x: Buffer, linear: str, norm: str | None, activate: bool = False) -> Buffer:
        operand = self._buffer("operand", x.size, x.picked, operand=True)
        operand = self._norm(x, operand, norm) if norm else self._record(Kind.COPY, x, operand)
        size = self._config.mlp_width if activate else len(self._weights[f"{linear}.weight"])
        target = self._buffer(linear.rpartition(".")[2], size, x.picked, operand=activate)
        return self._linear(Kind.LINEAR_ACTIVATE if activate else Kind.LINEAR, operand, target, linear)

    def attend(self, qkv: Buffer, layer: int) -> Buffer:
        config, fields = self._config, {"layer": layer}
        if config.qk_norm:
            for field, norm in (("weight", "query_norm"), ("bias", "key_norm")):
                fields[field] = self._arena.floats(self._weights[f"layers.{layer}.{norm}.weight"])
        target = self._buffer("attended", config.heads * config.head_size, False, operand=True)
        self._record(Kind.STORE_KV, qkv, target, **fields)
        return self._record(Kind.ATTEND, qkv, target, **fields, picked=layer == config.layers - 1)

    def add_projection(self, x: Buffer, y: Buffer, linear: str) -> Buffer:
        return self._linear(Kind.LINEAR_ADD, y, x, linear)

    def pick(self, x: Buffer) -> Buffer:
        return self._record(Kind.PICK, x, self._buffer(f"from {x.address}", x.size, True, x.operand))

    def finish(self, logits: Buffer) -> tuple[int, int]:
        """Add the sampler, and return the table's address and length."""
        self._record(Kind.SAMPLE, logits, logits)
        table = self._arena.zeros(len(self._ops), OP)
        table[:] = [tuple(op.get(name, 0) for name in OP.names or ()) for op in self._ops]
        return address(table), len(table)

    def _norm(self, x: Buffer, target: Buffer, norm: str) -> Buffer:
        weight, bias = self._weights[f"{norm}.weight"], self._weights.get(f"{norm}.bias")
        bias_at = self.zeros if bias is None else self._arena.floats(bias)
        return self._record(Kind.NORM, x, target, weight=self._arena.floats(weight), bias=bias_at)

    def _linear(self, kind: Kind, x: Buffer, target: Buffer, linear: str) -> Buffer:
        matrix = self._weights[f"{linear}.weight"]
        bias = self._weights.get(f"{linear}.bias", torch.zeros(len(matrix)))
        shape, gated = matrix.shape, kind == Kind.LINEAR_ACTIVATE and self._config.gated
        if gated:
            matrix, bias = interleave_gate(matrix), interleave_gate(bias)[:, 0]
        bias = F.pad(bias, (0, -len(bias) % PANEL), value=-math.inf if linear == "head" else 0.0)
        tied = matrix is self._weights["embedding.weight"]
        panels = self._embedding if tied else self._arena.panels(matrix, self._paired)
        self.read_back[f"{linear}.weight"] = partial(from_panels, panels, shape, self._paired, gated)
        depth = depth_of(x.size, self._paired)
        return self._record(
            kind, x, target, weight=address(panels), bias=self._arena.floats(bias), depth=depth
        )

    def _buffer(self, role: str, size: int, picked: bool, operand: bool = False) -> Buffer:
        """Every layer uses the same buffer for the same role."""
        # An odd number of cache lines, so that the rows of a tile fall in different cache sets.
        stride = round_up(depth_of(size, operand and self._narrow), 32) + 16
        if (role, picked) not in self._buffers:
            rows = self._capacity.sequences if picked else self._capacity.step_tokens
            self._buffers[role, picked] = address(self._arena.zeros(rows * stride, np.float32))
        return Buffer(self._buffers[role, picked], stride, size, picked, operand)

    @property
    def _narrow(self) -> bool:
        return self._paired and BFLOAT16_DOT

    def _record(self, kind: Kind, source: Buffer, target: Buffer, **fields: int) -> Buffer:
        self._ops.append(
            {
                "kind": kind,
                "source": source.address,
                "source_stride": source.stride,
                "target": target.address,
                "target_stride": target.stride,
                "size": target.size,
                "picked": target.picked,
                "narrow": target.operand and self._narrow,
            }
            | fields
        )
        return target
