"""The two limits of a device: how fast it reads its memory, and how fast it multiplies."""

import timeit
from collections.abc import Callable
from typing import NamedTuple

import torch

from gptserve.backends.interface import Runner
from gptserve.backends.selection import choose_threads
from gptserve.backends.settings import RunnerSettings

STREAMED_BYTES = 512 << 20


class Ceilings(NamedTuple):
    bytes_per_second: float
    operations_per_second: float  # in the runner's precision


def measure_ceilings(runner: Runner, settings: RunnerSettings) -> Ceilings:
    if runner.backend == "cpu":  # torch is slower there, and has no int8
        from gptserve.backends.cpu.ceilings import measure

        return Ceilings(*measure(runner.dtype, choose_threads(settings)))

    def best_seconds(work: Callable[[], torch.Tensor]) -> float:
        """Reading a value waits for the device, so enough is queued to hide that wait."""
        return min(timeit.repeat(lambda: [work() for _ in range(8)][-1].item(), number=1, repeat=4)) / 8

    size = 1024 if runner.device == "cpu" else 4096
    flat = torch.ones(STREAMED_BYTES // 4, device=runner.device)
    square = torch.ones(size, size, dtype=getattr(torch, runner.dtype), device=runner.device)
    return Ceilings(
        flat.nbytes / best_seconds(flat.sum), 2 * size**3 / best_seconds(lambda: (square @ square)[0, 0])
    )
