"""Copies between the host and a GPU that do not wait for the GPU's queue to empty."""

from collections.abc import Callable

import torch
from torch import Tensor

from gptserve_model.training.passes.loss import Batch


def send(batch: Batch, device: torch.device) -> Batch:
    """A copy on the device. A copy from memory that is not pinned would wait for all earlier work."""

    def copy(tensor: Tensor) -> Tensor:
        if device.type == "cuda":
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device, copy=True)

    return copy(batch) if isinstance(batch, Tensor) else batch.moved(copy)


def read_later(scalar: Tensor) -> Callable[[], float]:
    """Start to read a number. The result waits for it, and not for any work that is queued after it."""
    if not scalar.is_cuda:
        return scalar.item
    copy, copied = scalar.to("cpu", non_blocking=True), torch.cuda.Event()  # Such a copy is pinned.
    copied.record()

    def read() -> float:
        copied.synchronize()
        return copy.item()

    return read
