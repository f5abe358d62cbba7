"""The CPU runner: sets the kernels' state up once, and turns each step into one call."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from gptserve.backends.cpu import attention, sampler
from gptserve.backends.cpu.compilation import compiled_replay
from gptserve.backends.cpu.memory import Arena, address, depth_of, round_up
from gptserve.backends.cpu.recorder import Recorder
from gptserve.backends.cpu.records import STATE, Activation
from gptserve.backends.cpu.replay import RANGES, SLOT
from gptserve.backends.cpu.target import BFLOAT16_DOT, PANEL
from gptserve.backends.runner import Capacity, Chunk, Pick
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve.backends.tables import PICK, Layout, StepTables
from gptserve_model.model import Model
from gptserve_model.transformer import forward
from gptserve_model.weights import Readable

# In multiply-adds for one thread. A step of prefill is about a tenth of a second of work, so that
# streams keep flowing; and a helper is woken only for more work than the waking costs.
STEP_WORK = 8 * 10**9
HELPER_WORK = 2 * 10**6
MAX_STEP_TOKENS = 2048


class CpuRunner:
    backend = device = "cpu"

    def __init__(self, model: Model, settings: RunnerSettings, dtype: DtypeName, threads: int) -> None:
        self.dtype = dtype
        self._replay = compiled_replay()
        self._parameters = model.parameters
        self._arena = arena = Arena()
        config, paired = model.config, dtype == "bfloat16"

        key_depth, value_depth = depth_of(config.head_size, paired), depth_of(PANEL, paired)
        value_panels = -(-config.head_size // PANEL)
        head_stride = (key_depth + value_panels * value_depth) * PANEL
        block_stride = config.layers * config.kv_heads * head_stride
        step_tokens = min(MAX_STEP_TOKENS, STEP_WORK * threads // self._parameters)
        self.capacity = capacity = Capacity.plan(config, settings, PANEL, 4 * block_stride, step_tokens)

        torch.set_num_threads(threads)  # for packing; steps do not use torch
        weights = model.serving_weights()
        recorder = Recorder(config, weights, capacity, arena, paired)
        self._logits = forward(config, recorder)
        self.read_back: Readable = recorder.read_back
        ops, op_count = recorder.finish(self._logits)

        layout = Layout.plan(config, capacity, capacity.step_tokens, span_rows=PANEL)
        self._tables = StepTables(layout, arena.zeros(layout.words, np.int32))
        self._picks = arena.zeros(capacity.sequences, PICK)
        head_room, score_stride = (value_panels + 1) * PANEL, round_up(config.context, 32) + 16
        scratch = max(
            attention.scratch_words(head_room, score_stride), sampler.scratch_words(config.vocab_size)
        )
        scratch = round_up(scratch, SLOT)
        state = arena.zeros(1, STATE)
        fixed = {
            **{name: address(view) for name, view in self._tables.views.items() if name != "row_blocks"},
            "picks": address(self._picks),
            "ops": ops,
            "op_count": op_count,
            "counters": address(arena.zeros(RANGES + threads * SLOT, np.int32)),
            "scratch": address(arena.zeros(threads * scratch)),
            "scratch_stride": scratch,
            "zeros": recorder.zeros,
            "heads": config.heads,
            "kv_heads": config.kv_heads,
            "head_size": config.head_size,
            "activation": Activation[config.activation.upper()],
            "rotary": arena.floats(weights["rotary"]) if "rotary" in weights else 0,
            "block_stride": block_stride,
            "key_depth": key_depth,
            "value_depth": value_depth,
            "value_panels": value_panels,
            "head_stride": head_stride,
            "head_room": head_room,
            "score_stride": score_stride,
            "norm_eps": config.norm_eps,
            "score_scale": config.score_scale,
            "embedding_scale": config.embedding_scale,
            "gated": config.gated,
            "centred": config.norm == "layernorm",
            "paired": paired,
            "narrow": paired and BFLOAT16_DOT,
        }
        self.pool = arena.zeros(capacity.blocks * block_stride)
        for name, value in (fixed | {"pool": address(self.pool)}).items():
            state[name] = value
        self._address = address(state)
        self._step_threads = state["threads"]

        self._closed = False
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._helpers = [
            threading.Thread(target=self._help, args=(thread,), name=f"gptserve-cpu-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def step(self, chunks: Sequence[Chunk]) -> list[Pick]:
        self._tables.fill(chunks)
        work = sum(len(chunk.tokens) for chunk in chunks) * self._parameters
        alarms = self._alarms[: work // HELPER_WORK]
        self._step_threads[0] = 1 + len(alarms)
        for alarm in alarms:
            if not alarm.is_set():
                alarm.set()
        self._replay(self._address, 0)
        return self._tables.read(self._picks)

    def logits(self) -> NDArray[np.float32]:
        start = ctypes.cast(self._logits.address, ctypes.POINTER(ctypes.c_float))
        rows = np.ctypeslib.as_array(start, (self._tables.draw_count, self._logits.stride))
        return rows[:, : self._logits.size].copy()

    def close(self) -> None:
        self._closed = True
        for alarm, helper in zip(self._alarms, self._helpers, strict=True):
            alarm.set()
            helper.join()

    def _help(self, thread: int) -> None:
        alarm = self._alarms[thread - 1]
        while not self._closed:
            alarm.wait()
            alarm.clear()
            self._replay(self._address, thread)
