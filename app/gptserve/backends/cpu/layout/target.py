"""The processor that kernels are compiled for, and the shapes that fill its registers."""

import os
import sys
from contextlib import suppress

from llvmlite import binding


def _features() -> str:
    """As Numba chooses them, with the variables by which it compiles for another processor."""
    if (given := os.environ.get("NUMBA_CPU_FEATURES")) is not None:
        return given
    with suppress(RuntimeError):  # LLVM cannot ask every system.
        if os.environ.get("NUMBA_CPU_NAME", "").lower() != "generic":
            return str(binding.get_host_cpu_features().flatten())
    return ""


FEATURES = _features()
_NAME = os.environ.get("NUMBA_CPU_NAME") or binding.get_host_cpu_name()
PROCESSOR = f"{binding.get_process_triple()} {_NAME} {FEATURES}"
_HAS = set(FEATURES.split(","))
_AVX512 = "+avx512f" in _HAS

LANES = 16 if _AVX512 else 8  # A vector has this many floats. On ARM, it is two registers.
PANEL = 2 * LANES  # A weight panel has this many output columns, and a KV block this many tokens.
TILE_ROWS = 12 if _AVX512 else 6  # TILE_ROWS x PANEL sums take three quarters of the registers.
BYTE_TILE_ROWS = 6  # An integer tile keeps two sums for each output.

# LLVM's 2 is L2, where more fetches can be under way on Intel's cores. AMD's stream a little faster into L1.
PREFETCH_LOCALITY = 3 if "+sse4a" in _HAS else 2

# With a bfloat16 dot product, the left side of a matmul is rounded to bfloat16 too.
# Without one it stays float32, and the weights are widened as they are read.
BFLOAT16_DOT = _AVX512 and "+avx512bf16" in _HAS

# Without an instruction that widens float16, such weights are held as float32.
WIDENS_FLOAT16 = "+f16c" in _HAS or binding.get_process_triple().startswith(("aarch64", "arm64"))

# Every four-byte dot product, the portable one too, is exact.
X86_BYTE_DOT = ("+avx512vnni" if _AVX512 else "+avxvnni") in _HAS
ARM_BYTE_DOT = "+dotprod" in _HAS
# Older x86 has `vpmaddubsw`, which adds the products of bytes in pairs, to 16 bits.
X86_PAIR_DOT = not X86_BYTE_DOT and ("+avx512bw" if _AVX512 else "+avx2") in _HAS
WEIGHT_OFFSET = 128 if X86_BYTE_DOT or X86_PAIR_DOT else 0  # Both instructions want one side unsigned.
NIBBLE_OFFSET = 8  # So 4-bit levels are stored unsigned too, on every processor.

YIELD_SYMBOL = "SwitchToThread" if sys.platform == "win32" else "sched_yield"
