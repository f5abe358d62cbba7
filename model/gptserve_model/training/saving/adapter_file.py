"""The adapter that is merged into a checkpoint, in a small file beside it, from which it is exported."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from gptserve_model.errors import ModelError, describe
from gptserve_model.formats.checkpoint import (
    ADAPTER_FORMAT_KEY,
    model_metadata,
    outline_from,
    read_metadata,
    read_safetensors,
    write_safetensors,
)
from gptserve_model.graph.operations import View
from gptserve_model.model import Model
from gptserve_model.training.lora.adapter import Adapter, pairs_for
from gptserve_model.training.lora.base import Base, weights_digest
from gptserve_model.weights import Weights, check_weights

# It is a safetensors file, but under that ending a server that watches the folder would try to serve it.
ADAPTER_SUFFIX = ".adapter"
FORMAT = "1"
DIGEST_KEY = "adapter_digest"  # The checkpoint has it too, which shows that the two belong together.


class AdapterRecord(BaseModel):
    """All of an adapter but its weights, as this file and a training state hold it."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rank: int = Field(ge=1)
    scale: PositiveFloat
    matrices: list[View] = Field(min_length=1)
    base: Base


@dataclass(frozen=True)
class SavedAdapter:
    """The contents of an adapter's file. The model is the one that was trained, with no elements."""

    outline: Model
    adapter: Adapter
    base: Base

    def save(self, path: Path) -> None:
        ours = {ADAPTER_FORMAT_KEY: FORMAT, DIGEST_KEY: weights_digest(self.adapter.weights)}
        metadata = model_metadata(self.outline) | adapter_metadata(self.adapter, self.base) | ours
        write_safetensors(path, self.adapter.weights, metadata)

    @classmethod
    def load(cls, path: Path) -> "SavedAdapter":
        weights, metadata = read_safetensors(path, mapped=False)
        if (version := metadata.get(ADAPTER_FORMAT_KEY)) != FORMAT:
            raise ModelError(f"{path} has format {version!r}, and this gptserve reads adapters of {FORMAT}")
        if weights_digest(weights) != metadata.get(DIGEST_KEY):
            raise ModelError(f"{path} is damaged: its weights are not those that were saved")
        return cls(outline_from(path.stem, metadata), *adapter_from(path, weights, metadata))


def adapter_of(path: Path) -> SavedAdapter:
    """The adapter in an adapter's file, or the one that is merged into a checkpoint."""
    if is_adapter_file(path):
        return SavedAdapter.load(path)
    if not path.exists():
        raise ModelError(f"there is no file {path}; --adapter takes the checkpoint of a run with --lora")
    if not (digest := adapter_digest(path)):
        raise ModelError(f"{path} has no adapter to export, because it is not from a run with --lora")
    beside = adapter_path(path)
    if adapter_digest(beside) != digest:
        problem = "has another adapter, or is damaged" if beside.exists() else "is missing"
        raise ModelError(
            f"the adapter of {path} is kept in {beside}, which {problem}. "
            "Put that file back, or have the run write it again with --resume"
        )
    return SavedAdapter.load(beside)


def adapter_metadata(adapter: Adapter, base: Base) -> dict[str, str]:
    """All of an adapter but its weights."""
    record = AdapterRecord(rank=adapter.rank, scale=adapter.scale, matrices=list(adapter.pairs), base=base)
    return {"adapter": record.model_dump_json()}


def adapter_from(path: Path, weights: Weights, metadata: dict[str, str]) -> tuple[Adapter, Base]:
    """The inverse of `adapter_metadata`, for the contents of the file at `path`."""
    try:
        record = AdapterRecord.model_validate_json(metadata.get("adapter", ""))
    except ValidationError as error:
        raise ModelError(f"{path} is not valid: {describe(error)}") from None
    pairs = pairs_for(record.matrices)
    shapes: dict[str, tuple[int, ...]] = {}
    for view, pair in pairs.items():
        shapes |= {pair.down: (record.rank, view.columns), pair.up: (view.rows, record.rank)}
    try:
        check_weights(shapes, weights)
    except ModelError as error:
        raise ModelError(f"{path} is not valid: {error}") from None
    # They are put in the graph's order, whatever the file's, so that sums over them are the same.
    return Adapter(record.scale, pairs, {name: weights[name] for name in shapes}), record.base


def adapter_digest(path: Path) -> str | None:
    """The digest of the adapter that an adapter's file holds, or that is merged into a checkpoint."""
    return read_metadata(path).get(DIGEST_KEY)


def is_adapter_file(path: Path) -> bool:
    """Whether a run wrote this file, in any version of the format."""
    return ADAPTER_FORMAT_KEY in read_metadata(path)


def adapter_path(out: Path) -> Path:
    """Where the adapter that is merged into the checkpoint `out` goes."""
    return out.parent / f"{out.stem}{ADAPTER_SUFFIX}"
