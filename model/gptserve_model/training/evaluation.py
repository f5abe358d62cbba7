"""How well a model predicts a text."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from gptserve_model.config import ModelConfig
from gptserve_model.errors import ModelError, TextError
from gptserve_model.model import Model
from gptserve_model.tokenizer import byte_count
from gptserve_model.torch_ops import logits
from gptserve_model.weights import Weights

TOKENS_AT_ONCE = 2048  # bounds the memory that logits take, unless one window is longer


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    perplexity: float
    bits_per_byte: float


def window_loss(config: ModelConfig, weights: Weights, windows: Tensor, dropout: float = 0.0) -> Tensor:
    """The mean loss of predicting each token of [batch, tokens] from those before it."""
    predicted = logits(config, weights, windows[:, :-1], dropout)
    return F.cross_entropy(predicted.flatten(0, 1).float(), windows[:, 1:].flatten())


@torch.no_grad()
def mean_loss(config: ModelConfig, weights: Weights, ids: Tensor) -> float:
    """The loss over every token but the first, in consecutive windows of the model's context."""
    size = min(config.context, len(ids) - 1)
    whole, rest = ids.unfold(0, size + 1, size), (len(ids) - 1) % size
    batches = [*whole.split(max(1, TOKENS_AT_ONCE // size)), *([ids[None, -rest - 1 :]] if rest else [])]
    total = sum(window_loss(config, weights, batch).item() * batch[:, 1:].numel() for batch in batches)
    return total / (len(ids) - 1)


def score_text(model: Model, text: str, device: str) -> Score:
    if model.tokenizer is None:
        raise ModelError(f"{model.name} has no tokenizer, so it cannot score text")
    ids = model.tokenizer.encode(text)
    size = byte_count(model.tokenizer, ids[1:])
    if not size:
        raise TextError("the text is too short to score: it needs two tokens or more")
    weights = {name: tensor.to(device, torch.float32) for name, tensor in model.weights.items()}
    loss = mean_loss(model.config, weights, torch.tensor(ids, device=device))
    return Score(loss, math.exp(loss), loss * (len(ids) - 1) / size / math.log(2))
