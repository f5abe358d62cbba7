"""Walks a folder for the files to train on, and says what it leaves out."""

import logging
import os
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from gptserve_model.errors import TextError
from gptserve_model.training.data import file_kinds
from gptserve_model.training.data.compression import unpacked_name
from gptserve_model.training.data.conversations.recognising import is_json, may_hold_conversations
from gptserve_model.training.data.file_kinds import (
    LOG_SUFFIX,
    NO_TEXT_FIELD,
    NOT_UTF8,
    PROSE_SUFFIXES,
    SECRET,
    is_prose,
)
from gptserve_model.training.settings import TrainSettings

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

log = logging.getLogger(__name__)

DEPENDENCY_FOLDERS = ("node_modules", "bower_components", "site-packages", "venv")
ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", "CMakeCache.txt")
# Beside code these hold its output or other people's code. Among texts, they are names like any other.
BUILD_FOLDERS = ("build", "_build", "dist", "target", "vendor", "third_party", "htmlcov", "Pods")
# Each of these reasons follows "Left out as", like those of `file_kinds`.
DEPENDENCIES = "dependencies or builds"
IGNORED = "in .gitignore"
RUN_LOG = "logs of runs"
NOT_PROSE = "not prose"
NOT_CONVERSATIONS = "not conversations"
WARNED_REASONS = (SECRET, NOT_UTF8, NO_TEXT_FIELD, file_kinds.UNREADABLE)
ABOUT_NAME = re.compile(r"(readme|licen[cs]e|notice|citation)\b", re.IGNORECASE)
# Set by hand. A few stray files may be left out, but more show that the text needs --encoding.
MAX_UNDECODED_SHARE = 0.05
MAX_OTHER_RECORDS_SHARE = 0.5  # Beyond this, the folder is a data set with its scripts.
NAMED_FILES = 5  # The log names so many files for each reason.


@dataclass
class Listing:
    """The files that a folder gives, and the files and folders that it does not, by the reason."""

    files: list[Path] = field(default_factory=list)
    left_out: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))

    def leave_out(self, reason_for: Callable[[Path], str | None]) -> None:
        """Keep only the files for which there is no reason."""
        files, self.files = self.files, []
        for path in files:
            reason = reason_for(path)
            (self.left_out[reason] if reason else self.files).append(path)


def list_folder(root: Path, settings: TrainSettings) -> Listing:
    """The text and code under `root`, in a fixed order."""
    listing = _list_prose(root) if settings.file_kinds == "prose" else _list_text(root, settings)
    listing.files.sort(key=lambda path: path.parts)
    reports = {reason: f"{reason}: {_some_of(paths, root)}" for reason, paths in listing.left_out.items()}
    if not listing.files:
        others = (
            f". Left out as {'; as '.join(reports.values())}. Name such files one by one" if reports else ""
        )
        raise TextError(f"{root} holds no text{others}")
    for reason, report in reports.items():
        level = logging.WARNING if reason in WARNED_REASONS else logging.INFO
        log.log(level, "Left out of %s as %s.", root, report)
    return listing


def _list_prose(root: Path) -> Listing:
    listing = _Walk(root).listing()
    listing.leave_out(lambda path: None if path.suffix.lower() in PROSE_SUFFIXES else NOT_PROSE)
    return listing


def _list_text(root: Path, settings: TrainSettings, obey_gitignore: bool = True) -> Listing:
    def fault(path: Path) -> str | None:
        return file_kinds.fault_in_name(path) or file_kinds.fault_in_content(path, settings.text_field)

    walk = _Walk(root, skip_dependencies=True, obey_gitignore=obey_gitignore)
    listing = walk.listing()
    listing.leave_out(lambda path: None if is_prose(path) else fault(path))
    if all(map(_is_no_code, listing.files)):
        listing.leave_out(lambda path: None if is_prose(path) else NOT_PROSE)  # A LICENSE is not code.
        walk.enter_builds(listing)
        listing.leave_out(lambda path: None if is_prose(path) else fault(path))
    else:  # Beside code, a .txt file is as likely to be a test's fixture or a list of passwords.
        listing.leave_out(lambda path: fault(path) if is_prose(path) else None)
    _take_back(listing, NOT_UTF8, 0 if settings.encoding else MAX_UNDECODED_SHARE)
    _take_back(listing, NO_TEXT_FIELD, MAX_OTHER_RECORDS_SHARE)
    _take_back_json(listing)
    _keep_to_conversations(listing)
    # A folder of texts, or one that shows only a README, ignores files just to keep them out of git.
    if IGNORED in listing.left_out and all(map(_is_no_code, listing.files)):
        whole = _list_text(root, settings, obey_gitignore=False)
        if all(map(_is_no_code, whole.files)) or all(ABOUT_NAME.match(path.name) for path in listing.files):
            return whole
    return listing


def _is_no_code(path: Path) -> bool:
    return is_prose(path) or bool(ABOUT_NAME.match(path.name))


def _take_back(listing: Listing, reason: str, max_share: float) -> None:
    """Files that are over this share of the text are no strays. Reading them will say what they need."""
    left_out, rest = (
        sum(path.stat().st_size for path in paths)
        for paths in (listing.left_out.get(reason, []), listing.files)
    )
    if left_out > max_share * (left_out + rest):
        listing.files += listing.left_out.pop(reason)


