"""Makes an int8 copy of a model, fitted to text that the model writes itself.

The text comes from the exact kernels and a fixed seed, so the copy depends on the weights alone.
"""

from contextlib import closing
from dataclasses import replace

import numpy as np

from gptserve.backends.cpu.kernels.quantizing import GROUP, WEIGHT_STEP
from gptserve.backends.cpu.kernels.records import Format, Kind
from gptserve.backends.cpu.language.target import PANEL
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.recorder import op_table, record
from gptserve.backends.cpu.runtime.workspace import Workspace
from gptserve.backends.cpu.weights.packing import Floats, Packed, pack_linear
from gptserve.backends.interface import Capacity, Chunk, SampleSpec
from gptserve.backends.noise import noise_key
from gptserve_model.arithmetic import ceil_div
from gptserve_model.config import ModelConfig
from gptserve_model.weights import Weights

# These three are estimates. With them, int8 moves the perplexities in docs/performance.md by under 0.2%.
TEXTS, TEXT_TOKENS = 12, 24
# This share of the mean deviation is added to each, since an input that barely varied so far may vary later.
DEVIATION_FLOOR_SHARE = 0.25


def quantize(config: ModelConfig, exact: Packed, threads: int, stored: Weights | None = None) -> Packed:
    """A copy of `exact`; or, if they are given, of the `stored` weights that `exact` was rounded from."""
    capacity = Capacity(PANEL, TEXTS * ceil_div(TEXT_TOKENS, PANEL), TEXTS, TEXTS)
    arena, linears = Arena(), {}
    with closing(Workspace(config, exact, capacity, threads)) as space:
        for name, (centres, spreads) in _measure_inputs(config, exact, capacity, space).items():
            old = pack_linear(config, stored, name, False, Arena()) if stored else exact.linears[name]
            groups, count = ceil_div(len(centres), GROUP), len(old.panels)
            for_weights, for_inputs = (
                arena.floats(np.pad([centres, factors], ((0, 0), (0, -len(centres) % GROUP))))
                for factors in (spreads, 1 / spreads)
            )
            panels = arena.zeros(count * groups * WEIGHT_STEP * PANEL, np.int32).reshape(count, -1, PANEL)
            bias = arena.floats(old.bias)
            arrays = {"source": old.panels, "target": panels, "bias": bias, "smoothing": for_weights}
            op = old.fields() | {field: address(array) for field, array in arrays.items()}
            space.execute(op_table([op | {"kind": Kind.QUANTIZE, "size": len(centres)}]), threads)
            linears[name] = old._replace(panels=panels, bias=bias, format=Format.BYTES, smoothing=for_inputs)
    return replace(exact, linears=linears)


def _measure_inputs(
    config: ModelConfig, exact: Packed, capacity: Capacity, space: Workspace
) -> dict[str, tuple[Floats, Floats]]:
    """The centre and the spread of each input of each linear layer."""
    program = record(config, exact, capacity, keep_inputs=True)
    seen: dict[str, list[Floats]] = {name: [] for name in program.inputs}
    tokens = [text * min(config.vocab_size, 1000) // TEXTS for text in range(TEXTS)]  # Low ids are common.
    for position in range(min(TEXT_TOKENS, config.context)):
        specs = [
            SampleSpec(inverse_temperature=1.0, noise_key=noise_key(0, position, text))
            for text in range(TEXTS)
        ]
        chunks = [
            Chunk([tokens[text]], position, range(text, capacity.blocks, TEXTS), [specs[text]])
            for text in range(TEXTS)
        ]
        tokens = [max(result.token, 0) for result in space.step(program, chunks)]
        if position or config.context == 1:  # Many models have huge outliers at position 0.
            for name, buffer in program.inputs.items():
                seen[name].append(buffer.rows[:TEXTS, : buffer.size].copy())

    measured = {}
    for name in program.inputs:
        rows = np.nan_to_num(np.concatenate(seen.pop(name)), copy=False, posinf=0, neginf=0)
        deviations = rows.std(axis=0)
        measured[name] = (
            rows.mean(axis=0),
            np.sqrt(deviations + DEVIATION_FLOOR_SHARE * deviations.mean() + 1e-12),
        )
    return measured
