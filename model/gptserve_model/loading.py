"""From a model's name or files to the model."""

import re
import shlex
from os import PathLike
from pathlib import Path

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import load_checkpoint
from gptserve_model.formats.huggingface.folder import ModelFolder
from gptserve_model.formats.kinds import is_checkpoint
from gptserve_model.importing.foreign import import_checkpoint
from gptserve_model.importing.pretrained.loading import load_pretrained
from gptserve_model.importing.settings import ImportSettings
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.progress import working
from gptserve_model.sources import Files, PretrainedFolder, find_files, naming

OPTION_PATTERN = re.compile(r"(?<![\w-])--[a-z]")


def load_model(
    source: str | PathLike[str] | None = None, importing: ImportSettings | None = None, *, record: bool = True
) -> Model | ModuleModel:
    """Every failure is a ModelError that names `source`. Without `record`, a module is left as one."""
    importing = importing or ImportSettings()
    with naming(source):
        return load_files(find_files(source, importing), importing, record=record)


def load_files(
    files: Files, importing: ImportSettings, *, record: bool = True, streamed: bool = False
) -> Model | ModuleModel:
    """If it is `streamed`, the weights may stay on disk until each is read, as `Model` describes."""
    if isinstance(files, PretrainedFolder) or files.kind == "gguf":
        return load_pretrained(files, record, streamed)
    if files.kind == "foreign":
        with working(f"Importing {files.path.name}"):
            return import_checkpoint(files.path, importing, record)
    return load_checkpoint(files.path, streamed)


def load_without_options(name: str) -> Model:
    """A model with a graph. Where the importer would ask for an option, point to the command that has it."""
    try:
        return with_graph(load_model(name))
    except ModelError as error:
        path = Path(name).expanduser()
        asks_for_option = OPTION_PATTERN.search(str(error).replace(name, ""))
        if not (asks_for_option and path.is_file()) or is_checkpoint(path):
            raise
        imported = f"{path.stem}-imported.safetensors"
        command = shlex.join(["gptserve", "import", str(path), "--out", imported])
        raise ModelError(
            f"cannot load {name}: other code saved it, and it does not show all that is needed. "
            f"Run `{command}`, which says what is missing, and then use that file here"
        ) from None


def with_graph(model: Model | ModuleModel) -> Model:
    """Checkpoints, training and evaluation all need the graph."""
    if isinstance(model, ModuleModel):
        raise ModelError(
            f"{model.name} can be served, but not saved, trained, evaluated or exported, "
            f"because it cannot be recorded as a graph: {model.reason}"
        )
    return model


def model_files(name: str) -> list[Path]:
    """The files on this machine that loading the model or tokenizer `name` may read."""
    path = Path(name).expanduser()
    if not path.is_dir():
        return [path]
    folders = {path, ModelFolder(path).base().path}  # An adapter is read with its base model.
    return [
        file for folder in folders for file in folder.iterdir() if file.is_file() and not is_checkpoint(file)
    ]
