"""Downloads from the Hugging Face hub, with errors that say what to do. The client is imported late,
because it is slow to import and seldom needed."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gptserve_model.errors import ModelError

# A revision is a branch, a tag or a commit, such as refs/pr/1. The functions below take NAME@REVISION.
AT_REVISION = r"@\w[\w.+-]*(?:/\w[\w.+-]*)*"
HUB_NAME = re.compile(rf"\w[\w.-]*(/\w[\w.-]*)?({AT_REVISION})?")


def download_snapshot(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The folder of a revision, with these files in it. With no network, it is what is already here."""
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache

    repository, revision = _split(name, revision)
    # The client's * also matches a slash, so *.model alone would fetch original/tokenizer.model.
    deeper = [pattern.replace("*", "*/*") for pattern in patterns if "*" in pattern]
    with _explained(name):
        try:
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=patterns, ignore_patterns=deeper
            )
            return Path(folder)
        except errors.LocalEntryNotFoundError:
            # The client refuses a snapshot that lacks any matching file, even one that is never read.
            for file in ("config.json", "adapter_config.json", "tokenizer.json"):
                if isinstance(found := try_to_load_from_cache(repository, file, revision=revision), str):
                    return Path(found).parent
            raise


def download_first(name: str, files: list[str], revision: str | None = None) -> Path | None:
    """The first of `files` that the repository has."""
    from huggingface_hub import errors, hf_hub_download

    repository, revision = _split(name, revision)
    unreachable = None
    with _explained(name, with_bars=True):
        for file in files:
            try:
                return Path(hf_hub_download(repository, file, revision=revision))
            except errors.LocalEntryNotFoundError as error:  # A later one may be here already.
                unreachable = error
            except errors.EntryNotFoundError:
                continue
        if unreachable:
            raise unreachable
    return None


def list_files(name: str) -> list[str]:
    from huggingface_hub import HfApi

    repository, revision = _split(name)
    with _explained(name):
        return HfApi().list_repo_files(repository, revision=revision)


def _split(name: str, revision: str | None = None) -> tuple[str, str | None]:
    """A revision that is given comes first, since it may be the commit that the name's was found to be."""
    repository, _, named = name.partition("@")
    return repository, revision or named or None


@contextmanager
def _explained(name: str, with_bars: bool = False) -> Iterator[None]:
    try:
        with _quiet_client(with_bars):
            yield
    except Exception as error:  # The hub's own errors share no base with its HTTP client's.
        raise ModelError(_explanation(name, error)) from None


def _explanation(name: str, error: Exception) -> str:
    from huggingface_hub import constants, errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    # The client reports most refusals as a file that is missing from its own cache.
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
    cause = cause or error
    reason = str(cause).strip().partition("\n")[0]
    if isinstance(cause, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on its page of the Hugging Face hub, then {log_in}"
    if isinstance(cause, errors.RevisionNotFoundError):
        return (
            f"{name} is no file or folder, and the Hugging Face hub has no such branch, tag or commit of it"
        )
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        return (
            f"{name} is no file or folder, and the Hugging Face hub did not supply it: "
            f"check the spelling, or if the model is private, {log_in}"
        )
    if constants.HF_HUB_OFFLINE:
        return f"{name} is no file or folder, has not been downloaded, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return (
            f"{name} is no file or folder, has not been downloaded, "
            f"and the Hugging Face hub cannot be reached ({reason}); check the network"
        )
    return f"{name} is no file or folder, and the Hugging Face hub did not supply it: {reason}"


@contextmanager
def _quiet_client(with_bars: bool) -> Iterator[None]:
    """The client writes straight to stderr, which would break a log. A terminal may still show progress.

    A snapshot gets no bars, since the client draws them even when there is nothing to download.
    """
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    hide_bars = not (are_progress_bars_disabled() or (with_bars and sys.stderr and sys.stderr.isatty()))
    logger.setLevel(logging.CRITICAL)
    if hide_bars:
        disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if hide_bars:
            enable_progress_bars()
