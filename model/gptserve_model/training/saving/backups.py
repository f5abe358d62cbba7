"""Copies of the files that a run was told to replace. They stay until a run ends well."""

import itertools
import os
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gptserve_model.storage.files import file_digest, writing

# A copy's name must not end in .safetensors, or a server that watches the folder would serve it.
BACKUP_NAME = re.compile(r"(?P<original>[^/\\]+)\.previous(-\d+)?")

Digests = dict[str, str]  # Each file's name maps to its SHA-256.


class FileDigests:
    """The SHA-256 of files. One that has not changed is read only once, under however many names."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, path: Path) -> str:
        status = path.stat()
        if not status.st_ino:  # Some mounts have no such numbers.
            return file_digest(path)
        # The ctime is left out, because it also changes when the file gains or loses a name.
        stamp = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        if stamp not in self._known:
            self._known[stamp] = file_digest(path)
        return self._known[stamp]


def make_backups(paths: list[Path]) -> list[Path]:
    """Give each file a second name that is not taken, with the same ending for all."""
    endings = (f".previous-{number}" if number > 1 else ".previous" for number in itertools.count(1))
    choices = ([path.with_name(path.name + ending) for path in paths] for ending in endings)
    copies = next(names for names in choices if not any(map(os.path.lexists, names)))
    for path, copy in zip(paths, copies, strict=True):
        with writing(copy):
            try:
                # A link takes no room, and is as good as a copy, since we replace files and never edit them.
                os.link(path.resolve(), copy)
            except OSError:
                _copy(path, copy)
    return copies


def _copy(path: Path, copy: Path) -> None:
    try:
        shutil.copyfile(path, copy)
        with suppress(OSError):  # Mounts without links often have no permissions either.
            shutil.copymode(path, copy)
    except BaseException:
        copy.unlink(missing_ok=True)
        raise


def still_intact(folder: Path, kept: Digests, digests: FileDigests) -> Digests:
    """The backups that the user has not moved or changed. A run may remove only these."""
    return {
        name: digest
        for name, digest in kept.items()
        if BACKUP_NAME.fullmatch(name) and (folder / name).is_file() and digests.of(folder / name) == digest
    }


def backups_of(original: Path, names: Iterable[str]) -> list[Path]:
    """The paths of those of `names` that are backups of `original`."""
    found = filter(None, map(BACKUP_NAME.fullmatch, names))
    return [original.with_name(match[0]) for match in found if match["original"] == original.name]
