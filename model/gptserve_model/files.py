"""Reading text, and writing files so that a reader sees the old one or the new one, whole."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from gptserve_model.errors import ModelError, TextError


@contextmanager
def open_text(path: Path, encoding: str | None = None, advice: str = "save it as UTF-8") -> Iterator[TextIO]:
    """UTF-8 by default, with or without a BOM, and with every line ending as LF."""
    try:
        with path.open(encoding=encoding or "utf-8-sig") as file:
            yield file
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise TextError(f"{path} is not {encoding or 'UTF-8'} text ({reason}); {advice}") from None


def refuse_binary(text: str, path: Path, advice: str = "save it as UTF-8") -> str:
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is binary or UTF-16; {advice}")
    return text


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return refuse_binary(file.read(), path)


def read_json(path: Path) -> Any:
    """One of a model's files."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write beside `path`, sync and rename."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # make the rename itself survive a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
