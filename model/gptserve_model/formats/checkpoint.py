"""The single-file checkpoint: safetensors, with everything but the weights in its metadata."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open

from gptserve_model.config import GenerationDefaults, ModelConfig, Origin, SamplingDefaults
from gptserve_model.errors import ModelError, describe, first_problem, printable
from gptserve_model.formats.kinds import refuse_placeholder
from gptserve_model.formats.streaming import safetensors_chunks
from gptserve_model.graph.check import GraphError
from gptserve_model.graph.graph import Graph
from gptserve_model.model import Model, ReadWeight
from gptserve_model.storage.files import write_atomically
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Weights, weight_shapes

FORMATS = CONFIG_FORMAT, GRAPH_FORMAT = "1", "2"
ADAPTER_FORMAT_KEY = "gptserve_adapter_format"  # It marks the file that a LoRA run keeps its adapter in.
PRECISION_NAMES = {"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# Parts of a few tensors are often read by turns, such as those that hold all the experts of a layer.
TENSORS_KEPT = 3

Record = TypeVar("Record", bound=BaseModel)


def save_checkpoint(model: Model, path: Path) -> None:
    """Write the model as one file. A reader sees the old file or the new one, whole."""
    write_atomically(path, checkpoint_chunks(model, {}))


def checkpoint_chunks(model: Model, extra_metadata: dict[str, str]) -> Iterator[bytes | memoryview]:
    """A checkpoint's content. A streamed model is read one tensor at a time."""
    metadata = checkpoint_metadata(model) | extra_metadata
    return safetensors_chunks(model.weights, metadata, model.readers(model.weights))


def checkpoint_metadata(model: Model) -> dict[str, str]:
    """`model_metadata`, and the version of the format, which marks a file as a checkpoint."""
    return {"gptserve_format": format_of(model)} | model_metadata(model)


def format_of(model: Model) -> str:
    """The oldest format that can hold the model, so that older releases read as much as they can."""
    return CONFIG_FORMAT if isinstance(model.architecture, ModelConfig) else GRAPH_FORMAT


def model_metadata(model: Model) -> dict[str, str]:
    """All of a model but its weights and its name."""
    if isinstance(model.architecture, ModelConfig):
        architecture = {"config": model.architecture.model_dump_json()}
    else:
        architecture = {"graph": _graph_schema().dump_json(model.architecture).decode()}
    origin = {"origin": model.origin.model_dump_json()} if model.origin else {}
    return architecture | origin | text_metadata(model.tokenizer, model.defaults)


def text_metadata(tokenizer: Tokenizer | None, defaults: GenerationDefaults) -> dict[str, str]:
    """The generation defaults, and the tokenizer if there is one."""
    # Older releases refuse a field that they do not know, so one that says nothing is left out.
    metadata = {
        "generation": defaults.model_dump_json(exclude=None if defaults.sampling.given else {"sampling"})
    }
    return metadata | ({"tokenizer": tokenizer.definition} if tokenizer else {})


def write_safetensors(path: Path, tensors: Weights, metadata: dict[str, str]) -> None:
    """Write tensors from any device, atomically."""
    write_atomically(path, safetensors_chunks(tensors, metadata))


def load_checkpoint(path: Path, streamed: bool = False) -> Model:
    """The model in a checkpoint, which takes its name from the file's. `Model` explains `streamed`."""
    # The file is not mapped, because another program may rewrite it while it is being loaded.
    weights, metadata, read_weight = (
        _outline(path) if streamed else (*read_safetensors(path, mapped=False), None)
    )
    version = metadata.get("gptserve_format")
    if version not in FORMATS:
        known = " and ".join(FORMATS)
        raise ModelError(f"it has format {version!r} and this gptserve reads {known}; upgrade gptserve")
    return model_from(path.stem, weights, metadata, read_weight)


def model_from(
    name: str, weights: Weights, metadata: dict[str, str], read_weight: ReadWeight | None = None
) -> Model:
    """The inverse of `model_metadata`."""
    return _assembled(name, _architecture_in(metadata), weights, metadata, read_weight)


