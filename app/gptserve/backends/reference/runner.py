"""The plain torch backend: runs on any device, and is what the fast ones are checked against."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from gptserve.backends.interface import NO_TOKEN, Capacity, Chunk, SampledToken, SampleSpec
from gptserve.backends.memory_advice import FOR_POOL, FOR_WEIGHTS, check_pool_fits, if_memory_runs_out
from gptserve.backends.noise import token_hash
from gptserve.backends.settings import DtypeName, RunnerSettings
from gptserve_model.model import Model
from gptserve_model.torch_ops import TorchOps
from gptserve_model.transformer import forward
from gptserve_model.weights import Readable

BLOCK_SIZE = 16
STEP_TOKENS = 512


class ReferenceRunner:
    backend = "reference"
    batch_invariant = draft_pays = False

    def __init__(self, model: Model, settings: RunnerSettings, device: str, dtype: DtypeName, threads: int):
        self.device, self.dtype = device, dtype
        self._config = config = model.config
        self._threads = threads
        precision = getattr(torch, dtype)
        weights = model.serving_weights()
        with if_memory_runs_out(FOR_WEIGHTS):
            moved = {tensor: tensor.to(device, precision, copy=True) for tensor in set(weights.values())}
        self._weights = {name: moved[tensor] for name, tensor in weights.items()}  # a tie stays a tie
        self.read_back: Readable = self._weights

        slot = (config.layers, 2, config.kv_heads, config.head_size)  # one token's keys and values
        block_bytes = BLOCK_SIZE * math.prod(slot) * precision.itemsize
        capacity = Capacity.plan(config, settings, BLOCK_SIZE, block_bytes, STEP_TOKENS)
        self.capacity = replace(capacity, cache_blocks=0)  # here, a hit would change an answer's last bits
        if device == "cpu":
            check_pool_fits(capacity.blocks * block_bytes)
        with if_memory_runs_out(FOR_POOL):
            self.pool = torch.empty(self.capacity.blocks * BLOCK_SIZE, *slot, dtype=precision, device=device)
        self._logits = torch.empty(0)

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> list[SampledToken]:
        torch.set_num_threads(self._threads)
        tokens: list[int] = []
        positions: list[int] = []
        picked: list[int] = []
        sequences = []
        for chunk in chunks:
            known = torch.arange(chunk.position + len(chunk.tokens))
            slots = torch.tensor(chunk.blocks)[known // BLOCK_SIZE] * BLOCK_SIZE + known % BLOCK_SIZE
            sequences.append(
                (slice(len(tokens), len(tokens) + len(chunk.tokens)), slots.to(self.pool.device))
            )
            tokens += chunk.tokens
            positions += range(chunk.position, len(known))
            picked += range(len(tokens) - len(chunk.specs), len(tokens))

        def ids(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int64, device=self.pool.device)

        ops = PagedOps(
            self._config, self._weights, ids(tokens), ids(positions),
            pool=self.pool, sequences=sequences, picked=ids(picked),
        )  # fmt: skip
        self._logits = forward(self._config, ops).float().cpu()
        draws = [draw for chunk in chunks for draw in chunk.specs]
        return [sample(row, draw) for row, draw in zip(self._logits, draws, strict=True)]

    def make_draft(self) -> None:
        return None

    def logits(self) -> NDArray[np.float32]:
        return self._logits.numpy().copy()

    def close(self) -> None:
        """There are no threads to stop."""


@dataclass(kw_only=True)
class PagedOps(TorchOps):
    """Attention through the KV pool, one sequence at a time."""

    pool: Tensor  # [slots, layers, 2, KV heads, size]
    sequences: list[tuple[slice, Tensor]]  # its rows in the batch, and its slots from position 0
    picked: Tensor

    def mix(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        cache, fresh = self.pool[:, layer], torch.stack([k, v]).permute(2, 0, 1, 3)
        mixed = []
        for rows, slots in self.sequences:
            positions = self.positions[rows]
            cache[slots[-len(positions) :]] = fresh[rows]
            keys, values = cache[slots].permute(1, 2, 0, 3)  # each [KV heads, positions, size]
            visible = torch.arange(len(slots), device=q.device) <= positions[:, None]
            mixed.append(
                F.scaled_dot_product_attention(
                    q[:, rows], keys, values, visible, scale=self.config.score_scale, enable_gqa=True
                )
            )
        return torch.cat(mixed, dim=1)

    def pick(self, x: Tensor) -> Tensor:
        return x[self.picked]


def sample(raw: Tensor, draw: SampleSpec) -> SampledToken:
    """One token from one row of logits, in float64."""
    logits = raw.double()
    if draw.adjustments is not None:
        tokens, penalty, shift = (torch.tensor(draw.adjustments[f]) for f in ("token", "penalty", "shift"))
        old = logits[tokens]
        logits[tokens] = torch.where(old > 0, old / penalty, old * penalty) + shift

    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(logits), bitorder="little")
        logits[torch.from_numpy(bits == 0)] = -math.inf
    if not logits.max().isfinite():
        return SampledToken(NO_TOKEN)

    if draw.forced != NO_TOKEN:
        token = draw.forced
    elif draw.inverse_temperature:
        odds = ((logits - logits.max()) * draw.inverse_temperature).exp()  # relative to the likeliest token
        if draw.top_k:
            odds[logits < logits.topk(draw.top_k).values[-1]] = 0
        if draw.top_p < 1:
            ranked = odds[odds > 0].sort(descending=True).values
            mass = ranked.cumsum(0)
            odds[odds < ranked[mass >= draw.top_p * mass[-1]][0]] = 0
        survivors = torch.nonzero((odds > 0) & (odds >= draw.min_p))[:, 0]
        uniform = (token_hash(draw.noise_key, survivors).double() + 0.5) / 2**32
        token = int(survivors[(odds[survivors] / -torch.log1p(-uniform)).argmax()])
    else:
        token = int(logits.argmax())

    if draw.logprobs < 0:
        return SampledToken(token)
    logprobs = raw.log_softmax(0)
    values, ids = logprobs.topk(min(draw.logprobs, int(logprobs.isfinite().sum())))
    return SampledToken(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))
