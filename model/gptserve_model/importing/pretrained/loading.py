"""Loads a pretrained model, and takes its graph from the cache if it was recorded before."""

import gc
import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from gptserve_model.deferred import materialized
from gptserve_model.formats.checkpoint import checkpoint_metadata, load_checkpoint, model_from
from gptserve_model.formats.huggingface.loading import CachedConversion
from gptserve_model.formats.model_cache import Contents
from gptserve_model.model import Model
from gptserve_model.module_model import ModuleModel
from gptserve_model.progress import working
from gptserve_model.sources import Files, PretrainedFolder
from gptserve_model.storage.entries import source_digest

if TYPE_CHECKING:  # A start from the cache does not import transformers, so the modules that do come late.
    from gptserve_model.formats.huggingface.reading import Pretrained

log = logging.getLogger(__name__)

NO_GRAPH = "no_graph"  # An entry with this key holds nothing but the reason why recording failed.
# The tracer leaves cycles behind, which hold 140 MB for a model of 1B. Collecting them takes 0.3 s.
MIN_PARAMETERS_TO_COLLECT = 10**8
RECORDER = (
    "deferred.py",
    "graph/*.py",
    "importing/modules/*.py",
    "importing/pretrained/*.py",
    "importing/recording/**/*.py",
)


def load_pretrained(files: Files, record: bool = True, streamed: bool = False) -> Model | ModuleModel:
    """The model in a GGUF file, a folder or a hub repository, with its adapter merged in if it has one."""
    recorder = source_digest(Path(__file__).parents[2], *RECORDER)
    conversion = CachedConversion(f"model {files.identity}", files.path, files.stamps, recorder)
    model: Model | ModuleModel
    contents = conversion.get() if record else None
    if contents and NO_GRAPH not in contents[1]:
        model = (_streamed(files, conversion) if streamed else None) or model_from(files.name, *contents)
    else:
        from gptserve_model.importing.pretrained.converting import as_module

        _download(files)
        if contents or not record:
            reason = contents[1][NO_GRAPH] if contents else "it was asked for"
            with working(f"Reading {files.name}"):
                model = conversion.make(lambda: as_module(files.name, _read(files), reason))
        else:
            with working(f"Converting {files.name}"):
                model = conversion.make(lambda: _converted(files, streamed), _contents_of)
            if streamed and isinstance(model, Model):
                model = _streamed(files, conversion) or _streamed_from_its_files(model)
            if model.parameters >= MIN_PARAMETERS_TO_COLLECT:
                gc.collect()
    if not model.tokenizer:
        log.warning("The model has no tokenizer, so prompts and answers are token ids.")
    return model


def _streamed(files: Files, conversion: CachedConversion) -> Model | None:
    with suppress(OSError):  # Another process may just have evicted it.
        if entry := conversion.find():
            return replace(load_checkpoint(entry, streamed=True), name=files.name)
    return None


def _streamed_from_its_files(model: Model) -> Model:
    """For a model that the cache did not take."""
    weights = model.weights
    outline = {name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in weights.items()}
    return replace(model, weights=outline, read_weight=lambda name: materialized(weights[name]))


def _converted(files: Files, streamed: bool) -> Model | ModuleModel:
    from gptserve_model.importing.pretrained.converting import as_recorded

    model = as_recorded(files.name, lambda: _read(files))
    if streamed or isinstance(model, ModuleModel):
        return model
    return replace(model, weights={name: materialized(tensor) for name, tensor in model.weights.items()})


def _download(files: Files) -> None:
    from gptserve_model.formats.huggingface.reading import download_weights

    if isinstance(files, PretrainedFolder):
        download_weights(files.base, files.adapter)


def _read(files: Files) -> "Pretrained":
    from gptserve_model.formats.huggingface.gguf_files import read_gguf
    from gptserve_model.formats.huggingface.reading import read_folder

    if not isinstance(files, PretrainedFolder):
        log.info("Reading %s with transformers.", files.identity)
        return read_gguf(files.path)
    with_peft = ", and its adapter with peft" if files.adapter else ""
    log.info("Reading %s with transformers%s.", files.base.identity, with_peft)
    return read_folder(files.base, files.adapter)


def _contents_of(model: Model | ModuleModel) -> Contents:
    if isinstance(model, ModuleModel):
        return {}, {NO_GRAPH: model.reason}
    return model.weights, checkpoint_metadata(model)
