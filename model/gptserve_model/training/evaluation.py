"""How well a model predicts a text."""

import math
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gptserve_model.errors import ModelError, TextError
from gptserve_model.graph.operations import DropoutRates
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import byte_count
from gptserve_model.training.passes.loss import Batch, Loss, loss_count
from gptserve_model.training.transfers import send

# Set by hand. A CPU's batch keeps a small model's values in cache, and so few would leave a GPU waiting.
BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 1 << 14


@dataclass(frozen=True)
class Score:
    """How well a model predicts a text. The loss is in nats per token."""

    loss: float
    perplexity: float
    bits_per_byte: float


def windows_of(ids: Tensor, context: int) -> list[Tensor]:
    """Consecutive windows that predict all tokens but the first: the whole ones, and any shorter one."""
    size = min(context, len(ids) - 1)
    rest = (len(ids) - 1) % size
    return [ids.unfold(0, size + 1, size), *([ids[None, -rest - 1 :]] if rest else [])]


def batches_of(groups: list[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Each group of equal windows, in batches that suit the device. A long window is not split."""
    tokens = GPU_BATCH_TOKENS if device.type == "cuda" else BATCH_TOKENS
    for windows in filter(len, groups):
        yield from windows.split(max(1, tokens // (windows.shape[1] - 1)))


@torch.no_grad()
def total_loss(loss: Loss, batches: Iterable[Batch], device: torch.device) -> tuple[float, int]:
    """The summed loss, and the number of tokens that it is over."""
    found = [(loss(send(batch, device), DropoutRates()), loss_count(batch)) for batch in batches]
    return math.fsum(total.item() for total, _ in found), sum(count for _, count in found)


def score_text(model: Model, text: str, device: str) -> Score:
    """Score all of `text` in float32, in consecutive windows of the model's context."""
    if model.tokenizer is None:
        raise ModelError(f"{model.name} has no tokenizer, so it cannot score text")
    ids = model.tokenizer.encode(text)
    size = byte_count(model.tokenizer, ids[1:])
    if not size:
        raise TextError("the text is too short to score: it needs two tokens or more")
    where = torch.device(device)
    tensors = {name: tensor.to(where) for name, tensor in model.tensors().items()}
    batches = batches_of(windows_of(torch.tensor(ids), model.graph.context), where)
    total, count = total_loss(Loss(model.graph, tensors), batches, where)
    perplexity = math.exp(min(total / count, math.log(sys.float_info.max)))  # A diverged model's overflows.
    return Score(total / count, perplexity, total / size / math.log(2))
