"""The loss on data that is not trained on, in batches that suit the device."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from gptserve_model.graph.operations import DropoutRates
from gptserve_model.training.passes.loss import Batch, Loss, loss_count
from gptserve_model.training.transfers import send

# Set by hand. A CPU's batch keeps a small model's values in cache, and so few would leave a GPU waiting.
BATCH_TOKENS, GPU_BATCH_TOKENS = 2048, 1 << 14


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
