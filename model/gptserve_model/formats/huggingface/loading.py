"""Hugging Face folders and hub names: converted once by transformers, and then read from the cache."""

import logging
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from gptserve_model.config import GenerationDefaults
from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import checkpoint_metadata, model_from, text_metadata, text_parts_from
from gptserve_model.formats.huggingface.folder import ModelFolder
from gptserve_model.formats.model_cache import Contents, ModelCache, source_digest
from gptserve_model.model import Model
from gptserve_model.tokenizers.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A folder that changes while it is read is read again. Set by hand, to outlast the saving of a model.
READ_ATTEMPTS = 3


def load_folder(source: str, name: str) -> Model:
    """The model in a folder or hub repository, with its adapter merged in if it has one."""
    folder = ModelFolder.find(source)
    folder.check_holds_a_model()
    base, adapter = folder.base(), folder if folder.has_adapter else None

    def convert() -> Contents:
        from gptserve_model.formats.huggingface.conversion import convert_model  # It loads transformers.

        model = convert_model(base, adapter)
        return model.weights, checkpoint_metadata(model)

    def state() -> str:
        return repr([folder.stamps(with_weights=True), base.path, base.stamps(with_weights=True)])

    def download() -> None:
        from gptserve_model.formats.huggingface.conversion import download_weights

        download_weights(base, adapter)

    model = model_from(name, *_converted(f"model {folder.identity}", state, convert, download))
    if not model.tokenizer:
        log.warning("The model has no tokenizer, so prompts and answers are token ids.")
    return model


def read_tokenizer(name: str) -> tuple[Tokenizer, GenerationDefaults]:
    """The tokenizer, special tokens and chat template of a folder or hub name, which need have no weights."""
    folder = ModelFolder.find(name)
    if not folder.has_tokenizer:
        raise ModelError(f"{name} has no tokenizer")

    def convert() -> Contents:
        from gptserve_model.formats.huggingface.conversion import convert_text_parts

        return {}, text_metadata(*convert_text_parts(folder))

    _, metadata = _converted(f"tokenizer {folder.identity}", lambda: repr(folder.stamps()), convert)
    tokenizer, defaults = text_parts_from(metadata)
    assert tokenizer
    return tokenizer, defaults


def _converted(
    source: str,
    state: Callable[[], str],
    convert: Callable[[], Contents],
    download: Callable[[], None] = lambda: None,
) -> Contents:
    """The cached conversion of the files as they are now, or else a new one."""
    cache, converter = ModelCache(source), _converter_version()
    if (contents := cache.get(converter + state())) is not None:
        return contents
    download()
    for _ in range(READ_ATTEMPTS):
        before = state()
        try:
            contents = convert()
        except (ModelError, OSError):
            if state() == before:
                raise
            continue
        if state() == before:  # Otherwise it may be a mixture of two saves.
            cache.put(converter + before, contents)
            return contents
    raise ModelError("its files keep changing while they are read; try again when they have been saved")


def _converter_version() -> str:
    """A value that changes with our conversion's source and transformers' release, as the result may."""
    return version("transformers") + source_digest(Path(__file__).parent, "*.py")
