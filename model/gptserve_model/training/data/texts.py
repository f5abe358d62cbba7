"""A corpus's files as one stream of text, a bounded piece at a time."""

import io
import json
import logging
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from gptserve_model.errors import TextError
from gptserve_model.storage.files import as_text, refuse_binary, writing
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT
from gptserve_model.training.data.compression import open_unpacked, unpacked_name
from gptserve_model.training.data.file_kinds import JSON_LINES

log = logging.getLogger(__name__)

# Set by hand, to be large enough to hide Python's cost for each piece and still small in memory.
PIECE_CHARACTERS = 1 << 16
LINES_CHARACTERS = 1 << 17  # Set by hand, to be several of the longest stretches that a split cuts.
BREAK_SEARCH_CHARACTERS = 1000  # Set by hand, to be longer than any word.
ENCODING_ADVICE = "save it as UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252"
LAST_BREAK = re.compile(r".*\S(?=\s)", re.DOTALL)
UNDECODED_BYTE, NUL = re.compile("[\udc80-\udcff]"), re.compile("\0")
JSON_KINDS = {
    list: "a list",
    dict: "an object",
    str: "a string",
    bool: "true or false",
    int: "a number",
    float: "a number",
    type(None): "null",
}

Part = tuple[bool, str]  # Whether it begins a document, and some text that is not empty.


@dataclass(frozen=True)
class TextFile:
    """One source of text, which can be read any number of times."""

    name: Path  # This is what the user called it.
    path: Path  # It differs from `name` only for the copy of a pipe.
    encoding: str | None  # None means UTF-8.
    json_lines: bool

    @contextmanager
    def open(self) -> Iterator[TextIO]:
        """The text, unpacked if it is compressed."""
        with (
            open_unpacked(self.path, self.name) as file,
            as_text(file, self.name, self.encoding, ENCODING_ADVICE) as text,
        ):
            try:
                yield text
            except UnicodeDecodeError as error:
                kind = self.encoding or "UTF-8"
                raise TextError(
                    f"{self._place_of(UNDECODED_BYTE)} is not {kind} text ({error.reason}); {ENCODING_ADVICE}"
                ) from None

    def refuse_nul(self, text: str) -> str:
        """Pass on some of the file's text, unless it shows that the file is binary."""
        return refuse_binary(text, self._place_of(NUL), ENCODING_ADVICE) if "\0" in text else text

    def lenient_pieces(self, encoding: str | None) -> Iterator[str]:
        """The text in `encoding`, with a surrogate for each byte that is not valid there."""
        with (
            open_unpacked(self.path, self.name) as file,
            io.TextIOWrapper(file, encoding or "utf-8", "surrogateescape") as text,
        ):
            yield from iter(lambda: text.read(PIECE_CHARACTERS), "")

    def _place_of(self, fault: re.Pattern[str]) -> str:
        """The file's name, and the line of the first `fault`. A decoder reads ahead, so it cannot tell."""
        line = 1
        with suppress(UnicodeError):  # Not every fault in UTF-16 can be escaped.
            for piece in self.lenient_pieces(self.encoding):
                if found := fault.search(piece):
                    line += piece.count("\n", 0, found.start())
                    return f"{self.name}, line {line}"
                line += piece.count("\n")
        return str(self.name)


@dataclass(frozen=True)
class Texts:
    """The documents in a list of files."""

    files: list[TextFile]
    text_field: str

    def parts(self) -> Iterator[Part]:
        """All documents as they are written."""
        for file in self.files:
            yield from self._read(file, to_line_ends=False)

    def documents(self) -> Iterator[Part]:
        """All documents with their accents composed. An end of text that is spelled out in one ends it."""
        for file in self.files:
            ended = False
            for begins, written in self._read(file, to_line_ends=True):
                ended |= begins
                for text in split_at_ends(unicodedata.normalize("NFC", written)):
                    if len(text) > 2 * LINES_CHARACTERS:
                        yield from _sliced(ended, text)
                    elif text:
                        yield ended, text
                    ended = True
                ended = not text

    def numbered_lines(self, source: TextFile) -> Iterator[tuple[int, str]]:
        """The text on each line of a file. In JSON Lines that is a document, and blank lines have none."""
        with source.open() as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    source.refuse_nul(line)
                if not source.json_lines:
                    yield number, line
                # Files that were joined end to end have a BOM at the start of each part.
                elif (record := line.lstrip("\ufeff")).strip():
                    try:
                        yield number, self._document(record)
                    except TextError as fault:
                        raise TextError(f"{source.name}, line {number} {fault}") from None

    def _read(self, source: TextFile, to_line_ends: bool) -> Iterator[Part]:
        """Parts end with a line if `to_line_ends`, so that no accent or special token lies across two."""
        if source.json_lines:
            for _, text in self.numbered_lines(source):
                if text and (to_line_ends or len(text) <= PIECE_CHARACTERS):
                    yield True, text
                else:
                    yield from _sliced(True, text)
            return
        with source.open() as file:
            size = LINES_CHARACTERS if to_line_ends else PIECE_CHARACTERS
            for index, text in enumerate(iter(lambda: file.read(size), "")):
                yield index == 0, source.refuse_nul(_to_line_end(text, file) if to_line_ends else text)

    def _document(self, line: str) -> str:
        """The text in a line of JSON Lines. An error's message goes on from the name of the line."""
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too large")
            raise TextError(f"is not JSON ({cause}); each line must be one object") from None
        if not isinstance(record, dict):
            raise TextError(f"is {JSON_KINDS[type(record)]}; each line must be one object")
        if self.text_field not in record:
            fields = f", only {', '.join(map(ascii, list(record)[:8]))}" if record else ""
            raise TextError(f"has no text in a field {self.text_field!r}{fields}; see --text-field")
        text = record[self.text_field]
        if not isinstance(text, str):
            raise TextError(
                f"has {JSON_KINDS[type(text)]} in its field {self.text_field!r}, and not a string"
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise TextError("holds half of a surrogate pair, which is not a character") from None
        return text.replace("\r\n", "\n")


def split_at_ends(text: str) -> list[str]:
    """The texts between the ends of text. Most have none, which a search for one character shows sooner."""
    return text.split(END_OF_TEXT) if "|" in text else [text]


def _sliced(begins: bool, text: str) -> Iterator[Part]:
    for at in range(0, len(text), PIECE_CHARACTERS):
        yield begins and at == 0, text[at : at + PIECE_CHARACTERS]


def _to_line_end(text: str, file: TextIO) -> str:
    """`text` and the rest of its line. A very long line is cut, but not inside an end of text."""
    text += file.readline(LINES_CHARACTERS)
    for length in range(1, len(END_OF_TEXT)):
        if text.endswith(END_OF_TEXT[:length]):
            return text + file.read(len(END_OF_TEXT) - length)
    return text


def pieces(parts: Iterable[Part], separator: str) -> Iterator[str]:
    """The documents with `separator` between them, cut only before white space where there is any."""
    held: list[str] = []
    size = 0
    started = False
    for begins, text in parts:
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
            file = TextFile(name, path, encoding, unpacked_name(name).suffix.lower() in JSON_LINES)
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
    suffix = unpacked_name(file.name).suffix.lower()
    named_json = suffix == ".json"
    if not named_json and (file.path == file.name or suffix):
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
    for piece in file.lenient_pieces(None):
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