def _take_back_json(listing: Listing) -> None:
    """Beside other text a .json file is metadata, but a folder of nothing else is a data set."""
    data = listing.left_out.get(file_kinds.DATA, [])
    if not listing.files and data and all(unpacked_name(path).suffix.lower() == ".json" for path in data):
        listing.files = listing.left_out.pop(file_kinds.DATA)


def _keep_to_conversations(listing: Listing) -> None:
    """A set of conversations may be in .json files, and what describes it is no part of it."""
    if not all(is_json(path) or ABOUT_NAME.match(path.name) for path in listing.files):
        return
    data = listing.left_out.get(file_kinds.DATA, [])
    talks = {path for path in filter(is_json, listing.files + data) if may_hold_conversations(path)}
    if not talks:
        return
    listing.files += [path for path in data if path in talks]
    data[:] = [path for path in data if path not in talks]
    if not data:
        listing.left_out.pop(file_kinds.DATA, None)
    # JSON Lines of another kind stay in, so that the run refuses the mixture and loses nothing.
    listing.leave_out(lambda path: None if path in talks or _is_json_lines(path) else NOT_CONVERSATIONS)


def _is_json_lines(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in file_kinds.JSON_LINES


def _some_of(paths: list[Path], root: Path) -> str:
    """Those nearest the root come first, since they are what the user will look for."""
    named = sorted(paths, key=lambda path: (len(path.parts), path))[:NAMED_FILES]
    names = [path.relative_to(root).as_posix() + "/" * path.is_dir() for path in named]
    return ", ".join(names) + (f" and {len(paths) - len(names):,} more" if len(paths) > len(names) else "")


Rules = tuple[tuple[Path, "GitIgnoreSpec"], ...]  # These are the .gitignore files in force, innermost first.


class _Walk:
    """Follows links, and enters each folder once: under its own name if it has one below the root."""

    def __init__(self, root: Path, skip_dependencies: bool = False, obey_gitignore: bool = False) -> None:
        self._skip_dependencies = skip_dependencies
        self._skip_builds = skip_dependencies
        self._obey_gitignore = obey_gitignore
        self._waiting: deque[tuple[Path, Rules]] = deque([(root, ())])
        self._builds: list[tuple[Path, Rules]] = []
        self._entered = set(root.resolve().parents)

    def listing(self) -> Listing:
        """All that is not hidden, ignored, a dependency or a build."""
        listing = Listing()
        self._walk(listing)
        return listing

    def enter_builds(self, listing: Listing) -> None:
        """Add the folders that were left out only for having the name of a build."""
        for folder, _ in self._builds:
            listing.left_out[DEPENDENCIES].remove(folder)
        if not listing.left_out[DEPENDENCIES]:
            del listing.left_out[DEPENDENCIES]
        self._skip_builds = False
        self._waiting += self._builds
        self._walk(listing)

    def _walk(self, listing: Listing) -> None:
        for path, rules in self._entries():
            is_folder = path.is_dir()
            if path.name.endswith(LOG_SUFFIX) and path.is_file():
                listing.left_out[RUN_LOG].append(path)
            elif _is_ignored(path, is_folder, rules):
                listing.left_out[IGNORED].append(path)
            elif path.is_file():
                listing.files.append(path)
            elif not is_folder:
                log.warning("Left out %s: it is a broken link, or not a file.", path)
            elif self._skip_dependencies and _holds_dependencies(path):
                listing.left_out[DEPENDENCIES].append(path)
            elif self._skip_builds and path.name in BUILD_FOLDERS:
                listing.left_out[DEPENDENCIES].append(path)
                self._builds.append((path, rules))
            elif path.is_symlink():
                self._waiting.append((path, rules))
            else:
                self._waiting.appendleft((path, rules))

    def _entries(self) -> Iterator[tuple[Path, Rules]]:
        while self._waiting:
            folder, rules = self._waiting.popleft()
            if folder.resolve() in self._entered:
                log.info(
                    "Left out %s: it links to a folder that is read already, or to one above it.", folder
                )
                continue
            self._entered.add(folder.resolve())
            try:
                visible = sorted(path for path in folder.iterdir() if not _is_hidden(path.name))
                if self._obey_gitignore and (folder / ".gitignore").is_file():
                    rules = ((folder, _read_gitignore(folder / ".gitignore")), *rules)
            except PermissionError:
                log.warning("Left out %s: you may not read it.", folder)
                continue
            for path in visible:
                yield path, rules


def _is_hidden(name: str) -> bool:
    """Python's caches are in every folder of a project, and would crowd all else out of the log."""
    return name.startswith(".") or name == "__pycache__"


def _holds_dependencies(folder: Path) -> bool:
    if folder.name in DEPENDENCY_FOLDERS or folder.name.endswith((".egg-info", ".dist-info")):
        return True
    return any(os.path.lexists(folder / mark) for mark in ENVIRONMENT_MARKS)


def _read_gitignore(path: Path) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec  # Most runs have no use for it, and it is slow to import.

    patterns = GitIgnoreSpec.from_lines([])
    for line in path.read_text(encoding="utf-8-sig", errors="replace").splitlines():
        with suppress(ValueError, re.error):  # Git too passes over a line that is not valid.
            patterns += GitIgnoreSpec.from_lines([line])
    return patterns


def _is_ignored(path: Path, is_folder: bool, rules: Rules) -> bool:
    for folder, patterns in rules:
        ignored = patterns.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if ignored is not None:
            return ignored
    return False
