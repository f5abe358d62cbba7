"""The GPU runner. A step is one copy in, a graph for each pass of its runs, one copy out, and one wait."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve.backends.ceilings import measure_with_torch
from gptserve.backends.cuda.emitter import Launch, emit, emit_without_sampling, head_shapes
from gptserve.backends.cuda.packing import PackedWeights
from gptserve.backends.cuda.pool import Pool
from gptserve.backends.cuda.sizing import plan_capacity
from gptserve.backends.cuda.stream import CudaStream, Stream, Work
from gptserve.backends.cuda.tiles import Chip, Tiles, default_tiles, span_rows
from gptserve.backends.cuda.workspace import Workspace
from gptserve.backends.interface import Ceilings, Chunk, SampledToken, Wait
from gptserve.backends.lowering.hidden_states import without_head
from gptserve.backends.lowering.lower import lower
from gptserve.backends.lowering.program import Program
from gptserve.backends.memory_advice import FOR_BUFFERS, FOR_POOL, FOR_WEIGHTS, if_memory_runs_out
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve.backends.tables import RESULT, Layout, StepTables, read_results, words_in
from gptserve_model.graph.graph import Graph
from gptserve_model.model import Model
from gptserve_model.weights import Readable

SMALLEST_BUCKET = 16  # This is one tile of rows.
# This holds a long context's blocks and a grammar's mask, or penalties on 2,000 tokens. The worst case, a
# penalty on every token of the vocabulary, would pin hundreds of megabytes.
PINNED_WORDS_PER_SPEC = 8192
INTERPRETER = Chip(processors=1, generation=9)


class Bucket(NamedTuple):
    """All that is needed to run a pass of up to `tables.layout.rows` tokens."""

    tables: StepTables
    launches: list[Launch]
    replay: Work


class Staging(NamedTuple):
    """Pinned memory for one step on its way to the device and back."""

    tables: Tensor
    results: Tensor


class CudaRunner:
    """A `QueueingRunner` on the Triton kernels, with a CUDA graph for each bucket of rows.

    On the `cpu` device, under Triton's interpreter, it does all the same but capture graphs.
    `chip` chooses tiles as if for another GPU, `tiles` replaces the chip's table, and `stream` stands in
    for the device's queue.
    """

    backend = "cuda"
    batch_invariant, draft_pays = True, False

    def __init__(
        self,
        model: Model,
        settings: RunnerSettings,
        device: str,
        dtype: DtypeName,
        chip: Chip | None = None,
        tiles: Tiles | None = None,
        stream: Stream | None = None,
    ) -> None:
        self.device, self.dtype = device, dtype
        self._stream = stream = stream or (CudaStream() if device == "cuda" else Stream())
        where, precision = stream.device, getattr(torch, dtype)
        lowered = lower(model, interleaved=True)
        program, graph = lowered.program, lowered.program.graph
        self.graph: Graph | None = graph
        self._context = graph.context
        with if_memory_runs_out(FOR_WEIGHTS):
            weights = PackedWeights(lowered, where, precision)
        self.read_back: Readable = weights.read_back

        self.capacity = capacity = plan_capacity(program, settings, precision, stream.memory())
        with if_memory_runs_out(FOR_POOL):
            pool = Pool(program.cache, capacity, where, precision)
        self.pool = pool.memory

        self._sizes = [SMALLEST_BUCKET]
        while self._sizes[-1] < capacity.step_tokens:
            self._sizes.append(min(2 * self._sizes[-1], capacity.step_tokens))
        if device == "cuda" and not chip:
            properties = torch.cuda.get_device_properties(where)
            chip = Chip(properties.multi_processor_count, properties.major)
        self.chip = chip or INTERPRETER
        self.tiles = tiles or default_tiles(self.chip, precision.itemsize)
        shapes = head_shapes(program)
        layouts = [
            Layout.plan(graph, capacity, rows, span_rows(self.tiles, shapes, rows)) for rows in self._sizes
        ]
        with if_memory_runs_out(FOR_BUFFERS):
            tables, results = self._allocate_tables(layouts[-1])
            self.space = Workspace(capacity, precision, weights, pool, tables, results)
            self._logits = self.space.buffer(program.logits)
            launches = emit(program, self.space, layouts, self.chip, self.tiles)
            self.buckets = [self._bucket(*pair) for pair in zip(layouts, launches, strict=True)]
        self._spec_count = 0
        self._program = program
        self._launches_without_head: dict[int, list[Launch]] = {}  # The key is the bucket's rows.

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        return self.launch(chunks)()

    def launch(self, chunks: Sequence[Chunk]) -> Wait:
        first, *later = self._passes(chunks)
        used, scored = first.tables.fill(chunks), first.tables.scored
        self._spec_count = first.tables.spec_count
        stream, staging, answered = self._stream, next(self._stagings), len(scored) * words_in(RESULT)
        # From memory that is not pinned, a copy returns once it has read its source, however long that takes.
        source = torch.from_numpy(self._host_tables[:used])
        if used <= len(staging.tables):
            source = staging.tables[:used]
            source.numpy()[:] = self._host_tables[:used]
        with stream.selected():
            stream.copy(self.space.tables[:used], source)
            for bucket in (first, *later):
                bucket.replay()
            stream.copy(staging.results[:answered], self.space.results[:answered])
            finish = stream.mark()

        def wait() -> list[SampledToken]:
            finish()
            return read_results(staging.results.numpy().view(RESULT), scored)

        return wait

    def hidden_states(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        """Its kernels are launched one by one, so that no server starts more slowly for its graphs."""
        (bucket,), program, space = self._passes(chunks), self._without_head, self.space
        layout, used = bucket.tables.layout, bucket.tables.fill(chunks)
        with self._stream.selected(), if_memory_runs_out(FOR_BUFFERS):
            if layout.rows not in self._launches_without_head:
                launches = emit_without_sampling(program, space, layout, self.chip, self.tiles)
                self._launches_without_head[layout.rows] = launches
            self._stream.copy(space.tables[:used], torch.from_numpy(self._host_tables[:used]))
            for launch in self._launches_without_head[layout.rows]:
                launch.enqueue()
            return space.buffer(program.logits)[list(rows)].cpu().numpy()

    def make_draft(self) -> None:
        """A small model's step on a GPU is bound by launches, which a smaller copy would not save."""

    def logits(self) -> NDArray[np.float32]:
        return self._logits[: self._spec_count].cpu().numpy().copy()

    def measure_ceilings(self) -> Ceilings:
        return measure_with_torch(self.device, self.dtype)

    def close(self) -> None:
        """There are no threads to stop, and torch frees memory in the order of the queue."""

    @cached_property
    def _without_head(self) -> Program:
        return without_head(self._program)

    def _allocate_tables(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """Make the host's memory for steps, and return the device's tables and results."""
        capacity, stream = self.capacity, self._stream
        self._host_tables = np.zeros(layout.words, np.int32)  # Only the pages that a step writes take memory.
        pinned = min(layout.words, layout.sections["lists"].start + capacity.samples * PINNED_WORDS_PER_SPEC)
        results = (capacity.samples + capacity.run_rows) * words_in(RESULT)
        # The host fills or reads one while the device uses the other.
        self._stagings = cycle(
            [Staging(stream.host_words(pinned), stream.host_words(results)) for _ in range(2)]
        )
        return (
            torch.zeros(layout.words, dtype=torch.int32, device=stream.device),
            torch.zeros(results, dtype=torch.int32, device=stream.device),
        )

    def _passes(self, chunks: Sequence[Chunk]) -> list[Bucket]:
        """The bucket of each forward pass. After the first, a pass has a row for each run that goes on."""
        rows, runs = [sum([len(chunk.tokens) for chunk in chunks])], sorted([chunk.run for chunk in chunks])
        if chunks[0].run and len(chunks[0].tokens) == self._context:  # Cropped windows stay whole.
            rows *= 1 + runs[-1]
        else:
            rows += [len(runs) - bisect_right(runs, done) for done in range(runs[-1])]
        return [self.buckets[bisect_left(self._sizes, count)] for count in rows]

    def _bucket(self, layout: Layout, launches: list[Launch]) -> Bucket:
        def launch_all() -> None:
            for launch in launches:
                launch.enqueue()

        return Bucket(StepTables(layout, self._host_tables), launches, self._stream.capture(launch_all))
