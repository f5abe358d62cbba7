"""What the kernels work in: their state, a step's tables, the KV pool and the worker pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.kernels import attention, sampler
from gptserve.backends.cpu.kernels.quantizing import GROUP
from gptserve.backends.cpu.kernels.records import STATE, Activation, Format
from gptserve.backends.cpu.kernels.replay import RANGES, SLOT_WORDS
from gptserve.backends.cpu.language.target import BFLOAT16_DOT, LANES, PANEL
from gptserve.backends.cpu.runtime.compilation import compiled_replay
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.recorder import Program
from gptserve.backends.cpu.runtime.worker_pool import WorkerPool
from gptserve.backends.cpu.weights.packing import Packed, depth_of
from gptserve.backends.interface import Capacity, Chunk, SampledToken
from gptserve.backends.tables import RESULT, Layout, StepTables
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.config import ModelConfig
from gptserve_model.from_config import graph_of

# A worker is woken only for more work than the waking costs. That cost is an estimate.
MULTIPLY_ADDS_PER_WORKER = 2 * 10**6


class BlockShape(NamedTuple):
    """One block of the KV pool, in words. These are fields of the kernels' state.

    Heads are padded to whole panels, so a block may be larger than its keys and values alone.
    """

    key_depth: int
    value_depth: int
    value_panels: int
    head_stride: int
    block_stride: int

    @classmethod
    def of(cls, config: ModelConfig, paired: bool) -> "BlockShape":
        key_depth, value_depth = depth_of(config.head_size, paired), depth_of(PANEL, paired)
        value_panels = ceil_div(config.head_size, PANEL)
        head_stride = (key_depth + value_panels * value_depth) * PANEL
        return cls(
            key_depth, value_depth, value_panels, head_stride, config.layers * config.kv_heads * head_stride
        )


class Workspace:
    """The memory and threads in which any program of one model can be executed.

    KV has the precision of the embedding in `weights`.
    """

    def __init__(self, config: ModelConfig, weights: Packed, capacity: Capacity, threads: int) -> None:
        self._arena = arena = Arena()
        self._rotary = weights.floats.get("rotary")
        self._token_work = sum(layer.shape[0] * layer.shape[1] for layer in weights.linears.values())
        paired = weights.embedding.format == Format.PAIRS
        block = BlockShape.of(config, paired)

        layout = Layout.plan(graph_of(config), capacity, capacity.step_tokens, span_rows=PANEL)
        self.tables = StepTables(layout, arena.zeros(layout.words, np.int32))
        self._results = arena.zeros(capacity.samples + capacity.run_rows, RESULT)
        head_room, score_stride = (block.value_panels + 1) * PANEL, round_up(config.context, 32) + 16
        quantizing_words = GROUP * LANES + max(layer.shape[1] for layer in weights.linears.values())
        scratch = max(
            attention.scratch_words(head_room, score_stride),
            sampler.scratch_words(config.vocab_size),
            quantizing_words,
        )
        scratch = round_up(scratch, SLOT_WORDS)
        fixed = {
            **{name: address(view) for name, view in self.tables.views.items()},
            **block._asdict(),
            "results": address(self._results),
            "counters": address(arena.zeros(RANGES + threads * SLOT_WORDS, np.int32)),
            "scratch": address(arena.zeros(threads * scratch)),
            "scratch_stride": scratch,
            "zeros": address(arena.zeros(config.head_size + PANEL)),
            "context": config.context,
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "head_size": config.head_size,
            "activation": Activation[config.activation.upper()],
            "rotary": address(self._rotary),
            "head_room": head_room,
            "score_stride": score_stride,
            "norm_eps": config.norm_eps,
            "score_scale": config.score_scale,
            "embedding_scale": config.embedding_scale,
            "gated": config.gated,
            "centred": config.norm == "layernorm",
            "kv_format": weights.embedding.format,
            "paired": paired,
            "narrow": paired and BFLOAT16_DOT,
        }
        self._state = state = arena.zeros(1, STATE)
        self.pool = arena.zeros(capacity.blocks * block.block_stride)
        for name, value in (fixed | {"pool": address(self.pool)}).items():
            state[name] = value
        self._address = address(state)
        self._step_threads = state["threads"]
        self._ops: NDArray[np.void] | None = None
        self._worker_pool = WorkerPool(self._address, threads)

    def step(self, program: Program, chunks: Sequence[Chunk]) -> list[SampledToken]:
        self.tables.fill(chunks)
        rows = self.tables.row_count + len(chunks[0].run_keys)
        self.execute(program.ops, rows * self._token_work // MULTIPLY_ADDS_PER_WORKER)
        return self.tables.read(self._results)

    def execute(self, ops: NDArray[np.void], workers: int) -> None:
        """One call into the kernels, with at most this many threads beside the caller's."""
        # The kernels are compiled no sooner than this, because memory is at its peak while a model is loaded.
        replay = compiled_replay()
        if ops is not self._ops:
            self._ops, self._state["ops"], self._state["op_count"] = ops, address(ops), len(ops)
        self._step_threads[0] = 1 + min(workers, len(self._worker_pool))
        self._worker_pool.wake(workers)
        replay(self._address, 0)

    def close(self) -> None:
        self._worker_pool.close()
