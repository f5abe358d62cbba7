"""Compiles the kernels once for each machine, and keeps the result in the user's cache folder."""

import ctypes
import hashlib
import logging
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba
from llvmlite import binding
from platformdirs import user_cache_path

from gptserve.backends.cpu.language import INT, OPTIONS
from gptserve.backends.cpu.replay import YIELD_SYMBOL, replay
from gptserve.backends.cpu.target import FEATURES

log = logging.getLogger(__name__)
NOTICE_SECONDS = 1.5  # loading from the cache takes less


@cache
def compiled_replay() -> Callable[[int, int], None]:
    if sys.platform == "win32":
        yielder = ctypes.windll.kernel32.SwitchToThread
    else:
        yielder = ctypes.CDLL(None).sched_yield
    binding.add_symbol(YIELD_SYMBOL, ctypes.cast(yielder, ctypes.c_void_p).value)

    dispatcher = numba.njit(nogil=True, **OPTIONS)(replay)
    if folder := _cache_folder():
        usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
        try:
            dispatcher.enable_caching()
        finally:
            numba.config.CACHE_DIR = usual
    notice = threading.Timer(
        NOTICE_SECONDS, log.info, ["Compiling kernels for this CPU; later starts skip this."]
    )
    notice.start()
    try:
        entry: Callable[[int, int], None] = dispatcher.compile((INT, INT))
    finally:
        notice.cancel()
    return entry


def _cache_folder() -> Path | None:
    """Named after all the source that goes into the kernels: Numba watches only `replay`'s file."""
    here = Path(__file__).parent
    digest = hashlib.sha256(FEATURES.encode())
    for source in sorted([*here.glob("*.py"), *here.parent.glob("*.py")]):
        digest.update(source.read_bytes())
    folder = user_cache_path("gptserve", appauthor=False) / "kernels" / digest.hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        log.warning("Kernels are compiled at every start, because they cannot be cached: %s", error)
        return None
    return folder
