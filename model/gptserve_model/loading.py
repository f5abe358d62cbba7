"""From what a user calls a model (nothing, a file, a folder, a hub name) to the model."""

import re
import shlex
from os import PathLike, fspath
from pathlib import Path

from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.checkpoint import is_checkpoint, is_gguf, load_checkpoint
from gptserve_model.formats.huggingface.folder import GGUF_SUFFIX, ModelFolder, is_model_folder
from gptserve_model.formats.huggingface.hub import HUB_NAME
from gptserve_model.importing.foreign import import_checkpoint
from gptserve_model.importing.pretrained.loading import load_folder, load_gguf, load_hub_gguf
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel

__all__ = ["BUNDLED", "is_model_folder", "load_model", "load_without_options", "model_files", "with_graph"]

BUNDLED = "shakespeare"
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", GGUF_SUFFIX)
HUB_GGUF = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/(\w[\w./-]*\.gguf)")  # These are a repository and its file.
OPTION_PATTERN = re.compile(r"(?<![\w-])--[a-z]")


def load_model(
    source: str | PathLike[str] | None = None, importing: ImportSettings | None = None, *, record: bool = True
) -> Model | ModuleModel:
    """Every failure is a ModelError that names `source`. Without `record`, a module is left as one."""
    name = fspath(source or BUNDLED)
    path = Path(name).expanduser()
    importing = importing or ImportSettings()
    try:
        if path.is_file() and not is_checkpoint(path) and not is_gguf(path):
            return import_checkpoint(path, importing, record)
        on_hub = HUB_GGUF.fullmatch(name) if isinstance(source, str) and not path.parent.exists() else None
        if path.suffix in FILE_SUFFIXES and not path.exists() and not on_hub:
            raise ModelError("there is no such file")
        if given := importing.model_dump(exclude_defaults=True):
            raise ModelError(f"{flag(next(iter(given)))} is only for a checkpoint file that other code saved")
        if on_hub:
            return load_hub_gguf(on_hub[1], on_hub[2], record)
        if path.is_file():
            return load_gguf(path, str(path.resolve()), record) if is_gguf(path) else load_checkpoint(path)
        if name == BUNDLED and not is_model_folder(path):
            return load_checkpoint(_bundled_path())
        if path.is_dir():
            return load_folder(str(path), path.resolve().name, record)
        if isinstance(source, str) and HUB_NAME.fullmatch(name):
            return load_folder(name, name, record)
        raise ModelError("there is no such file or folder")
    except (GptserveError, OSError) as error:
        raise ModelError(f"cannot load {name}: {error}") from None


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


def _bundled_path() -> Path:
    """Inside the package in a wheel, and under checkpoints/ in a checkout."""
    package, file = Path(__file__).parent, f"{BUNDLED}.safetensors"
    return package / file if (package / file).exists() else package.parents[1] / "checkpoints" / file
