"""What passes between the importer and the process that runs the author's code."""

import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gptserve_model.formats.torch_files import Saved
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.importing.source.constructing import SETTINGS_PARAMETER
from gptserve_model.importing.source.stored import Sizes, stored_config, stored_settings
from gptserve_model.importing.source.values import Known, assignment

JOB_FILE, OUTCOME_FILE, MODEL_FILE = "job.json", "outcome.json", "model.safetensors"


class Job(BaseModel):
    """A checkpoint, and the code that gives it meaning."""

    checkpoint: Path
    source: Path
    name: str | None  # This names a class or a function.
    settings: ImportSettings
    packages: list[str]  # These folders are searched for packages after this Python's own.
    record: bool

    def add_packages(self) -> None:
        sys.path += [folder for folder in self.packages if folder not in sys.path]

    def known(self, saved: Saved) -> Known:
        flags = self.settings.architecture | (
            {"context": self.settings.context} if self.settings.context else {}
        )
        given: dict[str, Any] = {}
        for name, value in map(assignment, self.settings.set):
            is_config = isinstance(value, dict) and SETTINGS_PARAMETER.fullmatch(name)
            given |= (value if is_config else {}) | {name: value}
        return Known(given, flags, stored_settings(saved), stored_config(saved), Sizes(saved.tensors))


class Recipe(BaseModel):
    """How to make the module again in the serving process, if no graph stands for it."""

    class_name: str | None  # It is None if a function makes the module.
    trial: dict[str, Any]
    context: int
    text_metadata: dict[str, str]
    reason: str


class Outcome(BaseModel):
    """With no error and no recipe, the model is in `MODEL_FILE`."""

    error: str | None = None
    recipe: Recipe | None = None
    messages: list[tuple[int, str]] = []  # Each has a logging level and a text.
