"""A command's claim on its --out: one writer at a time, and never over one of its own inputs."""

import hashlib
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gptserve_model.errors import GptserveError
from gptserve_model.storage.cache import cache_folder
from gptserve_model.storage.files import remove_partial_files, writing

log = logging.getLogger(__name__)


@contextmanager
def claim_checkpoint(out: Path, inputs: Iterable[Path], beside: Iterable[Path] = ()) -> Iterator[None]:
    """Hold the right to write the checkpoint `out` and the files `beside` it."""
    if out.suffix != ".safetensors" or out.is_dir():
        raise GptserveError(f"--out {out} must be a file name that ends in .safetensors")
    written = [out, *beside]
    _refuse_inputs([*written, _lock_beside(out)], inputs)
    for path in written:
        if path.exists() and not path.is_file():
            raise GptserveError(f"{path} is in the way and is not a file; choose another --out")
    with lock_output(out):
        for path in written:
            remove_partial_files(path)
        yield


def refuse_existing(path: Path) -> None:
    """Refuse if anything has this name, even a broken link."""
    if os.path.lexists(path):
        raise GptserveError(f"{path} exists; choose another --out, or give --overwrite")


def same_file(first: Path, second: Path) -> bool:
    """Whether both exist and are one file, by whatever links or spellings."""
    try:
        return first.samefile(second)
    except OSError:
        return False


def _refuse_inputs(written: list[Path], inputs: Iterable[Path]) -> None:
    existing = [path for path in written if path.exists()]
    for given in inputs:
        for path in existing:
            if same_file(path, given):
                alias = "" if path == given else f" (as {given})"
                raise GptserveError(
                    f"{path} is an input{alias}, which is never replaced; choose another --out"
                )


@contextmanager
def lock_output(out: Path) -> Iterator[None]:
    """Refuse if another command is writing `out`. The system frees the lock of a process that is killed."""
    with writing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        # Some mounts have no locks. One in the cache folder still keeps this user's commands apart.
        for place in (_lock_beside, _lock_in_cache):
            with suppress(OSError, NotImplementedError):
                held.enter_context(_locked(place(out), out))
                break
        else:
            log.warning("%s cannot be locked, so start no other command that writes it.", out)
        yield


def _lock_beside(out: Path) -> Path:
    out = out.absolute()
    return out.parent.resolve() / f".{out.name}.lock"


def _lock_in_cache(out: Path) -> Path:
    return cache_folder("locks") / hashlib.sha256(os.fsencode(_lock_beside(out))).hexdigest()


@contextmanager
def _locked(path: Path, out: Path) -> Iterator[None]:
    # filelock's own fallback is a marker file, which a process that is killed on another host leaves stuck.
    lock = FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except Timeout:
        raise GptserveError(
            f"another command is writing {out}; wait for it to end, or choose another --out"
        ) from None
    try:
        yield
    finally:
        # The file is removed while it is still held, since filelock does not count a lock on a removed file.
        with suppress(OSError):
            path.unlink()
        lock.release()
