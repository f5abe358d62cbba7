"""The CPU runner: packs the weights and writes its table once, so that a step is one call."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.cpu import ceilings
from gptserve.backends.cpu.emitting.emitter import emit
from gptserve.backends.cpu.language.target import PANEL
from gptserve.backends.cpu.runtime.kv_pool import BlockLayout
from gptserve.backends.cpu.runtime.workspace import Workspace, token_work
from gptserve.backends.cpu.weights.calibration import quantize
from gptserve.backends.cpu.weights.packing import pack
from gptserve.backends.interface import Capacity, Ceilings, Chunk, SampledToken, Step
from gptserve.backends.lowering.lower import lower
from gptserve.backends.memory_advice import FOR_BUFFERS, FOR_WEIGHTS, check_pool_fits, if_memory_runs_out
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.graph.graph import Graph
from gptserve_model.model import Model

# These two are for one thread, which peaks at 115 billion multiply-adds a second in float32 on the machine of
# docs/performance.md. A step of prefill then takes under a tenth of a second, so that streams keep flowing.
STEP_MULTIPLY_ADDS = 8 * 10**9
# A run takes two or three milliseconds, which is how long its first token waits for its last.
RUN_MULTIPLY_ADDS = 15 * 10**7
# These bound the buffers and tables of a model so small that the budgets above would not.
MAX_STEP_TOKENS = 2048
MAX_RUN_ROWS = 512
PREFAULT_TOKENS = 192  # This has room for a request of the standard load, which is 188 tokens.
PAGE_WORDS = 1024
# A smaller model stays in cache, where reading fewer bytes gains little. The threshold is an estimate.
MIN_DRAFT_MULTIPLY_ADDS = 8 * 10**6


class CpuRunner:
    """A `Runner` on the Numba kernels, with runs for a tiny model and an int8 draft for a larger one."""

    backend = device = "cpu"
    batch_invariant = True

    def __init__(self, model: Model, settings: RunnerSettings, dtype: DtypeName, threads: int) -> None:
        self.dtype, self._threads = dtype, threads
        # Torch only packs. It gets no more threads than it has, since in a forked child those would hang.
        torch.set_num_threads(min(threads, torch.get_num_threads()))
        with if_memory_runs_out(FOR_WEIGHTS):
            lowered = lower(model, interleaved=False)
        self._program = program = lowered.program
        work, paired = token_work(program), dtype != "float32"  # int8 keeps its tables and KV in bfloat16.
        self.draft_pays = dtype != "int8" and work >= MIN_DRAFT_MULTIPLY_ADDS
        block_bytes = BlockLayout.of(program.cache, paired).bytes
        step_tokens = min(MAX_STEP_TOKENS, STEP_MULTIPLY_ADDS * threads // work)
        capacity = Capacity.plan(
            program.graph.context, settings, PANEL, block_bytes, step_tokens, lazy_pool=True
        )
        check_pool_fits(capacity.pool_bytes(block_bytes))
        self.capacity = replace(capacity, run_rows=min(MAX_RUN_ROWS, RUN_MULTIPLY_ADDS * threads // work))

        with if_memory_runs_out(FOR_WEIGHTS):
            weights = pack(lowered, paired)
            if dtype == "int8":
                weights = quantize(program, weights, threads, lowered.tensors)
        self.graph: Graph | None = program.graph
        self.read_back = weights.read_back
        with if_memory_runs_out(FOR_BUFFERS), ExitStack() as on_failure:
            self._space = on_failure.enter_context(
                closing(Workspace(program, paired, self.capacity, threads))
            )
            self._table = emit(program, weights, self._space)
            on_failure.pop_all()
        self.pool = self._space.pool.memory
        blocks = self._space.pool.main.view(np.int32)
        self._pages = blocks[: capacity.cache_blocks, ::PAGE_WORDS]  # This has one word of each page.
        self._prefaulted_blocks = 0

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        results = self._space.step(self._table.entries, chunks)
        if len(chunks[0].tokens) <= len(chunks[0].specs):  # A prefill's first token must not wait for this.
            self._prefault(chunks[-1].blocks[-1])
        return results

    def make_draft(self) -> Step | None:
        """One client is bound by memory bandwidth, and an int8 copy nearly always gives the same token."""
        if self.dtype == "int8":
            return None
        weights = quantize(self._program, self._table.weights, self._threads)
        table = emit(self._program, weights, self._space)
        return lambda chunks: self._space.step(table.entries, chunks)

    def logits(self) -> NDArray[np.float32]:
        return self._table.logits.values(self._space.tables.spec_count)

    def measure_ceilings(self) -> Ceilings:
        return ceilings.measure(self.dtype, self._threads)

    def close(self) -> None:
        self._space.close()

    def _prefault(self, block: int) -> None:
        """Touch the pages of the next prompt's blocks, one block in each step.

        In a virtual machine, page faults were a third of the time to a first token.
        """
        if self._prefaulted_blocks < min(block + 1 + PREFAULT_TOKENS // PANEL, len(self._pages)):
            self._pages[self._prefaulted_blocks] |= 0
            self._prefaulted_blocks += 1
