"""Keeps torch usable in a process that is forked after a model was loaded."""

import os
from functools import cache, partial

import torch


@cache
def make_forks_safe() -> None:
    """Loading starts OpenMP's thread pool, and a forked child would wait for those threads for ever.

    So a child runs torch on one thread, as the workers of torch's own DataLoader do.
    """
    if hasattr(os, "register_at_fork"):  # Windows has no fork.
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
