"""The user's cache folder. It holds copies of their models and texts, so only they may enter it."""

from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

OWNER_ONLY = 0o700


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, made if need be. Raises OSError if it cannot be had."""
    root = user_cache_path("gptserve", appauthor=False)
    root.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    with suppress(PermissionError):  # A mounted volume may belong to someone else, as in Kubernetes.
        _make_private(root)
    folder = root / kind
    folder.mkdir(OWNER_ONLY, exist_ok=True)
    _make_private(folder)
    return folder


def _make_private(folder: Path) -> None:
    if folder.stat().st_mode & 0o077:
        folder.chmod(OWNER_ONLY)
