"""Times a whole command, start-up included."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# gptserve tells glibc to keep freed memory, and the peers get the same. It makes TRL a quarter faster.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
GPTSERVE = [sys.executable, "-m", "gptserve"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    output: str

    def number_after(self, words: str) -> float:
        return float(re.findall(rf"{re.escape(words)} (\d+\.\d+)", self.output)[-1])


def measure(
    command: Sequence[object], folder: Path | None = None, variables: Mapping[str, str] | None = None
) -> Measured:
    """A child's peak memory starts from its parent's, so the caller must not have imported torch."""
    started = time.perf_counter()
    process = subprocess.Popen(
        list(map(str, command)), cwd=folder, env={**os.environ, **(variables or {})},
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
    )  # fmt: skip
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} failed:\n{output}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measured(time.perf_counter() - started, peak_bytes / 1e6, output)
