"""From what a user calls a model (nothing, a file, a folder, a hub name) to where its files are.

Finding them imports no torch, so that a start from the cache need not.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Literal

from gptserve_model.errors import GptserveError, ModelError
from gptserve_model.formats.huggingface.folder import GGUF_SUFFIX, ModelFolder, is_model_folder
from gptserve_model.formats.huggingface.hub import AT_REVISION, HUB_NAME, download_first
from gptserve_model.formats.kinds import is_checkpoint, is_gguf
from gptserve_model.importing.settings import ImportSettings, flag
from gptserve_model.storage.files import settled_stamp

BUNDLED = "shakespeare"
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", GGUF_SUFFIX)
# These are a repository, its file, and a revision or nothing.
HUB_GGUF = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)/(\w[\w./-]*\.gguf)((?:{AT_REVISION})?)")


@dataclass(frozen=True)
class ModelFile:
    """A model in one file. A `foreign` one was saved by other code, and may need other files beside it."""

    kind: Literal["checkpoint", "gguf", "foreign"]
    path: Path
    hub_name: str | None = None

    @property
    def name(self) -> str:
        return location_of(self.hub_name)[-1] if self.hub_name else self.path.stem

    @property
    def identity(self) -> str:
        """A name for the model that stays the same when it is saved again, or gets a new revision."""
        return self.hub_name or str(self.path.resolve())

    def stamps(self) -> object:
        """The state of its files at the time of the call."""
        return settled_stamp(self.path.resolve())


@dataclass(frozen=True)
class PretrainedFolder:
    """A Hugging Face folder or hub repository. `base` is the folder itself, unless that is an adapter."""

    name: str
    folder: ModelFolder
    base: ModelFolder

    @property
    def path(self) -> Path:
        return self.folder.path

    @property
    def identity(self) -> str:
        return self.folder.identity

    @property
    def adapter(self) -> ModelFolder | None:
        return self.folder if self.folder.has_adapter else None

    def stamps(self) -> object:
        return [self.folder.stamps(with_weights=True), self.base.path, self.base.stamps(with_weights=True)]


Files = ModelFile | PretrainedFolder
Location = tuple[str, ...]  # These are the folders that lead to a model, and then its name.


@contextmanager
def naming(source: str | PathLike[str] | None) -> Iterator[None]:
    """Every failure inside becomes a ModelError that names `source`."""
    try:
        yield
    except (GptserveError, OSError) as error:
        raise ModelError(f"cannot load {fspath(source or BUNDLED)}: {error}") from None


def find_files(source: str | PathLike[str] | None, importing: ImportSettings) -> Files:
    """For a hub name, this asks the hub for the newest revision, and fetches all but the weights."""
    name = fspath(source or BUNDLED)
    path = Path(name).expanduser()
    if is_foreign(path):
        return ModelFile("foreign", path)
    on_hub = _gguf_on_hub(source)
    if path.suffix in FILE_SUFFIXES and not path.exists() and not on_hub:
        raise ModelError("there is no such file")
    if given := importing.model_dump(exclude_defaults=True):
        raise ModelError(f"{flag(next(iter(given)))} is only for a checkpoint file that other code saved")
    if on_hub:
        if not (downloaded := download_first(on_hub[1] + on_hub[3], [on_hub[2]])):
            raise ModelError(f"there is no such file, here or in {on_hub[1]} on the Hugging Face hub")
        return ModelFile("gguf", downloaded, name)
    if path.is_file():
        return ModelFile("gguf" if is_gguf(path) else "checkpoint", path)
    if name == BUNDLED and not is_model_folder(path):
        return ModelFile("checkpoint", _bundled_path())
    if path.is_dir():
        return _pretrained(str(path), path.resolve().name)
    if isinstance(source, str) and HUB_NAME.fullmatch(name):
        return _pretrained(name, name)
    raise ModelError("there is no such file or folder")


def is_foreign(path: Path) -> bool:
    """Whether it is a file that other code saved."""
    return path.is_file() and not is_checkpoint(path) and not is_gguf(path)


def location_of(source: str | PathLike[str] | None) -> Location:
    """It ends with the name that `find_files` gives the model. No hub is asked."""
    name = fspath(source or BUNDLED)
    path = Path(name).expanduser()
    if on_hub := _gguf_on_hub(source):
        *folders, file = f"{on_hub[1]}/{on_hub[2]}".split("/")
        return (*folders, file.removesuffix(GGUF_SUFFIX) + on_hub[3])
    if path.is_file():
        return (*folders_of(path.parent), path.stem)
    return folders_of(path) if is_model_folder(path) else (name,)


def folders_of(path: Path) -> Location:
    """They begin with an empty name for the root, which no hub name has."""
    return ("", *path.resolve().parts[1:])


def _gguf_on_hub(source: str | PathLike[str] | None) -> re.Match[str] | None:
    return (
        HUB_GGUF.fullmatch(source) if isinstance(source, str) and not Path(source).parent.exists() else None
    )


def _pretrained(source: str, name: str) -> PretrainedFolder:
    folder = ModelFolder.find(source)
    folder.check_holds_a_model()
    return PretrainedFolder(name, folder, folder.base())


def _bundled_path() -> Path:
    """Inside the package in a wheel, and under checkpoints/ in a checkout."""
    package, file = Path(__file__).parent, f"{BUNDLED}.safetensors"
    return package / file if (package / file).exists() else package.parents[1] / "checkpoints" / file
