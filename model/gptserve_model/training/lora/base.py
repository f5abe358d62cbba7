"""Which model an adapter belongs to. A run does not save that model, but finds it again and checks it."""

import hashlib
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, ConfigDict

from gptserve_model.deferred import bands
from gptserve_model.errors import ModelError
from gptserve_model.loading import load_without_options
from gptserve_model.model import Model
from gptserve_model.weights import Weights


class Base(BaseModel):
    """The model from --init."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    location: str  # This is an absolute path or a hub name, so it holds in any working folder.
    digest: str

    @classmethod
    def of(cls, init: str, model: Model) -> "Base":
        return cls(location=location_of(init), digest=model_digest(model))

    def load(self, places: Sequence[str], option: str = "--init") -> tuple[str, Model]:
        """The first of `places` that has this very model, with the model. The error is about the first."""
        problems = []
        for place in dict.fromkeys(map(location_of, places)):
            try:
                model = load_without_options(place)
            except ModelError as error:
                problems.append(str(error))
                continue
            if model_digest(model) == self.digest:
                return place, model
            problems.append(f"{place} has other weights")
            del model
        raise ModelError(
            f"the adapter needs the model that it was trained on, which was {self.location}, "
            f"but {problems[0]}. Give {option} the place where that model is now, "
            "or its NAME@REVISION on the hub"
        )


def location_of(init: str) -> str:
    """A path becomes absolute, and a hub name stays as it is."""
    path = Path(init).expanduser()
    return str(path.absolute()) if path.exists() else init


def model_digest(model: Model) -> str:
    """A digest of the weights in memory, which is the same whatever files they came from."""
    specs = model.graph.tensors
    tables = {name for name in model.weights if name in specs and not specs[name].trainable}
    parameters = {name: tensor for name, tensor in model.weights.items() if name not in tables}
    # Another kind of CPU may round a computed table's last bits otherwise, so only its size counts.
    sizes = [f"{_magnitude(model.weights[name]):.5g}" for name in sorted(tables)]
    return hashlib.sha256(repr([weights_digest(parameters), sizes]).encode()).hexdigest()


def weights_digest(weights: Weights) -> str:
    """The SHA-256 of some tensors' names, shapes, precisions and elements."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        tensor = weights[name].detach().cpu().contiguous()
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype}".encode())
        digest.update(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _magnitude(table: torch.Tensor) -> float:
    """The sum of the finite elements' absolute values."""
    return math.fsum(float(band.nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64)) for band in bands(table))
