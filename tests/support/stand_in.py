"""A runner that looks to the engine as a GPU's does, for tests too long for Triton's interpreter.

It has the GPU's capacity and queue. The CPU's kernels do its arithmetic, and runs are written out plainly.
"""

from collections import deque
from functools import cache

import numpy as np
import torch

from gptserve.backends.cpu.runner import CpuRunner
from gptserve.backends.cpu.weights.preparing import pack_model
from gptserve.backends.cuda.sizing import plan_capacity
from gptserve.backends.interface import ADJUSTMENT, fed_back
from gptserve.backends.lowering.lower import lower
from gptserve.backends.noise import COUNTERS


class StandInRunner:
    backend, device = "stand-in", "cpu"
    batch_invariant, draft_pays = True, False

    def __init__(self, model, settings):
        self.dtype = "float32" if settings.dtype == "auto" else settings.dtype
        program = lower(model, interleaved=True).program
        self.capacity = self._buffers = plan_capacity(program, settings, getattr(torch, self.dtype), None)
        roomy = settings.model_copy(update={"max_batch": 8 * settings.max_batch, "kv_memory": None})
        self._cpu = CpuRunner(
            pack_model(model, "float32" if self.dtype == "float32" else "bfloat16", 1), roomy, 1
        )
        self.graph, self.read_back, self.pool = self._cpu.graph, self._cpu.read_back, self._cpu.pool
        self.logits, self.close = self._cpu.logits, self._cpu.close
        self._parts = self.capacity.block_size // self._cpu.capacity.block_size
        self._queue, self._last = deque(), []
        self.launches = self.launches_ahead = 0

    def make_draft(self):
        return None

    def step(self, chunks):
        return self.launch(chunks)()

    def hidden_states(self, chunks, rows):
        for queued in self._queue:
            queued()
        return self._cpu.hidden_states([self._in_small_blocks(chunk) for chunk in chunks], rows)

    def launch(self, chunks):
        """Nothing is computed before it is waited for, as on a device that is far behind its host."""
        assert len(self._queue) < 2
        assert sum(len(chunk.tokens) for chunk in chunks) <= self._buffers.step_tokens
        assert sum(len(chunk.specs) for chunk in chunks) <= self._buffers.samples
        assert sum(chunk.run for chunk in chunks) <= self._buffers.run_rows
        self.launches += 1
        self.launches_ahead += len(self._queue)
        mine = [self._in_small_blocks(chunk) for chunk in chunks]

        @cache
        def compute():
            known = {fed_back(index): max(0, one.token) for index, one in enumerate(self._last)}
            self._last = self._compute(
                [chunk._replace(tokens=[known[t] if t < 0 else t for t in chunk.tokens]) for chunk in mine]
            )
            return self._last

        def wait():
            assert self._queue.popleft() is compute
            return compute()

        self._queue.append(compute)
        return wait

    def _in_small_blocks(self, chunk):
        end = chunk.position + len(chunk.tokens) + chunk.run
        needed = self.capacity.blocks_for(min(end, self.graph.context))
        assert len(chunk.blocks) >= needed and (
            not self.capacity.sliding or len(chunk.sliding_blocks) >= needed
        )
        blocks, sliding_blocks = (
            [block * self._parts + part for block in large for part in range(self._parts)]
            for large in (chunk.blocks, chunk.sliding_blocks)
        )
        most = self._cpu.capacity.blocks_for(self.graph.context)
        return chunk._replace(blocks=blocks[:most], sliding_blocks=sliding_blocks[:most])

    def _compute(self, chunks):
        results = [[] for _ in chunks]
        going_on = dict(enumerate(chunks))
        while going_on:
            sampled = iter(self._cpu.step([chunk._replace(run=0) for chunk in going_on.values()]))
            for index, chunk in going_on.items():
                results[index] += [next(sampled) for _ in chunk.specs]
            going_on = {i: self._next(c, max(0, results[i][-1].token)) for i, c in going_on.items() if c.run}
        return [one for result in results for one in result]

    def _next(self, chunk, token):
        spec, end = chunk.specs[-1], chunk.position + len(chunk.tokens)
        spec = spec._replace(noise_counter=(spec.noise_counter + 1) % COUNTERS)
        if spec.has_penalties:
            rows = {row[0]: row for row in ([] if spec.adjustments is None else spec.adjustments.tolist())}
            _, _, bias, count = rows.get(token, (0, 0, 0, 0))
            rows[token] = token, spec.repetition_penalty, bias, count + 1
            spec = spec._replace(adjustments=np.array(list(rows.values()), ADJUSTMENT))
        tokens, position = ([*chunk.tokens[1:], token], 0) if end == self.graph.context else ([token], end)
        return chunk._replace(tokens=tokens, position=position, specs=[spec], run=chunk.run - 1)
