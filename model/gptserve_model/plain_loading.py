"""Loads a model for a command that has none of the importer's options."""

import re
import shlex
from pathlib import Path

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import is_checkpoint
from gptserve_model.loading import load_model
from gptserve_model.model import Model

AN_OPTION = re.compile(r"(?<![\w-])--[a-z]")


def load_without_options(name: str) -> Model:
    """Where the importer would ask for an option, point to the command that has it."""
    try:
        return load_model(name)
    except ModelError as error:
        path = Path(name).expanduser()
        if not (AN_OPTION.search(str(error).replace(name, "")) and path.is_file()) or is_checkpoint(path):
            raise
        imported = f"{path.stem}-imported.safetensors"
        command = shlex.join(["gptserve", "import", str(path), "--out", imported])
        raise ModelError(
            f"cannot load {name}: other code saved it, and it does not show all that is needed. "
            f"Run `{command}`, which says what is missing, and then use that file here"
        ) from None
