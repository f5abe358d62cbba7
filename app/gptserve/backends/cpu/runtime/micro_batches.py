"""Data parallelism for a tiny model: each thread takes some of a step's chunks through every layer alone.

Such a model's operations last microseconds, so threads that shared each one would mostly wait for each other.
Its weights come from a cache, so that it costs little for every thread to read them all.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.emitting.emitter import Table, emit
from gptserve.backends.cpu.layout.records import ENTRY, Kind
from gptserve.backends.cpu.runtime.memory import address
from gptserve.backends.cpu.runtime.workspace import Workspace
from gptserve.backends.cpu.weights.packed import PackedModel
from gptserve.backends.interface import Chunk, SampledToken

# These are estimates, and change no result.
MAX_WEIGHT_BYTES = 16 << 20  # A processor's shared cache holds this much.
MAX_MICRO_BATCHES = 16
MAX_ROWS = 256  # With more rows for each thread, an operation is long enough to be shared.
# A thread that lends its core to the event loop leaves its second micro-batch to another. That pays once each
# has this many chunks, with which a tile is nearly as fast as with more.
CHUNKS_TO_SPARE_ONE = 8


class MicroBatches:
    """Runs the steps that suit it on the threads of `space`, and in its KV pool."""

    def __init__(self, model: PackedModel, space: Workspace) -> None:
        self._model, self._space = model, space
        self._threads = space.threads if model.weights.panel_bytes <= MAX_WEIGHT_BYTES else 1
        self._parts: list[tuple[Workspace, Table]] = []  # They are made as they are first needed.
        # This lists the count of a step's micro-batches, and then the addresses of their states.
        self._listing = np.zeros(1 + MAX_MICRO_BATCHES, np.int64)
        self._entries = np.array([(Kind.MICRO_BATCHES, address(self._listing), False)], ENTRY)

    def split(self, chunks: Sequence[Chunk]) -> list[Sequence[Chunk]]:
        """Consecutive chunks with about equal work. It is empty if threads should share each operation."""
        count = min(self._threads, len(chunks), MAX_MICRO_BATCHES)
        if count < max(2, min(self._threads, 4)):
            return []
        if len(chunks) >= 2 * count * CHUNKS_TO_SPARE_ONE:
            count = min(2 * count, MAX_MICRO_BATCHES)
        sums = [0, *accumulate([len(chunk.tokens) + chunk.run for chunk in chunks])]
        cuts, share = [0], sums[-1] / count
        for index, (before, after) in enumerate(pairwise(sums)):
            if index and before + after > 2 * share * len(cuts):
                cuts.append(index)
        bounds = list(pairwise([*cuts, len(chunks)]))
        largest = max([sums[end] - sums[start] for start, end in bounds])
        batches = [chunks[start:end] for start, end in bounds]
        if largest > 1.5 * share or any(sum([len(c.tokens) for c in one]) > MAX_ROWS for one in batches):
            return []
        return batches

    def step(self, batches: Sequence[Sequence[Chunk]]) -> list[SampledToken]:
        while len(self._parts) < len(batches):
            self._add_part()
        for (space, _), chunks in zip(self._parts, batches, strict=False):
            space.tables.fill(chunks)
        self._listing[0] = len(batches)
        self._space.execute(self._entries, len(batches) - 1)
        return [one for space, _ in self._parts[: len(batches)] for one in space.results()]

    def logits(self) -> NDArray[np.float32]:
        """Those of its last step."""
        parts = self._parts[: self._listing[0]]
        return np.concatenate([table.logits.values(space.tables.spec_count) for space, table in parts])

    def _add_part(self) -> None:
        program, weights = self._model.program, self._model.weights
        capacity = replace(self._space.capacity, step_tokens=MAX_ROWS)
        space = Workspace(program, weights.paired, capacity, threads=1, pool=self._space.pool)
        table = emit(program, weights, space)
        space.use(table.entries)
        self._parts.append((space, table))
        self._listing[len(self._parts)] = space.address
