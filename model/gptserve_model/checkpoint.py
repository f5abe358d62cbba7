"""The single-file checkpoint: safetensors, with everything but the weights in its metadata."""

import os
from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import ModelError, describe
from gptserve_model.model import Model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.weights import Weights

FORMAT_VERSION = 1


def save_checkpoint(model: Model, path: Path) -> None:
    """Write beside `path`, sync and rename: a reader sees the old file or the new one, whole."""
    metadata = {
        "gptserve_format": str(FORMAT_VERSION),
        "config": model.config.model_dump_json(),
        "generation": model.defaults.model_dump_json(),
    }
    if model.tokenizer:
        metadata["tokenizer"] = model.tokenizer.definition
    tensors = {name: _standalone(tensor) for name, tensor in model.weights.items()}
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(save(tensors, metadata))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # make the rename itself survive a power cut
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _standalone(tensor: Tensor) -> Tensor:
    """safetensors refuses views and shared memory."""
    return tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


def is_checkpoint(path: Path) -> bool:
    """Whether we wrote this file, in any version of the format."""
    try:
        with safe_open(path, framework="pt") as file:
            return "gptserve_format" in (file.metadata() or {})
    except SafetensorError:
        return False


def load_checkpoint(path: Path) -> Model:
    weights, metadata = read_safetensors(path)
    version = metadata.get("gptserve_format")
    if version != str(FORMAT_VERSION):
        raise ModelError(
            f"it has format {version!r} and this gptserve reads {FORMAT_VERSION}; upgrade gptserve"
        )
    try:
        config = ModelConfig.model_validate_json(metadata.get("config", ""))
        defaults = GenerationDefaults.model_validate_json(metadata.get("generation", ""))
    except ValidationError as error:
        raise ModelError(f"its metadata is not valid: {describe(error)}") from None
    tokenizer = Tokenizer(metadata["tokenizer"]) if "tokenizer" in metadata else None
    return Model(path.stem, config, weights, tokenizer, defaults)


def read_safetensors(path: Path) -> tuple[Weights, dict[str, str]]:
    """A file's tensors, memory-mapped, and its metadata."""
    with path.open("rb") as stream:
        start = stream.read(32)
    try:
        with safe_open(path, framework="pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        if not start:
            cause = "is empty"
        elif start.startswith(b"version https://git-lfs"):
            cause = "is a Git LFS pointer; fetch the real file with `git lfs pull`"
        else:
            cause = f"is cut short or is not a safetensors file ({error})"
        raise ModelError(f"{path.name} {cause}") from None
