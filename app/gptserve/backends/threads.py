"""How many CPU threads a backend gets, and what becomes of torch's in a forked process."""

import os
from functools import cache, partial

import torch

from gptserve.backends.settings import RunnerSettings
from gptserve_model.devices import usable_cores

# A few threads more than there are cores are harmless, but 1,024 on two cores made steps take seconds.
SURPLUS_THREADS = 8


def choose_threads(settings: RunnerSettings) -> int:
    """Threads spin as they wait for each other, so far more than there are cores would crawl."""
    if not settings.threads:
        return usable_cores(torch.get_num_threads())
    cores = usable_cores(os.cpu_count() or settings.threads)
    return min(settings.threads, cores + SURPLUS_THREADS)


@cache
def make_forks_safe() -> None:
    """Loading starts OpenMP's thread pool, and a forked child would wait for those threads for ever.

    So a child runs torch on one thread, as the workers of torch's own DataLoader do.
    """
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
