"""The CPU runner: packs the weights and records the forward pass once, so that a step is one call."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.cpu.language.target import PANEL
from gptserve.backends.cpu.runtime.recorder import record
from gptserve.backends.cpu.runtime.workspace import BlockShape, Workspace
from gptserve.backends.cpu.weights.calibration import quantize
from gptserve.backends.cpu.weights.packing import pack
from gptserve.backends.interface import Capacity, Chunk, SampledToken, Step
from gptserve.backends.memory_advice import FOR_BUFFERS, FOR_WEIGHTS, check_pool_fits, if_memory_runs_out
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.model import Model

# In multiply-adds for one thread. A step of prefill takes under a tenth of a second, so that streams flow.
STEP_WORK = 8 * 10**9
MAX_STEP_TOKENS = 2048
RUN_WORK = 15 * 10**7  # two or three milliseconds, which is how long a token may wait for the rest of its run
MAX_RUN_ROWS = 512
READY_TOKENS = 192
DRAFT_PARAMETERS = 8 * 10**6  # a smaller model stays in cache, where reading fewer bytes gains little


class CpuRunner:
    backend = device = "cpu"
    batch_invariant = True

    def __init__(self, model: Model, settings: RunnerSettings, dtype: DtypeName, threads: int) -> None:
        self.dtype = dtype
        self._config, self._threads, self._parameters = model.config, threads, model.parameters
        self.draft_pays = dtype != "int8" and model.parameters >= DRAFT_PARAMETERS
        config, paired = model.config, dtype != "float32"  # int8 keeps its embedding and KV in bfloat16
        block_bytes = 4 * BlockShape.of(config, paired).block_stride
        step_tokens = min(MAX_STEP_TOKENS, STEP_WORK * threads // self._parameters)
        capacity = Capacity.plan(config, settings, PANEL, block_bytes, step_tokens, lazy_pool=True)
        check_pool_fits(capacity.blocks * block_bytes)
        self.capacity = replace(capacity, run_rows=min(MAX_RUN_ROWS, RUN_WORK * threads // self._parameters))

        # Torch only packs. It gets no more threads than it has, since in a forked child those would hang.
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        with if_memory_runs_out(FOR_WEIGHTS):
            stored = model.serving_weights()
            weights = pack(config, stored, paired)
            if dtype == "int8":
                weights = quantize(config, weights, threads, stored)
        self.read_back = weights.read_back
        with if_memory_runs_out(FOR_BUFFERS):
            self._program = record(config, weights, self.capacity)
            self._space = Workspace(config, weights, self.capacity, threads)
        self.pool = self._space.pool
        blocks = self.pool.view(np.int32).reshape(capacity.blocks, -1)
        self._pages = blocks[: capacity.cache_blocks, ::1024]  # a word of each page that may be touched ahead
        self._touched = 0  # blocks

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        picks = self._space.step(self._program, chunks)
        if len(chunks[0].tokens) <= len(chunks[0].specs):  # not while a first token is being waited for
            self._touch_ahead(chunks[-1].blocks[-1])
        return picks

    def make_draft(self) -> Step | None:
        """One client is bound by memory bandwidth, and an int8 copy nearly always picks the same token."""
        if self.dtype == "int8":
            return None
        weights = quantize(self._config, self._program.weights, self._threads)
        return partial(self._space.step, record(self._config, weights, self.capacity))

    def logits(self) -> NDArray[np.float32]:
        logits = self._program.logits
        return logits.rows[: self._space.tables.draw_count, : logits.size].copy()

    def close(self) -> None:
        self._space.close()

    def _touch_ahead(self, block: int) -> None:
        """Take the memory of the next prompt's blocks, one in each step. In a VM, each takes milliseconds."""
        if self._touched < min(block + 1 + READY_TOKENS // PANEL, len(self._pages)):
            self._pages[self._touched] |= 0
            self._touched += 1
