"""The plain torch backend: runs on any device, and is what the fast ones are checked against."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gptserve.backends.ceilings import measure_with_torch
from gptserve.backends.interface import (
    ADJUSTMENT,
    NO_TOKEN,
    BlockBytes,
    Capacity,
    Ceilings,
    Chunk,
    SampledToken,
    SampleSpec,
)
from gptserve.backends.lowering.cache_shape import cache_shape
from gptserve.backends.memory_advice import FOR_POOL, FOR_WEIGHTS, check_pool_fits, if_memory_runs_out
from gptserve.backends.noise import splitmix, token_hash
from gptserve.backends.reference.paged import PagedInterpreter, PagedSequence
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.graph.graph import Graph
from gptserve_model.model import Model
from gptserve_model.weights import Readable

# Neither is tuned, since this backend is for checking the others.
BLOCK_SIZE = 16
STEP_TOKENS = 512


class ReferenceRunner:
    """A `Runner` in plain torch, whose last bits may depend on the batch."""

    backend = "reference"
    batch_invariant = draft_pays = False

    def __init__(self, model: Model, settings: RunnerSettings, device: str, dtype: DtypeName, threads: int):
        self.device, self.dtype = device, dtype
        self._threads = threads
        precision = getattr(torch, dtype)
        self._graph, tensors = model.for_serving()
        with if_memory_runs_out(FOR_WEIGHTS):
            # A table that is not trained may hold integers or angles, which need float32.
            self._weights = {
                name: tensors[name].to(device, precision if spec.trainable else torch.float32, copy=True)
                for name, spec in self._graph.tensors.items()
            }
        self.graph: Graph | None = self._graph
        self.read_back: Readable = self._weights

        self._cache = cache = cache_shape(self._graph)
        block_bytes = BlockBytes(BLOCK_SIZE * (cache.kv_values * precision.itemsize + cache.lag_width * 4))
        capacity = Capacity.plan(self._graph.context, settings, BLOCK_SIZE, block_bytes, STEP_TOKENS)
        self.capacity = replace(capacity, cache_blocks=0)  # Here a hit would change an answer's last bits.
        if device == "cpu":
            check_pool_fits(capacity.pool_bytes(block_bytes))
        with if_memory_runs_out(FOR_POOL):
            self.pool = torch.empty(capacity.tokens, cache.kv_values, dtype=precision, device=device)
            self._lag_pool = torch.empty(capacity.tokens, cache.lag_width, device=device)
        parts = self.pool.split([layer.values for layer in cache.layers], dim=1) if cache.layers else ()
        self._layer_pools = {
            index: part.unflatten(1, (layer.kv_heads, -1))
            for index, layer, part in zip(self._graph.layers, cache.layers, parts, strict=True)
        }
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        ends = accumulate(len(chunk.tokens) for chunk in chunks)
        picked = [
            row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - len(chunk.specs), end)
        ]
        (logits,) = self._interpreter(chunks).logits_at([self._ids(picked)])
        self._logits = logits.float().cpu()
        specs = [spec for chunk in chunks for spec in chunk.specs]
        return [sample(row, spec) for row, spec in zip(self._logits, specs, strict=True)]

    @torch.inference_mode()
    def hidden_states(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> NDArray[np.float32]:
        (states,) = self._interpreter(chunks).run([self._graph.hidden])
        return states[self._ids(rows)].float().cpu().numpy()

    def make_draft(self) -> None:
        return None

    def logits(self) -> NDArray[np.float32]:
        return self._logits.numpy().copy()

    def measure_ceilings(self) -> Ceilings:
        return measure_with_torch(self.device, self.dtype)

    def close(self) -> None:
        """There are no threads to stop."""

    def _interpreter(self, chunks: Sequence[Chunk]) -> PagedInterpreter:
        torch.set_num_threads(self._threads)
        tokens: list[int] = []
        positions: list[int] = []
        sequences = []
        for chunk in chunks:
            known = torch.arange(chunk.position + len(chunk.tokens))
            slots = torch.tensor(chunk.blocks)[known // BLOCK_SIZE] * BLOCK_SIZE + known % BLOCK_SIZE
            rows = slice(len(tokens), len(tokens) + len(chunk.tokens))
            sequences.append(PagedSequence(rows, slots.to(self.pool.device)))
            tokens += chunk.tokens
            positions += range(chunk.position, len(known))
        return PagedInterpreter(
            self._graph, self._weights, self._ids(tokens), self._ids(positions),
            cache=self._cache, layer_pools=self._layer_pools, lag_pool=self._lag_pool, sequences=sequences,
        )  # fmt: skip

    def _ids(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int64, device=self.pool.device)


def sample(raw: Tensor, spec: SampleSpec) -> SampledToken:
    """One token from one row of logits, in float64."""
    logits = raw.double()
    if spec.adjustments is not None:
        tokens, penalty, bias, count = map(
            torch.tensor, (spec.adjustments[f] for f in ADJUSTMENT.names or ())
        )
        shift = bias - (count > 0) * (spec.presence_penalty + spec.frequency_penalty * count)
        old = logits[tokens]
        logits[tokens] = torch.where(old > 0, old / penalty, old * penalty) + shift

    if spec.allowed is not None:
        bits = np.unpackbits(spec.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(bits == 0)] = -math.inf
    if not logits.max().isfinite():
        return SampledToken(NO_TOKEN)

    if spec.forced != NO_TOKEN:
        token = spec.forced
    elif spec.inverse_temperature:
        odds = ((logits - logits.max()) * spec.inverse_temperature).exp()  # The likeliest token has 1.
        if spec.top_k:
            odds[logits < logits.topk(spec.top_k).values[-1]] = 0
        if spec.top_p < 1:
            ranked = odds[odds > 0].sort(descending=True).values
            mass = ranked.cumsum(0)
            odds[odds < ranked[mass >= spec.top_p * mass[-1]][0]] = 0
        survivors = torch.nonzero((odds > 0) & (odds >= spec.min_p))[:, 0]
        uniform = (token_hash(splitmix(spec.noise_counter) >> 1, survivors).double() + 0.5) / 2**32
        token = int(survivors[(odds[survivors] / -torch.log1p(-uniform)).argmax()])
    else:
        token = int(logits.argmax())

    if spec.logprobs < 0:
        return SampledToken(token)
    logprobs = raw.log_softmax(0)
    values, ids = logprobs.topk(min(spec.logprobs, int(logprobs.isfinite().sum())))
    return SampledToken(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))
