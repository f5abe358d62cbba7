"""The single-file checkpoint: safetensors, with everything but the weights in its metadata."""

from pathlib import Path

import torch
from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from gptserve_model.config import GenerationDefaults, ModelConfig
from gptserve_model.errors import ModelError, describe
from gptserve_model.files import write_atomically
from gptserve_model.model import Model
from gptserve_model.tokenizer import Tokenizer
from gptserve_model.weights import Weights

FORMAT_VERSION = 1


def save_checkpoint(model: Model, path: Path) -> None:
    write_safetensors(path, model.weights, {"gptserve_format": str(FORMAT_VERSION)} | model_metadata(model))


def model_metadata(model: Model) -> dict[str, str]:
    metadata = {"config": model.config.model_dump_json(), "generation": model.defaults.model_dump_json()}
    return metadata | ({"tokenizer": model.tokenizer.definition} if model.tokenizer else {})


def write_safetensors(path: Path, tensors: Weights, metadata: dict[str, str]) -> None:
    # Copies, because safetensors refuses views and shared memory.
    copies = {
        n: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for n, t in tensors.items()
    }
    write_atomically(path, save(copies, metadata))


def is_checkpoint(path: Path) -> bool:
    """Whether we wrote this file, in any version of the format."""
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            return "gptserve_format" in (file.metadata() or {})
    except SafetensorError:
        return False


def load_checkpoint(path: Path) -> Model:
    weights, metadata = read_safetensors(path, mapped=False)  # it may be rewritten while it is being loaded
    version = metadata.get("gptserve_format")
    if version != str(FORMAT_VERSION):
        raise ModelError(
            f"it has format {version!r} and this gptserve reads {FORMAT_VERSION}; upgrade gptserve"
        )
    return model_from(path.stem, weights, metadata)


def model_from(name: str, weights: Weights, metadata: dict[str, str]) -> Model:
    try:
        config = ModelConfig.model_validate_json(metadata.get("config", ""))
        defaults = GenerationDefaults.model_validate_json(metadata.get("generation", ""))
    except ValidationError as error:
        raise ModelError(f"its metadata is not valid: {describe(error)}") from None
    tokenizer = Tokenizer(metadata["tokenizer"]) if "tokenizer" in metadata else None
    return Model(name, config, weights, tokenizer, defaults)


def read_safetensors(path: Path, mapped: bool = True) -> tuple[Weights, dict[str, str]]:
    """A file's tensors and its metadata."""
    with path.open("rb") as stream:
        start = stream.read(32)
    try:
        with safe_open(path, framework="pt", backend="mmap" if mapped else "pread") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        if not start:
            cause = "is empty"
        elif start.startswith(b"version https://git-lfs"):
            cause = "is a Git LFS pointer; fetch the real file with `git lfs pull`"
        else:
            cause = f"is cut short or is not a safetensors file ({error})"
        raise ModelError(f"{path.name} {cause}") from None
