"""A corpus's files as one stream of text, a bounded piece at a time."""

import json
import logging
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from gptserve_model.errors import TextError
from gptserve_model.storage.files import as_text, refuse_binary, writing
from gptserve_model.training.data.sources import JSON_LINES

log = logging.getLogger(__name__)

# Set by hand, to be large enough to hide Python's cost for each piece and still small in memory.
PIECE_CHARACTERS = 1 << 16
BREAK_SEARCH_CHARACTERS = 1000  # Set by hand, to be longer than any word.
ENCODING_ADVICE = "save it as UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252"
LAST_BREAK = re.compile(r".*\S(?=\s)", re.DOTALL)
JSON_KINDS = {
    list: "a list",
    dict: "an object",
    str: "a string",
    bool: "true or false",
    int: "a number",
    float: "a number",
    type(None): "null",
}


@dataclass(frozen=True)
class TextFile:
    """One source of text, which can be read any number of times."""

    name: Path  # This is what the user called it.
    path: Path  # It differs from `name` only for the copy of a pipe.
    encoding: str | None  # None means UTF-8.
    json_lines: bool

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        with self.path.open("rb") as file, as_text(file, self.name, self.encoding, ENCODING_ADVICE) as text:
            yield text


@dataclass(frozen=True)
class Texts:
    """The documents in a list of files."""

    files: list[TextFile]
    text_field: str

    def pieces(self, separator: str) -> Iterator[str]:
        """All documents with `separator` between them, cut only before white space where there is any."""
        held: list[str] = []
        size = 0
        started = False
        for begins, text in (part for file in self.files for part in self._parts(file)):
            held.append(separator + text if begins and started else text)
            size += len(text)
            started = True
            if size >= PIECE_CHARACTERS:
                joined = "".join(held)
                last_break = LAST_BREAK.match(joined, max(0, len(joined) - BREAK_SEARCH_CHARACTERS))
                cut = last_break.end() if last_break else len(joined)
                yield joined[:cut]
                held, size = [joined[cut:]], 0
        if last := "".join(held):
            yield last

    def _parts(self, source: TextFile) -> Iterator[tuple[bool, str]]:
        """Pieces of text that are not empty, and whether each begins a document."""
        name = source.name
        with source.open() as file:
            if source.json_lines:
                # Files that were joined end to end have a BOM at the start of each part.
                lines = enumerate(
                    (refuse_binary(line, name, ENCODING_ADVICE).lstrip("\ufeff") for line in file), 1
                )
                documents = (self._document(line, f"{name}, line {n}") for n, line in lines if line.strip())
                for text in documents:
                    yield from (
                        (at == 0, text[at : at + PIECE_CHARACTERS])
                        for at in range(0, len(text), PIECE_CHARACTERS)
                    )
            else:
                for index, text in enumerate(iter(lambda: file.read(PIECE_CHARACTERS), "")):
                    yield index == 0, refuse_binary(text, name, ENCODING_ADVICE)

    def _document(self, line: str, where: str) -> str:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TextError(
                f"{where} is not JSON ({getattr(error, 'msg', 'too large')}); each line must be one object"
            ) from None
        if not isinstance(record, dict):
            raise TextError(f"{where} is {JSON_KINDS[type(record)]}; each line must be one object")
        if self.text_field not in record:
            fields = f", only {', '.join(map(ascii, list(record)[:8]))}" if record else ""
            raise TextError(f"{where} has no text in a field {self.text_field!r}{fields}; see --text-field")
        text = record[self.text_field]
        if not isinstance(text, str):
            raise TextError(
                f"{where} has {JSON_KINDS[type(text)]} in its field {self.text_field!r}, and not a string"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise TextError(f"{where} holds half of a surrogate pair, which is not a character") from None
        return text.replace("\r\n", "\n")


def is_pipe(path: Path) -> bool:
    """Whether it can be read only once. On macOS that holds for /dev/stdin even when a file is behind it."""
    return path.is_fifo() or (path.is_file() and path.parent in (Path("/dev"), Path("/dev/fd")))


@contextmanager
def open_texts(paths: Sequence[Path], encoding: str | None, text_field: str) -> Iterator[Texts]:
    """Find each file's format. A pipe is copied to a private file, since text is read several times."""
    with ExitStack() as copies:
        files = []
        for name in paths:
            if name.is_char_device() or name.is_block_device():
                raise TextError(f"{name} is a terminal or a device; name a file, or pipe the text in")
            path = copies.enter_context(_copy_of(name)) if is_pipe(name) else name
            file = TextFile(name, path, encoding, name.suffix.lower() in JSON_LINES)
            if encoding and _is_utf8(file, encoding):
                file = replace(file, encoding=None)
            if _is_unnamed_json_lines(file, text_field):
                log.info("Reading %s as JSON Lines.", name)
                file = replace(file, json_lines=True)
            files.append(file)
        if encoding and (count := sum(file.encoding is None for file in files)):
            log.info("%d of %d files are UTF-8, and are not read as %s.", count, len(files), encoding)
        yield Texts(files, text_field)


@contextmanager
def _copy_of(pipe: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="gptserve-") as folder:
        copy = Path(folder, "piped")
        with pipe.open("rb") as source, writing(copy), copy.open("wb") as target:
            shutil.copyfileobj(source, target)
        yield copy


def _is_unnamed_json_lines(file: TextFile, text_field: str) -> bool:
    """Whether a pipe or a .json file holds JSON Lines, which its name cannot show."""
    named_json = file.name.suffix.lower() == ".json"
    if not named_json and (file.path == file.name or file.name.suffix):
        return False
    with file.open() as text:
        # An array may be one huge line, so it is ruled out before any line is read.
        if text.read(PIECE_CHARACTERS).lstrip().startswith("["):
            return False
        text.seek(0)
        lines = (line for line in text if line.strip())
        try:
            record = json.loads(next(lines, ""))
        except (ValueError, RecursionError):
            return False
        # More text after a whole object cannot be plain JSON, so a missing field is then an error.
        return isinstance(record, dict) and (text_field in record or (named_json and any(lines)))


def _is_utf8(file: TextFile, encoding: str) -> bool:
    """Whether the file is UTF-8, which `encoding` would garble. Most encodings decode any bytes silently."""
    wide_characters = stray_bytes = 0
    with file.path.open(encoding="utf-8", errors="surrogateescape") as text:
        while piece := text.read(PIECE_CHARACTERS):
            if "\0" in piece:  # Only UTF-16 and UTF-32 put NUL bytes in text.
                return False
            valid = piece.encode(errors="ignore").decode()
            stray_bytes += len(piece) - len(valid)
            wide_characters += len(valid) - len(valid.encode("ascii", errors="ignore"))
    if 0 < stray_bytes <= wide_characters:
        raise TextError(
            f"{file.name} is UTF-8 but for {stray_bytes} of its bytes, so --encoding {encoding} would "
            "garble it; mend those, or save it as UTF-8"
        )
    # Plain ASCII may be a 7-bit encoding, such as ISO-2022-JP.
    return not stray_bytes and (wide_characters > 0 or "a".encode(encoding) != b"a")
