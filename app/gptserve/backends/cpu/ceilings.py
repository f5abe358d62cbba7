"""How fast the matmul kernel can go on this CPU when nothing else is in its way."""

import timeit
from contextlib import closing

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.cpu.kernels.records import Kind
from gptserve.backends.cpu.language.target import PANEL, TILE_ROWS
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.recorder import record
from gptserve.backends.cpu.runtime.workspace import Workspace
from gptserve.backends.cpu.weights.calibration import quantize
from gptserve.backends.cpu.weights.packing import pack
from gptserve.backends.interface import Capacity, Ceilings, Chunk
from gptserve.backends.settings import DtypeName
from gptserve_model.config import ModelConfig
from gptserve_model.weights import weight_shapes

WIDTH, ROWS = 512, 4 * TILE_ROWS
STREAMED_BYTES = 768 << 20  # This is more than a cache holds.


def measure(dtype: DtypeName, threads: int) -> Ceilings:
    """Bytes a second with weights that come from memory, and operations a second with weights in cache.

    Torch would understate both, and has no int8.
    """
    # With a head for each thread, each thread's share of the weights fits its own cache.
    heads = {"heads": threads, "kv_heads": threads, "head_size": 128}
    config = ModelConfig.model_validate(
        dict(heads, vocab_size=2, context=ROWS, width=WIDTH, layers=1, mlp_width=2)
    )
    weights = pack(
        config, {name: torch.ones(shape) for name, shape in weight_shapes(config).items()}, dtype != "float32"
    )
    weights = quantize(config, weights, threads) if dtype == "int8" else weights
    capacity, layer = Capacity(PANEL, ROWS, 1, ROWS), weights.linears["layers.0.qkv"]
    program = record(config, weights, capacity)
    ops = np.repeat(
        program.ops[program.ops["kind"] == Kind.LINEAR][:1], STREAMED_BYTES // layer.panels.nbytes
    )
    copies = Arena().zeros(len(ops) * layer.panels.size, np.int32).reshape(len(ops), -1)
    copies[:] = layer.panels.ravel()
    streaming = ops.copy()
    streaming["weight"] = [address(copy) for copy in copies]

    with closing(Workspace(config, weights, capacity, threads)) as space:

        def best_seconds(table: NDArray[np.void], rows: int) -> float:
            space.tables.fill([Chunk([0] * rows, 0, range(ROWS), [])])
            return min(timeit.repeat(lambda: space.execute(table, threads), number=1, repeat=10))

        operations = 2 * len(ops) * ROWS * layer.shape[0] * layer.shape[1]
        return Ceilings(copies.nbytes / best_seconds(streaming, 1), operations / best_seconds(ops, ROWS))
