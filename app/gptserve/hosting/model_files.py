"""Finds the models in a folder, and stamps their files so that a change can be seen."""

import fnmatch
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from gptserve_model.formats.huggingface.folder import SMALL_FILES, WEIGHT_FILES, is_model_folder


class Version(NamedTuple):
    """A checkpoint or a Hugging Face folder, as it was at one moment."""

    path: Path
    stamps: dict[int, tuple[int, int, int]]  # Each file's inode maps to its size, mtime and ctime.

    def was_rewritten(self, later: "Version") -> bool:
        """Whether a file has changed in place, so that a reader may have seen parts of both versions."""
        return any(later.stamps.get(inode, stamp) != stamp for inode, stamp in self.stamps.items())


Models = Mapping[str, Version]  # The key is the name that the model is served under.


def models_in(folder: Path, before: Models) -> Models:
    """An entry that cannot be examined stays as it was `before`. Raises OSError if none can be listed."""
    if is_model_folder(folder):  # It has become one since the server started.
        return model_at(folder.resolve())
    models: dict[str, Version] = {}
    # In order of name, so that a checkpoint wins over a folder of the same name, such as its export.
    for path in sorted(folder.iterdir()):
        try:
            if not path.name.startswith(".") and (path.suffix == ".safetensors" or is_model_folder(path)):
                models |= model_at(path)
        except OSError:
            models |= {name: version for name, version in before.items() if version.path == path}
    return models


def model_at(path: Path) -> Models:
    """One model, or none if it is gone. Raises OSError if that cannot be told."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return {}
    if stat.S_ISDIR(status.st_mode):
        # Only the files that a model is read from, so that a log which grows beside them causes no reloads.
        names = [file.name for file in path.iterdir()]
        files = [path / name for kind in SMALL_FILES + WEIGHT_FILES for name in fnmatch.filter(names, kind)]
        files += [file for kind in SMALL_FILES if "/" in kind for file in path.glob(kind)]
        return {path.name: _version(path, [file.stat() for file in files if file.is_file()])}
    return {path.stem: _version(path, [status])} if stat.S_ISREG(status.st_mode) else {}


def _version(path: Path, files: list[os.stat_result]) -> Version:
    return Version(path, {one.st_ino: (one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in files})
