"""All that a run needs to go on exactly where it stopped, in one file beside its checkpoint."""

from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from gptserve_model.errors import ModelError, describe
from gptserve_model.formats.checkpoint import (
    FORMATS,
    format_of,
    model_from,
    model_metadata,
    read_metadata,
    read_safetensors,
    write_safetensors,
)
from gptserve_model.model import Model
from gptserve_model.storage.outputs import same_file
from gptserve_model.training.lora.adapter import Adapter
from gptserve_model.training.lora.base import Base
from gptserve_model.training.lora.merging import merged
from gptserve_model.training.recipe import Recipe
from gptserve_model.training.saving.adapter_file import adapter_from, adapter_metadata
from gptserve_model.training.saving.metrics_log import Report
from gptserve_model.training.settings import TrainSettings
from gptserve_model.weights import Weights

FORMAT_KEY = "gptserve_training_format"
# A state that holds its whole model has the format of that model's checkpoint.
LORA_FORMAT = "3"
STATE_FORMATS = (*FORMATS, LORA_FORMAT)


class RunStatus(BaseModel):
    """What a run was asked to do, and how far it has got."""

    model_config = ConfigDict(extra="forbid")

    settings: TrainSettings  # These are as the user gave them, with no defaults filled in.
    recipe: Recipe
    corpus_digest: str
    chat_date: date | None = None  # Only a run on conversations has this, which its template takes for today.
    step: int = 0
    seconds: float = 0.0
    evaluated_at: float = 0.0  # This was the progress at the last evaluation.
    validation_windows: int | None = None  # The first evaluation fixes this, so that losses compare.
    best_loss: float | None = None
    unevaluated: Report | None = None  # This is the last step's report, while its evaluation is still due.

    @field_validator("settings", mode="before")
    @classmethod
    def _with_earlier_defaults(cls, saved: Any) -> Any:
        """A state holds every setting, so one that lacks these is from before there was a choice."""
        return {"split": "last", "file_kinds": "prose"} | saved if isinstance(saved, dict) else saved


class Manifest(BaseModel):
    """What a run knows of the files beside its state. States of format 1 may lack it."""

    written: str | None = None  # This is the checkpoint's digest, if this run wrote it.
    written_adapter: str | None = None  # This is the digest of the weights in the adapter's file, likewise.
    kept: dict[str, str] = {}  # These backups, by name and digest, stay until a run ends well.
    initial_loss: float | None = None  # The run ends well if it beats this loss of the model from --init.


@dataclass
class State:
    """The contents of a .resume file: the trained weights, the optimiser's moments and the best weights.

    In a LoRA run, `model` is the frozen base. The file then has all of it but its weights.
    """

    model: Model
    status: RunStatus
    moments: Weights
    best: Weights  # This is a copy of `trained`, and is empty until the first evaluation.
    manifest: Manifest = field(default_factory=Manifest)
    adapter: Adapter | None = None
    base: Base | None = None  # A state with an adapter has this too.

    @property
    def trained(self) -> Weights:
        """The weights that training updates: the adapter's, or else the model's."""
        return self.adapter.weights if self.adapter else self.model.weights

    def model_with(self, trained: Weights) -> Model:
        """The model that a checkpoint of these trained weights holds. With an adapter, it is streamed."""
        if self.adapter:
            return merged(self.model, replace(self.adapter, weights=trained))
        return replace(self.model, weights=trained)

    def best_model(self) -> Model:
        return self.model_with(self.best)

    def save(self, path: Path) -> None:
        groups = {"weights": self.trained, "moments": self.moments, "best": self.best}
        tensors = {
            f"{group}/{name}": tensor for group, found in groups.items() for name, tensor in found.items()
        }
        ours = {FORMAT_KEY: format_of(self.model), "position": self.status.model_dump_json()}
        ours["ledger"] = self.manifest.model_dump_json()
        if self.adapter and self.base:
            ours |= {FORMAT_KEY: LORA_FORMAT} | adapter_metadata(self.adapter, self.base)
        write_safetensors(path, tensors, model_metadata(self.model) | ours)

    @classmethod
    def load(cls, path: Path, init: str | None = None) -> "State":
        """A LoRA run's base is loaded too. `init` says where it is, if the user has said so again."""
        tensors, metadata = read_safetensors(path)
        if (version := metadata.get(FORMAT_KEY)) not in STATE_FORMATS:
            known = ", ".join(STATE_FORMATS)
            raise ModelError(f"{path} has format {version!r}, and this gptserve resumes {known}")
        try:
            status = RunStatus.model_validate_json(metadata.get("position", ""))
        except ValidationError as error:
            raise ModelError(f"{path} is not valid: {describe(error)}") from None
        weights, moments, best = (
            {name.removeprefix(prefix): t.clone() for name, t in tensors.items() if name.startswith(prefix)}
            for prefix in ("weights/", "moments/", "best/")
        )
        del tensors
        manifest = _manifest_in(metadata)
        if version != LORA_FORMAT:
            return cls(model_from(path.stem, weights, metadata), status, moments, best, manifest)
        adapter, base = adapter_from(path, weights, metadata)
        location, found = base.load(_places_of_base(path, base, status.settings.init, init))
        # The state's own metadata counts, since the run may have given the model a chat template.
        model = model_from(path.stem, found.weights, metadata)
        return cls(model, status, moments, best, manifest, adapter, base.found_at(location))


def _places_of_base(path: Path, base: Base, first_init: str | None, init: str | None) -> list[str]:
    """Where to look for the base of the state at `path`, given --init as it was at first and as it is now."""
    # In a run in place, --init names the run's own checkpoint, and the base is the copy beside it.
    in_place = init and same_file(Path(init).expanduser(), path.with_suffix(".safetensors"))
    if init and init != first_init and not in_place:
        return [init]
    # The other places serve if the whole project has been moved, or mounted elsewhere.
    beside = path.with_name(Path(base.location).name)
    others = [place for place in (beside, Path(first_init or beside).expanduser()) if place.exists()]
    return [base.location, base.pinned, *map(str, others)]


def read_settings(path: Path) -> TrainSettings | None:
    """The settings in the training state at `path`, or None if there is no such state or it is damaged."""
    try:
        return RunStatus.model_validate_json(read_metadata(path).get("position", "")).settings
    except ValidationError:
        return None


def read_manifest(path: Path) -> Manifest | None:
    """The manifest of the training state at `path`, or None if there is no such state."""
    metadata = read_metadata(path)
    return _manifest_in(metadata) if FORMAT_KEY in metadata else None


def has_adapter(path: Path) -> bool:
    """Whether `path` is the training state of a LoRA run."""
    return read_metadata(path).get(FORMAT_KEY) == LORA_FORMAT


def _manifest_in(metadata: dict[str, str]) -> Manifest:
    try:
        return Manifest.model_validate_json(metadata.get("ledger", "{}"))
    except ValidationError:  # Without one, a run only takes more care of the files that it finds.
        return Manifest()


def state_path(out: Path) -> Path:
    """Where the training state of the checkpoint `out` goes."""
    return out.parent / f"{out.stem}.resume"
