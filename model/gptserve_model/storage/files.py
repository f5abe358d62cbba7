"""Reading text, and writing files so that a reader sees the old one or the new one, whole."""

import errno
import hashlib
import io
import json
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TextIO, TypeVar

from gptserve_model.errors import GptserveError, ModelError, TextError

GZIP_SIGNATURE, BZIP2_SIGNATURE, XZ_SIGNATURE = rb"\x1f\x8b", rb"BZh\d(1AY&SY|\x17rE8P)", rb"\xfd7zXZ\x00"
# These formats get mistaken for text. Each signature has advice on what to do.
BINARY_SIGNATURES = {
    GZIP_SIGNATURE: "is compressed with gzip; unpack it first",
    BZIP2_SIGNATURE: "is compressed with bzip2; unpack it first",
    XZ_SIGNATURE: "is compressed with xz; unpack it first",
    rb"\x28\xb5\x2f\xfd": "is compressed with zstd; unpack it first",
    rb"PK\x03\x04": "is a zip archive or an office document; unpack it, or save it as plain text",
    rb"(?s).{257}ustar(\x00|  \x00)": "is a tar archive; unpack it, and name the folder",
    rb"PAR1\x15": "is a Parquet table; save its text as JSON Lines",
    rb"%PDF-\d": "is a PDF; save it as plain text",
}
# Windows will not replace a file that is open. A server or a virus scanner soon closes it again.
# The pauses were set by hand, and add up to about three seconds.
REPLACE_PAUSES_SECONDS = (0.01, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5)
FSYNC_UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)
# Set by hand. A file that has not grown for the first of these is no longer being written.
WRITE_PAUSE_SECONDS, LONGEST_WRITE_SECONDS = 0.2, 120.0
# Linux and Windows advance a file's times at least this often. FAT and some mounts keep whole seconds.
FINE_TICK_SECONDS, COARSE_TICK_SECONDS = 0.02, 2.0
READ_ATTEMPTS = 4  # Set by hand, to outlast a download and then the saving of a model.

Read = TypeVar("Read")


class WriteError(GptserveError, OSError):
    """A failed write, with the name of the file, which the system's own error often lacks."""


class ReplaceRefusedError(WriteError):
    """The new file was written, but may not take the old one's place. A later attempt may succeed."""


@contextmanager
def open_text(path: Path, encoding: str | None = None, advice: str = "save it as UTF-8") -> Iterator[TextIO]:
    """Open a text. It is UTF-8 by default, with or without a BOM, and every line ending is read as LF."""
    with path.open("rb") as file, as_text(file, path, encoding, advice) as text:
        yield text


@contextmanager
def as_text(file: io.BufferedReader, name: Path, encoding: str | None, advice: str) -> Iterator[TextIO]:
    """`open_text`, for a file that is open already and that messages call `name`."""
    for start, cause in BINARY_SIGNATURES.items():
        if re.match(start, file.peek()):
            raise TextError(f"{name} {cause}")
    try:
        with io.TextIOWrapper(file, encoding or "utf-8-sig") as text:
            yield text
    except UnicodeError as error:
        reason = getattr(error, "reason", error)
        raise TextError(f"{name} is not {encoding or 'UTF-8'} text ({reason}); {advice}") from None


def refuse_binary(text: str, path: Path | str, advice: str = "save it as UTF-8") -> str:
    """Pass on text from `path`, unless it holds NUL bytes, which are valid UTF-8 but never text."""
    if "\0" in text:
        raise TextError(f"{path} holds NUL bytes, so it is binary or UTF-16; {advice}")
    return text


def read_text(path: Path) -> str:
    """A whole file, read as `open_text` reads it."""
    with open_text(path) as file:
        return refuse_binary(file.read(), path)


def read_json(path: Path) -> Any:
    """Parse one of a model's files, so that a fault in it is a ModelError."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from None


def file_digest(path: Path) -> str:
    """The file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path) -> tuple[str, int, int, int]:
    """The file's name, size, mtime and ctime. `cp -p` and `tar` keep the mtime, but not the ctime."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def settled_stamp(path: Path) -> tuple[str, int, int, int]:
    """A `file_stamp` that any later write changes. It waits for the disk's clock to tick."""
    changed_ns = file_stamp(path)[3]
    tick = FINE_TICK_SECONDS if changed_ns % 10**9 else COARSE_TICK_SECONDS
    if (age := abs(time.time() - changed_ns / 1e9)) < tick:
        time.sleep(tick - age)
    return file_stamp(path)


def read_unchanged(state: Callable[[], str], read: Callable[[str], Read]) -> Read:
    """Calls `read` with the state of some files, and again if that changes meanwhile.

    Its result could otherwise be a mixture of two saves.
    """
    for _ in range(READ_ATTEMPTS):
        before = state()
        try:
            result = read(before)
        except (ModelError, OSError):
            if state() == before:
                raise
            continue
        if state() == before:
            return result
        del result
    raise ModelError("its files keep changing while they are read; try again when they have been saved")


def read_when_whole(path: Path, read: Callable[[Path], Read]) -> Read:
    """Reads again if the file changes meanwhile, as it does while a training script saves over it."""
    deadline = time.monotonic() + LONGEST_WRITE_SECONDS
    while True:
        before = file_stamp(path)
        try:
            result = read(path)
        except GptserveError:
            if time.time() - before[2] / 1e9 < WRITE_PAUSE_SECONDS:
                time.sleep(WRITE_PAUSE_SECONDS)
            if file_stamp(path) == before or time.monotonic() > deadline:
                raise
        else:
            if file_stamp(path) == before:
                return result
            if time.monotonic() > deadline:
                raise ModelError(f"{path.name} keeps changing while it is read")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any OSError inside into a WriteError that names `path`."""
    try:
        yield
    except WriteError:
        raise
    except OSError as error:
        named = WriteError(f"cannot write {path}: {error.strerror or error}")
        named.errno = error.errno
        raise named from error


def write_atomically(path: Path, content: bytes | Iterable[bytes | memoryview]) -> None:
    """Write beside `path`, sync and rename. Every failure is a WriteError."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with writing(path):
        try:
            with partial.open("xb") as file:
                file.writelines([content] if isinstance(content, bytes) else content)
                _sync(file)
            _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
    # This makes the rename itself survive a power cut. Windows and some mounts refuse it.
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_new(path: Path, write: Callable[[IO[bytes]], object]) -> None:
    """Have `write` fill a file, and sync it. Raises FileExistsError if anything has that name."""
    with path.open("xb") as file:
        try:
            write(file)
            _sync(file)
        except BaseException:
            with suppress(OSError):  # Closing writes what is buffered, which fails again on a full disk.
                file.close()
            path.unlink()
            raise


def remove_partial_files(path: Path) -> None:
    """Remove what killed writers of `path` left. The caller must be its only writer."""
    for other in path.parent.glob(".*.partial"):
        if re.fullmatch(rf"\.{re.escape(path.name)}\.[0-9a-f]+\.partial", other.name):
            with suppress(OSError):
                other.unlink()


def _sync(file: IO[bytes]) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if error.errno not in FSYNC_UNSUPPORTED_ERRNOS:
            raise


def _replace(partial: Path, path: Path) -> None:
    for pause in (0, *REPLACE_PAUSES_SECONDS):
        time.sleep(pause)
        with suppress(PermissionError):
            partial.replace(path)
            return
    raise ReplaceRefusedError(f"cannot replace {path}: another program has it open, or it is protected")
