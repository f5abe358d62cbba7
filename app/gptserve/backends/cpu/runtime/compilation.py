"""Loads the kernels' machine code, which is compiled once for each machine and kept in the user's cache.

Numba's own cache is not used: it watches only one source file, runs whatever bytes it finds, and needs Numba,
which takes a second to start.
"""

import ctypes
import hashlib
import logging
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

from llvmlite import binding

from gptserve.backends.cpu.layout.target import PROCESSOR
from gptserve.backends.cpu.runtime.kernel_cache import read_kernels, write_kernels
from gptserve_model import arithmetic
from gptserve_model.graph import check
from gptserve_model.progress import working
from gptserve_model.storage.entries import source_digest

log = logging.getLogger(__name__)

# Numba's functions take places for a result and an exception first. The kernels raise none.
SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class _Kernels:
    """Calling it replays a table without the GIL. The machine code lives as long as it does."""

    def __init__(self, symbol: str, machine_code: bytes) -> None:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine(jit=True)
        self._linker = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._linker.add_object_file(binding.ObjectFileRef.from_data(machine_code))
        self._linker.finalize_object()
        self._function = SIGNATURE(self._linker.get_function_address(symbol))
        self._unused = (ctypes.c_void_p * 2)()

    def __call__(self, state_address: int, thread: int) -> None:
        self._function(self._unused, self._unused, state_address, thread)


@cache
def compiled_replay() -> Callable[[int, int], None]:
    if not (stored := read_kernels(kernels_key())):
        with working("Compiling kernels"):
            log.info("Compiling kernels for this CPU.")
            from gptserve.backends.cpu.kernels.compiler import compile_replay

            stored = b"\0".join(compile_replay())
        write_kernels(kernels_key(), stored)
    symbol, _, machine_code = stored.partition(b"\0")
    return _Kernels(symbol.decode(), machine_code)


@cache
def kernels_key() -> str:
    """Stands for all that the machine code depends on: the source, the compilers and the processor."""
    cpu = Path(__file__).parents[1]
    digest = hashlib.sha256(repr((PROCESSOR, version("numba"), version("llvmlite"), sys.version)).encode())
    digest.update(source_digest(cpu, "kernels/*.py", "language/*.py", "layout/*.py").encode())
    # Kernels also compile the tables' layouts and the noise from the folder above, and a graph's limits.
    shared = [cpu.parent / f"{name}.py" for name in ("interface", "noise", "settings", "tables")]
    for source in [*shared, *map(Path, (__file__, arithmetic.__file__, check.__file__))]:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]
