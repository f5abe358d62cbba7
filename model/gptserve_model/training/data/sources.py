"""Finds the text files that the user's files and folders stand for."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from gptserve_model.storage.outputs import same_file
from gptserve_model.training.data.folders import RUN_LOG, list_folder
from gptserve_model.training.data.given_tokenizer import tokenizer_files
from gptserve_model.training.data.texts import Texts, open_texts
from gptserve_model.training.settings import TrainSettings


@dataclass
class Sources:
    """The text of a run."""

    name: str  # Messages call the text this.
    validation_name: str = ""
    files: list[Path] = field(default_factory=list)
    validation_files: list[Path] = field(default_factory=list)
    tokenizer_files: list[Path] = field(default_factory=list)
    logs: list[Path] = field(default_factory=list)  # Only their names kept these out of the text.

    @property
    def inputs(self) -> list[Path]:
        """All that the run reads, and so must never replace."""
        return [*self.files, *self.validation_files, *self.tokenizer_files]


def find_sources(given: Iterable[Path], settings: TrainSettings | None = None) -> Sources:
    """Each file that is named, and the text files under each folder."""
    settings = settings or TrainSettings()
    paths, validation_paths = list(given), settings.validation_file or []
    sources = Sources(_name(paths), _name(validation_paths))
    if settings.named_tokenizer:
        sources.tokenizer_files = tokenizer_files(settings.named_tokenizer)
    for named, files in ((paths, sources.files), (validation_paths, sources.validation_files)):
        for path in named:
            if not path.is_dir():
                files.append(path)
                continue
            listing = list_folder(path, settings)
            files += [
                file
                for file in listing.files
                if not any(same_file(file, other) for other in sources.tokenizer_files)
            ]
            sources.logs += listing.left_out.get(RUN_LOG, [])
    return sources


def open_sources(sources: Sources, settings: TrainSettings) -> AbstractContextManager[Texts]:
    """The training files, and then the validation files. A pipe can be opened only once."""
    return open_texts(sources.files + sources.validation_files, settings.encoding, settings.text_field)


def counted(count: int, noun: str) -> str:
    """As in "1 document" or "1,200 documents"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _name(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:3])) + (", ..." if len(paths) > 3 else "")
