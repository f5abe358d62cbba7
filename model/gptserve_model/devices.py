"""Which device to compute on, and with how many threads."""

import math
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

from gptserve_model.errors import GptserveError

DeviceName = Literal["auto", "cpu", "cuda", "mps"]


def choose_device(name: DeviceName) -> str:
    """`auto` is CUDA where there is a GPU, and otherwise the CPU."""
    import torch  # It is imported late, so that `--help` can name the choices without it.

    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if not torch.get_device_module(name).is_available():
        raise GptserveError(
            f"--device {name}: torch {torch.__version__} finds no such device; use --device cpu, "
            "or install a driver and a build of torch for it"
        )
    return name


def usable_cores(cores: int, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """`cores`, lowered to the affinity mask and to a container's CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    # Version 2 of cgroups keeps the quota and its period in one file, and version 1 in two.
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # There is no such cgroup, or its quota is "max".
            quota, period = (int(word) for file in files for word in (cgroup / file).read_text().split())
            if quota > 0:
                cores = min(cores, max(1, math.floor(quota / period)))
    return cores
