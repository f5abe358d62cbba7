"""Reads a file that gzip, bzip2 or xz may have compressed."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gptserve_model.errors import TextError
from gptserve_model.storage.files import BZIP2_SIGNATURE, GZIP_SIGNATURE, XZ_SIGNATURE

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], io.BufferedIOBase]] = {
    GZIP_SIGNATURE: gzip.open,
    BZIP2_SIGNATURE: bz2.open,
    XZ_SIGNATURE: lzma.open,
}


def unpacked_name(path: Path) -> Path:
    """The name that says what a file holds: talks.jsonl for talks.jsonl.gz."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


@contextmanager
def open_unpacked(path: Path, name: Path) -> Iterator[io.BufferedReader]:
    """The bytes of a file that messages call `name`. Its content decides, since a pipe has no suffix."""
    with path.open("rb") as file:
        for signature, decompress in DECOMPRESSORS.items():
            if re.match(signature, file.peek()):
                with decompress(file) as unpacked:
                    yield io.BufferedReader(_NamingDamage(unpacked, name))
                return
        yield file


class _NamingDamage(io.RawIOBase):
    """Names the file in a decompressor's errors. bz2 raises a plain OSError, so only reads are watched."""

    def __init__(self, unpacked: io.BufferedIOBase, name: Path) -> None:
        self._unpacked = unpacked
        self._name = name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._unpacked.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        try:
            return self._unpacked.readinto(buffer)
        except EOFError:
            raise TextError(f"{self._name} is cut short; download or compress it again") from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise TextError(f"{self._name} is damaged ({error}); download or compress it again") from None
