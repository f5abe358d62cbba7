"""Serves a module by calling it for each new token: on the whole prefix, or from its own cache."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve.backends.ceilings import measure_with_torch
from gptserve.backends.interface import NO_TOKEN, BlockBytes, Capacity, Ceilings, Chunk, SampledToken
from gptserve.backends.memory_advice import FOR_WEIGHTS, if_memory_runs_out
from gptserve.backends.module.cached_decoding import find_cached_decoder
from gptserve.backends.reference.runner import sample
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.errors import GptserveError
from gptserve_model.graph.graph import Graph
from gptserve_model.importing.modules.blame import described
from gptserve_model.importing.modules.stand_in import Copier
from gptserve_model.model import logit_mask
from gptserve_model.module_model import ModuleModel
from gptserve_model.weights import Readable

log = logging.getLogger(__name__)

BLOCK_SIZE = 16  # It is not tuned, since a block holds nothing but ids.
# The engine takes a step of a minute for a hang. This many parameters times tokens take a quarter of that at
# 70 Gop/s, which is two cores' speed, or at the 4 Top/s of a small GPU.
STEP_WORK = {"cpu": 2**39, "cuda": 2**45}

States = dict[tuple[int, bytes], Any]  # A sequence's key is the slot of its last token, and its tokens.


class ModuleRunner:
    """A `Runner` whose pool holds token ids, so that a chunk's blocks spell its prefix.

    Each sequence has a forward pass of its own, so its tokens never depend on the batch.
    """

    backend = "module"
    dtype: DtypeName = "float32"
    batch_invariant = draft_pays = False  # A pass over guesses is longer, which changes the last bits.
    graph: Graph | None = None

    def __init__(self, model: ModuleModel, settings: RunnerSettings, device: str, threads: int) -> None:
        if settings.dtype not in ("auto", self.dtype):
            raise GptserveError(
                f"--dtype {settings.dtype} is not available on the module backend, which {model.name} needs "
                f"({model.reason}); use {self.dtype}"
            )
        self.device, self._threads = device, threads
        self.read_back: Readable = {}
        with if_memory_runs_out(FOR_WEIGHTS):
            # Its weights are its own, so training the original further does not change what is served.
            place = torch.empty(0, device=device).device
            self._lm = Copier(place, share=False).copy(model.lm)
        self._mask = logit_mask(model.info)

        context = model.lm.context
        affordable = STEP_WORK.get(device, STEP_WORK["cpu"]) // max(1, model.parameters * context)
        settings = settings.model_copy(update={"max_batch": max(1, min(settings.max_batch, affordable))})
        # Prefill only stores ids, so every sequence may bring a whole context to each step.
        step_tokens = settings.max_batch * context
        self.capacity = Capacity.plan(context, settings, BLOCK_SIZE, BlockBytes(BLOCK_SIZE * 8), step_tokens)
        self._pool = np.zeros(self.capacity.tokens, np.int64)
        self._logits: list[Tensor] = []
        self._decoder = find_cached_decoder(self._lm, device)
        self._states: States = {}  # A sequence that sat the last step out has none, and is read again.
        how = "takes one request at a time" if self._decoder else "reads the whole text again for each token"
        log.warning(
            "%s is served by its own module, which %s and is slow. The cause: %s",
            model.name,
            how,
            model.reason,
        )

    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        torch.set_num_threads(self._threads)
        all_slots = [self._store(chunk) for chunk in chunks]
        self._logits, sampled = [], []
        states, self._states = self._states, {}
        for chunk, slots in zip(chunks, all_slots, strict=True):
            if not chunk.specs:
                continue
            try:
                logits = self._last_logits(chunk, slots, states)
            except Exception as error:  # The author's code can raise anything, and other requests go on.
                log.error("The module failed on %d tokens: %s", len(slots), described(error))
                problem = f"the model's own code raised {type(error).__name__}; the log names the line"
                sampled += [SampledToken(NO_TOKEN, problem=problem)] * len(chunk.specs)
                continue
            self._logits.append(logits)
            sampled += map(sample, logits, chunk.specs)
        return sampled

    def hidden_states(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        raise GptserveError("a module shows only its logits")

    def make_draft(self) -> None:
        return None

    def logits(self) -> NDArray[np.float32]:
        return torch.cat([torch.empty(0, self._lm.vocab_size, device="cpu"), *self._logits]).numpy()

    def measure_ceilings(self) -> Ceilings:
        return measure_with_torch(self.device, self.dtype)

    def close(self) -> None:
        """There are no threads to stop."""

    def _store(self, chunk: Chunk) -> NDArray[np.int64]:
        """Returns the slots of the chunk's sequence, from position 0 to the chunk's end."""
        blocks, offsets = np.divmod(np.arange(chunk.position + len(chunk.tokens)), BLOCK_SIZE)
        slots: NDArray[np.int64] = np.array(chunk.blocks)[blocks] * BLOCK_SIZE + offsets
        self._pool[slots[chunk.position :]] = chunk.tokens
        return slots

    def _last_logits(self, chunk: Chunk, slots: NDArray[np.int64], states: States) -> Tensor:
        """[specs, vocabulary], after each of the chunk's tokens that has a spec."""
        tokens, count = self._pool[slots], len(chunk.specs)
        ids, lm = torch.from_numpy(tokens)[None].to(self.device), self._lm
        if self._decoder:
            decodes = len(chunk.tokens) == 1 < len(tokens)
            state = states.pop((slots[-2], tokens[:-1].tobytes()), None) if decodes else None
            logits, state = self._decoder.advance(ids[0] if state is None else ids[0, -1:], state)
            logits, self._states[slots[-1], tokens.tobytes()] = logits[-count:], state
        elif lm.last_logits:
            ends = range(len(tokens) - count + 1, len(tokens) + 1)
            logits = torch.cat([lm.last_logits(ids[:, :end]) for end in ends])
        else:
            logits = lm.logits(ids)[0, -count:]
        logits = logits.to("cpu", copy=True)  # A view would keep the logits of all positions alive.
        return logits if self._mask is None else logits + self._mask
