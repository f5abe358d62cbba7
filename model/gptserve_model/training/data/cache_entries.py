"""Keeps what was made of a corpus's files. It spells the user's text, so it is private."""

import hashlib
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

from gptserve_model.errors import TextError
from gptserve_model.storage.cache import PRIVATE_FOLDER_MODE, cache_folder, evict, remove_entry
from gptserve_model.storage.files import file_digest, writing
from gptserve_model.training.data.texts import TextFile

log = logging.getLogger(__name__)

ENTRY_PREFIX = "v3-"  # Change it whenever the same files would give other tokens.
SCRATCH_PREFIX = "partial-"
CACHED_CORPORA = 8  # Set by hand: enough to compare a few texts and tokenizers without filling the disk.
ABANDONED_SECONDS = 24 * 3600  # This is longer than tokenizing takes, so the writer must have been killed.

Read = TypeVar("Read")
Create = Callable[[str], IO[bytes]]  # It opens a new private file of the entry, by its name.


def cached(
    key: object, files: Sequence[TextFile], write: Callable[[Create], None], read: Callable[[Path], Read]
) -> Read:
    """What `read` gives for the folder that `write` fills from `files`. A damaged entry is made again.

    The `ascii` of `key` must cover all that decides the entry, apart from the bytes of the files.
    """
    digests = [file_digest(file.path) for file in files]
    name = ENTRY_PREFIX + hashlib.sha256(ascii((key, digests)).encode()).hexdigest()[:24]

    def write_checked(create: Create) -> None:
        write(create)
        for file, digest in zip(files, digests, strict=True):
            if not file.path.exists() or file_digest(file.path) != digest:
                raise TextError(f"{file.name} changed while it was read; try again when it is complete")

    try:
        root = cache_folder("corpora")
        if not _is_whole(root / name):
            _make(root / name, write_checked)
        result = read(root / name)
    except OSError as error:
        log.warning("The tokens are not cached (%s), so they go to a temporary file.", error)
        # A mapping outlives its file, except on Windows, where the file stays.
        with tempfile.TemporaryDirectory(prefix="gptserve-", ignore_cleanup_errors=True) as folder:
            _make(Path(folder, "corpus"), write_checked)
            return read(Path(folder, "corpus"))
    with suppress(OSError):  # Another process may be evicting too.
        (root / name).touch()  # The entries that were used last are kept.
        _remove_leftovers(root)
        evict(root.glob(f"{ENTRY_PREFIX}*"), CACHED_CORPORA)
    return result


def _make(entry: Path, write: Callable[[Create], None]) -> None:
    """The entry appears whole or not at all. There is no fsync, since its digests show any damage."""
    with writing(entry), tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=entry.parent) as scratch:
        folder = Path(scratch, "entry")
        folder.mkdir(PRIVATE_FOLDER_MODE)
        write(partial(_create, folder))
        with _create(folder, "digests") as file:
            file.write(_digests(folder))
        if _is_whole(entry):  # Another process has finished first.
            return
        remove_entry(entry)
        try:
            folder.rename(entry)
        except OSError:
            if not _is_whole(entry):  # If another process has just got in first, its entry is as good.
                raise


def _create(folder: Path, name: str) -> IO[bytes]:
    (folder / name).touch(0o600, exist_ok=False)
    return (folder / name).open("wb")


def _digests(entry: Path) -> bytes:
    return " ".join(file_digest(path) for path in sorted(entry.iterdir()) if path.name != "digests").encode()


def _is_whole(entry: Path) -> bool:
    try:
        return (entry / "digests").read_bytes() == _digests(entry)
    except OSError:
        return False


def _remove_leftovers(root: Path) -> None:
    """Remove abandoned scratch folders, and entries of other versions, which may not be private."""
    for entry in root.iterdir():
        if entry.name.startswith(SCRATCH_PREFIX):
            if time.time() - entry.stat().st_mtime > ABANDONED_SECONDS:
                remove_entry(entry)
        elif not entry.name.startswith(ENTRY_PREFIX):
            remove_entry(entry)
