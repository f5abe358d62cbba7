"""A model's weights as the kernels read them, and the way back to plain tensors."""

from collections.abc import Callable, Mapping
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
from gptserve.backends.lowering.program import Lowered, Matmul
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.operations import Lookup, matrices_of, views_of
from gptserve_model.weights import Readable, read

Floats = NDArray[np.float32]
PACKED_AT_ONCE = 1 << 18  # So few numbers keep the conversions in cache.


class Linear(NamedTuple):
    """One linear layer, as panels of PANEL output columns."""

    panels: NDArray[np.int32]  # [outputs / PANEL, depth, PANEL] words
    bias: Floats  # It is in the panels' order.
    format: Format
    shape: tuple[int, int]  # outputs, inputs
    gated: bool = False
    smoothing: Floats | None = None  # For int8, this has each input's centre, and 1 / its spread.

    def fields(self) -> dict[str, int]:
        """The fields of a record that say how its panels are laid out."""
        return {"panels": len(self.panels), "depth": self.panels.shape[1], "format": self.format}

    def matrix(self) -> Tensor:
        """The [outputs, inputs] weights that it multiplies by."""
        rows = _rows_of(self.panels)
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


class LookupTable(NamedTuple):
    """A table whose rows are looked up. It is row-major, unless it is the panels of a tied matrix."""

    words: NDArray[np.int32]  # [rows / panel, depth, panel], where a panel is 1 or PANEL
    shape: tuple[int, int]
    paired: bool

    def fields(self) -> dict[str, int]:
        """The fields of a step that reads it."""
        _, depth, panel = self.words.shape
        layout = {"count": self.shape[0], "stride": depth, "panel": panel, "paired": self.paired}
        return layout | {"table": address(self.words)}

    def values(self) -> Tensor:
        rows = _rows_of(self.words).view(torch.bfloat16 if self.paired else torch.float32)
        return rows[: self.shape[0], : self.shape[1]]


@dataclass(frozen=True)
class Packed:
    """A model's packed weights. All are copies, since its tensors may be mapped from a file that changes."""

    linears: Mapping[Matmul, tuple[Linear, ...]]  # There is one for each expert.
    tables: dict[str, LookupTable]
    floats: dict[str, Floats]  # These are the vectors, the rotary tables and the biases by distance.
    paired: bool  # What may be rounded is no finer than bfloat16, and so is the KV.

    @property
    def read_back(self) -> Readable:
        tensors: dict[str, Tensor | Callable[[], Tensor]] = {}
        for matmul, layers in self.linears.items():
            tensors |= {name: layer.matrix for name, layer in zip(matmul.matrices, layers, strict=True)}
            tensors |= {name: layer.plain_bias for name, layer in zip(matmul.biases, layers, strict=True)}
        tensors |= {name: table.values for name, table in self.tables.items()}
        return tensors | {name: torch.from_numpy(array) for name, array in self.floats.items()}


def pack(lowered: Lowered, paired: bool) -> Packed:
    """Reads one tensor at a time."""
    graph, tensors = lowered.program.graph, lowered.tensors
    looked_up = dict.fromkeys(node.table.name for node in graph.nodes if isinstance(node, Lookup))
    # What int8 replaces has an arena of its own, so that it can then be freed.
    lasting, replaceable = Arena(), Arena()
    panels: dict[tuple[str, bool], NDArray[np.int32]] = {}
    linears = {}
    for matmul in lowered.program.matmuls:
        rounded, layers = paired and not matmul.exact, []
        for name, bias_name in zip(matmul.matrices, matmul.biases, strict=True):
            arena = lasting if matmul.exact or name in looked_up else replaceable
            if (name, rounded) not in panels:
                panels[name, rounded] = pack_panels(arena, read(tensors, name), rounded, matmul.gated)
            bias = read(tensors, bias_name)
            bias = _interleave_gate(bias)[:, 0] if matmul.gated else bias
            bias, (outputs, inputs) = F.pad(bias, (0, -len(bias) % PANEL)), graph.tensors[name].shape
            form = Format.PAIRS if rounded else Format.FLOATS
            layers.append(
                Linear(panels[name, rounded], arena.floats(bias), form, (outputs, inputs), matmul.gated)
            )
        linears[matmul] = tuple(layers)

    tables = {}
    for name in looked_up:
        rounded, (rows, columns) = paired and name in lowered.roundable, graph.tensors[name].shape
        words = panels.get((name, rounded))
        if words is None:
            words = _panels(lasting, read(tensors, name), rounded, panel=1)
        tables[name] = LookupTable(words, (rows, columns), rounded)

    others = [node for node in graph.nodes if not (isinstance(node, Lookup) or matrices_of(node))]
    names = dict.fromkeys(view.name for node in others for view in views_of(node))
    return Packed(
        linears, tables, {name: lasting.floats(read(tensors, name).float()) for name in names}, paired
    )


def pack_panels(arena: Arena, matrix: Tensor, paired: bool, gated: bool) -> NDArray[np.int32]:
    return _panels(arena, _interleave_gate(matrix) if gated else matrix, paired, PANEL)


def depth_of(inputs: int, paired: bool) -> int:
    """The words that `inputs` values take."""
    return ceil_div(inputs, 2) if paired else inputs


def _panels(arena: Arena, matrix: Tensor, paired: bool, panel: int) -> NDArray[np.int32]:
    outputs, depth = round_up(len(matrix), panel), depth_of(matrix.shape[1], paired)
    array = arena.zeros(outputs * depth, np.int32).reshape(-1, depth, panel)
    target = torch.from_numpy(array)
    step = max(1, PACKED_AT_ONCE // (panel * matrix.shape[1]))
    for index, part in enumerate(matrix.split(step * panel)):
        part = part.to(torch.bfloat16 if paired else torch.float32)
        part = F.pad(part, (0, part.shape[1] % 2 if paired else 0, 0, -len(part) % panel))
        target[index * step : (index + 1) * step] = (
            part.contiguous().flatten().view(torch.int32).view(-1, panel, depth).mT
        )
    return array


def _rows_of(panels: NDArray[np.int32]) -> Tensor:
    """The words of each row."""
    return torch.from_numpy(panels).mT.flatten().view(-1, panels.shape[1])


def _interleave_gate(rows: Tensor) -> Tensor:
    """Reorder [gate; up] so that each panel holds LANES gate rows and the LANES rows they multiply."""
    halves = rows.reshape(2, len(rows) // 2, -1)
    halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return torch.unflatten(halves, 1, (-1, LANES)).transpose(0, 1).flatten(0, 2)
