"""What the kernels work in: their state, a step's tables, the KV pool and the worker pool."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.layout.records import PIECE, STATE, Format
from gptserve.backends.cpu.layout.sizes import (
    GROUP,
    PARTIAL_WORDS_PER_THREAD,
    PIECES_PER_THREAD,
    RANGES,
    SLOT_WORDS,
    depth_of,
    scratch_words,
)
from gptserve.backends.cpu.layout.target import BFLOAT16_DOT, PANEL
from gptserve.backends.cpu.runtime.compilation import compiled_replay
from gptserve.backends.cpu.runtime.kv_pool import BlockLayout, KvPool
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.worker_pool import WorkerPool
from gptserve.backends.interface import Capacity, Chunk, SampledToken
from gptserve.backends.lowering.program import Program
from gptserve.backends.tables import RESULT, Layout, StepTables, read_results
from gptserve_model.arithmetic import round_up
from gptserve_model.graph.cost import token_cost
from gptserve_model.graph.operations import Attention

# A worker is woken only for more work than the waking costs. That cost is an estimate.
MULTIPLY_ADDS_PER_WORKER = 2 * 10**6


def token_work(program: Program) -> int:
    """The multiply-adds of a token's matmuls, with only the experts that it chooses."""
    cost = token_cost(program.graph)
    return max(1, cost.layers + cost.head)


class Workspace:
    """The memory and threads in which any table of one program can be executed. `paired` KV is bfloat16."""

    def __init__(
        self, program: Program, paired: bool, capacity: Capacity, threads: int, pool: KvPool | None = None
    ) -> None:
        self.capacity, self.threads = capacity, threads
        self._arena = arena = Arena()
        self._token_work = token_work(program)
        graph, cache = program.graph, program.cache
        self.pool = pool or KvPool(BlockLayout.of(cache, paired), capacity)

        layout = Layout.plan(graph, capacity, capacity.step_tokens, span_rows=PANEL)
        self.tables = StepTables(layout, arena.zeros(layout.words, np.int32))
        self._results = arena.zeros(capacity.samples + capacity.run_rows, RESULT)
        head_size = max((max(layer.key_size, layer.value_size) for layer in cache.layers), default=0)
        head_room = round_up(head_size, PANEL) + PANEL
        attentions = [node for node in graph.nodes if isinstance(node, Attention)]
        group = max((node.heads // node.kv_heads for node in attentions), default=0)
        partial_words = threads * PARTIAL_WORDS_PER_THREAD if threads > 1 else 0
        inputs = round_up(max((matmul.source.width for matmul in program.matmuls), default=0), GROUP)
        scratch = round_up(scratch_words(head_room, group, graph.vocab_size, inputs), SLOT_WORDS)
        fixed = {
            "threads": 1,
            **{name: address(view) for name, view in self.tables.views.items()},
            "results": address(self._results),
            "counters": address(arena.zeros(RANGES + threads * SLOT_WORDS, np.int32)),
            "scratch": address(arena.zeros(threads * scratch)),
            "scratch_stride": scratch,
            "zeros": address(arena.zeros(head_room)),
            "context": graph.context,
            "kv_format": Format.PAIRS if paired else Format.FLOATS,
            "value_depth": depth_of(PANEL, paired),
            "lag_width": cache.lag_width,
            "head_room": head_room,
            "pieces": address(arena.zeros(capacity.step_tokens + threads * PIECES_PER_THREAD, PIECE)),
            "partials": address(arena.zeros(partial_words)),
            "partial_words": partial_words,
            "paired": paired,
            "narrow": paired and BFLOAT16_DOT,
        }
        self._state = state = arena.zeros(1, STATE)
        for name, value in fixed.items():
            state[name] = value
        self.address = address(state)
        self._step_threads = state["threads"]
        self._entries: NDArray[np.void] | None = None
        self._worker_pool = WorkerPool(self.address, threads)

    def step(self, entries: NDArray[np.void], chunks: Sequence[Chunk]) -> list[SampledToken]:
        self.tables.fill(chunks)
        rows = self.tables.row_count + chunks[0].run
        self.execute(entries, rows * self._token_work // MULTIPLY_ADDS_PER_WORKER)
        return self.results()

    def results(self) -> list[SampledToken]:
        return read_results(self._results, self.tables.scored)

    def use(self, entries: NDArray[np.void]) -> None:
        """Make this the table that the kernels replay."""
        self._entries = entries
        self._state["entries"], self._state["entry_count"] = address(entries), len(entries)

    def execute(self, entries: NDArray[np.void], workers: int) -> None:
        """One call into the kernels, with at most this many threads beside the caller's."""
        # The kernels are compiled no sooner than this, because memory is at its peak while a model is loaded.
        replay = compiled_replay()
        if entries is not self._entries:
            self.use(entries)
        self._step_threads[0] = 1 + min(workers, len(self._worker_pool))
        self._worker_pool.wake(workers)
        replay(self.address, 0)

    def close(self) -> None:
        self._worker_pool.close()
