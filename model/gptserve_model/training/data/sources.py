"""Finds the text files that the user's files and folders stand for."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from gptserve_model.errors import TextError

log = logging.getLogger(__name__)

JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", *JSON_LINES)
LOG_SUFFIX = ".log.jsonl"  # Our own logs end in this.


@dataclass
class Sources:
    """The text of a run."""

    name: str  # Messages call the text this.
    files: list[Path] = field(default_factory=list)
    validation_files: list[Path] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)  # Only their names kept these out of `files`.


def find_sources(given: Iterable[Path]) -> Sources:
    """Each file that is named, and the text files under each folder that are not hidden."""
    paths = list(given)
    sources = Sources(", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else ""))
    for source in paths:
        if not source.is_dir():
            sources.files.append(source)
            continue
        inside = sorted(_files_under(source), key=lambda path: path.parts)
        found = [path for path in inside if _kind(path) in SUFFIXES]
        skipped = Counter(kind for kind in map(_kind, inside) if kind not in SUFFIXES)
        kinds = ", ".join(f"{count} {kind}" for kind, count in skipped.most_common(5))
        if not found:
            others = f", only {kinds}; name such files one by one, unpacked if need be" if kinds else ""
            raise TextError(f"{source} holds no {', '.join(SUFFIXES)} file{others}")
        if skipped:
            log.info("Left out of %s: %s. To train on such files, name them.", source, kinds)
        sources.files += found
        sources.logs += [path for path in inside if _kind(path) == LOG_SUFFIX]
    return sources


def _kind(path: Path) -> str:
    return LOG_SUFFIX if path.name.endswith(LOG_SUFFIX) else path.suffix.lower() or "with no suffix"


def _files_under(root: Path) -> Iterator[Path]:
    """Follows links, and enters each folder once: under its own name if it has one below `root`."""
    waiting = deque([root])
    entered = set(root.resolve().parents)
    while waiting:
        folder = waiting.popleft()
        if folder.resolve() in entered:
            log.info("Left out %s: it links to a folder that is read already, or to one above it.", folder)
            continue
        entered.add(folder.resolve())
        try:
            visible = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
        except PermissionError:
            log.warning("Left out %s: you may not read it.", folder)
            continue
        for path in visible:
            if path.is_file():
                yield path
            elif not path.is_dir():
                log.warning("Left out %s: it is a broken link, or not a file.", path)
            elif path.is_symlink():
                waiting.append(path)
            else:
                waiting.appendleft(path)
