"""Measures a device's ceilings with torch, for backends that have no faster way to time it."""

import timeit
from collections.abc import Callable

import torch

from gptserve.backends.interface import Ceilings
from gptserve.backends.settings import DtypeName

STREAMED_BYTES = 512 << 20  # This is more than a cache holds, so the bytes come from memory.
QUEUED_CALLS = 8  # Reading a value waits for the device, so several calls share that wait.


def measure_with_torch(device: str, dtype: DtypeName) -> Ceilings:
    size = 1024 if device == "cpu" else 4096
    flat = torch.ones(STREAMED_BYTES // 4, device=device)
    square = torch.ones(size, size, dtype=getattr(torch, dtype), device=device)
    return Ceilings(
        bytes_per_second=flat.nbytes / _best_seconds(flat.sum),
        operations_per_second=2 * size**3 / _best_seconds(lambda: (square @ square)[0, 0]),
    )


def _best_seconds(work: Callable[[], torch.Tensor]) -> float:
    def queue_and_wait() -> None:
        results = [work() for _ in range(QUEUED_CALLS)]
        results[-1].item()

    return min(timeit.repeat(queue_and_wait, number=1, repeat=4)) / QUEUED_CALLS