def outline_from(name: str, metadata: dict[str, str]) -> Model:
    """All of a model but the elements of its weights, for a file that has only its `model_metadata`."""
    architecture = _architecture_in(metadata)
    if isinstance(architecture, ModelConfig):
        shapes = weight_shapes(architecture)
    else:
        shapes = {key: spec.shape for key, spec in architecture.tensors.items()}

    def refuse(key: str) -> torch.Tensor:
        raise ModelError(f"the file of {name} does not hold the tensor {key!r}")

    weights = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    return _assembled(name, architecture, weights, metadata, refuse)


def _architecture_in(metadata: dict[str, str]) -> ModelConfig | Graph:
    graph, config = metadata.get("graph"), metadata.get("config", "")
    return _parse(ModelConfig, config) if graph is None else _parse_graph(graph)


def _assembled(
    name: str,
    architecture: ModelConfig | Graph,
    weights: Weights,
    metadata: dict[str, str],
    read_weight: ReadWeight | None,
) -> Model:
    origin = _parse(Origin, metadata["origin"]) if "origin" in metadata else None
    tokenizer, defaults = text_parts_from(metadata)
    if origin and not defaults.sampling.given:  # Older checkpoints have these only in their origin.
        sampling = SamplingDefaults.from_generation_config(origin.generation_config)
        defaults = defaults.model_copy(update={"sampling": sampling})
    return Model(name, architecture, weights, tokenizer, defaults, origin, read_weight)


def text_parts_from(metadata: dict[str, str]) -> tuple[Tokenizer | None, GenerationDefaults]:
    """The inverse of `text_metadata`."""
    defaults = _parse(GenerationDefaults, metadata.get("generation", ""))
    return Tokenizer(metadata["tokenizer"]) if "tokenizer" in metadata else None, defaults


def _parse(kind: type[Record], text: str) -> Record:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        raise ModelError(f"its metadata is not valid: {describe(error)}") from None


def _parse_graph(text: str) -> Graph:
    try:
        return _graph_schema().validate_json(text)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        problem = f"{place}: {first_problem(error)[1]}" if place else first_problem(error)[1]
        raise ModelError(f"its graph is not valid: {printable(problem)}") from None
    except GraphError as error:
        raise ModelError(printable(str(error))) from None


@cache
def _graph_schema() -> TypeAdapter[Graph]:
    """Built on first use, so that a start from format 1 does not wait for it."""
    return TypeAdapter(Graph)


def read_safetensors(path: Path, mapped: bool = True) -> tuple[Weights, dict[str, str]]:
    """A file's tensors and its metadata."""
    with open_safetensors(path, mapped) as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118


def read_metadata(path: Path) -> dict[str, str]:
    """A file's metadata, or nothing if there is no safetensors file to be read there."""
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):
        return {}


@contextmanager
def open_safetensors(path: Path, mapped: bool) -> Iterator[Any]:
    """The library's reader, whose errors become ours."""
    with _reading(path), _open(path, mapped) as file:
        yield file


def _outline(path: Path) -> tuple[Weights, dict[str, str], ReadWeight]:
    """Tensors with no elements, the metadata, and a reader that keeps the file open."""
    with _reading(path):
        file = _open(path, mapped=False)

    @lru_cache(TENSORS_KEPT)
    def read_weight(name: str) -> torch.Tensor:
        with _reading(path):
            tensor: torch.Tensor = file.get_tensor(name)
        return tensor

    def outline(name: str) -> torch.Tensor:
        stored = file.get_slice(name)
        dtype = PRECISION_NAMES.get(stored.get_dtype()) or read_weight(name).dtype
        return torch.empty(stored.get_shape(), dtype=dtype, device="meta")

    return {name: outline(name) for name in file.keys()}, file.metadata() or {}, read_weight  # noqa: SIM118


def _open(path: Path, mapped: bool) -> Any:
    if not path.stat().st_size:
        raise ModelError(f"{path.name} is empty")
    refuse_placeholder(path)
    return safe_open(path, framework="pt", backend="mmap" if mapped else "pread")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except SafetensorError as error:
        raise ModelError(f"{path.name} is cut short or is not a safetensors file ({error})") from None
