"""A run's checkpoint: how it is written from the trained weights, and how it is known again."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from gptserve_model.errors import ModelError
from gptserve_model.formats.checkpoint import checkpoint_chunks, load_checkpoint, model_metadata
from gptserve_model.model import Model
from gptserve_model.storage.files import write_atomically
from gptserve_model.training.lora.base import weights_digest
from gptserve_model.training.saving.adapter_file import DIGEST_KEY, SavedAdapter, adapter_path
from gptserve_model.training.saving.state import State
from gptserve_model.weights import Weights, read


def write_checkpoint(state: State, trained: Weights, out: Path) -> str:
    """Write the model that has these trained weights, and return the file's SHA-256."""
    extra = {DIGEST_KEY: weights_digest(trained)} if state.adapter else {}
    digest = hashlib.sha256()

    def chunks() -> Iterator[bytes | memoryview]:
        for chunk in checkpoint_chunks(state.model_with(trained), extra):
            digest.update(chunk)
            yield chunk

    write_atomically(out, chunks())
    return digest.hexdigest()


def write_adapter(state: State, trained: Weights, out: Path) -> str:
    """Write a LoRA run's adapter beside the checkpoint `out`, and return the digest of its weights."""
    assert state.adapter and state.base
    SavedAdapter(state.model, replace(state.adapter, weights=trained), state.base).save(adapter_path(out))
    return weights_digest(trained)


def checkpoint_bytes(state: State) -> int:
    """The size of the checkpoint's tensors."""
    return sum(tensor.nbytes for tensor in state.model_with(state.trained).weights.values())


def holds_weights_of(out: Path, state: State) -> bool:
    """Whether the checkpoint is the state's best model or its current one."""
    try:
        found = load_checkpoint(out, streamed=True)
        return model_metadata(found) == model_metadata(state.model) and any(
            _same_weights(found, state.model_with(trained))
            for trained in (state.best, state.trained)
            if trained
        )
    except ModelError:
        return False


def _same_weights(first: Model, second: Model) -> bool:
    ours, theirs = first.readers(first.weights), second.readers(second.weights)
    return all(torch.equal(read(ours, name).cpu(), read(theirs, name).cpu()) for name in ours)
