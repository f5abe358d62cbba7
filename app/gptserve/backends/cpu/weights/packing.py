"""Puts a model's tensors into the panels that the kernels read."""

from collections.abc import Container, Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from gptserve.backends.cpu.layout.records import Format
from gptserve.backends.cpu.layout.sizes import depth_of
from gptserve.backends.cpu.layout.target import LANES, PANEL, WIDENS_FLOAT16
from gptserve.backends.cpu.runtime.memory import Arena
from gptserve.backends.cpu.weights.packed import Linear, LookupTable, Packed
from gptserve.backends.lowering.program import Lowered
from gptserve_model.arithmetic import round_up
from gptserve_model.graph.operations import Lookup, matrices_of, views_of
from gptserve_model.progress import working_through
from gptserve_model.weights import read

PACKED_AT_ONCE = 1 << 18  # So few numbers keep the conversions in cache.
PART_NUMBERS = 1 << 23  # A part then takes at most 32 MiB, and still has many panels for each thread.
FLOAT_DTYPES = {Format.FLOATS: torch.float32, Format.PAIRS: torch.bfloat16, Format.HALVES: torch.float16}


def pack(lowered: Lowered, paired: bool, matrices: bool = True, left_out: Container[str] = ()) -> Packed:
    """Reads one tensor at a time, but not the tables that are `left_out`.

    Without `matrices`, the layers that may be rounded have no panels yet.
    """
    graph, tensors = lowered.program.graph, lowered.tensors
    looked_up = dict.fromkeys(node.table.name for node in graph.nodes if isinstance(node, Lookup))
    arena = Arena()
    panels: dict[tuple[str, bool], tuple[NDArray[np.int32], Format]] = {}
    linears = {}
    with working_through("Packing weights", lowered.program.matmuls) as matmuls:
        for matmul in matmuls:
            rounded, layers = paired and not matmul.exact, []
            for name, bias_name in zip(matmul.matrices, matmul.biases, strict=True):
                if (matrices or matmul.exact) and (name, rounded) not in panels:
                    matrix = read(tensors, name)
                    matrix = _interleave_gate(matrix) if matmul.gated else matrix
                    panels[name, rounded] = _packed(arena, matrix, rounded, PANEL)
                    del matrix
                bias = read(tensors, bias_name)
                bias = _interleave_gate(bias)[:, 0] if matmul.gated else bias
                bias, (outputs, inputs) = F.pad(bias, (0, -len(bias) % PANEL)), graph.tensors[name].shape
                own, form = panels.get((name, rounded), (np.empty((0, 0, PANEL), np.int32), Format.PAIRS))
                layers.append(Linear(own, arena.floats(bias), form, (outputs, inputs), matmul.gated))
            linears[matmul] = tuple(layers)

    tables = {}
    for name in looked_up:
        if name in left_out:
            continue
        rounded, (rows, columns) = paired and name in lowered.roundable, graph.tensors[name].shape
        words, form = panels.get((name, rounded)) or _packed(arena, read(tensors, name), rounded, panel=1)
        tables[name] = LookupTable(words, (rows, columns), form)

    others = [node for node in graph.nodes if not (isinstance(node, Lookup) or matrices_of(node))]
    names = dict.fromkeys(view.name for node in others for view in views_of(node))
    return Packed(
        linears, tables, {name: arena.floats(read(tensors, name).float()) for name in names}, paired
    )


def pack_in_parts(matrix: Tensor, paired: bool, gated: bool) -> Iterator[NDArray[np.int32]]:
    """A matrix's panels, a few at a time."""
    rows = round_up(max(1, PART_NUMBERS // matrix.shape[1]), PANEL)
    for part in (_interleave_gate(matrix) if gated else matrix).split(rows):
        yield _panels(Arena(), part, Format.PAIRS if paired else Format.FLOATS, PANEL)


def _packed(arena: Arena, matrix: Tensor, rounded: bool, panel: int) -> tuple[NDArray[np.int32], Format]:
    """What is stored in float16 is held so. It gives float32's results to the bit, from half of the bytes."""
    exact = Format.HALVES if matrix.dtype == torch.float16 and WIDENS_FLOAT16 else Format.FLOATS
    form = Format.PAIRS if rounded else exact
    return _panels(arena, matrix, form, panel), form


def _panels(arena: Arena, matrix: Tensor, form: Format, panel: int) -> NDArray[np.int32]:
    paired = form != Format.FLOATS
    outputs, depth = round_up(len(matrix), panel), depth_of(matrix.shape[1], paired)
    array = arena.zeros(outputs * depth, np.int32).reshape(-1, depth, panel)
    cell = (
        torch.int16 if form == Format.HALVES else torch.int32
    )  # A panel's outputs lie side by side in these.
    target = torch.from_numpy(array).flatten(1).view(cell).view(len(array), -1, panel)
    step = max(1, PACKED_AT_ONCE // (panel * matrix.shape[1]))
    for index, part in enumerate(matrix.split(step * panel)):
        part = part.to(FLOAT_DTYPES[form])
        part = F.pad(part, (0, part.shape[1] % 2 if paired else 0, 0, -len(part) % panel))
        cells = part.contiguous().flatten().view(cell).view(-1, panel, target.shape[1])
        target[index * step : (index + 1) * step] = cells.mT
    return array


def _interleave_gate(rows: Tensor) -> Tensor:
    """Reorder [gate; up] so that each panel holds LANES gate rows and the LANES rows they multiply."""
    halves = rows.reshape(2, len(rows) // 2, -1)
    halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % LANES))
    return torch.unflatten(halves, 1, (-1, LANES)).transpose(0, 1).flatten(0, 2)
