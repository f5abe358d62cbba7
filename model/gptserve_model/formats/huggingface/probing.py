"""Compares two forms of one model on a few tokens, as before and after an adapter is merged."""

import torch
from torch import Tensor

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.weights import TheirModel

PROBE_TOKENS = 32
TOLERANCE = 1e-2  # Rounding gives under 1e-3 on GPT-2 and SmolLM2, and a wrong tensor gives about 1.
LOWEST_LOG_PROBABILITY = -100.0  # Below this, a probability is zero in float32.


def probe_ids(vocab_size: int, context: int) -> Tensor:
    """A short row of random ids, on which two forms of one model are compared."""
    shape = 1, min(PROBE_TOKENS, context)
    return torch.randint(vocab_size, shape, generator=torch.Generator().manual_seed(0))


def their_logits(module: TheirModel, ids: Tensor) -> Tensor:
    logits: Tensor = module(input_ids=ids, use_cache=False).logits
    return logits


def check_same_logits(found: Tensor, expected: Tensor, problem: str) -> None:
    """Either may rule some ids out, and may differ from the other by a constant for each token."""
    found, expected = (x.log_softmax(-1).clamp(min=LOWEST_LOG_PROBABILITY) for x in (found, expected))
    if not (difference := (found - expected).abs().max()) <= TOLERANCE:
        raise ModelError(f"{problem}: a log-probability differs by {difference:.2g}")
