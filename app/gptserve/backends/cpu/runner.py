"""The CPU runner: writes a packed model's table once, so that a step is one call."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.emitting.emitter import Table, emit
from gptserve.backends.cpu.layout.target import PANEL
from gptserve.backends.cpu.runtime.kv_pool import BlockLayout
from gptserve.backends.cpu.runtime.micro_batches import MicroBatches
from gptserve.backends.cpu.runtime.workspace import Workspace, token_work
from gptserve.backends.cpu.weights.packed import PackedModel
from gptserve.backends.interface import Capacity, Ceilings, Chunk, SampledToken, Step
from gptserve.backends.lowering.hidden_states import matmul_for_every_token, without_head
from gptserve.backends.memory_advice import FOR_BUFFERS, check_pool_fits, if_memory_runs_out
from gptserve.backends.settings import INTEGER_DTYPES, RunnerSettings
from gptserve_model.graph.graph import Graph

if TYPE_CHECKING:
    from gptserve_model.weights import Readable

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


def draft_pays(model: PackedModel) -> bool:
    return model.dtype not in INTEGER_DTYPES and token_work(model.program) >= MIN_DRAFT_MULTIPLY_ADDS


class CpuRunner:
    """A `Runner` on the Numba kernels, with runs for a tiny model and a rounded draft for a larger one."""

    backend = device = "cpu"
    batch_invariant = True

    def __init__(self, model: PackedModel, settings: RunnerSettings, threads: int) -> None:
        self.dtype, self.draft_pays = model.dtype, draft_pays(model)
        self._model, self._threads = model, threads
        program, weights = model.program, model.weights
        work, paired = token_work(program), weights.paired
        block_bytes = BlockLayout.of(program.cache, paired).bytes
        step_tokens = min(MAX_STEP_TOKENS, STEP_MULTIPLY_ADDS * threads // work)
        capacity = Capacity.plan(
            program.graph.context, settings, PANEL, block_bytes, step_tokens, lazy_pool=True
        )
        check_pool_fits(capacity.pool_bytes(block_bytes))
        self.capacity = replace(capacity, run_rows=min(MAX_RUN_ROWS, RUN_MULTIPLY_ADDS * threads // work))

        self.graph: Graph | None = program.graph
        with if_memory_runs_out(FOR_BUFFERS), ExitStack() as on_failure:
            self._space = on_failure.enter_context(
                closing(Workspace(program, paired, self.capacity, threads))
            )
            self._table = emit(program, weights, self._space)
            on_failure.pop_all()
        self._micro_batches, self._was_split = MicroBatches(model, self._space), False
        self.pool = self._space.pool.memory
        blocks = self._space.pool.main.view(np.int32)
        self._pages = blocks[: capacity.cache_blocks, ::PAGE_WORDS]  # This has one word of each page.
        self._prefaulted_blocks = 0

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        if batches := self._micro_batches.split(chunks):
            results = self._micro_batches.step(batches)
        else:
            results = self._space.step(self._table.entries, chunks)
        self._was_split = bool(batches)
        if len(chunks[0].tokens) <= len(chunks[0].specs):  # A prefill's first token must not wait for this.
            self._prefault(chunks[-1].blocks[-1])
        return results

    def hidden_states(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        table = self._table_without_head
        self._space.step(table.entries, chunks)
        return table.logits.memory[list(rows), : table.logits.width]

    @property
    def read_back(self) -> "Readable":
        from gptserve.backends.cpu.weights.unpacking import read_back  # It needs torch.

        return read_back(self._model.weights)

    def make_draft(self) -> Step | None:
        if not self._model.draft:
            from gptserve.backends.cpu.weights.preparing import with_draft  # It needs torch.

            self._model = with_draft(self._model, self._threads)
        if not self._model.draft:
            return None
        table = emit(self._model.program, self._model.draft, self._space)
        return lambda chunks: self._space.step(table.entries, chunks)

    def logits(self) -> NDArray[np.float32]:
        if self._was_split:
            return self._micro_batches.logits()
        return self._table.logits.values(self._space.tables.spec_count)

    def measure_ceilings(self) -> Ceilings:
        from gptserve.backends.cpu import ceilings  # It needs torch.

        return ceilings.measure(self.dtype, self._threads)

    def close(self) -> None:
        self._space.close()

    @cached_property
    def _table_without_head(self) -> Table:
        weights = self._model.weights
        linears = {matmul_for_every_token(matmul): layers for matmul, layers in weights.linears.items()}
        with if_memory_runs_out(FOR_BUFFERS):
            return emit(without_head(self._model.program), replace(weights, linears=linears), self._space)

    def _prefault(self, block: int) -> None:
        """Touch the pages of the next prompt's blocks, one block in each step.

        In a virtual machine, page faults were a third of the time to a first token.
        """
        if self._prefaulted_blocks < min(block + 1 + PREFAULT_TOKENS // PANEL, len(self._pages)):
            self._pages[self._prefaulted_blocks] |= 0
            self._prefaulted_blocks += 1
