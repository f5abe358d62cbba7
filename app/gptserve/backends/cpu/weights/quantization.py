"""Makes an int8 or int4 copy of a model, one tensor at a time."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.cpu.emitting.records import as_records
from gptserve.backends.cpu.layout.records import ENTRY, QUANTIZING, Format, Kind
from gptserve.backends.cpu.layout.sizes import GROUP, level_words
from gptserve.backends.cpu.layout.target import PANEL
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.workspace import Workspace
from gptserve.backends.cpu.weights.calibration import (
    InputStatistics,
    Names,
    calibration_space,
    measure_inputs,
)
from gptserve.backends.cpu.weights.packed import Floats, Linear, LookupTable, Packed
from gptserve.backends.cpu.weights.packing import pack, pack_in_parts
from gptserve.backends.lowering.program import Lowered, Matmul, Program
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.operations import Lookup
from gptserve_model.progress import working_through
from gptserve_model.weights import read

# An input's spread is this power of its deviation. In int8, both sides are rounded alike and so share it
# equally. In int4, 0.3 brought SmolLM2-135M closer to float32 than 0.15 or 0.5.
SPREAD_POWERS = {Format.BYTES: 0.5, Format.NIBBLES: 0.3}

Measured = dict[Names, InputStatistics]
Part = tuple[NDArray[np.int32], Format]  # These are neighbouring float panels of a matrix.


def quantize(lowered: Lowered, form: Format, threads: int) -> Packed:
    """The stored weights in BYTES or NIBBLES.

    Calibration runs on a plainly rounded copy, so that the model is never held in 16 bits.
    """
    program, tables = lowered.program, []
    if form == Format.NIBBLES:  # int8 keeps its tables in bfloat16.
        looked_up = dict.fromkeys(node.table.name for node in program.graph.nodes if isinstance(node, Lookup))
        tables = [name for name in looked_up if name in lowered.roundable]
    tied = {name for matmul in program.matmuls for name in matmul.matrices if name in tables}

    def parts(name: str, layer: Linear) -> Iterator[Part]:
        matrix = read(lowered.tensors, name)
        paired = matrix.dtype == torch.bfloat16
        for panels in pack_in_parts(matrix, paired, layer.gated):
            yield panels, Format.PAIRS if paired else Format.FLOATS

    rest = pack(lowered, paired=True, matrices=False, left_out=tables)
    with closing(calibration_space(program, True, threads)) as space:
        rounder = _Rounder(space, form, parts)
        untied = {name: rounder.table(name, program) for name in tables if name not in tied}
        rest = replace(rest, tables=rest.tables | untied)
        measured = measure_inputs(program, rounder.model(rest, tied, None), space)
        return rounder.model(rest, tied, measured)


def quantize_packed(program: Program, exact: Packed, form: Format, threads: int) -> Packed:
    """A copy of float weights that shares all but their matrices, as a draft does."""
    with closing(calibration_space(program, exact.paired, threads)) as space:
        rounder = _Rounder(space, form, lambda _, layer: iter([(layer.panels, layer.format)]))
        return rounder.model(exact, set(), measure_inputs(program, exact, space))


@dataclass(frozen=True)
class _Rounder:
    """Runs the rounding kernel on the float panels that `parts` gives for a matrix's name and its layer."""

    space: Workspace
    form: Format
    parts: Callable[[str, Linear], Iterator[Part]]

    def model(self, base: Packed, tied: set[str], measured: Measured | None) -> Packed:
        """`base` with its matrices rounded. The `tied` tables are then read from those."""
        # A layer that is used twice holds its panels once, but each use has a bias of its own.
        uses: dict[Names, list[Matmul]] = {}
        # The largest comes first, since it is read whole and little else takes memory yet.
        for matmul in sorted(base.linears, key=lambda matmul: -base.linears[matmul][0].shape[0]):
            if not matmul.exact:
                uses.setdefault(matmul.matrices, []).append(matmul)
        arena, linears, tables = Arena(), dict(base.linears), dict(base.tables)
        with working_through("Quantizing weights", uses.items()) as each_use:
            for names, matmuls in each_use:
                layers = base.linears[matmuls[0]]
                inputs = measured[names] if measured else InputStatistics.unknown(layers[0].shape[1])
                blanks = _blanks(arena, layers, self.form, inputs)
                for matmul in matmuls:
                    rounded = []
                    for name, old, blank in zip(names, base.linears[matmul], blanks, strict=True):
                        rounded.append(blank._replace(bias=arena.floats(old.bias)))
                        self._round(name, old, rounded[-1], inputs)
                        if name in tied:
                            tables[name] = LookupTable(blank.panels, blank.shape, self.form, blank.smoothing)
                    linears[matmul] = tuple(rounded)
        return replace(base, linears=linears, tables=tables)

    def table(self, name: str, program: Program) -> LookupTable:
        """A table that no layer shares."""
        rows, columns = program.graph.tensors[name].shape
        bias, inputs = np.zeros(round_up(rows, PANEL), np.float32), InputStatistics.unknown(columns)
        old = Linear(np.empty((0, 0, PANEL), np.int32), bias, Format.FLOATS, (rows, columns))
        (new,) = _blanks(Arena(), (old,), self.form, inputs)
        self._round(name, old, new, inputs)
        return LookupTable(new.panels, new.shape, self.form, new.smoothing)

    def _round(self, name: str, old: Linear, new: Linear, inputs: InputStatistics) -> None:
        spreads = _spreads(inputs, new.format)
        sizes = inputs.deviations / spreads  # An error in a spread weight is multiplied by about this much.
        smoothing, done = _padded(inputs.centres, spreads, np.square(sizes / sizes.max())), 0
        for panels, form in self.parts(name, old):
            arrays = {"source": panels, "target": new.panels[done:], "bias": new.bias[done * PANEL :]}
            fields = {field: address(array) for field, array in arrays.items()}
            fields |= {"smoothing": address(smoothing), "size": new.shape[1]}
            fields |= old._replace(panels=panels, format=form).fields() | {"target_format": new.format}
            details = as_records(QUANTIZING, [fields])
            entries = as_records(ENTRY, [{"kind": Kind.QUANTIZING, "details": address(details)}])
            self.space.execute(entries, self.space.threads)
            done += len(panels)


def _blanks(arena: Arena, layers: tuple[Linear, ...], form: Format, inputs: InputStatistics) -> list[Linear]:
    """Integer layers of the same shape, whose panels are still to be written."""
    smoothing = arena.floats(_padded(inputs.centres, np.reciprocal(_spreads(inputs, form))))
    depth = ceil_div(len(inputs.centres), GROUP) * (level_words(form) + 1)
    return [
        layer._replace(
            panels=arena.zeros(len(layer.bias) * depth, np.int32).reshape(-1, depth, PANEL),
            format=form,
            smoothing=smoothing,
        )
        for layer in layers
    ]


def _spreads(inputs: InputStatistics, form: Format) -> Floats:
    return np.power(inputs.deviations, np.float32(SPREAD_POWERS[form]))


def _padded(*rows: Floats) -> Floats:
    """These rows, each with zeros up to whole groups."""
    return np.pad(np.stack(rows), ((0, 0), (0, -len(rows[0]) % GROUP)))
