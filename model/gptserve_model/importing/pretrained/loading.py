"""Finds a pretrained model's files, and takes its graph from the cache if it was recorded before."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import checkpoint_metadata, model_from
from gptserve_model.formats.huggingface.folder import ModelFolder
from gptserve_model.formats.huggingface.hub import download_first
from gptserve_model.formats.huggingface.loading import CachedConversion
from gptserve_model.formats.model_cache import Contents, source_digest
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.storage.files import file_stamp

if TYPE_CHECKING:  # A start from the cache does not import transformers, so the modules that do come late.
    from gptserve_model.formats.huggingface.reading import Pretrained

log = logging.getLogger(__name__)

NO_GRAPH = "no_graph"  # An entry with this key holds nothing but the reason why recording failed.
RECORDER = (
    "graph/*.py",
    "importing/modules/*.py",
    "importing/pretrained/*.py",
    "importing/recording/**/*.py",
)


def load_folder(source: str, name: str, record: bool = True) -> Model | ModuleModel:
    """The model in a folder or hub repository, with its adapter merged in if it has one."""
    folder = ModelFolder.find(source)
    folder.check_holds_a_model()
    base, adapter = folder.base(), folder if folder.has_adapter else None

    def stamps() -> object:
        return [folder.stamps(with_weights=True), base.path, base.stamps(with_weights=True)]

    def download() -> None:
        from gptserve_model.formats.huggingface.reading import download_weights

        download_weights(base, adapter)

    def read() -> "Pretrained":
        from gptserve_model.formats.huggingface.reading import read_folder

        with_peft = ", and its adapter with peft" if adapter else ""
        log.info("Reading %s with transformers%s.", base.identity, with_peft)
        return read_folder(base, adapter)

    return _load(name, _conversion(folder.identity, stamps), download, read, record)


def load_gguf(path: Path, identity: str, record: bool = True) -> Model | ModuleModel:
    def read() -> "Pretrained":
        from gptserve_model.formats.huggingface.gguf_files import read_gguf

        log.info("Reading %s with transformers.", identity)
        return read_gguf(path)

    return _load(path.stem, _conversion(identity, lambda: file_stamp(path)), lambda: None, read, record)


def load_hub_gguf(repository: str, file: str, record: bool = True) -> Model | ModuleModel:
    if not (path := download_first(repository, [file])):
        raise ModelError(f"there is no such file, here or in {repository} on the Hugging Face hub")
    return load_gguf(path, f"{repository}/{file}", record)


def _conversion(identity: str, stamps: Callable[[], object]) -> CachedConversion:
    return CachedConversion(f"model {identity}", stamps, source_digest(Path(__file__).parents[2], *RECORDER))


def _load(
    name: str,
    conversion: CachedConversion,
    download: Callable[[], None],
    read: Callable[[], "Pretrained"],
    record: bool,
) -> Model | ModuleModel:
    model: Model | ModuleModel
    contents = conversion.get() if record else None
    if contents and NO_GRAPH not in contents[1]:
        model = model_from(name, *contents)
    else:
        from gptserve_model.importing.pretrained.converting import as_module, as_recorded

        download()
        if contents or not record:
            reason = contents[1][NO_GRAPH] if contents else "it was asked for"
            model = conversion.make(lambda: as_module(name, read(), reason))
        else:
            model = conversion.make(lambda: as_recorded(name, read), _contents_of)
    if not model.tokenizer:
        log.warning("The model has no tokenizer, so prompts and answers are token ids.")
    return model


def _contents_of(model: Model | ModuleModel) -> Contents:
    if isinstance(model, ModuleModel):
        return {}, {NO_GRAPH: model.reason}
    return model.weights, checkpoint_metadata(model)
