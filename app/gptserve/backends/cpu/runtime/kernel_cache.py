"""Compiled kernels on disk. They are machine code, so a file is used only if its checksum holds."""

import hashlib
import logging
import os
from contextlib import suppress

from gptserve_model.errors import GptserveError
from gptserve_model.storage.cache import cache_folder, evict
from gptserve_model.storage.files import write_atomically

log = logging.getLogger(__name__)
CHECKSUM_BYTES = hashlib.sha256().digest_size
# An entry takes about 300 KB, and several versions and kinds of CPU may share one home folder.
MAX_ENTRIES = 32


def read_kernels(key: str) -> bytes | None:
    """What `write_kernels` stored under this key, unless it is missing or damaged."""
    try:
        path = cache_folder("kernels") / key
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
    if checksum != _checksum(key, content):
        log.warning("The cached kernels in %s are damaged.", path)
        return None
    with suppress(OSError):  # A read-only cache is still good to read.
        os.utime(path)  # Eviction goes by the time of last use.
    return content


def write_kernels(key: str, content: bytes) -> None:
    """Store them if that is possible. Of two processes that write at once, either may win."""
    try:
        folder = cache_folder("kernels")
        with suppress(OSError):  # Another process may be evicting too.
            evict(folder.iterdir(), MAX_ENTRIES - 1)
        write_atomically(folder / key, _checksum(key, content) + content)
    except (OSError, GptserveError) as error:
        log.warning("The kernels cannot be cached, so the next start compiles them again: %s", error)


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
