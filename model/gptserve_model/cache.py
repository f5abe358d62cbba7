"""The user's cache folder. It holds copies of their models and texts, so only they may enter it."""

from pathlib import Path

from platformdirs import user_cache_path

OWNER_ONLY = 0o700


def cache_folder(kind: str) -> Path:
    """The folder for one kind of cached file, made if need be. Raises OSError if it cannot be had."""
    root = user_cache_path("gptserve", appauthor=False)
    root.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
    if root.stat().st_mode & 0o077:  # Earlier releases made it with the usual, open permissions.
        root.chmod(OWNER_ONLY)
    folder = root / kind
    folder.mkdir(OWNER_ONLY, exist_ok=True)
    return folder
