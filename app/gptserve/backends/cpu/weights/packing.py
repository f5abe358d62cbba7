"""A model's weights as the kernels read them, and the way back to plain tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from gptserve.backends.cpu.kernels.quantizing import GROUP_WORDS, WEIGHT_STEP
from gptserve.backends.cpu.kernels.records import Format
from gptserve.backends.cpu.language.target import LANES, PANEL, WEIGHT_OFFSET
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.config import ModelConfig
from gptserve_model.weights import Readable, Weights

Floats = NDArray[np.float32]
TABLES = ("positions.weight", "rotary")  # These have two axes, but are not linear layers.


class Linear(NamedTuple):
    """One linear layer, as panels of PANEL output columns."""

    panels: NDArray[np.int32]  # [outputs / PANEL, depth, PANEL] words
    bias: Floats  # It is in the panels' order.
    format: Format
    shape: tuple[int, int]  # outputs, inputs
    gated: bool = False
    smoothing: Floats | None = None  # For int8, this has each input's centre, and 1 / its spread.

    def fields(self) -> dict[str, int]:
        """The fields of an operation that reads this layer."""
        where = {"weight": address(self.panels), "bias": address(self.bias)}
        return where | {"panels": len(self.panels), "depth": self.panels.shape[1], "format": self.format}

    def matrix(self) -> Tensor:
        """The [outputs, inputs] weights that it multiplies by."""
        rows = torch.from_numpy(self.panels).mT.flatten(0, 1).contiguous()
        if self.smoothing is None:
            rows = rows.view(torch.bfloat16 if self.format == Format.PAIRS else torch.float32)
        else:
            words, scales = rows.view(len(rows), -1, WEIGHT_STEP).split(GROUP_WORDS, dim=-1)
            values = (words.view(torch.uint8) ^ WEIGHT_OFFSET).view(torch.int8) * scales.view(torch.float32)
            rows = values.flatten(1) * torch.from_numpy(self.smoothing[1])
        return self._in_order(rows)[:, : self.shape[1]]

    def plain_bias(self) -> Tensor:
        """What it adds to the product with `matrix`."""
        bias = self._in_order(torch.from_numpy(self.bias))
        if self.smoothing is None:
            return bias
        return bias - self.matrix() @ torch.from_numpy(self.smoothing[0, : self.shape[1]])

    def _in_order(self, rows: Tensor) -> Tensor:
        if not self.gated:
            return rows[: self.shape[0]]
        halves = torch.unflatten(rows, 0, (-1, 2, LANES)).unbind(1)
        return torch.cat([half.flatten(0, 1)[: self.shape[0] // 2] for half in halves])


@dataclass(frozen=True)
class Packed:
    """A model's packed weights. All are copies, since its tensors may be mapped from a file that changes."""

    embedding: Linear  # It is packed as a linear layer is, so that a tied head shares it.
    linears: dict[str, Linear]
    floats: dict[str, Floats]  # These are the norms and the position tables.

    @property
    def read_back(self) -> Readable:
        return {
            **{name: torch.from_numpy(array) for name, array in self.floats.items()},
            **{f"{name}.weight": linear.matrix for name, linear in self.linears.items()},
            **{f"{name}.bias": linear.plain_bias for name, linear in self.linears.items()},
            "embedding.weight": self.embedding.matrix,
        }


def pack(config: ModelConfig, weights: Weights, paired: bool) -> Packed:
    """The linear layers have an arena of their own, so that they can be freed once they are quantized."""
    lasting, layers = Arena(), Arena()
    names = [key.removesuffix(".weight") for key, t in weights.items() if t.ndim == 2 and key not in TABLES]
    tied = "head" if config.tied else "embedding"
    linears = {
        name: pack_linear(config, weights, name, paired, lasting if name == tied else layers)
        for name in names
        if name == tied or name != "embedding"
    }
    embedding = linears[tied] if config.tied else linears.pop(tied)
    others = [key for key in weights if key.rpartition(".")[0] not in names]
    return Packed(embedding, linears, {key: lasting.floats(weights[key].float()) for key in others})


def pack_linear(config: ModelConfig, weights: Weights, name: str, paired: bool, arena: Arena) -> Linear:
    matrix = weights[f"{name}.weight"]
    bias, shape = weights.get(f"{name}.bias", torch.zeros(len(matrix))), (len(matrix), matrix.shape[1])
    if gated := config.gated and name.endswith(".mlp_in"):
        matrix, bias = _interleave_gate(matrix), _interleave_gate(bias)[:, 0]
    bias = F.pad(bias.float(), (0, -len(bias) % PANEL), value=-math.inf if name == "head" else 0.0)
    form = Format.PAIRS if paired else Format.FLOATS
    return Linear(_panels(arena, matrix, paired), arena.floats(bias), form, shape, gated)


def depth_of(inputs: int, paired: bool) -> int:
    """The words that `inputs` values take."""
    return ceil_div(inputs, 2) if paired else inputs


def _panels(arena: Arena, matrix: Tensor, paired: bool) -> NDArray[np.int32]:
    outputs, depth = round_up(len(matrix), PANEL), depth_of(matrix.shape[1], paired)
    array = arena.zeros(outputs * depth, np.int32).reshape(-1, depth, PANEL)
    target = torch.from_numpy(array)
    step = max(1, 8192 // matrix.shape[1])  # A few panels at a time keep the conversions in cache.
    for index, part in enumerate(matrix.split(step * PANEL)):
        part = part.to(torch.bfloat16 if paired else torch.float32)
        part = F.pad(part, (0, part.shape[1] % 2 if paired else 0, 0, -len(part) % PANEL)).contiguous()
        target[index * step : (index + 1) * step] = part.view(torch.int32).view(-1, PANEL, depth).mT
    return array


def _interleave_gate(rows: Tensor) -> Tensor:
    """Reorder [gate; up] so that each panel holds LANES gate rows and the LANES rows they multiply."""
    halves = rows.reshape(2, len(rows) // 2, -1)
    halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return torch.unflatten(halves, 1, (-1, LANES)).transpose(0, 1).flatten(0, 2)
