"""All that a run needs to go on exactly where it stopped, in one file beside its checkpoint."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError, safe_open

from gptserve_model.errors import ModelError, describe
from gptserve_model.formats.checkpoint import (
    FORMATS,
    format_of,
    model_from,
    model_metadata,
    read_safetensors,
    write_safetensors,
)
from gptserve_model.model import Model
from gptserve_model.training.recipe import Recipe
from gptserve_model.training.settings import TrainSettings
from gptserve_model.weights import Weights


class RunStatus(BaseModel):
    """What a run was asked to do, and how far it has got."""

    model_config = ConfigDict(extra="forbid")

    settings: TrainSettings  # These are as the user gave them, with no defaults filled in.
    recipe: Recipe
    corpus_digest: str
    step: int = 0
    seconds: float = 0.0
    evaluated_at: float = 0.0  # This was the progress at the last evaluation.
    validation_windows: int | None = None  # The first evaluation fixes this, so that losses compare.
    best_loss: float | None = None


class Manifest(BaseModel):
    """What a run knows of the files beside its state. States of format 1 may lack it."""

    written: str | None = None  # This is the checkpoint's digest, if this run wrote it.
    kept: dict[str, str] = {}  # These backups, by name and digest, stay until a run ends well.
    initial_loss: float | None = None  # The run ends well if it beats this loss of the model from --init.


@dataclass
class State:
    """The contents of a .resume file: the current model, the optimiser's moments and the best weights."""

    model: Model
    status: RunStatus
    moments: Weights
    best: Weights  # It is empty until the first evaluation.
    manifest: Manifest = field(default_factory=Manifest)

    def save(self, path: Path) -> None:
        groups = {"weights": self.model.weights, "moments": self.moments, "best": self.best}
        tensors = {
            f"{group}/{name}": tensor for group, found in groups.items() for name, tensor in found.items()
        }
        ours = {"gptserve_training_format": format_of(self.model), "position": self.status.model_dump_json()}
        ours["ledger"] = self.manifest.model_dump_json()
        write_safetensors(path, tensors, model_metadata(self.model) | ours)

    @classmethod
    def load(cls, path: Path) -> "State":
        tensors, metadata = read_safetensors(path)
        if (version := metadata.get("gptserve_training_format")) not in FORMATS:
            known = " and ".join(FORMATS)
            raise ModelError(f"{path} has format {version!r}, and this gptserve resumes {known}")
        try:
            status = RunStatus.model_validate_json(metadata.get("position", ""))
        except ValidationError as error:
            raise ModelError(f"{path} is not valid: {describe(error)}") from None
        weights, moments, best = (
            {name.removeprefix(prefix): t.clone() for name, t in tensors.items() if name.startswith(prefix)}
            for prefix in ("weights/", "moments/", "best/")
        )
        return cls(model_from(path.stem, weights, metadata), status, moments, best, _manifest_in(metadata))

    def best_model(self) -> Model:
        return replace(self.model, weights=self.best)


def read_manifest(path: Path) -> Manifest | None:
    """The manifest of the training state at `path`, or None if there is no such state."""
    try:
        with safe_open(path, framework="pt", backend="pread") as file:
            metadata = file.metadata() or {}
    except (SafetensorError, OSError):
        return None
    return _manifest_in(metadata) if "gptserve_training_format" in metadata else None


def _manifest_in(metadata: dict[str, str]) -> Manifest:
    try:
        return Manifest.model_validate_json(metadata.get("ledger", "{}"))
    except ValidationError:  # Without one, a run only takes more care of the files that it finds.
        return Manifest()


def state_path(out: Path) -> Path:
    """Where the training state of the checkpoint `out` goes."""
    return out.parent / f"{out.stem}.resume"
