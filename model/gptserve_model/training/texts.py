"""A corpus's files as one stream of text, a bounded piece at a time."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gptserve_model.errors import TextError
from gptserve_model.files import open_text, refuse_binary

log = logging.getLogger(__name__)

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *JSON_LINES)
LOG_SUFFIX = ".log.jsonl"  # our own
PIECE = 1 << 16  # characters
ADVICE = "save it as UTF-8, or name its encoding, as in --encoding utf-16 or --encoding cp1252"
LAST_BREAK = re.compile(r".*\S(?=\s)", re.DOTALL)


def find_files(sources: Sequence[Path]) -> list[Path]:
    """Each file that is named, and the text files under each folder that are not hidden."""
    files = []
    for source in sources:
        if not source.is_dir():
            files.append(source)
            continue
        inside = sorted(source.rglob("*"), key=lambda path: path.parts)
        inside = [
            p for p in inside if p.is_file() and not any(x[0] == "." for x in p.relative_to(source).parts)
        ]
        found = [
            path for path in inside if path.suffix.lower() in SUFFIXES and not path.name.endswith(LOG_SUFFIX)
        ]
        if not found:
            raise TextError(f"{source} holds no {', '.join(SUFFIXES)} file; name other files one by one")
        if skipped := Counter(path.suffix or "no suffix" for path in set(inside) - set(found)):
            kinds = ", ".join(f"{count} {suffix}" for suffix, count in skipped.most_common(5))
            log.info("Left out of %s: %s. To train on such files, name them.", source, kinds)
        files += found
    return files


@dataclass(frozen=True)
class Texts:
    files: list[Path]
    encoding: str | None
    text_field: str

    def pieces(self, separator: str) -> Iterator[str]:
        """All documents with `separator` between them, cut only before white space where there is any."""
        held: list[str] = []
        size, started = 0, False
        for begins, text in (part for path in self.files for part in self._parts(path)):
            held.append(separator + text if begins and started else text)
            size, started = size + len(text), True
            if size >= PIECE:
                joined = "".join(held)
                cut = (
                    found.end()
                    if (found := LAST_BREAK.match(joined, max(0, len(joined) - 1000)))
                    else len(joined)
                )
                yield joined[:cut]
                held, size = [joined[cut:]], 0
        if last := "".join(held):
            yield last

    def _parts(self, path: Path) -> Iterator[tuple[bool, str]]:
        """Pieces of text that are not empty, and whether each begins a document."""
        with open_text(path, self.encoding, ADVICE) as file:
            if path.suffix.lower() in JSON_LINES:
                lines = enumerate((refuse_binary(line, path, ADVICE) for line in file), 1)
                documents = (self._document(line, f"{path}, line {n}") for n, line in lines if line.strip())
                for text in documents:
                    yield from ((at == 0, text[at : at + PIECE]) for at in range(0, len(text), PIECE))
            else:
                for index, text in enumerate(iter(lambda: file.read(PIECE), "")):
                    yield index == 0, refuse_binary(text, path, ADVICE)

    def _document(self, line: str, where: str) -> str:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TextError(
                f"{where} is not JSON ({getattr(error, 'msg', 'too deep')}); each line must be one object"
            ) from None
        text = record.get(self.text_field) if isinstance(record, dict) else None
        if not isinstance(text, str):
            fields = f", only {', '.join(map(ascii, list(record)[:8]))}" if isinstance(record, dict) else ""
            raise TextError(f"{where} has no text in a field {self.text_field!r}{fields}; see --text-field")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise TextError(f"{where} holds half of a surrogate pair, which is not a character") from None
        return text.replace("\r\n", "\n")
