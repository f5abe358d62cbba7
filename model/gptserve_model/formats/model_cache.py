"""Converted models, kept as checkpoints in the user's cache folder.

An entry is named SOURCE-STATE-CHECKSUM.safetensors: digests of where it came from and of that source's
state at the time, and the CRC-32 of the file itself. It arrives by one rename, so readers take no lock.
Its mtime is when it was last used.
"""

import hashlib
import logging
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize, TypeAdapter, ValidationError
from safetensors import SafetensorError
from safetensors.torch import save_file

from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.checkpoint import read_safetensors
from gptserve_model.storage.cache import cache_folder, evict
from gptserve_model.weights import Weights

log = logging.getLogger(__name__)

SIZE_VARIABLE = "GPTSERVE_MODEL_CACHE_SIZE"
DEFAULT_SIZE = "20GiB"  # This holds one model of 8B parameters in bfloat16, or dozens of small ones.
LOCK_WAIT_SECONDS = 60  # Another writer saves several gigabytes in this time, unless it is stuck.
SPARE_DISK_BYTES = 256 << 20  # Set by hand, because a cache must leave other programs some room.
CHECKSUM_CHUNK_BYTES = 1 << 18  # A chunk this small stays in the processor's cache until it is summed.

Contents = tuple[Weights, dict[str, str]]  # These are a safetensors file's tensors and metadata.


class ModelCache:
    """One source's place in the cache. A cache that is damaged or cannot be written only costs time."""

    def __init__(self, source: str) -> None:
        self._source = _digest(source)
        self._size_limit = _size_limit()

    def get(self, state: str) -> Contents | None:
        """What was stored for this state of the source, mapped into memory, if it is still whole."""
        if not self._size_limit:
            return None
        with suppress(OSError, ModelError):  # There is no cache, or a writer has just removed the entry.
            for entry in cache_folder("models").glob(f"{self._source}-{_digest(state)}-*.safetensors"):
                if entry.stem.endswith(_checksum(entry)):
                    with suppress(OSError):  # A cache that is read-only still serves.
                        os.utime(entry)
                    return read_safetensors(entry)
                log.warning("The cached conversion is damaged, so it is made again.")
        return None

    def put(self, state: str, contents: Contents) -> None:
        """Replaces what was stored for any other state of the source. Tensors must be contiguous."""
        from filelock import FileLock  # It is slow to import, and most starts only read.

        tensors, metadata = contents
        size = sum(tensor.nbytes for tensor in tensors.values()) + sum(map(len, metadata.values()))
        if size > self._size_limit:
            log.info("The conversion is not cached, because it is larger than %s.", SIZE_VARIABLE)
            return
        try:
            folder = cache_folder("models")
            with FileLock(folder / "lock", timeout=LOCK_WAIT_SECONDS, mode=0o600):
                self._write(folder, state, contents, size)
        except (OSError, SafetensorError, NotImplementedError) as error:  # The last is a disk with no locks.
            log.warning("The conversion is repeated at each start, because it cannot be cached: %s", error)

    def _write(self, folder: Path, state: str, contents: Contents, size: int) -> None:
        tensors, metadata = contents
        scratch = folder / "partial"
        shutil.rmtree(scratch, ignore_errors=True)  # We hold the lock, so its writer was killed.
        for outdated in folder.glob(f"{self._source}-*.safetensors"):
            outdated.unlink()
        _shrink(folder, self._size_limit - size)
        if shutil.disk_usage(folder).free < size + SPARE_DISK_BYTES:
            raise OSError(f"the disk of {folder} is nearly full")
        scratch.mkdir()
        try:
            # There is no fsync, because the checksum finds whatever a power cut leaves.
            partial = scratch / "entry"
            save_file(tensors, partial, metadata)
            partial.chmod(0o600)
            partial.replace(folder / f"{self._source}-{_digest(state)}-{_checksum(partial)}.safetensors")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _shrink(folder, self._size_limit)  # The estimate in `size` left out the file's header.


def source_digest(folder: Path, *patterns: str) -> str:
    """A digest of our own files under `folder`. What they made is out of date once they change."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in folder.rglob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def _shrink(folder: Path, room_bytes: int) -> None:
    evict(folder.glob("*.safetensors"), room_bytes, size=lambda entry: entry.stat().st_size)


def _size_limit() -> int:
    size = os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE
    try:
        return TypeAdapter(ByteSize).validate_python(size)
    except ValidationError:
        raise GptserveError(f"{SIZE_VARIABLE} is {size!r}; give a size such as {DEFAULT_SIZE}") from None


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(CHECKSUM_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:24]
