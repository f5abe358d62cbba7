"""All that a run needs to go on exactly where it stopped, in one file beside its checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from gptserve_model.checkpoint import model_from, model_metadata, read_safetensors, write_safetensors
from gptserve_model.errors import ModelError, describe
from gptserve_model.model import Model
from gptserve_model.training.recipe import Recipe
from gptserve_model.training.settings import TrainSettings
from gptserve_model.weights import Weights

STATE_VERSION = 1


class Position(BaseModel):
    model_config = ConfigDict(extra="forbid")

    settings: TrainSettings  # as the user gave them
    recipe: Recipe
    corpus_digest: str
    step: int = 0
    seconds: float = 0.0
    evaluated_at: float = 0.0  # the progress at the last evaluation
    validation_windows: int | None = None  # fixed at the first evaluation, so that losses compare
    best_loss: float | None = None


@dataclass
class State:
    model: Model  # with the current weights
    position: Position
    moments: Weights  # the optimiser's
    best: Weights  # empty until the first evaluation

    def save(self, path: Path) -> None:
        groups = {"weights": self.model.weights, "moments": self.moments, "best": self.best}
        tensors = {
            f"{group}/{name}": tensor for group, found in groups.items() for name, tensor in found.items()
        }
        ours = {"gptserve_training_format": str(STATE_VERSION), "position": self.position.model_dump_json()}
        write_safetensors(path, tensors, model_metadata(self.model) | ours)

    @classmethod
    def load(cls, path: Path) -> "State":
        tensors, metadata = read_safetensors(path)
        if (version := metadata.get("gptserve_training_format")) != str(STATE_VERSION):
            raise ModelError(f"{path} has format {version!r}, and this gptserve resumes {STATE_VERSION}")
        try:
            position = Position.model_validate_json(metadata.get("position", ""))
        except ValidationError as error:
            raise ModelError(f"{path} is not valid: {describe(error)}") from None
        weights, moments, best = (
            {name.removeprefix(prefix): t.clone() for name, t in tensors.items() if name.startswith(prefix)}
            for prefix in ("weights/", "moments/", "best/")
        )
        return cls(model_from(path.stem, weights, metadata), position, moments, best)

    def best_model(self) -> Model:
        return replace(self.model, weights=self.best)


def state_path(out: Path) -> Path:
    return out.with_suffix(".resume")
