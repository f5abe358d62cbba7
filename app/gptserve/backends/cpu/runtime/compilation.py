"""Compiles the kernels once for each machine, and keeps the result in the user's cache folder.

Numba's own cache is not used: it watches only one source file, and runs whatever bytes it finds.
"""

import ctypes
import hashlib
import logging
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import numba
from llvmlite import binding
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.serialize import dumps

from gptserve.backends.cpu.kernels.replay import YIELD_SYMBOL, replay
from gptserve.backends.cpu.language.primitives import INT, OPTIONS
from gptserve.backends.cpu.runtime.kernel_cache import read_kernels, write_kernels
from gptserve_model import arithmetic
from gptserve_model.graph import check

log = logging.getLogger(__name__)


def compiled_replay() -> Callable[[int, int], None]:
    entry: Callable[[int, int], None] = _load_or_compile().entry_point
    return entry


@cache
def _load_or_compile() -> CompileResult:
    if sys.platform == "win32":
        yielder = ctypes.windll.kernel32.SwitchToThread
    else:
        yielder = ctypes.CDLL(None).sched_yield
    binding.add_symbol(YIELD_SYMBOL, ctypes.cast(yielder, ctypes.c_void_p).value)

    key = _cache_key()
    if cached := read_kernels(key):
        cpu_target.target_context.refresh()  # This defines the symbols that the machine code refers to.
        return CompileResult._rebuild(cpu_target.target_context, *pickle.loads(cached))
    log.info("Compiling kernels for this CPU.")
    dispatcher = numba.njit((INT, INT), nogil=True, **OPTIONS)(replay)
    (compiled,) = dispatcher.overloads.values()
    write_kernels(key, dumps(compiled._reduce()))
    return compiled


def _cache_key() -> str:
    """Stands for all that the machine code depends on: the source, the compilers and the processor."""
    processor = cpu_target.target_context.codegen().magic_tuple()
    digest = hashlib.sha256(repr((processor, numba.__version__, llvmlite.__version__, sys.version)).encode())
    cpu = Path(__file__).parents[1]
    # Kernels also compile the tables' layouts and the noise from the folder above, and a graph's limits.
    sources = [
        source for folder in (cpu / "kernels", cpu / "language", cpu.parent) for source in folder.glob("*.py")
    ]
    for source in [*sorted(sources), *map(Path, (__file__, arithmetic.__file__, check.__file__))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
