"""Compares a model with its author's logits at every position, a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import read_safetensors
from gptserve_model.from_config import graph_of
from gptserve_model.graph.interpreter import Interpreter
from gptserve_model.weights import Converted, Weights, with_derived

CHUNK_LOGITS = 2**22  # 32 MB in float64
BATCH_TOKENS = 1024  # short rows are run together up to this many tokens
ROUNDINGS = 8  # the tolerance, in multiples of the model's own rounding error
ROUNDING_POSITIONS = 64  # the fewest positions over which that error is measured


@dataclass(frozen=True)
class Reference:
    """Token ids, and the logits that the author's model gives for them."""

    ids: Tensor  # [rows, tokens]
    logits: Tensor  # [rows, tokens, vocabulary]

    @classmethod
    def read(cls, path: Path, vocab_size: int) -> "Reference":
        """From the file that a user saved. It is mapped, so it may be larger than memory."""
        tensors, _ = read_safetensors(path)
        if not tensors.keys() >= {"input_ids", "logits"}:
            raise ModelError(f"{path.name} must hold tensors named input_ids and logits")
        ids, logits = tensors["input_ids"].long(), tensors["logits"]
        if ids.ndim != 2 or logits.shape != (*ids.shape, vocab_size) or ids.shape[1] < 4 or not len(ids):
            raise ModelError(
                f"{path.name} has input_ids {list(ids.shape)} and logits {list(logits.shape)}; "
                f"they must be [B, T] and [B, T, {vocab_size}], with T at least 4"
            )
        if ids.min() < 0 or ids.max() >= vocab_size or not all(map(math.isfinite, logits.aminmax())):
            raise ModelError(f"{path.name} holds an id outside the vocabulary, or a logit that is not finite")
        return cls(ids, logits)

    @property
    def length(self) -> int:
        return self.ids.shape[1]

    @cached_property
    def precision(self) -> torch.dtype:
        """What the logits were rounded to, even if they were widened before they were saved."""
        some = self.logits[0, :ROUNDING_POSITIONS].double()
        exact = (d for d in (torch.bfloat16, torch.float16) if torch.equal(some.to(d).double(), some))
        return next(exact, torch.float32)


@dataclass(frozen=True)
class Comparison:
    """How far a model is from a reference, and how far rounding alone could have put it."""

    difference: float  # the largest, in any logit
    tolerance: float  # at the last position; it is smaller at earlier ones
    first_mismatch: int | None  # the first position that differs by more than its tolerance


@torch.inference_mode()
def compare(config: ModelConfig, stored: Weights, reference: Reference) -> Comparison:
    """The model runs in float64, and again in the reference's precision to measure its rounding error."""
    weights = with_derived(config, stored)
    exact = logit_chunks(config, weights, torch.float64, reference)
    rounded = logit_chunks(config, _with_rounded_angles(config, weights), reference.precision, reference)
    differences, roundings = torch.zeros(2, reference.length, dtype=torch.float64)
    spread = 0.0
    for (rows, span, ours), (_, _, ours_rounded) in zip(exact, rounded, strict=True):
        theirs = centred(reference.logits[rows, span])
        difference = (ours - theirs).abs().amax((0, 2)).nan_to_num(math.inf)
        differences[span] = differences[span].maximum(difference)
        roundings[span] = roundings[span].maximum((ours - ours_rounded).abs().amax((0, 2)).nan_to_num(0.0))
        spread = max(spread, float(theirs.std()))
    # Rounding grows along the context, so a late position's does not excuse an early difference.
    roundings[0] = roundings[:ROUNDING_POSITIONS].max()
    tolerances = (ROUNDINGS * roundings.cummax(0).values).clamp(max=spread / 2)
    mismatches = (differences > tolerances).nonzero().flatten().tolist()
    return Comparison(float(differences.max()), float(tolerances[-1]), min(mismatches, default=None))


def logit_chunks(
    config: ModelConfig, weights: Weights, dtype: torch.dtype, reference: Reference
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Our centred logits for each block of the reference's rows and positions."""
    head = weights["head.weight"].to(dtype)
    bias = weights["head.bias"].to(dtype) if config.head_bias else None
    graph, converted = graph_of(config), Converted(weights, dtype)
    batch = max(1, BATCH_TOKENS // reference.length)
    step = max(1, CHUNK_LOGITS // (len(head) * min(batch, len(reference.ids))))
    for row in range(0, len(reference.ids), batch):
        rows = slice(row, row + batch)
        (hidden,) = Interpreter(graph, converted, reference.ids[rows]).run([graph.hidden])
        for start in range(0, hidden.shape[1], step):
            span = slice(start, start + step)
            yield rows, span, centred(F.linear(hidden[:, span], head, bias))


def centred(logits: Tensor) -> Tensor:
    """In float64 and with a mean of zero, since some classes return log-probabilities."""
    logits = logits.double()
    return logits - logits.mean(-1, keepdim=True)


def _with_rounded_angles(config: ModelConfig, weights: Weights) -> Weights:
    """Moves each angle of a computed position table by up to one float32 rounding.

    Two right formulas for the angles differ by that much, which at position 8,000 is a thousandth of a
    radian and outweighs all other rounding.
    """
    name = {"rotary": "rotary", "sinusoidal": "positions.weight"}.get(config.positions)
    if name is None:
        return weights
    table = weights[name]
    noise = 2 * torch.rand(table.shape, generator=torch.Generator().manual_seed(0)) - 1
    shift = noise * torch.arange(len(table))[:, None] * torch.finfo(torch.float32).eps  # in positions
    return weights | {name: table.lerp(table.roll(1, 0), shift)}
