"""How much main memory this process may use."""

import os
from contextlib import suppress
from pathlib import Path


def memory_limit(cgroup: Path = Path("/sys/fs/cgroup")) -> int | None:
    """The machine's memory or its container's share, in bytes, where the system tells."""
    limits = []
    with suppress(AttributeError, ValueError):  # Windows has no sysconf, and never grants what it lacks.
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # These are cgroup v2's and v1's.
        with suppress(OSError, ValueError):  # There is no such cgroup, or its limit is "max".
            limits.append(int((cgroup / file).read_text()))
    return min(limits, default=None)
