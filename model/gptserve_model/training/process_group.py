"""The processes that train together under torchrun. Started any other way, the group is one process."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import distributed

from gptserve_model.devices import usable_cores
from gptserve_model.errors import GptserveError


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place among those that train together."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_leader(self) -> bool:
        """Only the leader writes files and reports."""
        return self.rank == 0

    def all_reduce(self, *values: float) -> list[float]:
        """Each value summed over the group. It blocks until every process has called it."""
        if self.size == 1:
            return list(values)
        sums = torch.tensor(values, dtype=torch.float64, device=self.device)
        distributed.all_reduce(sums)
        return sums.tolist()

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises in one process, raise in them all, so that none is left waiting."""
        try:
            yield
        except (GptserveError, OSError):
            self.all_reduce(1.0)
            raise
        if self.all_reduce(0.0)[0]:
            raise GptserveError("another process of this run could not start, and says why")


@contextmanager
def join_process_group(device: str) -> Iterator[ProcessGroup]:
    """Take this process's device and its share of the cores, by torchrun's variables."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = max(1, usable_cores(os.cpu_count() or 1) // local_size)
    torch.set_num_threads(min(torch.get_num_threads(), cores))
    where = torch.device(device)
    if device == "cuda":
        where = torch.device(device, int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(where)
    _keep_freed_memory()
    _keep_few_kernels()
    if size == 1:
        yield ProcessGroup(0, 1, where)
        return
    distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    try:
        yield ProcessGroup(distributed.get_rank(), size, where)
    finally:
        distributed.destroy_process_group()


def _keep_freed_memory() -> None:
    """Stop glibc from returning freed activations to the system. Page faults can double a step's time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # These are M_TRIM_THRESHOLD and M_MMAP_THRESHOLD.
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def _keep_few_kernels() -> None:
    """oneDNN and torch each keep a kernel for every shape of product, and conversations always bring more.

    With room for 1,024 in each, those that were never used again took 400 MB in a run at 135M.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")
